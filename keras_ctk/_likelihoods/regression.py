"""What the likelihoods for quantities share: their labels, and intervals."""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods import labels
from keras_ctk._likelihoods.base import Likelihood


class Regression(Likelihood):
    classifies = False
    served: ClassVar = {"mean": "prediction", "stddev": "stddev"}

    @property
    def whole(self) -> bool:
        """Whether the labels are whole numbers."""
        return False

    @property
    def least(self) -> float:
        """No label is smaller."""
        return -math.inf

    @abc.abstractmethod
    def at_most(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        """P(Y ≤ y), in float64 as y is."""

    @abc.abstractmethod
    def at_least(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        """P(Y ≥ y)."""

    def tuned_parameters(self, width: int) -> dict[str, bool]:
        scales = dict.fromkeys(["noise", "spread"], width > 1) if self.has_noise else {}
        return (scales or {"spread": False}) | ({"shape": False} if self.has_shape else {})

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        return labels.like_output(y, shape, width, self.ignore_class)

    def covers(self, region: dict[str, Tensor], y: Tensor) -> Tensor:
        return (region["lower"] <= y) & (y <= region["upper"])

    def mix(self, members: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        means, aleatoric, within = (
            tf.stack([each[name] for each in members])
            for name in ("prediction", "aleatoric", "epistemic")
        )
        aleatoric = tf.reduce_mean(aleatoric, 0)
        epistemic = tf.reduce_mean(within, 0) + tf.math.reduce_variance(means, 0)
        return {
            "prediction": tf.reduce_mean(means, 0),
            "stddev": tf.sqrt(aleatoric + epistemic),
            "aleatoric": aleatoric,
            "epistemic": epistemic,
        }

    def label_value(self, parameters: dict[str, Array]) -> Array:
        # Heavy tails may have no variance.
        noise = np.nan_to_num(parameters["aleatoric"], posinf=1)
        return self.mutual_information(noise + 1e-30, parameters["epistemic"])

    def mutual_information(self, aleatoric: Array, epistemic: Array) -> Array:
        return np.log1p(epistemic / aleatoric) / 2


def output_variance(root: Tensor, spread: Tensor) -> Tensor:
    return spread**2 * tf.reduce_sum(tf.square(tf.cast(root, tf.float64)), -1)
