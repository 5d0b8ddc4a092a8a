"""What the likelihoods for counts share. f is the logarithm of the model's output, the rate μ.

A count has the variance μ + aμ², where the dispersion a is 0 for the Poisson distribution. A
prediction takes the rate to be gamma-distributed, with the mean μ and the variance μ²·Var f. For a
Poisson count it is then negative binomial, and otherwise it is the one of the same two moments.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods import labels
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._likelihoods.distributions import CountPrediction, per_example, tfd
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.regression import Regression, from_variances, output_variance
from keras_ctk._likelihoods.tails import FromTails
from keras_ctk._linalg.beta import beta_tail

LEAST_DISPERSION = 1e-8
_IN_FLOAT32 = contextvars.ContextVar("in_float32", default=False)


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Traces the tails by a slower formula, for a graph that is going to run in float32."""
    token = _IN_FLOAT32.set(True)
    try:
        yield
    finally:
        _IN_FLOAT32.reset(token)


class _Parameters(NamedTuple):
    dispersion: Tensor


@dataclass(frozen=True)
class Counts(FromTails, Regression):
    """`dispersion` is the one in the curvature. Predictions take the calibration's shape."""

    has_noise = False
    is_discrete, min_label = True, 0.0
    domain = (
        "For counts the output is the rate, which must be positive: end the model with an "
        '"exponential" or "softplus" activation.'
    )

    coordinates: Callable[[Tensor], Tensor] = tf.math.log
    dispersion: float = 0.0

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"dispersion": self.dispersion}

    def for_outputs(self, name: str, outputs: Array, width: int) -> Self:
        if outputs.min() <= 0:
            raise ValueError(f"The output {name!r} is as low as {outputs.min():g}. {self.domain}")
        return self

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        counts, labelled = super().targets(y, shape, width)
        labels.check_counts(counts)
        return counts, labelled

    def score(self, f: Tensor, y: Tensor) -> Tensor:
        return (y - tf.exp(f)) / (1 + self.dispersion * tf.exp(f))

    def root(self, f: Tensor, z: Tensor) -> Tensor:
        return z * tf.math.rsqrt(tf.exp(-f) + self.dispersion)

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Prediction:
        rate, relative = (
            tf.exp(tf.cast(mean, tf.float64)),
            output_variance(root, calibration.spread),
        )
        own = calibration.shape * (1 + relative)
        extra = _Parameters(own + relative + LEAST_DISPERSION)
        return from_variances(rate, rate + own * rate**2, relative * rate**2, extra)

    def predictive_loss(self, prediction: Prediction, y: Tensor) -> Tensor:
        return count_loss(*_rate_and_dispersion(prediction), tf.cast(y, tf.float64))

    def distribution(self, prediction: Prediction) -> Any:
        """In float64, without which one that is nearly Poisson has no precision left."""
        rate, dispersion = _rate_and_dispersion(prediction)
        each = tfd.NegativeBinomial(1 / dispersion, logits=tf.math.log(rate * dispersion))
        mask = tf.cast(prediction.mask, tf.float64)
        return per_example(CountPrediction, each, mask, self.ignore_class)

    def at_most(self, prediction: Prediction, y: Tensor) -> Tensor:
        rate, dispersion = _rate_and_dispersion(prediction)
        count = tf.maximum(y, 0) + 1
        if _IN_FLOAT32.get():
            below = beta_tail(count, 1 / dispersion, tf.math.log(rate / count), upper=True)
        else:
            below = tf.math.betainc(1 / dispersion, count, 1 / (1 + rate * dispersion))
        return tf.where(y < 0, tf.zeros_like(y), below)

    def at_least(self, prediction: Prediction, y: Tensor) -> Tensor:
        rate, dispersion = _rate_and_dispersion(prediction)
        odds, count = rate * dispersion, tf.maximum(y, 1)
        if _IN_FLOAT32.get():
            above = beta_tail(count, 1 / dispersion, tf.math.log(rate / count), upper=False)
        else:
            above = tf.math.betainc(count, 1 / dispersion, odds / (1 + odds))
        return tf.where(y < 1, tf.ones_like(y), above)


def count_loss(rate: Tensor, dispersion: Tensor, y: Tensor) -> Tensor:
    """Minus the logarithm of a negative binomial probability. It needs float64."""
    total, odds = 1 / dispersion, rate * dispersion
    ways = tf.math.lgamma(y + total) - tf.math.lgamma(total) - tf.math.lgamma(y + 1)
    return (y + total) * tf.math.log1p(odds) - y * tf.math.log(odds) - ways


def _rate_and_dispersion(prediction: Prediction) -> tuple[Tensor, Tensor]:
    return tf.cast(prediction.mean, tf.float64), tf.cast(prediction.extra.dispersion, tf.float64)
