"""Predictions that are a symmetric standard distribution, moved and scaled."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.distributions import (
    MultivariateNormalPrediction,
    NormalPrediction,
    per_example,
    tfd,
)
from keras_ctk._likelihoods.predictive import Prediction, Region
from keras_ctk._likelihoods.regression import Regression


class Symmetric(Regression):
    """The standard distribution is the normal, unless a subclass says otherwise.

    These likelihoods also have a multivariate form, over all the outputs of an example.
    """

    def scale(self, prediction: Prediction) -> Tensor:
        return prediction.stddev

    def squared_noise(self, prediction: Prediction) -> Tensor:
        """Returns the part of the squared scale that comes from the noise."""
        return prediction.aleatoric

    def standard_quantile(self, prediction: Prediction, level: Tensor) -> Tensor:
        return tf.math.ndtri(level)

    def standard_cdf(self, prediction: Prediction, z: Tensor) -> Tensor:
        return tf.math.erfc(-z / math.sqrt(2)) / 2

    def at_most(self, prediction: Prediction, y: Tensor) -> Tensor:
        return self.standard_cdf(prediction, self._z(prediction, y))

    def at_least(self, prediction: Prediction, y: Tensor) -> Tensor:
        return self.standard_cdf(prediction, -self._z(prediction, y))

    def _z(self, prediction: Prediction, y: Tensor) -> Tensor:
        mean, scale = (tf.cast(t, y.dtype) for t in (prediction.mean, self.scale(prediction)))
        return (y - mean) / scale

    def predictive_loss(self, prediction: Prediction, y: Tensor) -> Tensor:
        scale = prediction.stddev
        residual = (y - prediction.mean) / scale
        return tf.square(residual) / 2 + tf.math.log(scale) + math.log(2 * math.pi) / 2

    def crps(self, prediction: Prediction, y: Tensor) -> Tensor:
        z = (y - prediction.mean) / prediction.stddev
        density = tf.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
        standard = z * tf.math.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi)
        return prediction.stddev * standard

    def distribution(self, prediction: Prediction) -> Any:
        normal = tfd.Normal(prediction.mean, prediction.stddev)
        return per_example(NormalPrediction, normal, prediction.mask, self.ignore_class)

    def standardised(self, f: Array, y: Array) -> Array:
        """Returns the residuals, each divided by any scale that f gives it."""
        return y - f

    def multivariate_distribution(self, prediction: Prediction, correlation: Array) -> Any:
        """Returns the distribution over each example's M outputs, given the noise's correlation."""
        return MultivariateNormalPrediction(*self.location_and_root(prediction, correlation))

    def location_and_root(
        self, prediction: Prediction, correlation: Array
    ) -> tuple[Tensor, Tensor]:
        """Returns the mean as (B, M), and the Cholesky factor of the covariance with the noise."""
        mean, size = prediction.mean, len(correlation)
        noise = tf.reshape(tf.cast(self.squared_noise(prediction), tf.float64), [-1, size]) ** 0.5
        covariance = tf.reshape(prediction.covariance, [-1, size, size])
        root = tf.linalg.cholesky(covariance + noise[:, :, None] * correlation * noise[:, None])
        return tf.reshape(mean, [-1, size]), tf.cast(root, mean.dtype)

    def quantiles(self, prediction: Prediction, levels: Array) -> Array:
        mean, scale = np.asarray(prediction.mean), np.asarray(self.scale(prediction))
        standard = self.standard_quantile(prediction, tf.constant(levels))
        return mean + np.multiply.outer(np.asarray(standard), scale)

    def one_sided_score(self, prediction: Prediction, y: Array, side: int) -> Array:
        return np.asarray(side * self._z(prediction, tf.cast(y, tf.float64)))

    def limit(self, prediction: Prediction, threshold: Tensor, side: int) -> Tensor:
        mean, scale = (tf.cast(t, tf.float64) for t in (prediction.mean, self.scale(prediction)))
        return mean + side * threshold * scale

    def likely_region(self, prediction: Prediction, coverage: Tensor, width: int) -> Region:
        return self.region(prediction, self.standard_quantile(prediction, (1 + coverage) / 2))
