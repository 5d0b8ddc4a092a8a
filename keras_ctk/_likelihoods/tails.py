"""Quantiles, intervals and scores of a predictive distribution, from its two tail probabilities.

A label is as unusual as minus the logarithm of its smaller tail, so an interval is skewed as the
distribution is. Everything here also works in a graph.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.predictive import Prediction, Region
from keras_ctk._likelihoods.regression import Quantities

_LARGEST = 1e19
_MOST_HALVINGS = 48
_CELLS = 128
_NEGLIGIBLE_TAIL = 1e-3


class FromTails(Quantities):
    def quantiles(self, prediction: Prediction, levels: Array) -> Array:
        found = [self._lower(prediction, tf.constant(level)) for level in levels.ravel()]
        return np.reshape(found, (*levels.shape, *prediction.mean.shape))

    # An interval always holds the median, and float64 has no tail probability under exp(−708).
    threshold_range = (math.log(2), 700.0)

    def one_sided_score(self, prediction: Prediction, y: Array, side: int) -> Array:
        tail = self.at_least if side > 0 else self.at_most
        return np.asarray(-tf.math.log(tail(prediction, tf.cast(y, tf.float64))))

    def limit(self, prediction: Prediction, threshold: Tensor, side: int) -> Tensor:
        # The margin keeps a label whose own score is the threshold inside, whatever the rounding.
        tail = tf.exp(-tf.cast(threshold, tf.float64) - 1e-9)
        return self._upper(prediction, tail) if side > 0 else self._lower(prediction, tail)

    def region(self, prediction: Prediction, threshold: Tensor) -> Region:
        threshold = tf.maximum(tf.cast(threshold, tf.float64), self.threshold_range[0])
        return super().region(prediction, threshold)

    def likely_region(self, prediction: Prediction, coverage: Tensor, width: int) -> Region:
        return self.region(prediction, -tf.math.log((1 - coverage) / 2))

    def crps(self, prediction: Prediction, y: Tensor) -> Tensor:
        """Uses the midpoint rule on each side of y, which is exact for counts in a small range."""
        tail = tf.constant(_NEGLIGIBLE_TAIL, tf.float64)
        ends = self._lower(prediction, tail), self._upper(prediction, tail)
        start = tf.clip_by_value(y, *ends)
        total = tf.abs(y - start)
        for end, sign in zip(ends, (-1, 1), strict=True):
            width = tf.maximum(tf.abs(end - start) / _CELLS, float(self.is_discrete))
            for cell in range(_CELLS):
                below = self.at_most(prediction, self._label(start + sign * (cell + 0.5) * width))
                total += width * tf.square(below - (sign > 0))
        return total

    def _lower(self, prediction: Prediction, tail: Tensor) -> Tensor:
        """Returns the least y with P(Y ≤ y) ≥ `tail`."""
        low, high = self._bisect(prediction, tail, lambda y: self.at_most(prediction, y) < tail)
        y = high if self.is_discrete else _outer_end(low, high)
        return tf.where(tail > 0, y, self.min_label)

    def _upper(self, prediction: Prediction, tail: Tensor) -> Tensor:
        """Returns the greatest y with P(Y ≥ y) ≥ `tail`."""
        low, high = self._bisect(prediction, tail, lambda y: self.at_least(prediction, y) >= tail)
        y = low if self.is_discrete else _outer_end(high, low)
        return tf.where(tail > 0, y, math.inf)

    def _bisect(
        self, prediction: Prediction, tail: Tensor, holds: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the last label for which `holds` is true, and the first for which it is not.

        Chebyshev's inequality brackets them. Halving in arsinh suits labels of any size.
        """
        mean, stddev = (tf.cast(each, tf.float64) for each in (prediction.mean, prediction.stddev))
        reach = tf.minimum(2 * stddev / tf.sqrt(tf.minimum(tail, 1 - tail)), _LARGEST)
        reach += float(self.is_discrete)

        def labels(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
            return self._label(mean + stride * tf.sinh(low)), self._label(
                mean + stride * tf.sinh(high)
            )

        def unsettled(low: Tensor, high: Tensor) -> Tensor:
            first, last = labels(low, high)
            return tf.reduce_any(last - first > float(self.is_discrete))

        def halve(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
            middle = (low + high) / 2
            below = tf.ensure_shape(holds(labels(middle, middle)[0]), low.shape)
            return tf.where(below, middle, low), tf.where(below, high, middle)

        stride = tf.minimum(stddev, 1.0) + 1e-30
        edge = tf.asinh(reach / stride)
        return labels(
            *tf.while_loop(unsettled, halve, (-edge, edge), maximum_iterations=_MOST_HALVINGS)
        )

    def _label(self, y: Tensor) -> Tensor:
        return tf.floor(y) if self.is_discrete else y


def _outer_end(outside: Tensor, inside: Tensor) -> Tensor:
    """Returns the end of an interval from its bracket, so that an atom in the bracket is inside."""
    return tf.where(outside * inside <= 0, tf.zeros_like(outside), outside)
