"""Quantiles, intervals and scores of a predictive distribution, from its two tail probabilities.

A label is as unusual as minus the logarithm of its smaller tail, so an interval is skewed as the
distribution is. Everything here also works in a graph.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.regression import Regression

_LARGEST = 1e19
_MOST_HALVINGS = 48
_CELLS = 128
_NEGLIGIBLE_TAIL = 1e-3


class FromTails(Regression):
    def quantiles(self, parameters: dict[str, Tensor], levels: Array) -> Array:
        found = [self._lower(parameters, tf.constant(level)) for level in levels.ravel()]
        return np.reshape(found, (*levels.shape, *parameters["prediction"].shape))

    def nonconformity(self, parameters: dict[str, Tensor], y: Array) -> Array:
        y = tf.cast(y, tf.float64)
        smaller = tf.minimum(self.at_most(parameters, y), self.at_least(parameters, y))
        return np.asarray(-tf.math.log(smaller))

    def region(self, parameters: dict[str, Tensor], threshold: Tensor) -> dict[str, Tensor]:
        # The margin keeps a label whose own score is the threshold inside, whatever the rounding.
        tail = tf.exp(-tf.maximum(tf.cast(threshold, tf.float64), math.log(2)) - 1e-9)
        ends = {"lower": self._lower(parameters, tail), "upper": self._upper(parameters, tail)}
        return {name: tf.cast(end, parameters["prediction"].dtype) for name, end in ends.items()}

    def likely_region(
        self, parameters: dict[str, Tensor], coverage: Tensor, width: int
    ) -> dict[str, Tensor]:
        return self.region(parameters, -tf.math.log((1 - coverage) / 2))

    def crps(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        """By the midpoint rule on each side of y, which is exact for counts in a small range."""
        tail = tf.constant(_NEGLIGIBLE_TAIL, tf.float64)
        ends = self._lower(parameters, tail), self._upper(parameters, tail)
        start = tf.clip_by_value(y, *ends)
        total = tf.abs(y - start)
        for end, sign in zip(ends, (-1, 1), strict=True):
            width = tf.maximum(tf.abs(end - start) / _CELLS, float(self.whole))
            for cell in range(_CELLS):
                below = self.at_most(parameters, self._label(start + sign * (cell + 0.5) * width))
                total += width * tf.square(below - (sign > 0))
        return total

    def _lower(self, parameters: dict[str, Tensor], tail: Tensor) -> Tensor:
        """The least y with P(Y ≤ y) ≥ `tail`."""
        _, y = self._bisect(parameters, tail, lambda y: self.at_most(parameters, y) < tail)
        return tf.where(tail > 0, y, self.least)

    def _upper(self, parameters: dict[str, Tensor], tail: Tensor) -> Tensor:
        """The greatest y with P(Y ≥ y) ≥ `tail`."""
        y, _ = self._bisect(parameters, tail, lambda y: self.at_least(parameters, y) >= tail)
        return tf.where(tail > 0, y, math.inf)

    def _bisect(
        self, parameters: dict[str, Tensor], tail: Tensor, holds: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The last label for which it holds, and the first for which it does not.

        Chebyshev's inequality brackets them. Halving in arsinh suits labels of any size.
        """
        mean, stddev = (tf.cast(parameters[name], tf.float64) for name in ("prediction", "stddev"))
        reach = tf.minimum(2 * stddev / tf.sqrt(tf.minimum(tail, 1 - tail)), _LARGEST)
        reach += float(self.whole)

        def labels(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
            return self._label(mean + stride * tf.sinh(low)), self._label(
                mean + stride * tf.sinh(high)
            )

        def unsettled(low: Tensor, high: Tensor) -> Tensor:
            first, last = labels(low, high)
            return tf.reduce_any(last - first > float(self.whole))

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
        return tf.floor(y) if self.whole else y
