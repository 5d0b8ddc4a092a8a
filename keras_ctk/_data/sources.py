"""Whatever `keras.Model.fit` takes as data, as a function that starts a pass over it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._data import iterables, pipelines
from keras_ctk._data.arrays import as_batch, check_values
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.preprocessing import Preprocessed, Preprocessing

EMPTY = (
    "The data is empty. Pass at least one example; if it comes from a generator, pass one that has "
    "not been used up."
)
_ARRAY_CHUNK = 1024
_RAW_CHUNK = 32
"""Preprocessing can make an example far larger, as when it resizes a small image."""


@dataclass(frozen=True)
class Source:
    """Batches as they come. `checked` refuses the values that are unfit.

    Attributes:
        read: Starts a pass.
        arrays: All of the data, if it is in memory and needs no preprocessing.
        repeatable: False if a second pass is known to be impossible or different.
        num_batches: How many `read` yields, if that is known.
        given: All of the data before any preprocessing, if it is in memory.
        is_distributed: Whether it is a distributed dataset, which all workers must read in step.
    """

    read: Callable[[], Iterator[Batch]]
    arrays: Batch | None = None
    repeatable: bool = True
    num_batches: int | None = None
    given: Batch | None = None
    is_distributed: bool = False


def open_source(
    x: Any,
    y: Any = None,
    weight: Any = None,
    *,
    expected: pipelines.Expected,
    steps: int | None = None,
    steps_name: str = "steps",
    batch_size: int | None = None,
) -> Source:
    """Recognise the data. `steps` keeps that many batches; `steps_name` is its name in errors."""
    if steps is not None:
        arguments.whole(steps_name, steps)
    if batch_size is not None:
        arguments.whole("batch_size", batch_size)
    if isinstance(x, Preprocessed):
        expected = replace(expected, preprocessing=None)
    elements = _stream(x, expected, labelled=y is not None)
    if elements is None:
        arrays = as_batch(x, y, weight, expected.count_in(x))
        if steps is not None:
            arrays = arrays.take(slice(steps * (batch_size or 32)))
        source = from_arrays(arrays, expected.preprocessing)
        # As for a dataset, `steps` then keeps one pass, in case the preprocessing is random.
        return replace(source, repeatable=steps is None or source.arrays is not None)
    if y is not None or weight is not None:
        raise ValueError(
            f"`x` is a {type(x).__name__}, so labels and weights cannot be passed beside it. "
            "Have it yield `(x, y)` or `(x, y, sample_weight)`."
        )
    if steps is None and _endless(x):
        raise ValueError(
            f"The data never ends. Pass `{steps_name}=`, the number of batches in one pass over "
            "the examples, or leave out `repeat()`."
        )

    def read() -> Iterator[Batch]:
        parts = map(keras.utils.unpack_x_y_sample_weight, itertools.islice(elements(), steps))
        batches = (as_batch(x, y, weight, expected.count_in(x)) for x, y, weight in parts)
        batches = (batch for batch in batches if batch.size)
        return _preprocessed(batches, expected.preprocessing) if expected.preprocessing else batches

    repeatable = steps is None and not isinstance(x, Iterator)
    is_distributed = isinstance(x, tf.distribute.DistributedDataset)
    return Source(read, None, repeatable, steps or _num_batches(x, expected), None, is_distributed)


def from_arrays(arrays: Batch, preprocessing: Preprocessing | None = None) -> Source:
    if preprocessing and preprocessing.applies_to(arrays.x):
        return Source(
            lambda: _preprocessed(rebatch([arrays], _RAW_CHUNK), preprocessing), given=arrays
        )
    return Source(lambda: rebatch([arrays], _ARRAY_CHUNK), arrays, given=arrays)


def _preprocessed(batches: Iterable[Batch], preprocessing: Preprocessing) -> Iterator[Batch]:
    """The raw values are checked too, since cropping or a cast to integers can hide NaN."""
    return map(preprocessing, checked(batches, may_be_empty=True))


def is_stream(x: Any, expected: pipelines.Expected, labelled: bool) -> bool:
    """Whether `x` yields batches. `labelled` says that labels came beside it."""
    return _stream(x, expected, labelled) is not None


def _stream(
    x: Any, expected: pipelines.Expected, labelled: bool
) -> Callable[[], Iterable[Any]] | None:
    if isinstance(x, tf.data.Dataset):
        dataset = pipelines.as_keras_batches(x, expected)
        return lambda: dataset
    if isinstance(x, keras.utils.PyDataset):
        return lambda: (x[i] for i in itertools.islice(itertools.count(), x.num_batches))
    if isinstance(x, tf.distribute.DistributedDataset):
        return lambda: iterables.replica_batches(x)
    if isinstance(x, Iterator) or iterables.yields_batches(x, expected, labelled):
        return lambda: x
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else ()
    if any(isinstance(part, tf.data.Dataset | Mapping) and _holds_dataset(part) for part in parts):
        raise ValueError(
            "`x` holds datasets rather than being one. Pass a single split, such as "
            '`tfds.load(name, split="train")`, or join them with `tf.data.Dataset.zip`.'
        )
    return None


def _num_batches(x: Any, expected: pipelines.Expected) -> int | None:
    if isinstance(x, tf.data.Dataset):
        return max(int(pipelines.as_keras_batches(x, expected).cardinality()), 0) or None
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches
    return iterables.length(x)


def _holds_dataset(part: Any) -> bool:
    return any(isinstance(leaf, tf.data.Dataset) for leaf in tf.nest.flatten(part))


def _endless(x: Any) -> bool:
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches is None
    return pipelines.never_ends(x) if isinstance(x, tf.data.Dataset) else iterables.never_ends(x)


def checked(batches: Iterable[Batch], may_be_empty: bool = False) -> Iterator[Batch]:
    count = 0
    for batch in batches:
        check_values(batch, count)
        count += batch.size
        yield batch
    if not (count or may_be_empty):
        raise ValueError(EMPTY)
