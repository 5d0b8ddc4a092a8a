"""What the likelihoods for quantities share: their labels, and intervals."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods import labels
from keras_ctk._likelihoods.base import Calibration, Likelihood
from keras_ctk._likelihoods.mixture_distributions import MixturePrediction
from keras_ctk._likelihoods.predictive import Prediction, Predictive, Region


class Quantities(Predictive):
    """Predictive distributions over numbers, which have a CDF and quantiles."""

    classifies = False
    threshold_range = (0.0, math.inf)

    @property
    def is_discrete(self) -> bool:
        """Whether the labels are whole numbers."""
        return False

    @property
    def min_label(self) -> float:
        """The lower end of the range of the labels."""
        return -math.inf

    @abc.abstractmethod
    def at_most(self, prediction: Prediction, y: Tensor) -> Tensor:
        """Returns P(Y ≤ y). Both y and the result are float64."""

    @abc.abstractmethod
    def at_least(self, prediction: Prediction, y: Tensor) -> Tensor:
        """Returns P(Y ≥ y)."""

    @abc.abstractmethod
    def quantiles(self, prediction: Prediction, levels: Array) -> Array:
        """Returns the predictive quantiles, with the axes of `levels` first."""

    @abc.abstractmethod
    def crps(self, prediction: Prediction, y: Tensor) -> Tensor:
        """Returns ∫(F(t) − [t ≥ y])² dt for the predictive distribution F of each label."""

    @abc.abstractmethod
    def one_sided_score(self, prediction: Prediction, y: Array, side: int) -> Array:
        """Returns how far the labels lie below (`side` −1) or above (+1) the prediction."""

    @abc.abstractmethod
    def limit(self, prediction: Prediction, threshold: Tensor, side: int) -> Tensor:
        """Returns the furthest label whose `one_sided_score` is at most `threshold`, in float64."""

    def region(self, prediction: Prediction, threshold: Tensor) -> Region:
        lower, upper = (self.limit(prediction, threshold, side) for side in (-1, 1))
        return {"lower": lower, "upper": upper}

    def served(self, prediction: Prediction) -> dict[str, Tensor]:
        return {"mean": prediction.mean, "stddev": prediction.stddev}

    def covers(self, region: Region, y: Tensor) -> Tensor:
        return (region["lower"] <= y) & (y <= region["upper"])

    def label_value(self, prediction: Prediction) -> Array:
        # Heavy tails may have no variance.
        noise = np.nan_to_num(prediction.aleatoric, posinf=1)
        return self.mutual_information(noise + 1e-30, prediction.epistemic)

    def mutual_information(self, aleatoric: Array, epistemic: Array) -> Array:
        return np.log1p(epistemic / aleatoric) / 2


class Regression(Quantities, Likelihood):
    """A likelihood whose labels are numbers."""

    def tuned_parameters(self, width: int) -> dict[str, bool]:
        scales = dict.fromkeys(["noise", "spread"], width > 1) if self.has_noise else {}
        return (scales or {"spread": False}) | ({"shape": False} if self.has_shape else {})

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        return labels.like_output(y, shape, width, self.ignore_class)

    def unfamiliarity(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Tensor:
        variance = tf.cast(tf.reduce_sum(tf.square(root), [-2, -1]), tf.float64)
        return tf.stack([variance, variance], -1)

    def mix(self, members: Sequence[Prediction]) -> Prediction:
        means, aleatoric, within = map(tf.stack, zip(*(each[:3] for each in members), strict=True))
        epistemic = tf.reduce_mean(within, 0) + tf.math.reduce_variance(means, 0)
        return from_variances(tf.reduce_mean(means, 0), tf.reduce_mean(aleatoric, 0), epistemic)

    def mixture_distribution(self, mixed: Prediction, members: list[Any]) -> Any:
        return MixturePrediction(members)


def from_variances(
    mean: Tensor, aleatoric: Tensor, epistemic: Tensor, extra: Any = ()
) -> Prediction:
    """Returns a regression's prediction, whose variance is the sum of the two parts."""
    aleatoric = tf.broadcast_to(aleatoric, tf.shape(epistemic))
    return Prediction(mean, aleatoric, epistemic, tf.sqrt(aleatoric + epistemic), extra=extra)


def output_variance(root: Tensor, spread: Tensor) -> Tensor:
    return spread**2 * tf.reduce_sum(tf.square(tf.cast(root, tf.float64)), -1)
