"""A small network from standardised features to a few numbers, and its training.

It is V·relu6(Wz + c) + b, which is bounded. For a log-variance it adds log(1 + ‖Az + a‖²). Far from
the data, the variance therefore grows as the square of the features, as a linear model's does,
whatever the training has made of the first part.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._data.traced import Traced

_QUADRATIC_UNITS = 8
_STEPS, _BATCH_SIZE, _LEARNING_RATE = 800, 256, 0.01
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
        found = tf.nn.relu6(z @ self.hidden_kernel + self.hidden_bias) @ self.kernel + self.bias
        if self.quadratic_bias.shape[0] == 0:
            return found
        squares = tf.square(z @ self.quadratic_kernel + self.quadratic_bias)
        return found + tf.math.log(1 + squares @ tf.ones([_QUADRATIC_UNITS, 1]))

    def after(self, matrix: Tensor) -> "Regressor":
        """Returns the regressor that first multiplies its input by this matrix."""
        return self._replace(
            hidden_kernel=matrix @ self.hidden_kernel,
            quadratic_kernel=matrix @ self.quadratic_kernel,
        )


def fit_regressor(
    z: Array,
    targets: Array,
    rng: np.random.Generator,
    is_log_variance: bool,
    is_noisy: bool = False,
    shares: Array | None = None,
) -> Regressor:
    """Minimises the Huber loss on features (n, D) and targets (n, K), with these shares of rows."""
    # Features are strongly correlated, and Adam converges sooner if that is partly undone.
    values, vectors = np.linalg.eigh(z.T.astype(float) @ z / len(z))
    whitening = ((vectors / (values.clip(0) + 0.1) ** 0.25) @ vectors.T).astype(np.float32)
    (count, width), outputs = z.shape, targets.shape[1]
    own_outputs = 1 if is_log_variance and outputs > _MAX_OWN_OUTPUTS else outputs
    # A variance from a few samples is noisy, and needs a smaller and more regularised network.
    units, decay = (32, 1.0) if is_noisy else (96, 0.1)
    quadratic, size = _QUADRATIC_UNITS * is_log_variance, 0.5 / math.sqrt(width)
    start = Regressor(
        rng.normal(0, size, (width, units)),
        rng.normal(0, 0.3, units),
        rng.normal(0, 0.01, (units, own_outputs)),
        targets.mean(0) - is_log_variance,
        rng.normal(0, size, (width, quadratic)),
        rng.normal(0, 0.1, quadratic),
    )
    rows = rng.choice(count, (_STEPS, _BATCH_SIZE), p=shares)
    given = (z @ whitening, targets, start, decay)
    tensors = tf.nest.map_structure(lambda each: tf.constant(each, tf.float32), given)
    return _TRAIN(*tensors, tf.constant(rows)).after(tf.constant(whitening))


def _train(z: Tensor, targets: Tensor, start: Regressor, decay: Tensor, rows: Tensor) -> Regressor:
    """AdamW with a cosine schedule. A Keras optimizer would make variables, in the user's scope."""

    def step(n: Tensor, weights: Regressor, means: Regressor, squares: Regressor) -> Nest:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            errors = weights(tf.gather(z, rows[n])) - tf.gather(targets, rows[n])
        clipped = tf.clip_by_value(errors, -_HUBER, _HUBER) / tf.cast(tf.size(errors), tf.float32)
        slopes = tape.gradient(errors, weights, clipped, unconnected_gradients="zero")
        done = tf.cast(n + 1, tf.float32)
        means = tf.nest.map_structure(lambda m, g: 0.9 * m + 0.1 * g, means, slopes)
        squares = tf.nest.map_structure(lambda v, g: 0.99 * v + 0.01 * g * g, squares, slopes)
        rate = _LEARNING_RATE * (1 + tf.cos(math.pi * done / _STEPS)) / 2
        size = rate * tf.sqrt(1 - 0.99**done) / (1 - 0.9**done)

        def moved(weight: Tensor, mean: Tensor, square: Tensor) -> Tensor:
            decayed = weight * (1 - rate * decay) if weight.shape.rank == 2 else weight
            return decayed - size * mean * tf.math.rsqrt(square + 1e-12)

        return n + 1, tf.nest.map_structure(moved, weights, means, squares), means, squares

    zeros = tf.nest.map_structure(tf.zeros_like, start)
    return tf.while_loop(lambda n, *_: n < _STEPS, step, (0, start, zeros, zeros))[1]


_TRAIN = Traced(_train, (1, 1), fixed_after=2)
