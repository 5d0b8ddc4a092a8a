"""Iterables of batches from any library, such as PyTorch's and Grain's, with none imported."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_ctk._data.pipelines import Expected


def yields_batches(x: Any, expected: Expected, labelled: bool) -> bool:
    """Whether `x` is no array or nest of arrays. `labelled` says that labels came beside it."""
    if isinstance(x, Sequence):
        return not labelled and is_list_of_batches(x, expected)
    array = hasattr(x, "shape") or hasattr(x, "__array__") or isinstance(x, Mapping)
    return isinstance(x, Iterable) and not array and not (labelled and hasattr(x, "__getitem__"))


def is_list_of_batches(x: Sequence[Any], expected: Expected) -> bool:
    """Whether each item is `(x, y[, weight])`, with an `x` that has the model's batch axis."""

    def is_batch(item: Any) -> bool:
        if not isinstance(item, tuple | list) or not 1 <= len(item) <= 3:
            return False
        if not all(
            hasattr(part, "shape") or isinstance(part, Mapping | tuple) for part in item[1:]
        ):
            return False
        ranks = [len(getattr(leaf, "shape", ())) for leaf in tf.nest.flatten(item[0])]
        if expected.shapes is None:
            return isinstance(item, tuple) and len(ranks) == 1 and ranks[0] > 1
        return sorted(ranks) == sorted(map(len, expected.shapes))

    return len(x) > 0 and all(map(is_batch, x))


def replica_batches(dataset: tf.distribute.DistributedDataset) -> Iterator[Any]:
    """Each replica's part of each of its batches."""
    for batch in dataset:
        leaves = [
            leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf]
            for leaf in tf.nest.flatten(batch)
        ]
        for parts in zip(*leaves, strict=True):
            yield tf.nest.pack_sequence_as(batch, parts)


def length(x: Any) -> int | None:
    """A loader may have a `__len__` that raises."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(x)
    return None


def never_ends(x: Any) -> bool:
    """Grain gives an endless dataset the greatest length."""
    if isinstance(x, tf.distribute.DistributedDataset):
        return bool(x.cardinality == tf.data.INFINITE_CARDINALITY)
    return length(x) == sys.maxsize
