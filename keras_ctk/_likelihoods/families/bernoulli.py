"""The Bernoulli likelihood: p = sigmoid(f), for each unit alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods import labels
from keras_ctk._likelihoods.base import FEWEST_DRAWS, Calibration
from keras_ctk._likelihoods.classifier import Classifier, mixed_classes
from keras_ctk._likelihoods.distributions import BernoulliPrediction, per_example, tfd
from keras_ctk._likelihoods.mixture_distributions import log_mean
from keras_ctk._likelihoods.predictive import Prediction, Region
from keras_ctk._likelihoods.scores import sums_before

# The trapezoid rule, unlike Gauss-Hermite, still resolves the sigmoid under a wide Gaussian.
_FINE, _COARSE = np.linspace(-8, 8, 257), np.linspace(-5, 5, 33)


class Bernoulli(Classifier):
    """H = diag(p(1 − p))."""

    name = "bernoulli"
    has_noise = False
    binary = True
    losses = ("binarycrossentropy",)

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        if shape in ((), (1,)) and y.shape[1:] == (2,):
            y = labels.class_probabilities(y, (2,), None)[0][:, 0, 1]
        y, labelled = labels.like_output(y, shape, width, self.ignore_class)
        labels.check_binary(y)
        return y, labelled

    def classes(self, targets: Array) -> Array:
        return np.round(targets).astype(int) if targets.shape[-1] == 1 else super().classes(targets)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        return tf.nn.softplus(f) - y * f

    def score(self, f: Tensor, y: Tensor) -> Tensor:
        return y * tf.sigmoid(-f) - (1 - y) * tf.sigmoid(f)

    def root(self, f: Tensor, z: Tensor) -> Tensor:
        return tf.sqrt(tf.sigmoid(f) * tf.sigmoid(-f)) * z

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Prediction:
        fine = self.draws > FEWEST_DRAWS
        nodes, dtype = (_FINE, tf.float64) if fine else (_COARSE, mean.dtype)
        log_weights = tf.constant(scipy.special.log_softmax(-(nodes**2) / 2), dtype)
        variance = tf.reduce_sum(tf.square(tf.cast(root, tf.float64)), -1)
        deviation = calibration.spread * tf.sqrt(variance + 1e-60) / calibration.temperature
        centre = tf.cast(mean, tf.float64) / calibration.temperature + calibration.bias
        logits = tf.cast(centre, dtype)[..., None] + tf.cast(deviation, dtype)[..., None] * nodes
        yes, no = tf.math.log_sigmoid(logits), tf.math.log_sigmoid(-logits)
        log_yes, log_no = (tf.reduce_logsumexp(each + log_weights, -1) for each in (yes, no))
        aleatoric = tf.reduce_sum(_entropy(yes, no) * tf.exp(log_weights), -1)
        epistemic = tf.nn.relu(_entropy(log_yes, log_no) - aleatoric)
        aleatoric, epistemic = (
            tf.reduce_sum(each, -1, keepdims=True) for each in (aleatoric, epistemic)
        )
        return Prediction(tf.exp(log_yes), aleatoric, epistemic, logits=log_yes - log_no)

    def mix(self, members: Sequence[Prediction]) -> Prediction:
        yes, no = (
            log_mean([tf.math.log_sigmoid(sign * each.logits) for each in members])
            for sign in (1, -1)
        )
        return mixed_classes(members, tf.exp(yes), yes - no, _entropy(yes, no))

    def label_value(self, prediction: Prediction) -> Array:
        return np.asarray(1 - np.abs(2 * prediction.mean - 1))

    def votes(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Tensor:
        variance = tf.reduce_sum(tf.square(tf.cast(root, tf.float64)), -1)
        margin = tf.cast(mean, tf.float64) + calibration.temperature * calibration.bias
        return tf.math.erfc(-margin / calibration.spread * tf.math.rsqrt(2 * variance + 1e-60)) / 2

    def predictive_loss(self, prediction: Prediction, y: Tensor) -> Tensor:
        return self.loss(prediction.logits, y)

    def nonconformity(self, prediction: Prediction, y: Array) -> Array:
        """A set is of the labels that may be present, and must hold all that are."""
        return np.where(y > 0.5, -prediction.logits, -np.inf).max(-1, keepdims=True)

    def class_nonconformity(self, prediction: Prediction, y: Array) -> Array:
        return np.where(y > 0.5, -prediction.logits, np.nan)

    def likely_region(self, prediction: Prediction, coverage: Tensor, width: int) -> Region:
        """Leave out the least likely labels, while all of those are absent often enough."""
        logits = tf.cast(prediction.logits, tf.float64)
        absent = tf.math.log_sigmoid(-logits)
        left_out = absent + sums_before(absent, -logits) if width > 1 else absent
        return {"set": left_out < tf.math.log(coverage)}

    def covers(self, region: Region, y: Tensor) -> Tensor:
        return tf.reduce_all(region["set"] | (y <= 0.5), -1, keepdims=True)

    def log_error_chances(self, prediction: Prediction) -> Tensor:
        return tf.math.log_sigmoid(-tf.abs(prediction.logits))

    def distribution(self, prediction: Prediction) -> Any:
        bernoulli = tfd.Bernoulli(logits=prediction.logits, dtype=prediction.logits.dtype)
        return per_example(BernoulliPrediction, bernoulli, prediction.mask, self.ignore_class)


def _entropy(log_yes: Tensor, log_no: Tensor) -> Tensor:
    return -tf.exp(log_yes) * log_yes - tf.exp(log_no) * log_no
