"""What a metric is given, in one form for the wrappers and for plain classifiers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.families.bernoulli import Bernoulli
from keras_ctk._likelihoods.families.categorical import Categorical
from keras_ctk._likelihoods.labels import same_but_for_ones
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network import internals


class ForBounds(NamedTuple):
    """What the bound metrics need beyond a `Scored`."""

    weight: Tensor
    """With the sample weights, which Keras hands only to `weighted_metrics`."""
    kl: float | None


class ForDecisions(NamedTuple):
    """One head's decisions for the batch, as its wrapper makes them."""

    region: Callable[[float, bool, bool], dict[str, Tensor]]
    """From `coverage`, `joint` and `by_class`, as (B, T, K)."""
    accepted: Callable[[float, float], Tensor]
    """From `risk` and `delta`."""


def attach(
    prediction: Tensor, scored: Scored, for_bounds: ForBounds, decisions: ForDecisions
) -> None:
    """Keras's own metrics need a plain tensor, so a wrapper sends the rest along on it."""
    prediction._ctk_scored, prediction._ctk_for_bounds = scored, for_bounds
    prediction._ctk_for_decisions = decisions


def for_bounds(prediction: Tensor) -> ForBounds | None:
    return getattr(prediction, "_ctk_for_bounds", None)


def for_decisions(prediction: Tensor) -> ForDecisions | None:
    return getattr(prediction, "_ctk_for_decisions", None)


def is_attached(prediction: Tensor) -> bool:
    return hasattr(prediction, "_ctk_scored")


def read(
    y_true: Tensor,
    y_pred: Tensor,
    from_logits: bool,
    multi_label: bool,
    ignore_class: int | None,
    sample_weight: Tensor = None,
) -> Scored:
    """What a wrapper attached, or else a plain classifier's output."""
    if is_attached(y_pred):
        return y_pred._ctk_scored
    mask = internals.mask_of(y_pred)
    output, y = (tf.cast(tensor, tf.float64) for tensor in (y_pred, y_true))
    output = output[:, None] if output.shape.rank == 1 else output
    count, width = tf.shape(output)[0], output.shape[-1]
    binary = multi_label or width == 1
    dense = y.shape[-1] == width and same_but_for_ones(y.shape[1:], output.shape[1:])
    if not dense and not (
        (width == 1 or not binary) and same_but_for_ones(y.shape[1:], output.shape[1:-1])
    ):
        raise ValueError(f"The labels have shape {y.shape}, and the predictions {output.shape}.")
    output = tf.reshape(output, [count, -1, width])
    y = tf.reshape(y, [count, -1, width if dense else 1])
    present = tf.ones_like(output[..., :1])
    if mask is not None:
        present = tf.reshape(tf.cast(mask, tf.float64), tf.shape(present))
    if sample_weight is not None:
        present *= tf.cast(
            tf.reshape(tf.cast(sample_weight, tf.float64), [count, -1, 1]) != 0, tf.float64
        )
    y = tf.where(present > 0, y, 0)
    if not (dense or binary):
        if ignore_class is not None:
            present *= tf.cast(y != ignore_class, tf.float64)
        y = tf.cast(y == tf.range(width, dtype=tf.float64), tf.float64)
    if binary:
        p = tf.sigmoid(output) if from_logits else output
        logits = output if from_logits else _log(p) - _log(1 - p)
        valid = (p >= 0) & (p <= 1) & (y >= 0) & (y <= 1)
    else:
        p = tf.nn.softmax(output) if from_logits else output
        logits = tf.nn.log_softmax(output) if from_logits else _log(p)
        valid = (p >= 0) & _sums_to_one(p) & _sums_to_one(y)
    valid = tf.reduce_all(valid | (present == 0))
    tf.debugging.Assert(
        valid,
        [
            "Expected class probabilities and labels in range. Set `from_logits`, `multi_label` or "
            "`ignore_class` on the metric. For regression, use it on a `ConnectivityLaplace`."
        ],
    )
    # XLA drops assertions, and NaN is at least not mistaken for an answer.
    present *= tf.where(valid, tf.constant(1.0, tf.float64), float("nan"))
    likelihood = Bernoulli() if binary else Categorical()
    return Scored(likelihood, {"prediction": p, "logits": logits}, y, present)


def _log(p: Tensor) -> Tensor:
    """With the floor that Keras's cross-entropies use."""
    return tf.math.log(tf.maximum(p, 1e-7))


def _sums_to_one(p: Tensor) -> Tensor:
    return tf.abs(tf.reduce_sum(p, -1, keepdims=True) - 1) < 0.02


def needed_by(metrics: Any) -> set[str]:
    """What a wrapper must work out for these metrics, as their `needs_…` attributes say."""
    given = tf.nest.flatten(metrics)
    return {n for n in ("votes", "kl") if any(getattr(m, f"needs_{n}", False) for m in given)}
