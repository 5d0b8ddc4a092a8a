"""A batch of examples in host memory, and ways to cut and join batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest
from keras_ctk._data.workers import Workers


class Batch(NamedTuple):
    """Nests of NumPy arrays that share their first axis. An absent part is `()`."""

    x: Nest
    y: Nest = ()
    weight: Nest = ()
    extra: Nest = ()
    """Whatever else a computation attaches to each example."""

    @property
    def size(self) -> int:
        return len(self.x if isinstance(self.x, np.ndarray) else tf.nest.flatten(self.x)[0])

    @property
    def layout(self) -> tuple[Any, ...]:
        """What two batches must share to be joined."""
        return isinstance(self.x, dict), *example_shapes(self)

    @property
    def parts(self) -> tuple[Nest, Nest, Nest]:
        """`(x, y, sample_weight)`, with None for an absent part."""
        x, y, weight = (None if absent(part) else part for part in self[:3])
        return x, y, weight

    def take(self, rows: Array | slice) -> "Batch":
        return Batch(*(_take(part, rows) for part in self))


def _take(part: Nest, rows: Array | slice) -> Nest:
    # `tf.nest` costs more than a small network's step, so the usual parts go round it.
    if isinstance(part, np.ndarray):
        return part[rows]
    return part if absent(part) else tf.nest.map_structure(lambda leaf: leaf[rows], part)


def example_shapes(nest: Nest) -> tuple[tuple[int | None, ...], ...]:
    return tuple(tuple(leaf.shape[1:]) for leaf in tf.nest.flatten(nest))


def example_size(nest: Nest) -> int:
    return sum(math.prod(leaf.shape[1:]) for leaf in tf.nest.flatten(nest))


def absent(part: Nest) -> bool:
    return isinstance(part, tuple) and not part


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return tf.nest.map_structure(lambda *leaves: np.concatenate(leaves), *batches)


def rebatch(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """The same examples in the same order, `size` at a time wherever their shapes allow."""
    waiting: list[Batch] = []
    count = 0
    for batch in batches:
        if waiting and batch.layout != waiting[0].layout:
            yield join(waiting)
            waiting, count = [], 0
        start, end = 0, batch.size
        while start < end:
            stop = min(start + size - count, end)
            waiting.append(batch.take(slice(start, stop)))
            count, start = count + stop - start, stop
            if count == size:
                yield join(waiting)
                waiting, count = [], 0
    if waiting:
        yield join(waiting)


def repeat_rows(batch: Batch, counts: Array, size: int) -> Iterator[tuple[Batch, Array]]:
    """Each example `counts` times, in pieces of `size`, with the number of each copy."""
    ends = np.cumsum(counts)
    for start in range(0, int(ends[-1]), size):
        places = np.arange(start, min(start + size, ends[-1]))
        rows = np.searchsorted(ends, places, side="right")
        yield batch.take(rows), (places - (ends - counts)[rows]).astype(np.int32)


class Reservoir:
    """The `capacity` examples with the highest priorities of all that were offered."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: list[tuple[Batch, Array]] = []
        self.threshold = 0.0
        """The highest priority that was turned away; final once `batches` has been called."""

    def offer(self, batch: Batch, priority: Array) -> None:
        self._keep(batch, priority)
        if sum(len(kept) for _, kept in self._held) > 2 * self._capacity:
            self._trim()

    def batches(self) -> list[Batch]:
        self._trim()
        return [batch for batch, _ in self._held]

    def merged(self, workers: Workers) -> "Reservoir":
        """Returns the reservoir that was offered all that each worker has offered to its own."""
        self._trim()
        whole = Reservoir(self._capacity)
        whole.threshold = max(workers.gathered(lambda: self.threshold))
        for batch, priority in workers.merged(self._held):
            whole.offer(batch, priority)
        return whole

    def _keep(self, batch: Batch, priority: Array) -> None:
        rows = np.flatnonzero(priority > self.threshold)
        if len(rows):
            self._held.append((batch.take(rows), priority[rows]))

    def _trim(self) -> None:
        priorities = np.concatenate([np.zeros(0), *(kept for _, kept in self._held)])
        if len(priorities) > self._capacity:
            self.threshold = float(np.sort(priorities)[-self._capacity - 1])
            held, self._held = self._held, []
            for batch, priority in held:
                self._keep(batch, priority)
