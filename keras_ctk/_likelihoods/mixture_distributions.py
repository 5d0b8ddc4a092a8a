"""Mixtures of predictive distributions, with equal weights."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from keras_ctk._base.types import Tensor

tfd = tfp.distributions


class MixturePrediction(tfp.distributions.Distribution):
    """One member gives all the outputs of an example.

    TFP's `Mixture` would bypass the members' checks of labels, and has no covariance.

    Attributes:
        components: The members' distributions.
    """

    def __init__(self, components: Sequence[Any]) -> None:
        self.components, self._first = list(components), components[0]
        given = {"components": self.components}
        super().__init__(self._first.dtype, tfd.NOT_REPARAMETERIZED, False, True, given)

    def log_prob(self, value: Any, name: str = "log_prob") -> Tensor:
        return log_mean([each.log_prob(value) for each in self.components])

    def prob(self, value: Any, name: str = "prob") -> Tensor:
        return tf.exp(self.log_prob(value))

    def __getitem__(self, slices: Any) -> "MixturePrediction":
        return type(self)([each[slices] for each in self.components])

    def _log_cdf(self, value: Tensor) -> Tensor:
        return log_mean([each.log_cdf(value) for each in self.components])

    def _batch_shape(self) -> tf.TensorShape:
        return self._first.batch_shape

    def _batch_shape_tensor(self) -> Tensor:
        return self._first.batch_shape_tensor()

    def _event_shape(self) -> tf.TensorShape:
        return self._first.event_shape

    def _event_shape_tensor(self) -> Tensor:
        return self._first.event_shape_tensor()

    def _mean(self) -> Tensor:
        return tf.reduce_mean(self._all("mean"), 0)

    def _variance(self) -> Tensor:
        within = tf.reduce_mean(self._all("variance"), 0)
        return within + tf.math.reduce_variance(self._all("mean"), 0)

    def _covariance(self) -> Tensor:
        within = tf.reduce_mean(self._all("covariance"), 0)
        shape = tf.concat([[len(self.components)], tf.shape(within)[:-1]], 0)
        apart = tf.reshape(self._all("mean") - self._mean(), shape)
        return within + tf.einsum("m...i,m...j->...ij", apart, apart) / len(self.components)

    def _sample_n(self, n: Tensor, seed: Any = None) -> Tensor:
        choice, *others = tfp.random.split_seed(seed, len(self.components) + 1)
        shape = tf.concat([[n], self.batch_shape_tensor(), [1] * self.event_shape.rank], 0)
        chosen = tf.random.stateless_uniform(shape, choice, 0, len(others), tf.int32)
        draws = self._first.sample(n, others[0])
        for member in range(1, len(others)):
            own = self.components[member].sample(n, others[member])
            draws = tf.where(chosen == member, own, draws)
        return draws

    def _all(self, method: str) -> Tensor:
        return tf.stack([getattr(each, method)() for each in self.components])


class ClassMixturePrediction(MixturePrediction):
    """For several decisions in each example. `marginal` has each of them alone."""

    marginal: Any

    def probs_parameter(self) -> Tensor:
        return self.marginal.probs_parameter()

    def logits_parameter(self) -> Tensor:
        return self.marginal.logits_parameter()

    def _mode(self) -> Tensor:
        return self.marginal.mode()

    def __getitem__(self, slices: Any) -> MixturePrediction:
        return of_classes(self.marginal[slices], [each[slices] for each in self.components])


def of_classes(marginal: Any, members: list[Any]) -> Any:
    """A mixture over one decision is again a distribution of the members' kind."""
    if marginal.event_shape.num_elements() == 1:
        return marginal
    mixture = ClassMixturePrediction(members)
    mixture.marginal = marginal
    return mixture


def log_mean(logs: Sequence[Tensor]) -> Tensor:
    return tf.reduce_logsumexp(tf.stack(logs), 0) - math.log(len(logs))
