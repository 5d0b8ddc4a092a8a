"""Examples whose numbers are far larger than the rest's. They can carry most of a sum."""

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._data.batch import Batch

_FAR = 25.0
"""In mean square, beside a typical example."""
_MOST_FEATURES = 256


class OutlierScore:
    """How many times a typical example's mean square each has; 0 unless that is far more.

    An array with few features is also judged by each feature against its own spread.
    """

    def __init__(self, typical: Batch) -> None:
        leaves = _floats(typical)
        self._sizes = [np.quantile(_mean_squares(leaf), 0.75) for leaf in leaves]
        self._features = [
            np.quantile(leaf, [0.5, 0.1, 0.9], 0) if leaf.shape[1] <= _MOST_FEATURES else None
            for leaf in leaves
        ]

    def __call__(self, batch: Batch) -> Array:
        scores = np.zeros(batch.size)
        for leaf, size, features in zip(_floats(batch), self._sizes, self._features, strict=True):
            scores = np.fmax(scores, _mean_squares(leaf) / (size or np.inf))
            if features is not None and features.shape[1:] == leaf.shape[1:]:
                centre, low, high = features
                spread = np.where(high > low, high - low, np.inf)
                scores = np.fmax(scores, np.max(np.square((leaf - centre) / spread), 1))
        return np.where(np.isfinite(scores) & (scores > _FAR), scores, 0)


def _floats(batch: Batch) -> list[Array]:
    leaves = tf.nest.flatten([batch.x, batch.y])
    return [leaf.reshape(len(leaf), -1) for leaf in leaves if leaf.dtype.kind == "f"]


def _mean_squares(leaf: Array) -> Array:
    return np.einsum("ij,ij->i", leaf, leaf) / max(leaf.shape[1], 1)
