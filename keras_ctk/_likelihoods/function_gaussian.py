"""Gaussians over a network's outputs, whose covariance may be singular."""

from typing import Any, NoReturn

import tensorflow as tf
import tensorflow_probability as tfp

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.distributions import NormalPrediction, tfd


class DiagonalGaussian(NormalPrediction):
    """Each output alone."""

    def covariance(self, name: str = "covariance") -> Tensor:
        variance = self.variance()
        return tf.linalg.diag(variance if variance.shape.rank > 1 else variance[:, None])

    def log_prob(self, value: Any, name: str = "log_prob") -> Tensor:
        if tf.executing_eagerly() and tf.reduce_any(self.stddev() == 0):
            _no_density()
        return super().log_prob(value)


class RootGaussian(tfd.Distribution):
    """loc + root·ξ, for standard normal ξ.

    Args:
        loc: The mean, in the shape of the model's output.
        root: That shape, and then an axis for ξ.
        joint: Whether all of `loc` is one event with one ξ. Otherwise each vector along its last
            axis has a ξ of its own.
    """

    def __init__(self, loc: Tensor, root: Tensor, joint: bool) -> None:
        self._loc, self._root = loc, root
        self._batch_rank = 0 if joint else max(loc.shape.rank - 1, 1)
        super().__init__(
            dtype=loc.dtype,
            reparameterization_type=tfd.FULLY_REPARAMETERIZED,
            validate_args=False,
            allow_nan_stats=False,
            parameters={"loc": loc, "root": root, "joint": joint},
            name="RootGaussian",
        )

    def _batch_shape(self) -> tf.TensorShape:
        return self._loc.shape[: self._batch_rank]

    def _batch_shape_tensor(self) -> Tensor:
        return tf.shape(self._loc)[: self._batch_rank]

    def _event_shape(self) -> tf.TensorShape:
        return self._loc.shape[self._batch_rank :]

    def _event_shape_tensor(self) -> Tensor:
        return tf.shape(self._loc)[self._batch_rank :]

    def _mean(self) -> Tensor:
        return self._loc

    def _variance(self) -> Tensor:
        return tf.cast(tf.reduce_sum(tf.square(self._root), -1), self.dtype)

    def _covariance(self) -> Tensor:
        return tf.cast(tf.matmul(self._matrix(), self._matrix(), transpose_b=True), self.dtype)

    def sample(self, sample_shape: Any = (), seed: Any = None, name: str = "sample") -> Tensor:
        """A whole-number seed gives the same draws every time: jointly, the same functions."""
        if isinstance(seed, int):
            seed = tf.constant([seed % 2**31, seed // 2**31 % 2**31])
        return super().sample(sample_shape, seed, name)

    def _sample_n(self, n: Tensor, seed: Any = None) -> Tensor:
        shape = tf.concat([[n], self._batch_shape_tensor(), tf.shape(self._root)[-1:]], 0)
        noise = tf.random.stateless_normal(
            shape, tfp.random.sanitize_seed(seed), dtype=self._root.dtype
        )
        moves = tf.cast(tf.einsum("...kr,n...r->n...k", self._matrix(), noise), self.dtype)
        return self._loc + tf.reshape(moves, tf.concat([[n], tf.shape(self._loc)], 0))

    def _log_prob(self, value: Tensor) -> NoReturn:
        _no_density()

    def _matrix(self) -> Tensor:
        shape = tf.concat([self._batch_shape_tensor(), [-1], tf.shape(self._root)[-1:]], 0)
        return tf.reshape(self._root, shape)


def _no_density() -> NoReturn:
    raise NotImplementedError(
        "This Gaussian over the outputs may be singular, so it has no density. For the "
        "probability of labels use `predict_distribution(x).log_prob(y)`."
    )
