"""The Gaussian likelihood: y = f + σε."""

import math
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import Calibration, Likelihood, NoiseFit
from keras_ctk._likelihoods.distributions import (
    MultivariateNormalPrediction,
    NormalPrediction,
    per_example,
    tfd,
)
from keras_ctk._likelihoods.regression import Regression, output_variance


class SquaredLoss(Likelihood):
    """½‖y − f‖², for which H = B = I."""

    has_noise = True
    losses: ClassVar[tuple[str, ...]] = ("meansquarederror",)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        return tf.square(y - f) / 2

    def log_normaliser(self, noise: float) -> float:
        return math.log(2 * math.pi * noise**2) / 2

    def score(self, f: Tensor, y: Tensor) -> Tensor:
        return y - f

    def root(self, f: Tensor, z: Tensor) -> Tensor:
        return z


class Symmetric(Regression):
    """Predictions that are a standard distribution, moved and scaled: by default the normal."""

    multivariate = True
    scales: ClassVar[tuple[str, str]] = "stddev", "aleatoric"
    """The parameters that hold its scale, and the square of the noise's part in that."""

    def standard_quantile(self, parameters: dict[str, Tensor], level: Tensor) -> Tensor:
        return tf.math.ndtri(level)

    def standard_cdf(self, parameters: dict[str, Tensor], z: Tensor) -> Tensor:
        return tf.math.erfc(-z / math.sqrt(2)) / 2

    def at_most(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        return self.standard_cdf(parameters, self._z(parameters, y))

    def at_least(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        return self.standard_cdf(parameters, -self._z(parameters, y))

    def _z(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        mean, scale = (tf.cast(parameters[n], y.dtype) for n in ("prediction", self.scales[0]))
        return (y - mean) / scale

    def predictive_loss(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        scale = parameters["stddev"]
        residual = (y - parameters["prediction"]) / scale
        return tf.square(residual) / 2 + tf.math.log(scale) + math.log(2 * math.pi) / 2

    def crps(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        z = (y - parameters["prediction"]) / parameters["stddev"]
        density = tf.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
        standard = z * tf.math.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi)
        return parameters["stddev"] * standard

    def distribution(self, parameters: dict[str, Tensor]) -> Any:
        normal = tfd.Normal(parameters["prediction"], parameters["stddev"])
        return per_example(NormalPrediction, normal, parameters["mask"], self.ignore_class)

    def standardised(self, f: Array, y: Array) -> Array:
        return y - f

    def multivariate_distribution(self, parameters: dict[str, Tensor], correlation: Array) -> Any:
        return MultivariateNormalPrediction(*self.location_and_root(parameters, correlation))

    def location_and_root(
        self, parameters: dict[str, Tensor], correlation: Array
    ) -> tuple[Tensor, Tensor]:
        """(B, M), and the Cholesky factor of the outputs' covariance plus the noise's."""
        mean, size = parameters["prediction"], len(correlation)
        noise = tf.reshape(tf.cast(parameters[self.scales[1]], tf.float64), [-1, size]) ** 0.5
        covariance = tf.reshape(parameters["covariance"], [-1, size, size])
        root = tf.linalg.cholesky(covariance + noise[:, :, None] * correlation * noise[:, None])
        return tf.reshape(mean, [-1, size]), tf.cast(root, mean.dtype)

    def quantiles(self, parameters: dict[str, Tensor], levels: Array) -> Array:
        mean, scale = (np.asarray(parameters[name]) for name in ("prediction", self.scales[0]))
        standard = self.standard_quantile(parameters, tf.constant(levels))
        return mean + np.multiply.outer(np.asarray(standard), scale)

    def nonconformity(self, parameters: dict[str, Tensor], y: Array) -> Array:
        return np.asarray(np.abs(y - parameters["prediction"]) / parameters[self.scales[0]])

    def region(self, parameters: dict[str, Tensor], threshold: Tensor) -> dict[str, Tensor]:
        mean, scale = parameters["prediction"], parameters[self.scales[0]]
        reach = tf.cast(threshold, scale.dtype) * scale
        return {"lower": mean - reach, "upper": mean + reach}

    def likely_region(
        self, parameters: dict[str, Tensor], coverage: Tensor, width: int
    ) -> dict[str, Tensor]:
        return self.region(parameters, self.standard_quantile(parameters, (1 + coverage) / 2))


class Gaussian(SquaredLoss, Symmetric):
    name = "gaussian"
    additive = True

    def noise_fit(self, f: Array, y: Array, weight: Array, noise: float) -> NoiseFit:
        return NoiseFit(self, np.average((y - f) ** 2, 0, weight))

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> dict[str, Tensor]:
        return normal_parameters(mean, root, calibration.spread, calibration.noise**2)


def normal_parameters(
    mean: Tensor, root: Tensor, spread: Tensor, noise_variance: Tensor
) -> dict[str, Tensor]:
    epistemic = output_variance(root, spread)
    aleatoric = tf.broadcast_to(noise_variance, tf.shape(epistemic))
    return {
        "prediction": mean,
        "stddev": tf.sqrt(aleatoric + epistemic),
        "aleatoric": aleatoric,
        "epistemic": epistemic,
    }
