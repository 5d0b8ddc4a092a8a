"""Student's t likelihood: y = f + σε, where ε has ν degrees of freedom.

Its curvature is its Fisher information, (ν + 1)/((ν + 3)σ²). A prediction is a t distribution
with the scale √(σ² + Var f), so that the error of f has the same heavy tails as the noise.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import Calibration, NoiseFit
from keras_ctk._likelihoods.distributions import (
    IndependentPrediction,
    MultivariateStudentTPrediction,
    per_example,
    tfd,
)
from keras_ctk._likelihoods.families.gaussian import SquaredLoss
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.regression import output_variance
from keras_ctk._likelihoods.symmetric import Symmetric

_LOG_SHAPES = -5.0, 3.0
_ROUNDS = 12


class _Parameters(NamedTuple):
    scale: Tensor
    squared_noise: Tensor
    df: Tensor


class StudentT(SquaredLoss, Symmetric):
    name = "student_t"
    additive = has_shape = True
    exact_loss = False
    losses: ClassVar = ()

    def scale(self, prediction: Prediction) -> Tensor:
        return prediction.extra.scale

    def squared_noise(self, prediction: Prediction) -> Tensor:
        return prediction.extra.squared_noise

    def served(self, prediction: Prediction) -> dict[str, Tensor]:
        own = {"scale": prediction.extra.scale, "degrees_of_freedom": prediction.extra.df}
        return super().served(prediction) | own

    def reported_shape(self, shape: Any) -> Any:
        """ν runs from 1, where the mean ceases to exist, to 201, which is as good as normal."""
        return 1 + 1 / (shape + 0.005)

    def noise_fit(self, f: Array, y: Array, weight: Array, noise: float) -> NoiseFit:
        """Maximum likelihood: a search over ν, with the EM algorithm for σ."""
        squares, share = (y - f) ** 2, weight / weight.sum()
        least = 1e-12 * squares.mean() + 1e-60
        variances = np.where(math.isnan(noise), share @ squares + least, noise**2)

        def loss(log_shape: float) -> float:
            df = self.reported_shape(math.exp(log_shape))
            for _ in range(_ROUNDS * math.isnan(noise)):
                trust = 1 / (df + squares / variances)
                variances[:] = share @ (trust * squares) / (share @ trust) + least
            tails = (df + 1) * share @ np.log1p(squares / variances / df)
            return float(
                np.mean(tails + np.log(df * variances)) / 2 + scipy.special.betaln(df / 2, 0.5)
            )

        found = scipy.optimize.minimize_scalar(loss, bounds=_LOG_SHAPES, options={"xatol": 1e-4})
        df = self.reported_shape(shape := math.exp(found.x))
        return NoiseFit(self, variances, shape, (df + 1) / (df + 3))

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Prediction:
        epistemic = output_variance(root, calibration.spread)
        df, ones = self.reported_shape(calibration.shape), tf.ones_like(epistemic)
        squared_scale = calibration.noise**2 + epistemic
        variance = squared_scale * tf.stop_gradient(df / tf.nn.relu(df - 2))
        extra = _Parameters(tf.sqrt(squared_scale), calibration.noise**2 * ones, df * ones)
        return Prediction(mean, variance - epistemic, epistemic, tf.sqrt(variance), extra=extra)

    def standard_quantile(self, prediction: Prediction, level: Tensor) -> Tensor:
        return tfd.StudentT(tf.cast(tf.reduce_max(prediction.extra.df), tf.float64), 0, 1).quantile(
            level
        )

    def standard_cdf(self, prediction: Prediction, z: Tensor) -> Tensor:
        df = tf.cast(prediction.extra.df, z.dtype) + tf.zeros_like(z)
        tail = tf.math.betainc(df / 2, 0.5 + 0 * df, df / (df + z**2)) / 2
        return tf.where(z < 0, tail, 1 - tail)

    def predictive_loss(self, prediction: Prediction, y: Tensor) -> Tensor:
        scale, _, df = prediction.cast(tf.float64).extra
        z = tf.cast(y - prediction.mean, tf.float64) / scale
        return tf.math.log(scale) - _log_density(z, df)

    def crps(self, prediction: Prediction, y: Tensor) -> Tensor:
        df, z = prediction.extra.df, (y - prediction.mean) / prediction.extra.scale
        inside = tf.math.betainc(0.5 + 0 * df, df / 2, z**2 / (df + z**2))
        error = tf.abs(z) * inside + 2 * tf.exp(_log_density(z, df)) * (df + z**2) / (df - 1)
        half_gap = 2 * df**0.5 / (df - 1) * tf.exp(_log_beta(df - 0.5) - 2 * _log_beta(df / 2))
        return prediction.extra.scale * (error - half_gap)

    def distribution(self, prediction: Prediction) -> Any:
        each = tfd.StudentT(prediction.extra.df, prediction.mean, prediction.extra.scale)
        return per_example(IndependentPrediction, each, prediction.mask, self.ignore_class)

    def multivariate_distribution(self, prediction: Prediction, correlation: Array) -> Any:
        mean, root = self.location_and_root(prediction, correlation)
        scale = tf.linalg.LinearOperatorLowerTriangular(root, is_positive_definite=True)
        return MultivariateStudentTPrediction(tf.reduce_max(prediction.extra.df), mean, scale)


def _log_beta(a: Tensor) -> Tensor:
    """log B(a, ½)."""
    return tf.math.lgamma(a) + math.lgamma(0.5) - tf.math.lgamma(a + 0.5)


def _log_density(z: Tensor, df: Tensor) -> Tensor:
    return -(df + 1) / 2 * tf.math.log1p(z**2 / df) - tf.math.log(df) / 2 - _log_beta(df / 2)
