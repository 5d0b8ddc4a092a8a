"""The Poisson likelihood, for which H = μ."""

import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.counts import Counts


class Poisson(Counts):
    name = "poisson"
    losses = ("poisson",)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        return tf.exp(f) - y * f + tf.math.lgamma(y + 1)
