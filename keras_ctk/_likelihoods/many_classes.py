"""Outputs with so many classes, such as a vocabulary, that a root of their covariance is too large.

The posterior's samples are then taken through the network one at a time, and only sums are kept.
Tuning reads a few hundred classes of each position, with weights that stand for the others.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor

MANY_CLASSES = 2048
"""An output with more classes is handled in this way."""
LIKELIEST, _SAMPLED = 128, 128
_LEAST_WEIGHT = 1e-30


@dataclass(frozen=True)
class Draws:
    """Stands for the root whose column i is `draw(i)` over the square root of `count`.

    Attributes:
        draw: Inside a trace, maps a sample's number to the change in the outputs, as (B, T, K).
    """

    count: int
    draw: Callable[[Tensor], Tensor]

    def averaged(self, function: Callable[[Tensor], Nest], zeros: Nest) -> Nest:
        """Returns the mean of a function over the draws and their negatives."""

        def add(number: Tensor, sums: Nest) -> tuple[Tensor, Nest]:
            change = self.draw(number)
            parts = sums, function(change), function(-change)
            return number + 1, tf.nest.map_structure(lambda s, a, b: s + a + b, *parts)

        _, sums = tf.while_loop(
            lambda number, _: number < self.count,
            add,
            (0, zeros),
            parallel_iterations=1,
            maximum_iterations=self.count,
        )
        return tf.nest.map_structure(lambda each: each / (2 * self.count), sums)


def as_root(root: Tensor | Draws, mean: Tensor, classes: Tensor | None = None) -> Tensor:
    """Returns the root as (B, T, K, R), or only its rows for `classes`, which are (B, T, M)."""

    def rows(tensor: Tensor) -> Tensor:
        return tensor if classes is None else tf.gather(tensor, classes, batch_dims=2)

    if not isinstance(root, Draws):
        return rows(root)
    columns = tf.map_fn(
        lambda number: rows(root.draw(number)),
        tf.range(root.count),
        fn_output_signature=mean.dtype,
        parallel_iterations=1,
    )
    found = tf.transpose(columns, [1, 2, 3, 0]) / root.count**0.5
    return tf.ensure_shape(found, [*rows(mean).shape, root.count])


def sampled_classes(logits: Tensor, likeliest: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns some classes for each position, and weights by which they stand for all the classes.

    The classes are the `likeliest`, a systematic sample of the others, and last the label's. The
    sample's probabilities suit any temperature from 1 upwards, and the weights are their inverses.
    """
    last = likeliest[..., -1:]
    least = tf.gather(logits, last, batch_dims=2)
    # Of equal logits, `tf.math.top_k` takes those with the lower numbers.
    is_other = (logits < least) | ((logits == least) & (tf.range(logits.shape[-1]) > last))
    others = tf.where(is_other, logits, logits.dtype.min)
    chances = tf.nn.softmax(others) + tf.nn.softmax(others / 2)
    chances += tf.nn.softmax(tf.where(is_other, tf.zeros_like(logits), logits.dtype.min))
    ends = tf.cumsum(chances, -1)
    marks = (tf.range(_SAMPLED, dtype=logits.dtype) + 0.5) / _SAMPLED * ends[..., -1:]
    drawn = tf.searchsorted(ends, marks, side="right")
    inverse = ends[..., -1:] / (_SAMPLED * tf.gather(chances, drawn, batch_dims=2))
    classes = tf.concat([likeliest, drawn], -1)
    weights = tf.concat([tf.ones_like(likeliest, logits.dtype), inverse], -1)
    weights = tf.where(classes == labels, tf.cast(_LEAST_WEIGHT, weights.dtype), weights)
    weights = tf.concat([weights, tf.ones_like(labels, weights.dtype)], -1)
    return tf.concat([classes, labels], -1), weights
