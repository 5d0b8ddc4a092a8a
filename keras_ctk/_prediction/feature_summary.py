"""Aggregates of the last hidden features of some examples, and distances from them.

A hidden layer that is wider than its input can be inverted, so one example's features are that
example. Everything here is therefore an average over at least `CLUSTER_SIZE` distinct examples.
"""

import functools
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor

CLUSTER_SIZE = 10
_OUTLIERS = 3
"""So many of a feature's largest values have no part in its scale."""
_FOLDS, _MAX_EXAMPLES, _RIDGE = 10, 2048, 0.01
_MIN_EXAMPLES = 15
"""With these, each fold leaves the `CLUSTER_SIZE + _OUTLIERS` examples that a scale needs."""


@dataclass(frozen=True, eq=False)
class FeatureSummary:
    """For D features. All but `scale` are of the features over it, which undoes any rescaling.

    Attributes:
        scale: (D,): the size at which each feature is clipped.
        mean: (D,).
        covariance: (D, D).
        centres: (C, D): the mean direction of each cluster.
        neighbour: Which centre an angle is measured to: 1 for the nearest.
    """

    scale: Array
    mean: Array
    covariance: Array
    centres: Array
    neighbour: int = 1

    @classmethod
    def of(cls, features: Array) -> "FeatureSummary":
        """Summarises the (n, D) features of distinct examples."""
        large = -np.sort(-np.abs(features), 0)[_OUTLIERS : _OUTLIERS + CLUSTER_SIZE].astype(float)
        # The covariances of a unit that is active for one example are that example's features.
        common = large[-1] > 0
        scale = large.mean(0) * common + 1e-30
        scaled = _scaled(features, scale).numpy() * common
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(scaled.T)))
        # The whole covariance of a few examples would show the subspace that they lie in.
        if rest := max(len(values) - len(features) // CLUSTER_SIZE, 0):
            values[:rest] = values[:rest].mean()
        covariance = ((vectors * values) @ vectors.T).astype(np.float32)
        return cls(scale, scaled.mean(0), covariance, _cluster_centres(scaled))

    @classmethod
    def of_format_2(cls, scaled: Array, scale: Array) -> "FeatureSummary":
        """That format kept the examples themselves. Each is read as a centre of its own."""
        scaled = scaled.astype(float)
        centred = scaled - scaled.mean(0)
        return cls(scale, scaled.mean(0), centred.T @ centred, scaled, min(3, len(scaled) - 1))

    @functools.cached_property
    def _whitening(self) -> Array:
        values, vectors = np.linalg.eigh(self.covariance.astype(float))
        return np.asarray(vectors / np.sqrt(values.clip(0) + _RIDGE * values.mean() + 1e-6))

    @functools.cached_property
    def _directions(self) -> Array:
        return np.asarray(keras.utils.normalize(self.centres.astype(float)))

    def distances(self, features: Tensor) -> Tensor:
        """Returns (B, 2): the squared Mahalanobis distance, and 1 − the cosine to a centre."""
        scaled = _scaled(features, self.scale)
        squares = tf.reduce_sum(tf.square((scaled - self.mean) @ self._whitening), -1)
        cosines = tf.matmul(tf.math.l2_normalize(scaled, -1), self._directions, transpose_b=True)
        nearest = tf.math.top_k(cosines, self.neighbour).values[:, -1]
        return tf.stack([squares, tf.maximum(1 - nearest, 1e-6)], -1)


def summarise(features: Array) -> tuple[FeatureSummary, Array]:
    """Summarises distinct examples, which are in random order.

    Returns:
        The summary, and each example's distances from a summary that it had no part in. With too
        few examples for an aggregate, the summary gives every input the same distances.
    """
    if len(features) < _MIN_EXAMPLES:
        zeros = np.zeros(features.shape[1])
        summary = FeatureSummary(zeros + np.inf, zeros, np.diag(zeros), zeros[None])
        return summary, summary.distances(features).numpy()
    used = features[:_MAX_EXAMPLES]
    summary, folds = FeatureSummary.of(used), np.arange(len(used)) % _FOLDS
    distances = summary.distances(features).numpy()
    for fold in range(_FOLDS):
        rows = np.flatnonzero(folds == fold)
        distances[rows] = FeatureSummary.of(used[folds != fold]).distances(used[rows])
    return summary, distances


def _cluster_centres(scaled: Array) -> Array:
    """Starting from the least typical, joins each example to the nearest ones that are still free.

    Each example is in exactly one cluster, so no difference between means can single one out.
    """
    directions = np.asarray(keras.utils.normalize(scaled))
    free, centres = np.ones(len(scaled), bool), []
    for row in np.argsort(directions @ directions.mean(0), kind="stable"):
        if free[row]:
            size = CLUSTER_SIZE if free.sum() >= 2 * CLUSTER_SIZE else free.sum()
            apart = np.where(free, -(directions @ directions[row]), np.inf)
            members = np.argpartition(apart, size - 1)[:size]
            free[members] = False
            centres.append(directions[members].mean(0))
    return np.array(centres, np.float32)


def _scaled(features: Tensor, scale: Array) -> Tensor:
    """Clips to [−1, 1], and rounds so that an input gives the same result in any batch."""
    return tf.round(tf.clip_by_value(tf.cast(features, tf.float64) / scale, -1, 1) * 2048) / 2048
