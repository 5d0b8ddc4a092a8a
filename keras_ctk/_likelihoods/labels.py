"""Checking labels against an output, so that nothing is ever broadcast by accident."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_ctk._base.types import Array


def same_but_for_ones(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Whether two shapes differ only in axes of length 1. An unknown length matches any."""
    first, second = ([n for n in shape if n != 1] for shape in (first, second))
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second, strict=True)
    )


def numbers(y: Array) -> Array:
    if y.dtype.kind not in "biuf":
        raise ValueError(
            f"Labels must be numbers; got {y.flat[0]!r}. Encode them as they were for training."
        )
    return y.astype(np.float64)


def is_ignored(y: Array, ignore: Any) -> Array:
    """Where `y` is `ignore`, or one of them if it is a tuple. NaN can be one."""
    values = np.array(() if ignore is None else ignore, np.float64)
    return np.isin(y, values) | (np.isnan(y) & np.isnan(values).any())


def blanked(y: Array, counted: Array) -> Array:
    """With 0, which every likelihood takes, at the positions where `counted` is False."""
    if counted.all() or y.dtype.kind not in "iuf" or y.size % counted.size:
        return y
    return np.where(counted.reshape(-1, 1), y.reshape(counted.size, -1), 0).reshape(y.shape)


def _finite(y: Array) -> Array:
    if not np.isfinite(y).all():
        raise ValueError(
            "`y` holds NaN or infinity. Remove those examples, fill in their labels, or give them "
            "a `sample_weight` of 0."
        )
    return y


def like_output(
    y: Array, shape: tuple[int, ...], width: int, ignore: Any = None
) -> tuple[Array, Array]:
    """One label for each number of the output, as (B, T, K), and which positions have them."""
    if not same_but_for_ones(y.shape[1:], shape):
        raise _wrong_shape(y, shape, "that shape")
    y = numbers(y).reshape(len(y), -1, width)
    labelled = ~np.asarray(is_ignored(y, ignore).all(-1, keepdims=True))
    return _finite(blanked(y, labelled)), labelled


def class_probabilities(y: Array, shape: tuple[int, ...], ignore_class: Any) -> tuple[Array, Array]:
    """Class numbers, one-hot rows or soft labels as (B, T, K), and which positions have a label."""
    classes = shape[-1]
    if same_but_for_ones(y.shape[1:], shape):
        dense = _finite(numbers(y)).reshape(len(y), -1, classes)
        sums = dense.sum(-1, keepdims=True)
        if dense.min() < 0 or not np.all((np.abs(sums - 1) < 1e-2) | (sums == 0)):
            raise ValueError(
                "Labels with one entry for each class must be probabilities that sum to 1; got "
                f"sums from {sums.min():g} to {sums.max():g}. If an example can have several "
                'classes, use `likelihood="bernoulli"`.'
            )
        return dense / np.where(sums > 0, sums, 1), sums > 0
    if not same_but_for_ones(y.shape[1:], shape[:-1]):
        raise _wrong_shape(
            y, shape, f"that shape, or class numbers of shape {_batched(shape[:-1])}"
        )
    index = numbers(y).reshape(len(y), -1, 1)
    labelled = ~is_ignored(index, ignore_class)
    index = _finite(blanked(index, labelled))
    wrong = labelled & ((index < 0) | (index >= classes) | (index != np.round(index)))
    if wrong.any():
        raise ValueError(
            f"The label {index[wrong][0]:g} is out of range: the model has {classes} classes, so "
            f"labels must be whole numbers from 0 to {classes - 1}. If it marks missing labels, "
            "give them a `sample_weight` of 0, or compile the model with "
            "`SparseCategoricalCrossentropy(ignore_class=...)`."
        )
    return (index == np.arange(classes)) & labelled, labelled


def _batched(shape: tuple[int, ...]) -> str:
    return str(("N", *shape)).replace("'", "")


def _wrong_shape(y: Array, shape: tuple[int, ...], wanted: str) -> ValueError:
    return ValueError(
        f"The labels have shape {_batched(y.shape[1:])}, and the model's output has shape "
        f"{_batched(shape)}. Pass labels of {wanted}."
    )


def check_binary(y: Array) -> None:
    if y.min() < 0 or y.max() > 1:
        raise ValueError(
            f"Labels are out of range: they run from {y.min():g} to {y.max():g}, and the "
            "Bernoulli likelihood needs 0, 1 or a probability between them."
        )


def check_counts(y: Array) -> None:
    if (wrong := (y < 0) | (y != np.round(y))).any():
        kind = "negative" if y[wrong][0] < 0 else "fractional"
        raise ValueError(
            f"The label {y[wrong][0]:g} is {kind}, and counts must be whole numbers from 0. Pass "
            "the counts unscaled, give missing ones a `sample_weight` of 0, or use "
            '`likelihood="gaussian"`.'
        )
