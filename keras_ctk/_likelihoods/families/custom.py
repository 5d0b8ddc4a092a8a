"""A likelihood from any TFP distribution."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import DRAWS, Calibration
from keras_ctk._likelihoods.classes import even_draws, narrow_root
from keras_ctk._likelihoods.distributions import IndependentPrediction, per_example, tfd
from keras_ctk._likelihoods.own_distribution import OwnDistribution
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.regression import Regression, from_variances
from keras_ctk._likelihoods.tails import FromTails

_MOST_UNITS = 64
_GRID = np.linspace(-8, 8, 257)
_MOST_NUMBERS = 2**22
_UNNAMED = "make_distribution"


@dataclass(frozen=True)
class Custom:
    """A `likelihood` defined by a function from the model's outputs to a TFP distribution.

    The curvature is the distribution's Fisher information with respect to the outputs. A prediction
    averages the distribution over the posterior of the outputs. The output's last axis may have at
    most 64 units. Intervals and quantiles need a distribution that has a `cdf`.

    Args:
        make_distribution: A function that takes a batch of outputs and returns the distribution of
            their labels. It must treat each position separately, as slicing with `outputs[..., :1]`
            does. A saved file holds only the function's name. To load one, register the function
            with `keras.saving.register_keras_serializable`, or pass it in `custom_objects`.

    Raises:
        TypeError: If `make_distribution` is not callable.

    Example:
        >>> import keras, keras_ctk as ctk, tensorflow_probability as tfp
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> likelihood = ctk.likelihoods.Custom(lambda out: tfp.distributions.Laplace(out, 0.3))
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood=likelihood)
    """

    make_distribution: Callable[[Tensor], Any]

    def __post_init__(self) -> None:
        if not callable(self.make_distribution):
            raise TypeError(
                "`Custom` takes a function from the model's outputs to a TFP distribution; got "
                f"{self.make_distribution!r}."
            )


def function_name(custom: Custom) -> str:
    named = getattr(custom.make_distribution, "__name__", "").isidentifier()
    return keras.saving.get_registered_name(custom.make_distribution) if named else _UNNAMED


def custom_named(name: str) -> Custom:
    if (function := keras.saving.get_registered_object(name)) is None:
        raise ValueError(
            "The posterior has a `Custom` likelihood, whose function is not part of the file. Load "
            f"it with `custom_objects={{{name!r}: your_function}}`."
        )
    return Custom(function)


class _Parameters(NamedTuple):
    """The Gaussian over the outputs: its mean, and a square root of its covariance, flattened."""

    centre: Tensor
    factor: Tensor


@dataclass(frozen=True)
class FromDistribution(FromTails, Regression):
    """The likelihood that a `Custom` asks for."""

    name = "custom"
    has_noise = False
    domain = (
        "The function of `Custom` must give a valid distribution at every output, under which "
        "every label is possible."
    )

    own: Any = None

    @classmethod
    def of(cls, custom: Custom) -> Self:
        return cls(own=OwnDistribution(custom.make_distribution, 0, ""))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        (output, label, value), methods = config["own"]["sample"], config["own"]["methods"]
        tuples = {"sample": (tuple(output), tuple(label), value), "methods": tuple(methods)}
        own = OwnDistribution(**config["own"] | tuples)
        return cls(tuple(config["ignore_class"] or ()) or None, own=own)

    def get_config(self) -> dict[str, Any]:
        return {"ignore_class": self.ignore_class, "own": vars(self.own) | {"make": None}}

    def with_argument(self, given: Any) -> Self:
        own = replace(self.own, make=given.make_distribution) if isinstance(given, Custom) else None
        if own is None or not own.is_same_function():
            raise ValueError(
                "The posterior was fitted with a `Custom` likelihood, and this is another. Pass "
                "the same function as at `fit`."
            )
        return replace(self, own=own)

    @property
    def is_discrete(self) -> bool:
        return bool(self.own.whole)

    @property
    def num_draws(self) -> int:
        return DRAWS

    def why_unsuited(self, width: int, classes_last: bool) -> str | None:
        many = f"it has over {_MOST_UNITS} units. Reshape it to fewer units at more positions"
        return many if width > _MOST_UNITS else None

    def for_outputs(self, name: str, outputs: Array, width: int) -> Self:
        own = OwnDistribution.of(self.own.make, name, outputs, width)
        if not np.all(own.is_valid(tf.constant(outputs.reshape(-1, width), own.dtype))):
            raise ValueError(f"The output {name!r} gives NaN probabilities. {self.domain}")
        return replace(self, own=own)

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        labels = self.own.width
        return super().targets(y, shape if labels == width else (*shape[:-1], labels), labels)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        shape = tf.concat([tf.shape(f)[:-1], [self.own.width]], 0)
        return -tf.reshape(self.own.log_prob(_rows(f), _rows(tf.broadcast_to(y, shape))), shape)

    def score(self, f: Tensor, y: Tensor) -> Tensor:
        return tf.reshape(self.own.score(_rows(f), _rows(y)), tf.shape(f))

    def root(self, f: Tensor, z: Tensor) -> Tensor:
        return tf.einsum("btkr,...btr->...btk", self._root(f), z)

    def root_transposed(self, f: Tensor, v: Tensor) -> Tensor:
        return tf.einsum("btkr,...btk->...btr", self._root(f), v)

    def diagonal(self, f: Tensor) -> Tensor:
        return tf.reduce_sum(tf.square(self._root(f)), -1)

    def _root(self, f: Tensor) -> Tensor:
        root = tf.cast(_square(self.own.fisher_root(tf.stop_gradient(_rows(f)))), f.dtype)
        root = tf.reshape(root, tf.concat([tf.shape(f), f.shape[-1:]], 0))
        return tf.ensure_shape(root, [*f.shape, f.shape[-1]])

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Prediction:
        factor = tf.cast(_square(root), tf.float64) * calibration.spread
        flat = [tf.shape(mean)[0], tf.shape(mean)[1], mean.shape[-1] ** 2]
        found = Prediction(mean, extra=_Parameters(mean, tf.reshape(factor, flat)))
        middle = self.own.moments(tf.cast(_rows(mean), tf.float64))[0]

        def moments(f: Tensor, _: Tensor) -> Tensor:
            means, variances = self.own.moments(f)
            moved = means - tf.tile(middle, [tf.shape(f)[0] // tf.shape(middle)[0], 1])
            return tf.concat([moved, tf.square(moved), variances], -1)

        shape = [*flat[:2], self.own.width]
        shift, square, aleatoric = tf.split(self._average(found, moments, middle), 3, -1)
        epistemic = tf.nn.relu(square - tf.square(shift))
        mean, aleatoric, epistemic = (
            tf.reshape(each, shape) for each in (middle + shift, aleatoric, epistemic)
        )
        return from_variances(mean, aleatoric, epistemic, found.extra)

    def predictive_loss(self, prediction: Prediction, y: Tensor) -> Tensor:
        shares = self.own.width if self.own.joint else 1
        found = self._average(prediction, lambda f, y: shares * self.own.log_prob(f, y), y, True)
        return -tf.reshape(found, tf.shape(y)) / shares

    def distribution(self, prediction: Prediction) -> Any:
        each = Averaged(self, prediction)
        return per_example(IndependentPrediction, each, prediction.mask, self.ignore_class)

    def at_most(self, prediction: Prediction, y: Tensor) -> Tensor:
        return self._tail("cdf", prediction, y, 1)

    def at_least(self, prediction: Prediction, y: Tensor) -> Tensor:
        """The survival function leaves out an atom at y, so it is read just below y."""
        step = 1.0 if self.is_discrete else np.finfo(self.own.dtype).eps * tf.abs(y) + 1e-30
        return self._tail("survival_function", prediction, y - step, -1)

    def _tail(self, method: str, prediction: Prediction, y: Tensor, side: int) -> Tensor:
        """Averages a tail probability, which is 1 for labels far enough to that `side`."""
        if "cdf" not in self.own.methods:
            raise ValueError(
                "Intervals, quantiles and their scores need a `cdf` for each label, and the "
                "distribution of `Custom` has none. Use samples from `predict_distribution`."
            )

        def tail(f: Tensor, y: Tensor) -> Tensor:
            """Outside its support, which may depend on f, a distribution can give NaN."""
            found, beyond = self.own.call(method, f, y), side * (y - self.own.moments(f)[0]) > 0
            return tf.where(tf.math.is_nan(found), tf.cast(beyond, found.dtype), found)

        return tf.reshape(self._average(prediction, tail, y), tf.shape(y))

    def outputs_at(self, prediction: Prediction, points: Tensor) -> tuple[Tensor, Tensor]:
        """Returns f as (Q, n, K) at standard normal points (Q, n or 1, K), and where it is valid.

        Where it is not, as for a negative rate, it is replaced by the mean.
        """
        units = len(self.own.sample[0])
        centre = tf.reshape(tf.cast(prediction.extra.centre, tf.float64), [-1, units])
        factor = tf.reshape(tf.cast(prediction.extra.factor, tf.float64), [-1, units, units])
        f = centre + tf.linalg.matvec(factor, points)
        valid = tf.reshape(self.own.is_valid(_rows(f)), [tf.shape(f)[0], -1, 1])
        return tf.where(valid, f, centre), valid

    def _average(
        self,
        prediction: Prediction,
        function: Callable[[Tensor, Tensor], Tensor],
        y: Tensor,
        logs: bool = False,
    ) -> Tensor:
        """Averages `function(f, y)` over the valid f. With `logs`, it gives and gets logarithms."""
        points, weights = _rule(len(self.own.sample[0]))
        y = tf.reshape(tf.cast(y, tf.float64), [-1, self.own.width])
        many = y.shape[0] * points.shape[1] if tf.executing_eagerly() else 1
        step, mass = max(_MOST_NUMBERS // many, 1), 0.0
        sums: list[Tensor] = []
        for start in range(0, len(points), step):
            f, valid = self.outputs_at(prediction, points[start : start + step, None])
            share = weights[start : start + step, None, None] * tf.cast(valid, tf.float64)
            # LiteRT's converter wrongly drops a `tf.tile` along an axis of unknown length.
            values = function(
                _rows(f), _rows(tf.tile(y[None], [len(points[start : start + step]), 1, 1]))
            )
            values = tf.reshape(values, [tf.shape(f)[0], -1, values.shape[-1]])
            mass += tf.reduce_sum(share, 0)
            if logs:
                sums = [
                    tf.reduce_logsumexp(tf.concat([*sums, values + tf.math.log(share)], 0), 0, True)
                ]
            else:
                sums = [sum(sums) + tf.reduce_sum(tf.math.multiply_no_nan(values, share), 0, True)]
        return sums[0][0] - tf.math.log(mass) if logs else sums[0][0] / mass


class Averaged(tfp.distributions.Distribution):
    """The distribution of each label, averaged over the posterior of the outputs."""

    def __init__(self, likelihood: FromDistribution, found: Prediction) -> None:
        self._likelihood, self._found = likelihood, found
        given = {"likelihood": likelihood, "found": found}
        super().__init__(found.mean.dtype, tfd.NOT_REPARAMETERIZED, False, True, given)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrates a pickle of release 0.2.0, which holds the prediction as a dict."""
        if isinstance(old := state["_found"], dict):
            extra = _Parameters(old["centre"], old["factor"])
            found = Prediction(old["prediction"], stddev=old["stddev"], extra=extra)
            state["_found"] = state["_parameters"]["found"] = found
        self.__dict__.update(state)

    def _batch_shape(self) -> tf.TensorShape:
        return self._mean().shape

    def _batch_shape_tensor(self) -> Tensor:
        return tf.shape(self._mean())

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _event_shape_tensor(self) -> Tensor:
        return tf.zeros([0], tf.int32)

    def _mean(self) -> Tensor:
        return self._found.mean

    def _stddev(self) -> Tensor:
        return self._found.stddev

    def _log_prob(self, value: Tensor) -> Tensor:
        return -self._for_each(self._likelihood.predictive_loss, value)

    def _cdf(self, value: Tensor) -> Tensor:
        return self._for_each(self._likelihood.at_most, value)

    def _for_each(self, function: Callable[..., Tensor], value: Tensor) -> Tensor:
        """Applies the function to each sample of labels that `value` holds."""
        shape = tf.broadcast_dynamic_shape(tf.shape(value), self._batch_shape_tensor())
        values = tf.broadcast_to(tf.cast(value, tf.float64), shape)
        values = tf.reshape(values, tf.concat([[-1], self._batch_shape_tensor()], 0))
        found = tf.map_fn(functools.partial(function, self._found), values)
        return tf.cast(tf.reshape(found, shape), self.dtype)

    def _sample_n(self, n: Tensor, seed: Any = None) -> Tensor:
        own, (first, second) = self._likelihood.own, tfp.random.split_seed(seed)
        shape = [n, tf.size(self._mean()) // own.width, len(own.sample[0])]
        points = tf.random.stateless_normal(shape, first, dtype=tf.float64)
        labels = own.draw(_rows(self._likelihood.outputs_at(self._found, points)[0]), second)
        return tf.cast(
            tf.reshape(labels, tf.concat([[n], self._batch_shape_tensor()], 0)), self.dtype
        )


def _rows(tensor: Tensor) -> Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])


def _square(root: Tensor) -> Tensor:
    """A root of the same matrix with as many columns as rows."""
    root = narrow_root(root)
    return tf.pad(root, [[0, 0]] * (root.shape.rank - 1) + [[0, root.shape[-2] - root.shape[-1]]])


def _rule(dimensions: int) -> tuple[Array, Array]:
    """Points and weights for the mean under a standard normal."""
    if dimensions == 1:
        return _GRID[:, None], scipy.special.softmax(-(_GRID**2) / 2)
    return even_draws(dimensions, DRAWS).T, np.full(DRAWS, 1 / DRAWS)
