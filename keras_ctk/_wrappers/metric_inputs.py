"""What a metric is given, in one form for the wrappers and for plain classifiers."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.families.bernoulli import Bernoulli
from keras_ctk._likelihoods.families.categorical import Categorical
from keras_ctk._likelihoods.labels import same_but_for_ones
from keras_ctk._likelihoods.predictive import Prediction, Region
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network import internals
from keras_ctk._network.masks import unmarked_padding
from keras_ctk._network.running_step import padding_in_running_step


@dataclass(frozen=True)
class Needs:
    """What a wrapper must work out for its compiled metrics, as their `needs_…` attributes say.

    Attributes:
        float64: Whether a metric that is not ours computes in float64, and so gets such labels.
    """

    votes: bool = False
    kl: bool = False
    decisions: bool = False
    float64: bool = False

    @classmethod
    def of(cls, metrics: Any) -> "Needs":
        given = tf.nest.flatten(metrics)
        votes, kl, decisions = (
            any(getattr(m, f"needs_{f.name}", False) for m in given) for f in fields(cls)[:3]
        )
        others = [m for m in given if not type(m).__module__.startswith("keras_ctk.")]
        return cls(
            votes, kl, decisions, any(getattr(m, "dtype", None) == "float64" for m in others)
        )


class Attached(NamedTuple):
    """What a wrapper gives a metric for one head and batch, beyond the predicted mean.

    Attributes:
        scored: The prediction and the labels, without the sample weights.
        weight: The labels' weights with the sample weights, which Keras itself hands only to
            `weighted_metrics`.
        kl: The posterior's KL divergence, if it was computed.
        region: Maps `coverage`, `joint` and `by_class` to the intervals or sets, as (B, T, K).
        accepted: Maps `risk` and `delta` to whether each example is accepted.
    """

    scored: Scored
    weight: Tensor
    kl: float | None
    region: Callable[[float, bool, bool], Region]
    accepted: Callable[[float, float], Tensor]


def attach(y_pred: Tensor, extra: Attached) -> Tensor:
    """Keras's own metrics need a plain tensor, so a wrapper sends the rest along on it."""
    y_pred._ctk_attached = extra
    return y_pred


def attached(y_pred: Tensor) -> Attached | None:
    return getattr(y_pred, "_ctk_attached", None)


def read(
    y_true: Tensor,
    y_pred: Tensor,
    from_logits: bool,
    multi_label: bool,
    ignore_class: int | None,
    sample_weight: Tensor = None,
) -> Scored:
    """Returns what a wrapper attached, or else reads the output of a plain classifier."""
    if extra := attached(y_pred):
        return extra.scored
    cached = internals.logits_of(y_pred)
    output, y = (tf.cast(tensor, tf.float64) for tensor in (y_pred, y_true))
    by_weight = tuple(getattr(sample_weight, "shape", ()))[1:] not in ((), (1,))
    marked = by_weight or ignore_class is not None
    mask = _mask(y_pred, marked) if multi_label or output.shape.rank > 2 else None
    mask = internals.mask_of(y_pred) if mask is None else mask
    if multi_label and mask is not None and mask.shape.rank == output.shape.rank:
        output, y = output[..., None], tf.reshape(y, tf.shape(output))[..., None]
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
    if cached is not None and not from_logits:
        # Like Keras's losses, read the logits that the activation kept, which have no floor.
        cached = tf.reshape(tf.cast(cached, tf.float64), tf.shape(p))
        gap = tf.abs((tf.sigmoid(cached) if binary else tf.nn.softmax(cached)) - p)
        agrees = tf.reduce_all(gap < 0.01, -1, keepdims=True)
        logits = tf.where(agrees, cached if binary else tf.nn.log_softmax(cached), logits)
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
    return Scored(
        likelihood, Prediction(p, logits=logits, mask=tf.cast(present > 0, p.dtype)), y, present
    )


def _mask(y_pred: Tensor, marked: bool) -> Tensor | None:
    """Returns the mask that Keras may have dropped. `marked` is whether the user gave one too."""
    padding = padding_in_running_step(y_pred) if tf.is_tensor(y_pred) else None
    if padding and padding.mask is None and y_pred.shape.rank > 2 and not marked:
        remedy = "Keras hands sample weights only to `weighted_metrics`."
        raise unmarked_padding("the predictions", padding.lost_in, remedy)
    return padding and padding.mask


def _log(p: Tensor) -> Tensor:
    """Returns the logarithm, with the floor that Keras's cross-entropies use."""
    return tf.math.log(tf.maximum(p, 1e-7))


def _sums_to_one(p: Tensor) -> Tensor:
    return tf.abs(tf.reduce_sum(p, -1, keepdims=True) - 1) < 0.02
