"""A user's function from outputs to a TFP distribution, called on flat rows of outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.special
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.distributions import tfd

_SEED = (0, 0)
_DRAWS = 256
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
# Further out, the levels of the quantiles round to 1 in float32.
_NODES, _WEIGHTS = (each[np.abs(_NODES) < 4.8] for each in (_NODES, _WEIGHTS / _WEIGHTS.sum()))


@dataclass(frozen=True)
class OwnDistribution:
    """Outputs are (n, K) and labels (n, L), of any floating-point type.

    Attributes:
        rank: Of the model's output, which the function gets with n examples of one position.
        width: L.
        whole: Whether the labels are whole numbers.
        joint: Whether they are one multivariate event.
        methods: Which of "mean", "variance", "quantile" and "cdf" the distribution has.
        sample: An output, a label that is possible there, and its log-probability. It also tells
            the function from another.
    """

    make: Callable[[Tensor], Any]
    rank: int
    dtype: str
    width: int = 0
    whole: bool = False
    joint: bool = False
    methods: tuple[str, ...] = ()
    sample: tuple[tuple[float, ...], tuple[float, ...], float] = ((), (), 0.0)

    @classmethod
    def of(cls, make: Callable[[Tensor], Any], name: str, outputs: Array, units: int) -> Self:
        """It refuses a function that does not give one distribution for each position."""
        dtype = "float64" if outputs.dtype == np.float64 else "float32"
        own, rows = cls(make, outputs.ndim, dtype), outputs.reshape(-1, units)
        rows = rows[np.arange(2 * units + 3) % len(rows)]  # No other axis has this length.
        rows[0] = outputs.reshape(-1, units).mean(0)  # It is saved, so it must be no example's.
        given, made = own._native(rows), own._made(rows)
        if not isinstance(made, tfd.Distribution):
            raise TypeError(
                f"The function of `Custom` returned a {type(made).__name__} for the output "
                f"{name!r}. It must return a `tfp.distributions.Distribution`."
            )
        shape = [*made.batch_shape, *made.event_shape]
        width = math.prod(shape[1:])
        rest = [length for length in shape[1:] if length != 1]
        if made.batch_shape[:1] != [len(rows)] or len(rest) > 1 or width > units:
            raise ValueError(
                f"The function of `Custom` has the wrong shape for the output {name!r}: outputs of "
                f"shape {given.shape} gave the batch shape {made.batch_shape} and the event shape "
                f"{made.event_shape}. It must keep the first axis, and give each position at most "
                "one label for each unit. Slice the last axis, as in `outputs[..., :1]`."
            )
        draws = np.asarray(made.sample(64, seed=_SEED), float)
        whole = (
            bool(np.all(draws % 1 == 0))
            and made.reparameterization_type != tfd.FULLY_REPARAMETERIZED
        )
        calls: dict[str, tuple[Any, ...]] = {"mean": (), "variance": ()}
        if not made.event_shape.rank:
            calls |= {"cdf": (draws[0],)} | ({} if whole else {"quantile": (0.5,)})
        methods = tuple(each for each, args in calls.items() if _has(made, each, args))
        if "quantile" not in methods and len({"mean", "variance"} & set(methods)) < 2:
            raise ValueError(
                f"The {type(made).__name__} of `Custom` has neither a mean and a variance nor "
                "quantiles, so it has no prediction. Use a distribution that has one of them."
            )
        own = replace(
            own, width=width, whole=whole, joint=bool(made.event_shape.rank), methods=methods
        )
        label = draws[:, 0].reshape(64, width)
        label = label[label.sum(1).argmax()]
        value = float(np.sum(own.log_prob(rows[:1], label[None])))
        return replace(own, sample=(tuple(rows[0].tolist()), tuple(label.tolist()), value))

    def is_same_function(self) -> bool:
        output, label, value = self.sample
        now = float(np.sum(self.log_prob(np.array([output]), np.array([label]))))
        return math.isclose(now, value, rel_tol=1e-3, abs_tol=1e-4)

    def is_valid(self, f: Tensor) -> Tensor:
        """Returns, as (n,), whether the function gives a distribution at these outputs.

        TFP gives a finite density for some invalid parameters, such as a Gamma's negative shape.
        The CDF at a possible label, or the variance, then shows the fault.
        """
        label = tf.broadcast_to(self.sample[1], [tf.shape(f)[0], self.width])
        log_prob = self.log_prob(f, label)
        invalid = tf.math.is_nan(log_prob)
        if "cdf" in self.methods:
            invalid |= tf.math.is_nan(self.call("cdf", f, label)) & (log_prob > -math.inf)
        if "variance" in self.methods:
            invalid |= self.call("variance", f) < 0
        return ~tf.reduce_any(invalid, -1)

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        """The labels of a multivariate event each get an equal share."""
        found = self.call("log_prob", f, y)
        return tf.broadcast_to(found, tf.shape(y)) * (found.shape[1] / self.width)

    def call(self, method: str, f: Tensor, *y: Tensor) -> Tensor:
        """As (n, L) or (n, 1), in the type of f."""
        made = self._made(f)
        shape = tf.concat([made.batch_shape_tensor(), made.event_shape_tensor()], 0)
        found = getattr(made, method)(*(tf.reshape(tf.cast(e, made.dtype), shape) for e in y))
        width = 1 if method == "log_prob" and self.joint else self.width
        return tf.cast(tf.reshape(found, [-1, width]), f.dtype)

    def draw(self, f: Tensor, seed: Any) -> Tensor:
        return tf.cast(tf.reshape(self._made(f).sample(seed=seed), [-1, self.width]), f.dtype)

    def moments(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance. Where they do not exist, the median and infinity."""
        if {"mean", "variance"} <= set(self.methods):
            mean, variance = self.call("mean", f), self.call("variance", f)
        else:
            y, weights = self._quantile_nodes(f), tf.constant(_WEIGHTS, f.dtype)
            mean = tf.tensordot(weights, y, 1)
            variance = tf.tensordot(weights, tf.square(y - mean), 1)
        if "quantile" in self.methods:
            median = self.call("quantile", f, tf.fill(tf.shape(mean), 0.5))
            mean = tf.where(tf.math.is_finite(mean), mean, median)
        return mean, tf.where(tf.math.is_nan(variance), tf.cast(math.inf, f.dtype), variance)

    def score(self, f: Tensor, y: Tensor, weight: Tensor = 1.0) -> Tensor:
        with tf.GradientTape() as tape:
            tape.watch(f)
            terms = weight * self.log_prob(f, y)
        return tape.gradient(terms, f, unconnected_gradients="zero")

    def fisher_root(self, f: Tensor) -> Tensor:
        """(n, K, Q), whose product with its transpose is the covariance of the score.

        It is a Gauss-Hermite rule over each label's quantiles, or else a mean over fixed draws.
        """
        if "quantile" in self.methods:
            y = tf.repeat(self._quantile_nodes(f), self.width, 0)
            weights = np.kron(np.sqrt(_WEIGHTS)[:, None], np.eye(self.width))
        else:
            y = self.draw(tf.tile(f, [_DRAWS, 1]), _SEED)
            weights = np.full((_DRAWS, 1), _DRAWS**-0.5)
        each = tf.repeat(tf.constant(weights, f.dtype), tf.shape(f)[0], 0)
        y = tf.stop_gradient(tf.reshape(y, [-1, self.width]))
        scores = self.score(tf.tile(f, [len(weights), 1]), y, each)
        return tf.transpose(tf.reshape(scores, [len(weights), -1, f.shape[-1]]), [1, 2, 0])

    def _quantile_nodes(self, f: Tensor) -> Tensor:
        levels = tf.repeat(tf.constant(scipy.special.ndtr(_NODES)), tf.shape(f)[0] * self.width)
        found = self.call("quantile", tf.tile(f, [len(_NODES), 1]), levels)
        return tf.reshape(found, [len(_NODES), -1, self.width])

    def _native(self, f: Tensor) -> Tensor:
        last = [f.shape[-1]] if self.rank > 1 else []
        return tf.reshape(tf.cast(f, self.dtype), [-1, *[1] * (self.rank - 2), *last])

    def _made(self, f: Tensor) -> Any:
        made = self.make(self._native(f))
        while isinstance(made, tfd.Independent):
            made = made.distribution
        return made


def _has(distribution: Any, method: str, args: tuple[Any, ...]) -> bool:
    try:
        getattr(distribution, method)(*(tf.cast(each, distribution.dtype) for each in args))
    except NotImplementedError:
        return False
    return True
