"""What the likelihoods over K exclusive classes share: their labels and their predictions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.special
import scipy.stats
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods import labels
from keras_ctk._likelihoods.base import DRAWS, Calibration
from keras_ctk._likelihoods.classifier import Classifier, mixed_classes
from keras_ctk._likelihoods.distributions import (
    CategoricalPrediction,
    PositionsPrediction,
    per_example,
)
from keras_ctk._likelihoods.many_classes import MANY_CLASSES, Draws
from keras_ctk._likelihoods.mixture_distributions import log_mean
from keras_ctk._likelihoods.predictive import Prediction, Region
from keras_ctk._likelihoods.scores import hard, sums_before

_LEAST = 1e-33


class OverClasses(Classifier):
    """Predicts by averaging the softmax over fixed draws from the Gaussian over the outputs."""

    def why_unsuited(self, width: int, classes_last: bool) -> str | None:
        if width < 2:
            return 'it has a single unit. Use `likelihood="bernoulli"`'
        moved = "its softmax is not over the last axis. End the model with a `Permute` layer"
        return None if classes_last else moved

    def for_width(self, width: int) -> Self:
        return replace(self, many_classes=width > MANY_CLASSES)

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        return labels.class_probabilities(y, shape, self.ignore_class)

    def classes(self, targets: Array) -> Array:
        return targets.argmax(-1)[..., None]

    def _calibrated(self, mean: Tensor, calibration: Calibration) -> tuple[Tensor, Tensor]:
        """Returns the mean of the logits, and the factor that turns a change in f into theirs."""
        gain, dtype = 1 / self.temperature(calibration), mean.dtype
        centre = mean * tf.cast(gain, dtype) + tf.cast(calibration.bias, dtype)
        return centre, tf.cast(calibration.spread * gain, dtype)

    def _logits(self, mean: Tensor, root: Tensor, calibration: Calibration, draws: int) -> Tensor:
        """Returns draws of the logits as (K, B, T, draws), since K is summed fastest there."""
        if root.shape[-1] >= root.shape[-2]:  # A shift of all the logits changes no probability.
            root = narrow_root(root - tf.reduce_mean(root, -2, keepdims=True))
        centre, gain = self._calibrated(mean, calibration)
        root = tf.cast(root, mean.dtype) * gain
        points = np.vstack([np.ones(draws), even_draws(root.shape[-1], draws)])
        columns = tf.transpose(tf.concat([centre[..., None], root], -1), [2, 0, 1, 3])
        return tf.einsum("kbtr,rd->kbtd", columns, tf.constant(points, mean.dtype))

    def votes(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Tensor:
        if isinstance(root, Draws):
            (centre, gain), width = self._calibrated(mean, calibration), mean.shape[-1]
            return root.averaged(
                lambda f: tf.one_hot(tf.argmax(centre + gain * f, -1), width, dtype=f.dtype),
                tf.zeros_like(mean),
            )
        chosen = tf.argmax(self._logits(mean, root, calibration, DRAWS), 0)
        return tf.reduce_mean(tf.one_hot(chosen, mean.shape[-1], dtype=mean.dtype), -2)

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Prediction:
        if isinstance(root, Draws):
            return self._one_draw_at_a_time(mean, root, calibration)
        logits = self._logits(mean, root, calibration, self.draws)
        logits -= tf.stop_gradient(tf.reduce_max(logits, 0))
        weights = tf.exp(logits)
        sums = tf.reduce_sum(weights, 0)
        log_sums, each = tf.math.log(sums), weights * (1 / sums)
        bound = tf.reduce_mean(logits, -1) - tf.reduce_mean(log_sums, -1)
        log_probs = tf.transpose(_logarithm(tf.reduce_mean(each, -1), bound), [1, 2, 0])
        aleatoric = tf.reduce_mean(log_sums - tf.reduce_sum(each * logits, 0), -1, keepdims=True)
        return _prediction(log_probs, aleatoric)

    def _one_draw_at_a_time(
        self, mean: Tensor, root: Draws, calibration: Calibration
    ) -> Prediction:
        centre, gain = self._calibrated(mean, calibration)

        def terms(change: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            logits = centre + gain * change
            largest = tf.stop_gradient(tf.reduce_max(logits, -1, keepdims=True))
            logits -= largest
            weights = tf.exp(logits)
            sums = tf.reduce_sum(weights, -1, keepdims=True)
            probs, log_sums = weights / sums, tf.math.log(sums)
            entropy = log_sums - tf.reduce_sum(probs * logits, -1, keepdims=True)
            return probs, entropy, log_sums + largest

        zero = tf.zeros_like(mean[..., :1])
        probs, aleatoric, log_sums = root.averaged(terms, (tf.zeros_like(mean), zero, zero))
        return _prediction(_logarithm(probs, centre - log_sums), aleatoric)

    def mix(self, members: Sequence[Prediction]) -> Prediction:
        logs = log_mean([each.logits for each in members])
        return mixed_classes(members, tf.exp(logs), logs, -tf.exp(logs) * logs)

    def label_value(self, prediction: Prediction) -> Array:
        """Returns 1 minus the margin between the two likeliest classes."""
        return np.asarray(1 - np.diff(np.partition(prediction.mean, -2)[..., -2:]))

    def predictive_loss(self, prediction: Prediction, y: Tensor) -> Tensor:
        return -y * prediction.logits

    def nonconformity(self, prediction: Prediction, y: Array) -> Array:
        return -np.take_along_axis(np.asarray(prediction.logits), self.classes(y), -1)

    def class_nonconformity(self, prediction: Prediction, y: Array) -> Array:
        return np.where(self.classes(y) == np.arange(y.shape[-1]), -prediction.logits, np.nan)

    def likely_region(self, prediction: Prediction, coverage: Tensor, width: int) -> Region:
        p = tf.cast(prediction.mean, tf.float64)
        return {"set": sums_before(p, p) < coverage}

    def covers(self, region: Region, y: Tensor) -> Tensor:
        return tf.reduce_any(region["set"] & (hard(y, False) > 0), -1, keepdims=True)

    def log_error_chances(self, prediction: Prediction) -> Tensor:
        logs = prediction.logits
        return tf.where(hard(logs, False) > 0, tf.constant(-math.inf, logs.dtype), logs)

    def distribution(self, prediction: Prediction) -> Any:
        categorical = CategoricalPrediction(logits=prediction.logits)
        categorical.ignore_class = self.ignore_class
        if prediction.logits.shape.rank == 2:
            return categorical
        return per_example(PositionsPrediction, categorical, prediction.mask[..., 0])


def _logarithm(probs: Tensor, mean_logarithm: Tensor) -> Tensor:
    """Where the mean underflows, the mean of the logarithms is a lower bound that does not."""
    return tf.where(probs > _LEAST, tf.math.log(tf.maximum(probs, _LEAST)), mean_logarithm)


def _prediction(log_probs: Tensor, aleatoric: Tensor) -> Prediction:
    probs = tf.exp(log_probs)
    total = -tf.reduce_sum(probs * log_probs, -1, keepdims=True)
    return Prediction(probs, aleatoric, tf.nn.relu(total - aleatoric), logits=log_probs)


def narrow_root(root: Tensor) -> Tensor:
    """A root of the same covariance, (..., K, R), with no more than K columns."""
    units = root.shape[-2]
    if root.shape[-1] < units:
        return root
    root = tf.cast(root, tf.float64)
    covariance = tf.matmul(root, root, transpose_b=True)
    jitter = 1e-10 * tf.linalg.diag_part(covariance) + 1e-60
    return tf.linalg.cholesky(covariance + tf.linalg.diag(jitter))


@functools.cache
def even_draws(dimensions: int, count: int) -> Array:
    """Standard normal points, (dimensions, count), more evenly spread than random ones."""
    points = scipy.special.ndtri(scipy.stats.qmc.Sobol(dimensions, rng=0).random(count)).T
    points -= points.mean(1, keepdims=True)
    if 2 * dimensions <= count < DRAWS:  # So few are visibly correlated.
        return np.asarray(np.linalg.solve(np.linalg.cholesky(points @ points.T / count), points))
    return np.asarray(points / points.std(1, keepdims=True))
