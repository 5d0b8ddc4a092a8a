"""The mean negative log-likelihood and the error rate, as functions of the weights.

These run the network itself, and not its linearisation.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._curvature.ggn import Curvature, Term
from keras_ctk._data.run import Feed
from keras_ctk._data.step import Step
from keras_ctk._jacobian.routes import Point
from keras_ctk._likelihoods.scores import hard, wrong_share
from keras_ctk._network.pooling import linear_pooling


class LossLandscape:
    """Evaluates the loss and the error rate at θ + step, without changing the model.

    A step is a flat vector of shape (P,).

    Attributes:
        weights: The trained weights θ, with shape (P,).
    """

    def __init__(self, curvature: Curvature) -> None:
        self.curvature, self._network = curvature, curvature.linear.network
        self._count = curvature.examples.counted_weight
        chosen = self._network.chosen(curvature.linear.point.values)
        self.weights: Array = self._network.flatten(chosen).numpy()

    def error(self, step: Array) -> float:
        """Returns the error rate at θ + step."""
        wrong, count = self.curvature.sum(self._error_step, self._tensor(step))
        return float(wrong / count)

    def slope(self, step: Array) -> tuple[float, Array, float]:
        """Returns the mean loss at θ + step, its gradient, and the error rate (0 in regression)."""
        loss, gradient, wrong, count = self.curvature.sum(self._slope_step, self._tensor(step))
        error = float(wrong) / (float(count) or 1)
        return float(loss) / self._count, gradient.numpy() / self._count, error

    def hessian_product(self, vector: Array) -> Array:
        """Multiplies a vector by the Hessian of the mean loss at θ, in one pass over the data."""
        return self.curvature.sum(self._hessian_step, self._tensor(vector)).numpy() / self._count

    def batch_hessian_product(self, feed: Feed, point: Point, vector: Tensor) -> Tensor:
        """Multiplies a vector by the Hessian of one batch's summed loss, in a traced function."""
        step = tf.zeros_like(vector)
        with tf.GradientTape(watch_accessed_variables=False) as tape, linear_pooling():
            tape.watch(step)
            along = tf.reduce_sum(self._gradient(feed, point, step)[1] * vector)
        return tape.gradient(along, step, unconnected_gradients="zero")

    def step(self, function: Callable[..., Nest], *uses: str, key: str) -> Step:
        """Compiles `function` with `Curvature.step`.

        The function reads the noise scale σ as a constant, so σ is added to its cache key.
        """
        return self.curvature.step(function, *uses, key=(key, *self.curvature.settings.noise))

    def _tensor(self, vector: Array) -> Tensor:
        return tf.constant(np.ravel(vector), self._network.dtype)

    def _terms(self, feed: Feed, point: Point, step: Tensor) -> list[Term]:
        network, curvature = self._network, self.curvature
        moved = map(tf.add, network.chosen(point.values), network.split(step))
        # Called directly: second derivatives of a nested function make XLA compile at every call.
        forward = network(network.replace(point.values, list(moved)), feed.x)
        return curvature.terms_of(forward, feed, tf.constant(curvature.settings.noise))

    def _gradient(
        self, feed: Feed, point: Point, step: Tensor
    ) -> tuple[Tensor, Tensor, list[Term]]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(step)
            terms = self._terms(feed, point, step)
            loss = sum(tf.reduce_sum(t.precision * t.likelihood.loss(t.f, t.y)) for t in terms)
        return loss, tape.gradient(loss, step), terms

    @functools.cached_property
    def _error_step(self) -> Step:
        return self.step(lambda *args: _errors(self._terms(*args)), key="errors")

    @functools.cached_property
    def _slope_step(self) -> Step:
        def step(feed: Feed, point: Point, step: Tensor) -> tuple[Tensor, ...]:
            loss, gradient, terms = self._gradient(feed, point, step)
            return tf.cast(loss, tf.float64), gradient, *_errors(terms)

        return self.step(step, "vjp", key="slope")

    @functools.cached_property
    def _hessian_step(self) -> Step:
        return self.step(self.batch_hessian_product, "vjp", key="hessian")


def _errors(terms: list[Term]) -> tuple[Tensor, Tensor]:
    """Returns the total weight of the wrong predictions, and of all, over classifier outputs."""
    wrong = count = tf.zeros([], tf.float64)
    for likelihood, f, y, weight in terms:
        if likelihood.classifies:
            binary, weight = likelihood.binary, tf.cast(weight[..., 0], tf.float64)
            wrong += tf.reduce_sum(weight * wrong_share(hard(f, binary, 0.0), y, binary))
            count += tf.reduce_sum(weight)
    return wrong, count
