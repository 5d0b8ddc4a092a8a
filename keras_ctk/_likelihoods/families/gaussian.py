"""The Gaussian likelihood: y = f + σε."""

import math
from typing import ClassVar

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import Calibration, Likelihood, NoiseFit
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.regression import from_variances, output_variance
from keras_ctk._likelihoods.symmetric import Symmetric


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


class Gaussian(SquaredLoss, Symmetric):
    name = "gaussian"
    additive = True

    def noise_fit(self, f: Array, y: Array, weight: Array, noise: float) -> NoiseFit:
        return NoiseFit(self, np.average((y - f) ** 2, 0, weight))

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Prediction:
        return from_variances(mean, calibration.noise**2, output_variance(root, calibration.spread))
