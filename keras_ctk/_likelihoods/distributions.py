"""Predictive distributions whose `log_prob` gives one number for each example, or refuses."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods import labels

tfd = tfp.distributions


class CategoricalPrediction(tfp.distributions.Categorical):
    """A `Categorical` that takes class numbers or one-hot labels, and has no mean."""

    ignore_class: Any = None

    def log_prob(self, value: Any, name: str = "log_prob", counted: Tensor = None) -> Tensor:
        log_probs = tf.nn.log_softmax(self.logits_parameter())
        shape, value = log_probs.shape, _tensor(value, log_probs.dtype)
        dense = value.shape.rank == shape.rank and shape.is_compatible_with(value.shape)
        if not dense:
            value = _align(value, log_probs[..., 0])
        if counted is not None:
            value = tf.where(counted[..., None] if dense else counted, value, 0)
        if tf.executing_eagerly():
            flat = value.numpy().reshape((-1, shape[-1]) if dense else -1)
            labels.class_probabilities(flat, (shape[-1],), self.ignore_class)
        if dense:
            return tf.reduce_sum(tf.math.multiply_no_nan(log_probs, value), -1)
        index = tf.cast(value, tf.int32)
        chosen = tf.one_hot(index, shape[-1], dtype=log_probs.dtype)
        terms = tf.reduce_sum(tf.math.multiply_no_nan(log_probs, chosen), -1)
        # A graph cannot always raise, and NaN is at least not mistaken for an answer.
        terms = tf.where(tf.reduce_any(chosen > 0, -1), terms, np.nan)
        return tf.where(_is_ignored(value, self.ignore_class), tf.zeros_like(terms), terms)

    def prob(self, value: Any, name: str = "prob") -> Tensor:
        return tf.exp(self.log_prob(value))

    def __getitem__(self, slices: Any) -> "CategoricalPrediction":
        part = super().__getitem__(slices)
        part.ignore_class = self.ignore_class
        return part

    def _unordered(self, *args: Any) -> NoReturn:
        raise NotImplementedError(
            "Class numbers are only names, so they have no mean, variance or CDF. Use "
            "`probs_parameter()`, `mode()` or `entropy()`."
        )

    _mean = _variance = _cdf = _unordered


class _PerExample(tfp.distributions.Independent):
    """Sums over an example's outputs, leaving out the positions that the model masks."""

    mask: Tensor = 1.0
    ignored: Any = None

    def log_prob(self, value: Any, name: str = "log_prob") -> Tensor:
        return self._over_labels(self.distribution.log_prob, value)

    def prob(self, value: Any, name: str = "prob") -> Tensor:
        return tf.exp(self.log_prob(value))

    def entropy(self, name: str = "entropy") -> Tensor:
        return self._sum(self.distribution.entropy())

    def _log_cdf(self, value: Tensor) -> Tensor:
        """TFP derives the CDF and the survival function from this."""
        return self._over_labels(self.distribution.log_cdf, value)

    def __getitem__(self, slices: Any) -> "_PerExample":
        part = type(self)(self.distribution[slices], self.reinterpreted_batch_ndims)
        part.mask = self.mask[slices] if tf.is_tensor(self.mask) else self.mask
        part.ignored = self.ignored
        return part

    def _over_labels(self, function: Callable[[Tensor], Tensor], value: Any) -> Tensor:
        value = _align(_tensor(value, self.dtype), self.distribution.mean())
        ignored = _is_ignored(value, self.ignored)
        if tf.is_tensor(self.mask) and self.mask.shape[-1] == 1 and self.event_shape.rank:
            ignored = tf.reduce_all(ignored, -1, keepdims=True)  # The last axis holds units.
        counted = ~ignored & tf.not_equal(self.mask, 0)
        value = tf.where(counted, value, 0)
        self._check(value)
        return self._sum(tf.where(counted, function(value), 0))

    def _check(self, value: Tensor) -> None:
        """Refuse labels that are out of range."""

    def _sum(self, terms: Tensor) -> Tensor:
        return tf.reduce_sum(terms * self.mask, list(range(-self.event_shape.rank, 0)))


class NormalPrediction(_PerExample):
    """An `Independent(Normal)`."""


class IndependentPrediction(_PerExample):
    """An `Independent` of any other distribution over one label."""


class CountPrediction(_PerExample):
    """An `Independent(NegativeBinomial)`."""

    def _check(self, value: Tensor) -> None:
        if tf.executing_eagerly():
            labels.check_counts(value.numpy())


class _OverOutputs:
    """Takes labels in the model's own shape too, although its events are flat."""

    def log_prob(self: Any, value: Any, name: str = "log_prob") -> Tensor:
        value, like = _tensor(value, self.dtype), self.mean()
        whole = value.shape[1:].num_elements() == like.shape[1]
        if value.shape.rank > 2 and whole and value.shape[:1].is_compatible_with(like.shape[:1]):
            value = tf.reshape(value, tf.shape(like))
        return super().log_prob(_align(value, like))  # type: ignore[misc]

    def prob(self, value: Any, name: str = "prob") -> Tensor:
        return tf.exp(self.log_prob(value))


class MultivariateNormalPrediction(_OverOutputs, tfp.distributions.MultivariateNormalTriL):
    """A `MultivariateNormalTriL`."""


class MultivariateStudentTPrediction(
    _OverOutputs, tfp.distributions.MultivariateStudentTLinearOperator
):
    """A `MultivariateStudentTLinearOperator`."""


class _OverClasses(_PerExample):
    def probs_parameter(self) -> Tensor:
        return self.distribution.probs_parameter()

    def logits_parameter(self) -> Tensor:
        return self.distribution.logits_parameter()


class BernoulliPrediction(_OverClasses):
    """An `Independent(Bernoulli)`."""

    def _check(self, value: Tensor) -> None:
        if tf.executing_eagerly():
            labels.check_binary(value.numpy())


class PositionsPrediction(_OverClasses):
    """An `Independent(Categorical)`, for a class at each token or pixel."""

    def log_prob(self, value: Any, name: str = "log_prob") -> Tensor:
        return self._sum(self.distribution.log_prob(value, counted=tf.not_equal(self.mask, 0)))

    def _log_cdf(self, value: Tensor) -> Tensor:
        return self.distribution.log_cdf(value)


def per_example(
    kind: type[_PerExample], inner: Any, mask: Tensor | None = None, ignored: Any = None
) -> Any:
    """`inner` with all axes but the first taken as one event."""
    distribution = kind(inner, inner.batch_shape.rank - 1)
    distribution.ignored = ignored
    if mask is not None:
        distribution.mask = mask
    return distribution


def _is_ignored(value: Tensor, ignored: Any) -> Tensor:
    found = tf.zeros_like(value, tf.bool)
    for each in np.ravel(() if ignored is None else ignored).tolist():
        found |= tf.math.is_nan(value) if math.isnan(each) else value == each
    return found


def _tensor(value: Any, dtype: tf.DType) -> Tensor:
    return tf.cast(value if tf.is_tensor(value) else np.asarray(value, np.float64), dtype)


def _align(value: Tensor, like: Tensor) -> Tensor:
    """Labels in the shape of `like`, or several samples of them."""
    rank = like.shape.rank
    if value.shape.rank >= rank and like.shape.is_compatible_with(value.shape[-rank:]):
        return value
    if value.shape.rank == 0 or labels.same_but_for_ones(value.shape, like.shape):
        return value if value.shape.rank == 0 else tf.reshape(value, tf.shape(like))
    raise ValueError(
        f"The labels have shape {value.shape}, and the distribution is over values of shape "
        f"{like.shape}. Pass one label for each example."
    )
