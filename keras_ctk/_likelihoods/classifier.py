"""What the likelihoods of all classifiers share, for exclusive classes and for binary labels."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import DRAWS, FEWEST_DRAWS, Calibration, Likelihood
from keras_ctk._likelihoods.mixture_distributions import of_classes
from keras_ctk._likelihoods.predictive import Prediction, Region


class Classifier(Likelihood):
    classifies = True

    @property
    def num_draws(self) -> int:
        return self.draws

    def sized_for(self, outputs: int, multiplications: float) -> Self:
        affordable = int(max(3 * DRAWS, multiplications / 64) / outputs) or 1
        return replace(
            self, draws=min(max(1 << (affordable.bit_length() - 1), FEWEST_DRAWS), DRAWS)
        )

    def for_one_pass(self, outputs: int, multiplications: float, root_width: int) -> Self:
        # One draw of one logit takes as long as about a hundred of the network's multiplications.
        affordable = int(max(127, multiplications / 400) / outputs) or 1
        fewest = 1 << max(3, (3 * root_width).bit_length())
        return replace(self, draws=min(max(1 << (affordable.bit_length() - 1), fewest), DRAWS))

    def tuned_parameters(self, width: int) -> dict[str, bool]:
        scales = {"temperature": False, "spread": False}
        return scales if self.many_classes else scales | {"bias": True}

    def temperature(self, calibration: Calibration) -> Tensor:
        """Returns what the outputs are divided by to give the logits."""
        return calibration.temperature

    def served(self, prediction: Prediction) -> dict[str, Tensor]:
        return {"probabilities": prediction.mean}

    def unfamiliarity(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Tensor:
        if not self.binary:  # A shift of all the logits means nothing.
            root -= tf.reduce_mean(root, -2, keepdims=True)
        variance = tf.reduce_sum(tf.square(root), [-2, -1])[..., None]
        found = self.predictive(mean, root, calibration)
        parts = found.aleatoric + found.epistemic, variance
        return tf.concat([tf.cast(each, tf.float64) for each in parts], -1)

    def region(self, prediction: Prediction, threshold: Tensor) -> Region:
        return {"set": -tf.cast(prediction.logits, tf.float64) <= threshold}

    def mixture_distribution(self, mixed: Prediction, members: list[Any]) -> Any:
        return of_classes(self.distribution(mixed), members)

    def mutual_information(self, aleatoric: Array, epistemic: Array) -> Array:
        return epistemic

    @abc.abstractmethod
    def votes(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Tensor:
        """Returns the chance that one draw of f gives each answer, as (B, T, K)."""

    @abc.abstractmethod
    def nonconformity(self, prediction: Prediction, y: Array) -> Array:
        """Returns the least threshold whose `region` holds the labels, as (B, T, 1)."""

    @abc.abstractmethod
    def class_nonconformity(self, prediction: Prediction, y: Array) -> Array:
        """Returns (B, T, K): the nonconformity of each true class, and NaN for the others."""

    @abc.abstractmethod
    def log_error_chances(self, prediction: Prediction) -> Tensor:
        """Returns the logarithms of the probabilities of all answers but the likeliest."""


def mixed_classes(
    members: Sequence[Prediction], probabilities: Tensor, logits: Tensor, entropy_terms: Tensor
) -> Prediction:
    """Completes a mixture's prediction. `entropy_terms` add up to its entropy."""
    aleatoric, votes = tf.nest.map_structure(
        lambda *each: tf.reduce_mean(each, 0), *((m.aleatoric, m.votes) for m in members)
    )
    if len(entropy_terms.shape) > len(aleatoric.shape):
        entropy_terms = tf.reduce_sum(entropy_terms, -1)
    epistemic = tf.nn.relu(entropy_terms - aleatoric)
    return Prediction(probabilities, aleatoric, epistemic, logits=logits, votes=votes)
