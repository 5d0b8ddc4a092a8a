"""How far an input's features are from those of the data, for the head of a regression.

A regression's variance can grow by ten orders of magnitude just outside the data, along directions
in which the data's features hardly vary. A small network does not find those directions by itself.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor

_MAX_DIRECTIONS = 64
_RIDGE = 1e-6
"""On standardised features. Under it, float32 rounding would count as distance."""
_DAMPING = (0.0, 1e-4, 1e-2)
"""Each gives one distance. The larger it is, the less the narrowest directions count."""


class Distance(NamedTuple):
    """Gives a few Mahalanobis distances, as their centred logarithms.

    Attributes:
        pooling: (directions, distances): the weight of each direction in each distance.
        slope: How fast the log-variance grows with the first of the results.
    """

    kernel: Tensor
    bias: Tensor
    pooling: Tensor
    centre: Tensor
    slope: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        """Maps (n, D) to (n, distances)."""
        return tf.math.log(1 + tf.square(z @ self.kernel + self.bias) @ self.pooling) - self.centre


def fit_distance(z: Array, is_far: Array, log_variance: Array) -> Distance:
    """Takes the directions in which all rows vary most, relative to the rows near the data."""
    near = z[~is_far].astype(float)
    mean, count = near.mean(0), min(z.shape[1], _MAX_DIRECTIONS)
    overall, own = ((rows - mean).T @ (rows - mean) / len(rows) for rows in (z, near))
    ratios, vectors = scipy.linalg.eigh(overall, own + _RIDGE * np.eye(len(own)))
    kernel, pooling = vectors[:, -count:], 1 / (1 + np.outer(ratios[-count:], _DAMPING)) / count
    logs = np.log1p(((z - mean) @ kernel) ** 2 @ pooling)
    first = logs[:, 0] - logs[:, 0].mean()
    slope = np.clip(first @ log_variance.mean(1) / (first @ first + 1e-12), 0, None)
    parts = kernel, -mean @ kernel, pooling, logs.mean(0), slope
    return Distance(*(tf.constant(part, tf.float32) for part in parts))
