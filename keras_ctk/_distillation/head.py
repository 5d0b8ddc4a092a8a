"""The head for one of the model's outputs: from `Features` to a Gaussian over that output.

It predicts each unit's variance. One correlation between the units serves for all inputs. Every
feature is divided by its own size, so rescaling the network changes nothing.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._data.batch import absent
from keras_ctk._distillation.features import Features
from keras_ctk._distillation.regressor import Regressor, fit_regressor
from keras_ctk._network.last_hidden import at_every_position

_MAX_ROOT_WIDTH = 32
_MAX_CORRELATED = 1024
"""More units than this get a random root, which makes them nearly independent."""
_LEAST_VARIATION = 1e-5
"""Of a feature's size. Less is rounding."""


class Targets(NamedTuple):
    """What the posterior gives at n positions.

    Attributes:
        shift: (n, K): its mean less the network's output.
        root: (n, K, R): a root of its covariance.
    """

    shift: Array
    root: Array

    @property
    def variance(self) -> Array:
        return np.asarray(np.einsum("nkr,nkr->nk", self.root, self.root))


class Standardiser(NamedTuple):
    """Turns `Features` into z, as (B·T, D).

    Attributes:
        channel_weights: For each earlier layer, the (C, 1) weights that sum its squares.
    """

    channel_weights: list[Tensor]
    centre: Tensor
    scale: Tensor

    def __call__(self, features: Features) -> Tensor:
        values = tf.cast(features.values, tf.float32)
        pairs = zip(features.squares, self.channel_weights, strict=True)
        sizes = [at_every_position(_log_size(*pair), values) for pair in pairs]
        joined = tf.concat([values, *sizes], -1)
        return (tf.reshape(joined, [-1, joined.shape[-1]]) - self.centre) * self.scale


