"""A fixed set of examples that can be passed over many times."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._data.batch import Batch, absent, rebatch
from keras_ctk._data.fingerprint import checksum
from keras_ctk._data.outliers import OutlierScore
from keras_ctk._data.pipelines import Expected
from keras_ctk._data.recording import Recording
from keras_ctk._data.shards import Reading, are_shards, probe_of
from keras_ctk._data.sources import EMPTY, Source, checked, open_source
from keras_ctk._data.step import Step
from keras_ctk._data.workers import ALONE, Workers

_RUN = 256
_SUSPICIOUSLY_MANY_BATCHES = 100_000


class Examples:
    """Reads a source once to check and count it, and then holds later passes to that reading.

    If several workers each give a shard, it stands for their union. Iterating over it then sends
    every example to every worker. Passes that can do without that read `own`, and combine their
    results through `workers`.

    Attributes:
        arrays: As for `Source`, except that shards have none.
        given: As for `Source`, except that shards have none.
        workers: Those that have shards. It is `ALONE` if this process has all of the examples.
        count: The number of examples.
        own_count: How many of them this process has.
        probe: A few examples of one shape from all over the data, for the self-checks.
        uniform: Whether all the examples have that shape.
        largest: How many numbers the largest example's inputs have.
    """

    workers = ALONE

    def __init__(self, source: Source, steps_name: str = "steps", workers: Workers = ALONE) -> None:
        self.arrays, self.given = source.arrays, source.given
        self._steps_name = steps_name
        self._read: Callable[[], Iterator[Batch]] = source.read
        self._may_change = source.arrays is None and source.repeatable
        if source.is_distributed and workers.count > 1:
            # Reading it uses collectives, which must not come between those of `workers`.
            self._read, self._may_change = Recording(source.read()), False
        readings = workers.gathered(lambda: self._first_pass(source, workers.count > 1))
        self._checksum = readings[workers.index].checksum if self._may_change else 0
        self._counts = [each.count for each in readings]
        if are_shards(readings, source.given is None and not source.is_distributed):
            self.workers, self.arrays, self.given = workers, None, None
        else:
            readings = readings[:1]
        self.count = sum(each.count for each in readings)
        if not self.count:
            raise ValueError(EMPTY)
        self.largest = max(each.largest for each in readings)
        self.uniform = len(set().union(*(each.layouts for each in readings))) == 1
        self.probe = probe_of(readings)

    def _first_pass(self, source: Source, is_compared: bool) -> Reading:
        first: Iterable[Batch] = checked(self._read(), may_be_empty=True)
        if not (source.repeatable or isinstance(self._read, Recording)):
            self._read = Recording(first)
            first = self._read()
        found = Reading.of(self._warning_if_endless(first), self._may_change, is_compared)
        if self._may_change and len(found.layouts) > 1:
            # How far an example is padded can change from pass to pass, and with it the outputs.
            self._read, self._may_change = Recording(self._read()), False
        return found

    def _warning_if_endless(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for index, batch in enumerate(batches):
            if index == _SUSPICIOUSLY_MANY_BATCHES and self._may_change:
                warn(
                    f"The data has not ended after {index:,} batches. If it never does, "
                    f"interrupt and pass `{self._steps_name}=`."
                )
            yield batch

    @property
    def own_count(self) -> int:
        return self.count if self.workers is ALONE else self._counts[self.workers.index]

    def __iter__(self) -> Iterator[Batch]:
        """One pass, in the source's own batches."""
        return self.workers.merged(self.own())

    def own(self) -> Iterator[Batch]:
        """One pass over the examples that this process has."""
        if self.arrays is not None:
            yield self.arrays
            return
        count = found = 0
        for batch in self._read():
            count += batch.size
            if self._may_change:
                found += checksum(batch)
            yield batch
        if self.own_count and not count:
            raise ValueError(EMPTY)
        if count != self.own_count or (found - self._checksum) % 2**64:
            raise ValueError(
                f"The data changed between two passes ({self.own_count} examples, then {count}"
                f"{' other ones' if count == self.own_count else ''}), and every pass must see the "
                "same examples. Random augmentation, shuffling with `drop_remainder` and a source "
                f"that can be read only once all do this. Pass `{self._steps_name}=`, the number "
                "of batches in an epoch, to keep one fixed pass; or end the pipeline with "
                "`.cache()`."
            )

    @property
    def total_weight(self) -> float:
        """N: the sum of the examples' weights."""
        total = self.count if absent(self.probe.weight) else self._weights_of_shards.sum()
        if total == 0:
            raise ValueError("Every example has weight 0. Give some a positive weight.")
        return float(total)

    @property
    def counted_weight(self) -> float:
        """N, where weights for each output or position leave an example counting once."""
        weight = self.probe.weight
        plain = isinstance(weight, np.ndarray) and weight.size == self.probe.size
        return self.total_weight if plain else self.count

    def sample(self, count: int, rng: np.random.Generator) -> "Examples":
        """Returns one random example from each of `count` equal runs of these examples.

        The first pass over the result reads all of these, and keeps the sample for later passes.
        """
        edges = np.linspace(0, self.count, count + 1).round().astype(int)
        rows = rng.integers(edges[:-1], edges[1:])
        bounds = np.cumsum([0, *self.workers.gathered(lambda: self.own_count)])

        def chosen() -> Iterator[Batch]:
            start = int(bounds[self.workers.index])
            for batch in rebatch(self.own(), _RUN):
                first, last = np.searchsorted(rows, [start, start + batch.size])
                if first < last:
                    yield batch.take(rows[first:last] - start)
                start += batch.size

        found, recording = copy.copy(self), functools.cache(lambda: Recording(chosen()))
        for cached in ("_weights_of_shards", "_outlier_masses"):
            vars(found).pop(cached, None)
        found.count, found.arrays, found.given = count, None, None
        found._counts = np.diff(np.searchsorted(rows, bounds)).tolist()
        found._read, found._may_change, found._checksum = lambda: recording()(), False, 0
        return found

    def draw(self, count: int, rng: np.random.Generator) -> Iterator[Batch]:
        """`count` examples, drawn independently in proportion to their weights and without them.

        If there are outliers, a third of the draws go to those, and weights make up for it.
        """
        outliers = self._outlier_masses
        boost = self.total_weight / 2 / outliers.sum() if outliers.any() else 0.0
        marks = np.sort(rng.random(count)) * self.total_weight * (1.5 if boost else 1)
        passed, index = 0.0, self.workers.index
        if self.workers is not ALONE:
            passed = float(np.sum((self._weights_of_shards + boost * outliers)[:index]))
        rng = self.workers.own_generator(rng)
        return self.workers.merged(self._at_marks(marks, passed, boost, rng))

    def _at_marks(
        self, marks: Array, passed: float, boost: float, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Yields the examples at which the running sum of the odds, from `passed`, meets a mark."""
        for batch in self.own():
            odds = 1 + boost * self._outlier_score(batch) if boost else np.ones(batch.size)
            ends = passed + np.cumsum(row_weights(batch) * odds)
            here = marks[np.searchsorted(marks, passed) : np.searchsorted(marks, ends[-1])]
            rows = rng.permutation(np.searchsorted(ends, here, side="right"))
            weighted = Batch(batch.x, batch.y, 1 / odds if boost else ())
            for start in range(0, len(rows), 256):
                yield weighted.take(rows[start : start + 256])
            passed = ends[-1]

    @functools.cached_property
    def _outlier_score(self) -> OutlierScore:
        return OutlierScore(self.probe)

    @functools.cached_property
    def _outlier_masses(self) -> Array:
        return self._over_shards(lambda batch: row_weights(batch) * self._outlier_score(batch))

    @functools.cached_property
    def _weights_of_shards(self) -> Array:
        return self._over_shards(row_weights)

    def _over_shards(self, function: Callable[[Batch], Array]) -> Array:
        """Returns each worker's sum of a function that has a value for each example."""
        terms = (function(batch).sum() for batch in rebatch(self.own(), 4096))
        return np.array(self.workers.gathered(lambda: sum(terms)), float)

    def local(self, step: Step) -> Step:
        """Returns the step as it must be run on `own` batches."""
        return step if self.workers is ALONE else step.on_this_worker()


def open_examples(
    data: Any,
    expected: Expected,
    steps: int | None = None,
    batch_size: int | None = None,
    steps_name: str = "steps",
    labelled: bool = True,
) -> Examples:
    """Open and check an argument like `validation_data`, where a tuple is `(x, y[, weight])`.

    Without `labelled`, the labels and weights that a dataset yields are left out.
    """
    parts = keras.utils.unpack_x_y_sample_weight(data) if isinstance(data, tuple) else (data,)
    source = open_source(
        *parts, expected=expected, steps=steps, steps_name=steps_name, batch_size=batch_size
    )
    if not source.repeatable and steps is None:
        raise ValueError(
            "A generator or iterator can be read only once and may never end, and this takes "
            f"several passes. Pass `{steps_name}=`, the number of batches to read, and they will "
            "be kept; or pass something that can be read again, such as a `tf.data.Dataset`."
        )
    bare = replace(source, read=lambda: (Batch(batch.x) for batch in source.read()))
    return Examples(source if labelled else bare, steps_name, expected.workers)


def chained(*parts: Examples) -> Examples:
    return Examples(Source(lambda: itertools.chain(*parts)))


def in_memory(batches: list[Batch]) -> Examples:
    return Examples(Source(lambda: iter(batches), batches[0] if len(batches) == 1 else None))


def row_weights(batch: Batch) -> Array:
    """One weight for each example."""
    if absent(batch.weight):
        return np.ones(batch.size)
    if not isinstance(batch.weight, np.ndarray) or batch.weight.size != batch.size:
        raise ValueError(
            "Expected one weight for each example; got weights for each output or position. "
            "Leave them out, for a dataset with `.map(lambda x, y, w: (x, y))`."
        )
    return batch.weight.reshape(-1).astype(np.float64)
