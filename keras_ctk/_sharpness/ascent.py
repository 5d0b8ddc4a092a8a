"""The step of a given length along which a loss rises fastest."""

from collections.abc import Sequence

import tensorflow as tf

from keras_ctk._base.types import Tensor

_AUTO_RADIUS = {"connectivity": 2.0, "weights": 0.05}
_LARGEST_CHANGE = 0.1
"""Of one weight, relative to its size. In a small model, a few weights take the whole step."""


def ascent_step(
    weights: Sequence[Tensor], gradients: Sequence[Tensor | None], radius: float | str, space: str
) -> list[Tensor]:
    """Returns ρ·θ²g/‖θg‖ in connectivity space, and ρ·g/‖g‖ in weight space.

    The norm is over all the weights together. A gradient of zero gives no step.
    """
    pairs = zip(weights, gradients, strict=True)
    slopes = [tf.zeros_like(w) if g is None else tf.convert_to_tensor(g) for w, g in pairs]
    if is_relative := space == "connectivity":
        slopes = list(map(tf.multiply, weights, slopes))
    norm = tf.sqrt(tf.add_n([tf.cast(tf.nn.l2_loss(each), tf.float64) for each in slopes]) * 2)
    factor = tf.math.divide_no_nan(
        tf.constant(_AUTO_RADIUS[space] if radius == "auto" else radius, tf.float64), norm
    )
    if is_relative and radius == "auto":
        largest = tf.reduce_max([tf.cast(tf.reduce_max(tf.abs(e)), tf.float64) for e in slopes])
        factor = tf.minimum(factor, _LARGEST_CHANGE / largest)
    steps = [tf.cast(factor, each.dtype) * each for each in slopes]
    return list(map(tf.multiply, weights, steps)) if is_relative else steps
