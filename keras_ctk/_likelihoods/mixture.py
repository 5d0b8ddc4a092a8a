"""The predictive distribution of a mixture of regression models."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.mixture_distributions import log_mean
from keras_ctk._likelihoods.predictive import Prediction, Predictive
from keras_ctk._likelihoods.regression import Quantities
from keras_ctk._likelihoods.tails import FromTails


class RegressionMixture(FromTails):
    """Reads predictions that hold one prediction for each of its members."""

    def __init__(self, members: Sequence[Quantities]) -> None:
        self._members = members

    @property
    def is_discrete(self) -> bool:
        return self._members[0].is_discrete

    @property
    def min_label(self) -> float:
        return self._members[0].min_label

    def predictive_loss(self, prediction: Prediction, y: Tensor) -> Tensor:
        """One member gives all the units of a position, which share the result equally."""
        terms = (member.predictive_loss(own, y) for member, own in self._pairs(prediction))
        joint = -log_mean([-tf.reduce_sum(each, -1, keepdims=True) for each in terms])
        return tf.broadcast_to(joint / y.shape[-1], tf.shape(y))

    def at_most(self, prediction: Prediction, y: Tensor) -> Tensor:
        return tf.reduce_mean([each.at_most(own, y) for each, own in self._pairs(prediction)], 0)

    def at_least(self, prediction: Prediction, y: Tensor) -> Tensor:
        return tf.reduce_mean([each.at_least(own, y) for each, own in self._pairs(prediction)], 0)

    def _pairs(self, prediction: Prediction) -> Iterator[tuple[Quantities, Prediction]]:
        return zip(self._members, prediction.members, strict=True)


def mixture_of(members: Sequence[Any]) -> Predictive:
    """Returns the family of a mixture of likelihoods. Mixed class probabilities need no other."""
    return members[0] if len(members) == 1 or members[0].classifies else RegressionMixture(members)