class Head(NamedTuple):
    """The weights of one head.

    Attributes:
        log_variance: Gives each unit's log-variance.
        correlation_root: (K, R), with rows of norm 1.
        shift_kernel: (D, K): the linear part of the shift, or `()` if the mean is not shifted.
        shift: Gives the rest of the shift, or `()`.
    """

    standardiser: Standardiser
    log_variance: Regressor
    correlation_root: Tensor
    shift_kernel: Tensor = ()
    shift: Regressor | tuple[()] = ()

    def __call__(self, features: Features, f: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean as (B, T, K) and the root as (B, T, K, R), for the network's output."""
        z, shape = self.standardiser(features), tf.shape(f)

        def like_output(rows: Tensor) -> Tensor:
            return tf.ensure_shape(tf.cast(tf.reshape(rows, shape), f.dtype), f.shape)

        deviation = like_output(tf.exp(self.log_variance(z) * 0.5))
        if self.shift:
            f += like_output(z @ self.shift_kernel + self.shift(z))
        return f, deviation[..., None] * tf.cast(self.correlation_root, f.dtype)

    def to_arrays(self) -> dict[str, Array]:
        weights, centre, scale = self.standardiser
        named = {f"channel_weights.{n}": each for n, each in enumerate(weights)}
        named |= {"centre": centre, "scale": scale, "correlation_root": self.correlation_root}
        named |= {} if absent(self.shift_kernel) else {"shift_kernel": self.shift_kernel}
        for part in ("log_variance", "shift"):
            pairs = zip(Regressor._fields, getattr(self, part), strict=False)
            named |= {f"{part}.{name}": each for name, each in pairs}
        return {name: each.numpy() for name, each in named.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Head":
        named = {name: tf.constant(each) for name, each in arrays.items()}
        layers = range(sum(name.startswith("channel_weights.") for name in named))
        weights = [named[f"channel_weights.{n}"] for n in layers]

        def regressor(part: str) -> Regressor:
            return Regressor(*(named[f"{part}.{name}"] for name in Regressor._fields))

        standardiser = Standardiser(weights, named["centre"], named["scale"])
        shift = (named["shift_kernel"], regressor("shift")) if "shift_kernel" in named else ((), ())
        return cls(standardiser, regressor("log_variance"), named["correlation_root"], *shift)


def fit_head(
    features: Features, targets: Targets, centred: bool, shifted: bool, rng: np.random.Generator
) -> Head:
    """Fits a head to n rows, whose features are (n, 1, D). `centred` roots sum to 0 over K."""
    standardiser = _standardiser(features)
    z, variance = standardiser(features).numpy(), targets.variance.astype(float)
    variance += 1e-6 * np.median(variance, 0) + 1e-12 * variance.mean(0) + 1e-36
    regressor = fit_regressor(z, np.log(variance), rng, is_log_variance=True)
    # The logarithm of a variance from a few samples is too low in the mean, and this undoes that.
    ratios = np.exp((np.log(variance) - regressor(z).numpy()).clip(max=3))
    regressor = regressor._replace(bias=regressor.bias + np.log(ratios.mean(0)))
    deviations = np.exp(regressor(z).numpy() / 2)
    root = _correlation_root(targets.root / deviations[..., None], centred, rng)
    head = Head(standardiser, regressor, tf.constant(root, tf.float32))
    if not shifted:
        return head
    # An error in the mean counts relative to the posterior's standard deviation.
    weight = 1 / np.mean(deviations**2, 1, dtype=float)
    design, shares = np.c_[z, np.ones(len(z))], weight / weight.sum()
    gram = (design.T * shares) @ design + 1e-5 * np.eye(design.shape[1])
    solved = scipy.linalg.solve(gram, (design.T * shares) @ targets.shift, assume_a="pos")
    rest = targets.shift - design @ solved
    size = np.sqrt(shares @ rest**2) + 1e-30
    regressor = fit_regressor(z, rest / size, rng, is_log_variance=False)
    regressor = regressor._replace(
        kernel=regressor.kernel * size, bias=regressor.bias * size + solved[-1]
    )
    return head._replace(shift_kernel=tf.constant(solved[:-1], tf.float32), shift=regressor)


def _log_size(squares: Tensor, weights: Tensor) -> Tensor:
    summed = tf.reshape(tf.cast(squares, tf.float32), [-1, squares.shape[-1]]) @ weights
    logs = tf.reshape(tf.math.log(summed + 1e-3), tf.concat([tf.shape(squares)[:2], [1]], 0))
    return tf.ensure_shape(logs, [*squares.shape[:2], 1])


def _standardiser(features: Features) -> Standardiser:
    """A feature that is rarely active would be huge when it is, if its deviation were its scale."""
    weights = []
    for squares in features.squares:
        size = squares.mean((0, 1), dtype=float) + 0.0025 * squares.max((0, 1))
        inverse = np.divide(1 / len(size), size, where=size > 1e-30, out=np.zeros_like(size))
        weights.append(tf.constant(inverse[:, None], tf.float32))
    raw = Standardiser(weights, 0.0, 1.0)(features).numpy().astype(float)
    centre, deviation = raw.mean(0), raw.std(0)
    varies = deviation > _LEAST_VARIATION * np.abs(raw).max(0) + 1e-30
    size = deviation + 0.05 * np.abs(raw - centre).max(0)
    scale = varies / np.where(varies, size, 1)
    scale /= np.sqrt(np.mean((scale * deviation) ** 2)) or 1
    return Standardiser(weights, tf.constant(centre, tf.float32), tf.constant(scale, tf.float32))


def _correlation_root(roots: Array, centred: bool, rng: np.random.Generator) -> Array:
    units = roots.shape[1]
    width = min(units - centred, _MAX_ROOT_WIDTH)
    if units > _MAX_CORRELATED:
        return np.asarray(rng.choice([-1.0, 1.0], (units, width)) / np.sqrt(width))
    columns = roots.clip(-10, 10).swapaxes(0, 1).reshape(units, -1)
    values, vectors = np.linalg.eigh((columns @ columns.T).astype(float) + 1e-30 * np.eye(units))
    root = vectors[:, -width:] * np.sqrt(values[-width:].clip(1e-12 * values[-1]))
    # The signs and the order of eigenvectors are arbitrary. A triangular root has no such freedom.
    triangle = np.linalg.qr(root.T, "r")
    root = (np.where(np.diag(triangle) < 0, -1, 1)[:, None] * triangle).T
    return np.asarray(root / (np.linalg.norm(root, axis=1, keepdims=True) + 1e-300))
