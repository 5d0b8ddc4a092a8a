"""Asking a loss what it is, by its gradient at made-up outputs.

It is a likelihood's if, at each position, its gradient is a multiple of that likelihood's. Where
its gradient is exactly zero whatever the output, it masks the label.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.labels import numbers

_TOLERANCE = 1e-3
_MOST_MASKED_VALUES = 8


class OwnLoss:
    """A loss of the user's, on an output with this final activation and `width` units."""

    def __init__(self, loss: Any, activation: str | None, width: int) -> None:
        wrap = not isinstance(loss, keras.losses.Loss)
        self._loss = _Wrapped(loss) if wrap else loss
        self._activation, self._width = activation, width

    def matches(self, likelihood: Likelihood, y: Array, shape: tuple[int, ...]) -> bool:
        """`shape` is that of one example's output."""
        try:
            masked = self.masked_values([(y, shape)])
            likelihood = replace(likelihood, ignore_class=masked)
        except UnknownMask:
            pass
        try:
            targets, labelled = likelihood.targets(y, shape, self._width)
        except ValueError:
            return False
        ratios = []
        for f in _outputs((len(y), *shape), None if likelihood.classifies else targets):
            got = np.where(labelled, self.gradient(y, f, likelihood.reads_logits), 0)
            wanted = -np.asarray(likelihood.score(f.reshape(targets.shape), targets))
            along = np.sum(got * wanted, -1, keepdims=True) / _squares(wanted)
            # Units may have weights of their own, except where they share a softmax.
            exclusive = likelihood.classifies and not likelihood.binary
            if not np.isfinite(got).all() or (exclusive and _exceeds(got - along * wanted, got)):
                return False
            ratios.append(along if exclusive else got / wanted)
        first, second = ratios
        # A factor that all share, as under a square root, may depend on the outputs.
        common = np.median(second[first != 0] / first[first != 0]) if first.any() else 0
        agree = np.abs(second - common * first) <= 10 * _TOLERANCE * np.abs(second)
        return bool(common > 0 and first.min() >= 0 and agree.all())

    def is_softmax(self, y: Array, shape: tuple[int, ...]) -> bool:
        """Whether it stays the same when a number is added to all the units."""
        got = self.gradient(y, next(_outputs((len(y), *shape))), False)
        return bool(got.any()) and not _exceeds(got.sum(-1, keepdims=True), got)

    def decides_at_zero(self, shape: tuple[int, ...]) -> bool:
        """Whether an output of 0 is as good for one binary label as for the other."""
        zero = tf.zeros((1, *shape))
        no, yes = (float(tf.reduce_sum(self._loss(zero + label, zero))) for label in (0, 1))
        return math.isclose(no, yes, rel_tol=_TOLERANCE)

    def masked_values(self, batches: Iterable[tuple[Array, tuple[int, ...]]]) -> Any:
        """The labels that it skips, as an `ignore_class`. It refuses a mask of any other kind."""
        masked = kept = np.zeros(0)
        for y, shape in batches:
            gradients = [self.gradient(y, f, True) for f in _outputs((len(y), *shape))]
            labels = numbers(y).reshape(*gradients[0].shape[:2], -1)
            # A batch with nothing but masked labels often gives 0/0.
            flat = np.all([(each == 0) | np.isnan(each) for each in gradients], 0)
            masked = np.union1d(masked, labels[flat.all(-1)])
            uniform = (labels == labels[..., :1]).all(-1) & ~flat.all(-1)
            kept = np.union1d(kept, labels[uniform & (labels[..., 0] % 1 == 0)])[-(2**17) :]
            partly = labels.shape == flat.shape and np.any(flat.any(-1) & ~flat.all(-1))
            if len(masked) > _MOST_MASKED_VALUES or np.isin(kept, masked).any() or partly:
                raise UnknownMask
        return tuple(masked.tolist()) or None

    def gradient(self, y: Array, f: Array, activate: bool) -> Array:
        """In f, as (B, T, K). With `activate`, f is what goes into the activation."""
        given = tf.constant(f, tf.float32)
        try:
            with tf.GradientTape() as tape:
                tape.watch(given)
                activation = keras.activations.get(self._activation if activate else None)
                value = self._loss(y, activation(given))
            gradient = tape.gradient(value, given, unconnected_gradients="zero")
        except Exception as error:  # The user's code can raise anything.
            raise CannotAsk(f"{error!s:.200}") from error
        return np.asarray(tf.convert_to_tensor(gradient), float).reshape(len(f), -1, self._width)


class CannotAsk(ValueError):
    """The loss cannot be called on these labels and made-up outputs."""


class UnknownMask(ValueError):
    """The loss skips labels by something other than a whole position's value."""


class _Wrapped(keras.losses.Loss):
    """A function, given what `compile` gives it: floats, with a last axis of 1 added or dropped."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(name="own_loss", dtype="float32")
        self._function = function

    def call(self, y: Tensor, f: Tensor) -> Tensor:
        if y.ndim == f.ndim + 1 and y.shape[-1] == 1:
            y, f = (y, f[:, None]) if f.ndim == 1 else (y[..., 0], f)
        elif f.ndim == y.ndim + 1 and f.shape[-1] == 1:
            y, f = (y[:, None], f) if y.ndim == 1 else (y, f[..., 0])
        return self._function(y, f)


def _outputs(shape: tuple[int, ...], around: Array | None = None) -> Iterator[Array]:
    """Two sets with opposite signs. For regression the second is far out, where Huber bends."""
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], shape)
    for scale in (1, -2) if around is None else (0.2, -50):
        offsets = scale * signs * rng.uniform(0.3, 1.5, shape)
        if around is not None:
            offsets = around.reshape(shape) + offsets * max(1, 1e-3 * np.abs(around).max())
        yield offsets.astype(np.float32).astype(np.float64)


def _squares(vectors: Array) -> Array:
    return np.sum(vectors**2, -1, keepdims=True)


def _exceeds(errors: Array, sizes: Array) -> bool:
    return not np.all(_squares(errors) <= _TOLERANCE**2 * _squares(sizes))
