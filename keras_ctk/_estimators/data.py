"""Data as scikit-learn passes it: sparse inputs, weights by example and by class, and a split."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf
from sklearn.utils import check_array

from keras_ctk._base import arguments
from keras_ctk._base.types import Array

_MIN_HELD_OUT = 10
_MAX_DENSE_ENTRIES = 2**22


def batches(parts: tuple[Any, ...], size: int, shuffle_seed: int | None = None) -> tf.data.Dataset:
    """Returns `(x, ...)` in batches. A sparse `x` is made dense one batch at a time."""
    x, count = parts[0], parts[0].shape[0]
    is_sparse = scipy.sparse.issparse(x)
    dataset = tf.data.Dataset.from_tensor_slices((np.arange(count) if is_sparse else x, *parts[1:]))
    if shuffle_seed is not None:
        dataset = dataset.shuffle(count, shuffle_seed)

    def with_dense_rows(rows: Any, *others: Any) -> tuple[Any, ...]:
        dense = tf.numpy_function(lambda rows: x[rows].toarray(), [rows], tf.float32)
        return tf.ensure_shape(dense, (None, x.shape[1])), *others

    return dataset.batch(size).map(with_dense_rows) if is_sparse else dataset.batch(size)


def dense_batches(parts: tuple[Any, ...]) -> tf.data.Dataset:
    """Returns `(x, ...)` with a sparse `x` in batches that take little memory when dense."""
    return batches(parts, min(max(_MAX_DENSE_ENTRIES // parts[0].shape[1], 1), 1024))


def to_dense(array: Any) -> Array:
    return array.toarray() if scipy.sparse.issparse(array) else array


def checked_sample_weight(given: Any, count: int) -> Array | None:
    if given is None:
        return None
    weight = check_array(given, ensure_2d=False, dtype=np.float32, input_name="sample_weight")
    if weight.shape != (count,):
        raise ValueError(f"`sample_weight` has shape {weight.shape}. Pass {count}, one an example.")
    if weight.min() < 0 or not weight.any():
        raise ValueError("No sample weight may be negative, and at least one must be non-zero.")
    return weight


def with_class_weight(sample_weight: Array | None, class_weight: Any, y: Array) -> Array | None:
    """Multiplies each example's weight by that of its label, in each column of `y`."""
    if class_weight is None:
        return sample_weight
    columns = y.reshape(len(y), -1).T
    if isinstance(class_weight, str) or y.ndim == 1:
        class_weight = [class_weight] * len(columns)
    if not isinstance(class_weight, list) or len(class_weight) != len(columns):
        raise ValueError(
            f'For a multi-label `y`, `class_weight` must be "balanced" or a list of {len(columns)} '
            f"dicts, one for each column; got {class_weight!r}."
        )
    weight = np.ones(len(y)) if sample_weight is None else sample_weight.astype(float)
    for given, column in zip(class_weight, columns, strict=True):
        labels, indices = np.unique(column, return_inverse=True)
        totals = np.bincount(indices, sample_weight)
        weight *= _weight_of_each_class(given, labels.tolist(), totals)[indices]
    return checked_sample_weight(weight, len(y))


def _weight_of_each_class(given: Any, labels: list[Any], totals: Array) -> Array:
    if isinstance(given, str) and given == "balanced":
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
    if not isinstance(given, Mapping) or not all(0 <= each < np.inf for each in given.values()):
        raise ValueError(
            f'`class_weight` must be "balanced" or a dict from labels to weights of 0 or more; got '
            f"{given!r}."
        )
    # A fold may lack a class, so scikit-learn allows other keys as long as every label has one.
    unknown = [key for key in given if key not in labels]
    if unknown and any(label not in given for label in labels):
        raise ValueError(
            f"`class_weight` has the keys {unknown}, and the labels in `y` are {labels}. Use the "
            "labels themselves as its keys."
        )
    return np.array([given.get(label, 1.0) for label in labels], float)


def held_out_mask(strata: Array, fraction: float, rng: np.random.RandomState) -> Array:
    """Marks that fraction of each stratum at random, and leaves at least one example of each."""
    held = np.zeros(len(strata), bool)
    if (
        fraction
        and arguments.fraction("validation_fraction", fraction) * len(held) >= _MIN_HELD_OUT
    ):
        order = np.lexsort([rng.random(len(held)), strata])
        held[order] = np.diff(np.floor(fraction * np.arange(len(held) + 1))) > 0
        held[order[np.unique(strata[order], return_index=True)[1]]] = False
    return held
