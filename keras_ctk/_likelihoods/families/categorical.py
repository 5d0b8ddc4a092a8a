"""The categorical likelihood: p = softmax(f)."""

import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.classes import OverClasses


class Categorical(OverClasses):
    """H = diag(p) − ppᵀ and B = diag(√p) − p√pᵀ, which is not symmetric. Neither is formed."""

    name = "categorical"
    has_noise = False
    losses = ("categoricalcrossentropy", "sparsecategoricalcrossentropy")

    def num_loss_terms(self, outputs: float, width: int) -> float:
        return outputs / width

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        return -y * tf.nn.log_softmax(f)

    def score(self, f: Tensor, y: Tensor) -> Tensor:
        return y - tf.nn.softmax(f)

    def root(self, f: Tensor, z: Tensor) -> Tensor:
        p = tf.nn.softmax(f)
        scaled = tf.sqrt(p) * z
        return scaled - p * tf.reduce_sum(scaled, -1, keepdims=True)

    def root_transposed(self, f: Tensor, v: Tensor) -> Tensor:
        p = tf.nn.softmax(f)
        return tf.sqrt(p) * (v - tf.reduce_sum(p * v, -1, keepdims=True))

    def diagonal(self, f: Tensor) -> Tensor:
        p = tf.nn.softmax(tf.cast(f, tf.float64))
        return tf.cast(p * (1 - p), f.dtype)
