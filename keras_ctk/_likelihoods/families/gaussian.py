"""The Gaussian likelihood: y = f + σε."""

import math
from typing import Any, ClassVar

import numpy as np
import scipy.special
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods import labels
from keras_ctk._likelihoods.base import Calibration, Likelihood
from keras_ctk._likelihoods.distributions import NormalPrediction, per_example, tfd


class SquaredLoss(Likelihood):
    """½‖y − f‖², for which H = B = I."""

    has_noise = True
    losses = ("meansquarederror",)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        return tf.square(y - f) / 2

    def log_normaliser(self, noise: float) -> float:
        return math.log(2 * math.pi * noise**2) / 2

    def score(self, f: Tensor, y: Tensor) -> Tensor:
        return y - f

    def root(self, f: Tensor, z: Tensor) -> Tensor:
        return z


class NormalPredictions(Likelihood):
    """What the likelihoods for regression share: their labels and their distribution."""

    classifies = False
    served: ClassVar = {"mean": "prediction", "stddev": "stddev"}

    def tuned_parameters(self, width: int) -> dict[str, bool]:
        return (
            dict.fromkeys(["noise", "spread"], width > 1) if self.has_noise else {"spread": False}
        )

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        return labels.like_output(y, shape, width, self.ignore_class)

    def predictive_loss(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        scale = parameters["stddev"]
        residual = (y - parameters["prediction"]) / scale
        return tf.square(residual) / 2 + tf.math.log(scale) + math.log(2 * math.pi) / 2

    def distribution(self, parameters: dict[str, Tensor]) -> Any:
        normal = tfd.Normal(parameters["prediction"], parameters["stddev"])
        return per_example(NormalPrediction, normal, parameters["mask"], self.ignore_class)

    def quantiles(self, parameters: dict[str, Tensor], levels: Array) -> Array:
        mean, stddev = (np.asarray(parameters[name]) for name in ("prediction", "stddev"))
        return mean + np.multiply.outer(scipy.special.ndtri(levels), stddev)

    def nonconformity(self, parameters: dict[str, Tensor], y: Array) -> Array:
        return np.asarray(np.abs(y - parameters["prediction"]) / parameters["stddev"])

    def region(self, parameters: dict[str, Tensor], threshold: Tensor) -> dict[str, Tensor]:
        mean, stddev = parameters["prediction"], parameters["stddev"]
        reach = tf.cast(threshold, stddev.dtype) * stddev
        return {"lower": mean - reach, "upper": mean + reach}

    def likely_region(
        self, parameters: dict[str, Tensor], coverage: Tensor, width: int
    ) -> dict[str, Tensor]:
        return self.region(parameters, tf.math.ndtri((1 + coverage) / 2))

    def covers(self, region: dict[str, Tensor], y: Tensor) -> Tensor:
        return (region["lower"] <= y) & (y <= region["upper"])

    def mutual_information(self, aleatoric: Array, epistemic: Array) -> Array:
        return np.log1p(epistemic / aleatoric) / 2


class Gaussian(SquaredLoss, NormalPredictions):
    name = "gaussian"

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> dict[str, Tensor]:
        return normal_parameters(mean, root, calibration.spread, calibration.noise**2)


def normal_parameters(
    mean: Tensor, root: Tensor, spread: Tensor, noise_variance: Tensor
) -> dict[str, Tensor]:
    epistemic = spread**2 * tf.reduce_sum(tf.square(tf.cast(root, tf.float64)), -1)
    aleatoric = tf.broadcast_to(noise_variance, tf.shape(epistemic))
    return {
        "prediction": mean,
        "stddev": tf.sqrt(aleatoric + epistemic),
        "aleatoric": aleatoric,
        "epistemic": epistemic,
    }
