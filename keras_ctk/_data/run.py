"""The one loop over data. It owns padding, seeds for each batch, and replicas."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.step import Step

DEFAULT_BATCH_SIZE = 512
SMALL_WORK = 2**26
"""The bytes that a step may always take, however small `memory_budget` is."""


class Feed(NamedTuple):
    """A padded batch as a step sees it."""

    x: Nest
    y: Nest = ()
    weight: Nest = ()
    extra: Nest = ()
    real: Tensor = ()
    """(B,): False for padding, which a step that sums must give weight zero."""
    seed: Tensor = ()


def run(
    step: Step,
    batches: Iterable[Batch],
    size: int,
    *args: Nest,
    rng: np.random.Generator | None = None,
) -> Iterator[tuple[Batch, Nest]]:
    """Yield each batch of up to `size` examples with the step's result for it, padding included."""
    if step.replicas is None:
        for batch, feed in _feeds(step, batches, size, rng):
            yield batch, step(feed, *args)
        return
    waiting: collections.deque[Batch] = collections.deque()

    def feeds() -> Iterator[Feed]:
        for batch, feed in _feeds(step, batches, size, rng):
            waiting.append(batch)
            yield feed

    for result in step.replicas.each(step.choose_tried, feeds(), args):
        yield waiting.popleft(), result


def total(
    step: Step,
    batches: Iterable[Batch],
    size: int,
    *args: Nest,
    rng: np.random.Generator | None = None,
) -> Nest:
    """The sum of a step's results over all batches. It stays on the device."""
    if step.replicas is not None:
        feeds = (feed for _, feed in _feeds(step, batches, size, rng))
        return step.replicas.total(step.choose_tried, feeds, args)
    sums = None
    for _, result in run(step, batches, size, *args, rng=rng):
        sums = result if sums is None else tf.nest.map_structure(tf.add, sums, result)
    return sums


def each(
    step: Step,
    batches: Iterable[Batch],
    size: int,
    *args: Nest,
    rng: np.random.Generator | None = None,
) -> Iterator[tuple[Batch, Nest]]:
    """Each batch with its per-example results, as NumPy arrays without the padding."""
    for batch, result in run(step, batches, size, *args, rng=rng):
        yield batch, tf.nest.map_structure(lambda leaf, n=batch.size: leaf.numpy()[:n], result)


def batch_size_within(budget: float, bytes_per_example: float, max_size: int) -> int:
    """Returns `max_size`, or the largest power of two under it that fits in the budget."""
    fitting = max(1, int(budget // max(bytes_per_example, 1)))
    return max_size if fitting >= max_size else 1 << (fitting.bit_length() - 1)


def _feeds(
    step: Step, batches: Iterable[Batch], size: int, rng: np.random.Generator | None
) -> Iterator[tuple[Batch, Feed]]:
    """A short batch is padded with copies of its first example.

    Zeros could make a NaN that no weight removes. It is padded to the length of a full one if there
    was one, and otherwise to a power of two, so that few shapes are ever compiled.
    """
    rng = rng or np.random.default_rng(0)
    length = 1
    for batch in rebatch(batches, size):
        length = max(length, min(size, 1 << (batch.size - 1).bit_length()))
        real = np.arange(length) < batch.size
        padded = batch if real.all() else batch.take(np.arange(length) * real)
        # Replicas get the whole feed, since workers compare it to refuse labels that differ.
        bare = step.inputs_only and step.replicas is None
        if bare:
            yield batch, Feed(padded.x, extra=padded.extra if step.reads_extra else ())
        else:
            yield batch, Feed(*padded, real, seeds.key(rng))
