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
from keras_ctk._data.batch import Batch, Reservoir, absent, example_size, rebatch
from keras_ctk._data.fingerprint import checksum
from keras_ctk._data.outliers import OutlierScore
from keras_ctk._data.pipelines import Expected
from keras_ctk._data.recording import Recording
from keras_ctk._data.sources import EMPTY, Source, checked, open_source

_PROBE_SIZE, _RUN = 32, 256
_SUSPICIOUSLY_MANY_BATCHES = 100_000


class Examples:
    """Reads a source once to check and count it, and then holds later passes to that reading.

    Attributes:
        arrays: As for `Source`.
        given: As for `Source`.
        count: The number of examples.
        probe: A few examples of one shape from all over the data, for the self-checks.
        uniform: Whether all the examples have that shape.
        largest: How many numbers the largest example's inputs have.
    """

    def __init__(self, source: Source, steps_name: str = "steps") -> None:
        self.arrays, self.given = source.arrays, source.given
        self._steps_name = steps_name
        self._read: Callable[[], Iterator[Batch]] = source.read
        first: Iterable[Batch] = checked(source.read())
        if not source.repeatable:
            self._read = Recording(first)
            first = self._read()
        self._may_change = source.arrays is None and source.repeatable
        self.count = self.largest = 0
        self._total_weight: float | None = None
        layouts, self._checksum = set(), 0
        reservoir, rng = Reservoir(_PROBE_SIZE), np.random.default_rng(0)
        for index, batch in enumerate(first):
            if index == _SUSPICIOUSLY_MANY_BATCHES and self._may_change:
                warn(
                    f"The data has not ended after {index:,} batches. If it never does, "
                    f"interrupt and pass `{steps_name}=`."
                )
            self.count += batch.size
            layouts.add(batch.layout)
            self.largest = max(self.largest, example_size(batch.x))
            reservoir.offer(batch, rng.random(batch.size))
            if self._may_change:
                self._checksum += checksum(batch)
        if self._may_change and len(layouts) > 1:
            # How far an example is padded can change from pass to pass, and with it the outputs.
            self._read, self._may_change, self._checksum = Recording(self._read()), False, 0
        self.uniform = len(layouts) == 1
        kept = sorted(reservoir.batches(), key=lambda batch: batch.layout)
        self.probe = max(rebatch(kept, _PROBE_SIZE), key=lambda batch: batch.size)

    def __iter__(self) -> Iterator[Batch]:
        """One pass, in the source's own batches."""
        if self.arrays is not None:
            yield self.arrays
            return
        count = found = 0
        for batch in self._read():
            count += batch.size
            if self._may_change:
                found += checksum(batch)
            yield batch
        if not count:
            raise ValueError(EMPTY)
        if count != self.count or (found - self._checksum) % 2**64:
            raise ValueError(
                f"The data changed between two passes ({self.count} examples, then {count}"
                f"{' other ones' if count == self.count else ''}), and every pass must see the "
                "same examples. Random augmentation, shuffling with `drop_remainder` and a source "
                f"that can be read only once all do this. Pass `{self._steps_name}=`, the number "
                "of batches in an epoch, to keep one fixed pass; or end the pipeline with "
                "`.cache()`."
            )

    @property
    def total_weight(self) -> float:
        """N: the sum of the examples' weights."""
        if self._total_weight is None:
            unweighted = absent(self.probe.weight)
            total = self.count if unweighted else sum(row_weights(batch).sum() for batch in self)
            if total == 0:
                raise ValueError("Every example has weight 0. Give some a positive weight.")
            self._total_weight = float(total)
        return self._total_weight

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

        def chosen() -> Iterator[Batch]:
            start = 0
            for batch in rebatch(self, _RUN):
                first, last = np.searchsorted(rows, [start, start + batch.size])
                if first < last:
                    yield batch.take(rows[first:last] - start)
                start += batch.size

        found, recording = copy.copy(self), functools.cache(lambda: Recording(chosen()))
        found.count, found.arrays, found.given, found._total_weight = count, None, None, None
        found._read, found._may_change, found._checksum = lambda: recording()(), False, 0
        return found

    def draw(self, count: int, rng: np.random.Generator) -> Iterator[Batch]:
        """`count` examples, drawn independently in proportion to their weights and without them.

        If there are outliers, a third of the draws go to those, and weights make up for it.
        """
        boost = self.total_weight / 2 / self._outlier_mass if self._outlier_mass else 0.0
        marks = np.sort(rng.random(count)) * self.total_weight * (1.5 if boost else 1)
        passed = 0.0
        for batch in self:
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
    def _outlier_mass(self) -> float:
        batches = rebatch(self, 4096)
        return float(sum(row_weights(batch) @ self._outlier_score(batch) for batch in batches))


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
    return Examples(source if labelled else bare, steps_name)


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
