"""The negative binomial likelihood, for overdispersed counts: H = μ/(1 + aμ)."""

import math
from dataclasses import replace

import numpy as np
import scipy.optimize
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import NoiseFit
from keras_ctk._likelihoods.counts import LEAST_DISPERSION, Counts, count_loss

_MOST_DISPERSION = 1e3
_LEAST_EXCESS = 1e-3
"""Of a typical count's variance over a Poisson's. Tuning could not get away from less."""


class NegativeBinomial(Counts):
    name = "negative_binomial"
    has_shape = True

    def reported_shape(self, shape: float) -> float:
        return 1 / shape

    def noise_fit(self, f: Array, y: Array, weight: Array, noise: float) -> NoiseFit:
        rate = np.exp(f)
        least = np.clip(_LEAST_EXCESS / rate.mean(), LEAST_DISPERSION, 1)
        found = scipy.optimize.minimize_scalar(
            lambda log: np.sum(weight @ count_loss(rate, np.exp([log]), y).numpy()),
            bounds=np.log([least, _MOST_DISPERSION]),
        )
        dispersion = math.exp(found.x)
        return NoiseFit(replace(self, dispersion=dispersion), np.ones(1), dispersion)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        return count_loss(tf.exp(f), tf.constant(self.dispersion + LEAST_DISPERSION, f.dtype), y)
