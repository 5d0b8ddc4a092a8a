"""What the likelihoods for quantities share: their labels, and intervals."""

from typing import ClassVar

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods import labels
from keras_ctk._likelihoods.base import Likelihood


class Regression(Likelihood):
    classifies = False
    served: ClassVar = {"mean": "prediction", "stddev": "stddev"}

    def tuned_parameters(self, width: int) -> dict[str, bool]:
        scales = dict.fromkeys(["noise", "spread"], width > 1) if self.has_noise else {}
        return (scales or {"spread": False}) | ({"shape": False} if self.has_shape else {})

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        return labels.like_output(y, shape, width, self.ignore_class)

    def covers(self, region: dict[str, Tensor], y: Tensor) -> Tensor:
        return (region["lower"] <= y) & (y <= region["upper"])

    def mutual_information(self, aleatoric: Array, epistemic: Array) -> Array:
        return np.log1p(epistemic / aleatoric) / 2


def output_variance(root: Tensor, spread: Tensor) -> Tensor:
    return spread**2 * tf.reduce_sum(tf.square(tf.cast(root, tf.float64)), -1)
