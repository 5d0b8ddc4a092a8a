"""The tails of a beta distribution by quadrature, in a form that is accurate in float32."""

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Tensor

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)


def beta_tail(a: Tensor, b: Tensor, log_ratio: Tensor, upper: bool) -> Tensor:
    """Returns P(log(A/a) − log(B/b) ≤ `log_ratio`), or with `upper` its complement.

    A and B are gamma variables of the shapes a and b, so A/(A + B) has a beta distribution. Unlike
    the usual argument, the ratio keeps its precision when b is so large that B/b is nearly 1.
    """
    # The density below needs a ≤ b, and swapping the two mirrors the distribution.
    is_swapped = a > b
    a, b, cut = tf.minimum(a, b), tf.maximum(a, b), tf.where(is_swapped, -log_ratio, log_ratio)
    a, b, cut = (each[..., None] for each in (a, b, cut))
    deviation = tf.sqrt(1 / a + 1 / b)
    stride, log_odds = tf.minimum(deviation, 1), tf.math.log(a / b)
    first, last = (tf.asinh((7 * deviation + 20 / each) / stride) for each in (a, b))
    middle = tf.maximum(tf.minimum(tf.asinh(cut / stride), last), -first)

    def mass(start: Tensor, end: Tensor) -> Tensor:
        t = start + (end - start) * tf.constant((_NODES + 1) / 2, cut.dtype)
        d = stride * tf.sinh(t)
        near = tf.math.log1p(a / (a + b) * tf.math.expm1(tf.clip_by_value(d, -1, 1)))
        far = tf.nn.softplus(d + log_odds) - tf.nn.softplus(log_odds)
        density = tf.exp(a * d - (a + b) * tf.where(tf.abs(d) < 1, near, far))
        return tf.reduce_sum((end - start) * density * (tf.exp(t) + tf.exp(-t)) * _WEIGHTS, -1)

    below, above = mass(-first, middle), mass(middle, last)
    return tf.where(~is_swapped if upper else is_swapped, above, below) / (below + above)
