"""Arrays, tensors, lists and pandas objects as a checked `Batch` of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf

from keras_ctk._base.types import Array, Nest
from keras_ctk._data.batch import Batch

_NAMES = ("x", "y", "sample_weight")


def as_batch(x: Any, y: Any, weight: Any, num_inputs: int | None) -> Batch:
    """Convert without copying where possible, and check that the lengths agree.

    Args:
        x: The inputs.
        y: The labels, or None.
        weight: The sample weights, or None.
        num_inputs: How many inputs the model has, if that is known. It tells a list of inputs
            from a list of examples.
    """
    x = _inputs(x, num_inputs)
    leaves = tf.nest.flatten(x)
    if not leaves:
        raise ValueError("`x` is empty. Pass at least one example.")
    count = len(leaves[0])
    batch = Batch(x, _per_example(y, count, "y"), _per_example(weight, count, "sample_weight"))
    for name, part in zip(_NAMES, batch, strict=False):
        for leaf in tf.nest.flatten(part):
            if len(leaf) != count:
                raise ValueError(
                    f"The lengths differ: `x` has {count} examples, and an array in `{name}` has "
                    f"{len(leaf)}. Give every array one row for each example."
                )
    return batch


def check_values(batch: Batch, start: int) -> None:
    """Refuse NaN, infinity and negative weights. `start` is the first example's position.

    Labels are checked where it is known which of them count.
    """
    for name, part in (("x", batch.x), ("sample_weight", batch.weight)):
        for leaf in tf.nest.flatten(part):
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                row = start + np.argwhere(~np.isfinite(leaf))[0, 0]
                raise ValueError(
                    f"`{name}` holds NaN or infinity, first in example {row}. Remove those "
                    "examples or fill in their values."
                )
    if any((leaf < 0).any() for leaf in tf.nest.flatten(batch.weight)):
        raise ValueError(
            "`sample_weight` has a negative entry. A weight says how many times an example "
            "counts, so it must be 0 or more."
        )


def _is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _inputs(x: Any, num_inputs: int | None) -> Nest:
    if isinstance(x, Mapping):
        return {name: _inputs(value, None) for name, value in x.items()}
    if isinstance(x, list | tuple):
        nested = any(isinstance(part, Mapping) for part in x)
        arrays = all(_is_array(part) for part in x)
        if nested or (arrays if num_inputs is None else len(x) == num_inputs > 1):
            parts = [_inputs(part, None) for part in x]
            return tuple(parts) if isinstance(x, tuple) else parts
        if arrays and len(x) == 1:
            return _leaf(x[0], "x")
    return _leaf(x, "x")


def _per_example(value: Any, count: int, name: str) -> Nest:
    if value is None:
        return ()
    if isinstance(value, Mapping):
        return {key: _per_example(part, count, name) for key, part in value.items()}
    if isinstance(value, list | tuple) and value:
        columns = all(isinstance(part, Mapping) or _length(part) == count for part in value)
        if columns and (len(value) != count or all(map(_is_array, value))):
            return [_per_example(part, count, name) for part in value]
    return _leaf(value, name)


def _length(value: Any) -> int | None:
    return len(value) if _is_array(value) or isinstance(value, list | tuple) else None


def _leaf(value: Any, name: str) -> Array:
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor) or scipy.sparse.issparse(value):
        raise TypeError(
            f"`{name}` is ragged or sparse, and only dense arrays are supported. Convert it with "
            "`to_tensor()`, `tf.sparse.to_dense` or `toarray()`; inside `dataset.map` that "
            "takes one batch at a time."
        )
    try:
        from_pytorch = hasattr(type(value), "detach")
        array = np.asarray(value.detach().cpu() if from_pytorch else value)
        if array.dtype.kind == "O" and array.size and not isinstance(array.flat[0], str | bytes):
            array = array.astype(np.float64)  # A data frame whose columns differ in type.
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` is not a rectangular array of numbers or of strings ({error}). Pad "
            "sequences to one length, fill in missing values, pass columns of different kinds "
            "as a dict, and keep the labels out of `x`."
        ) from error
    if array.ndim == 0:
        raise ValueError(
            f"`{name}` must have one row for each example; got a {type(value).__name__} with no "
            "rows. Give a single example a batch axis, and call `.batch(...)` on a dataset."
        )
    return array.astype(object) if array.dtype.kind in "US" else array
