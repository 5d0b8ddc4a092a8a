"""A small network from standardised features to a few numbers, and its training.

It is V·relu(W·ẑ + c) + b, where ẑ is z shrunk to a bounded norm. For a log-variance it adds
log(1 + ‖Az + a‖²). So far from the data the variance grows as the square of the features, as a
linear model's does, whatever the training has made of the first part.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor

_UNITS, _QUADRATIC_UNITS = 32, 8
_STEPS, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 800, 256, 0.01, 1.0
_HUBER = 1.5
_MAX_OWN_OUTPUTS = 128
"""More outputs than this differ only by their biases, in a log-variance."""


class Regressor(NamedTuple):
    """W, c, V, b, A and a. The last two have no columns unless it gives a log-variance."""

    hidden_kernel: Tensor
    hidden_bias: Tensor
    kernel: Tensor
    bias: Tensor
    quadratic_kernel: Tensor
    quadratic_bias: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        """Maps (n, D) to (n, K)."""
        shrinking = tf.math.rsqrt(1 + tf.reduce_mean(tf.square(z), 1, keepdims=True) / 4)
        hidden = tf.nn.relu(z @ self.hidden_kernel * shrinking + self.hidden_bias)
        found = hidden @ self.kernel + self.bias
        if self.quadratic_bias.shape[0] == 0:
            return found
        squares = tf.square(z @ self.quadratic_kernel + self.quadratic_bias)
        return found + tf.math.log(1 + tf.reduce_sum(squares, 1, keepdims=True))


def fit_regressor(
    z: Array, targets: Array, rng: np.random.Generator, is_log_variance: bool
) -> Regressor:
    """Minimises the Huber loss on rows of features (n, D) and targets (n, K)."""
    # Features are strongly correlated, and Adam converges sooner if that is partly undone.
    values, vectors = np.linalg.eigh(z.T.astype(float) @ z / len(z))
    whitening = ((vectors / (values.clip(0) + 0.1) ** 0.25) @ vectors.T).astype(np.float32)
    (count, width), outputs = z.shape, targets.shape[1]
    own_outputs = 1 if is_log_variance and outputs > _MAX_OWN_OUTPUTS else outputs
    quadratic, size = _QUADRATIC_UNITS * is_log_variance, 0.5 / math.sqrt(width)
    start = Regressor(
        rng.normal(0, size, (width, _UNITS)),
        rng.normal(0, 0.3, _UNITS),
        rng.normal(0, 0.01, (_UNITS, own_outputs)),
        targets.mean(0) - is_log_variance,
        rng.normal(0, size, (width, quadratic)),
        rng.normal(0, 0.1, quadratic),
    )
    rows = rng.integers(count, size=(_STEPS, _BATCH_SIZE))
    given = (start, whitening, z, targets)
    tensors = tf.nest.map_structure(lambda each: tf.constant(each, tf.float32), given)
    return _train(*tensors, tf.constant(rows))


@tf.function(reduce_retracing=True, autograph=False)
def _train(
    start: Regressor, whitening: Tensor, z: Tensor, targets: Tensor, rows: Tensor
) -> Regressor:
    """AdamW with a cosine schedule. A Keras optimizer would make variables, in the user's scope."""

    def step(n: Tensor, weights: Regressor, means: Regressor, squares: Regressor) -> Nest:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            errors = unwhitened(weights)(tf.gather(z, rows[n])) - tf.gather(targets, rows[n])
        clipped = tf.clip_by_value(errors, -_HUBER, _HUBER) / tf.cast(tf.size(errors), tf.float32)
        slopes = tape.gradient(errors, weights, clipped, unconnected_gradients="zero")
        done = tf.cast(n + 1, tf.float32)
        means = tf.nest.map_structure(lambda m, g: 0.9 * m + 0.1 * g, means, slopes)
        squares = tf.nest.map_structure(lambda v, g: 0.99 * v + 0.01 * g * g, squares, slopes)
        rate = _LEARNING_RATE * (1 + tf.cos(math.pi * done / _STEPS)) / 2
        size = rate * tf.sqrt(1 - 0.99**done) / (1 - 0.9**done)

        def moved(weight: Tensor, mean: Tensor, square: Tensor) -> Tensor:
            decayed = weight * (1 - rate * _WEIGHT_DECAY) if weight.shape.rank == 2 else weight
            return decayed - size * mean * tf.math.rsqrt(square + 1e-12)

        return n + 1, tf.nest.map_structure(moved, weights, means, squares), means, squares

    def unwhitened(weights: Regressor) -> Regressor:
        return weights._replace(
            hidden_kernel=whitening @ weights.hidden_kernel,
            quadratic_kernel=whitening @ weights.quadratic_kernel,
        )

    zeros = tf.nest.map_structure(tf.zeros_like, start)
    return unwhitened(tf.while_loop(lambda n, *_: n < _STEPS, step, (0, start, zeros, zeros))[1])
