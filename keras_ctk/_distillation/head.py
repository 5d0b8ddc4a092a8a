"""The head for one of the model's outputs: from `Features` to a Gaussian over that output.

It predicts each unit's variance. One correlation between the units serves for all inputs. Every
feature is divided by its own size, so rescaling the network changes nothing.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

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


class Reader(NamedTuple):
    """Turns `Features` into centred rows z, as (B·T, D).

    Attributes:
        channel_weights: For each earlier layer, the (C, 1) weights that sum its squares.
    """

    channel_weights: list[Tensor]
    centre: Tensor

    def __call__(self, features: Features) -> Tensor:
        values = tf.cast(features.values, tf.float32)
        pairs = zip(features.squares, self.channel_weights, strict=True)
        sizes = [at_every_position(_log_size(*pair), values) for pair in pairs]
        joined = tf.concat([values, *sizes], -1)
        return tf.reshape(joined, [-1, joined.shape[-1]]) - self.centre


class Head(NamedTuple):
    """The weights of one head.

    Attributes:
        log_variance: Gives each unit's log-variance.
        correlation_root: (K, R), with rows of norm 1.
        shift_kernel: (D, K): the linear part of the shift, or `()` if the mean is not shifted.
        shift: Gives the rest of the shift, or `()`.
    """

    reader: Reader
    log_variance: Regressor
    correlation_root: Tensor
    shift_kernel: Tensor = ()
    shift: Regressor | tuple[()] = ()

    def __call__(self, features: Features, f: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean as (B, T, K) and the root as (B, T, K, R), for the network's output."""
        z, shape = self.reader(features), tf.shape(f)

        def like_output(rows: Tensor) -> Tensor:
            return tf.ensure_shape(tf.cast(tf.reshape(rows, shape), f.dtype), f.shape)

        deviation = like_output(tf.exp(self.log_variance(z) * 0.5))
        if self.shift:
            f += like_output(z @ self.shift_kernel + self.shift(z))
        return f, deviation[..., None] * tf.cast(self.correlation_root, f.dtype)

    def to_arrays(self) -> dict[str, Array]:
        weights, centre = self.reader
        named = {f"channel_weights.{n}": each for n, each in enumerate(weights)}
        named |= {"centre": centre, "correlation_root": self.correlation_root}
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

        reader = Reader(weights, named["centre"])
        shift = (named["shift_kernel"], regressor("shift")) if "shift_kernel" in named else ((), ())
        return cls(reader, regressor("log_variance"), named["correlation_root"], *shift)


def fit_head(
    features: Features, targets: Targets, centred: bool, shifted: bool, rng: np.random.Generator
) -> Head:
    """Fits a head to n rows, whose features are (n, 1, D). `centred` roots sum to 0 over K."""
    reader, scale = _reader_and_scale(features)
    scaling = tf.constant(np.diag(scale))
    z, variance = reader(features).numpy() * scale, targets.variance.astype(float)
    variance += 1e-6 * np.median(variance, 0) + 1e-12 * variance.mean(0) + 1e-36
    shift: tuple[Tensor, Any] = (), ()
    if shifted:  # What the head misses of the mean is uncertainty too.
        kernel, rest = _fit_shift(z, targets.shift, variance, rng)
        variance += (z @ kernel + rest(z).numpy() - targets.shift) ** 2
        shift = scaling @ kernel, rest.after(scaling)
    regressor = fit_regressor(z, np.log(variance), rng, is_log_variance=True)
    # The logarithm of a variance from a few samples is too low in the mean, and this undoes that.
    ratios = np.exp((np.log(variance) - regressor(z).numpy()).clip(max=3))
    regressor = regressor._replace(bias=regressor.bias + np.log(ratios.mean(0)))
    root = _correlation_root(targets.root / np.exp(regressor(z)[..., None] / 2), centred, rng)
    return Head(reader, regressor.after(scaling), tf.constant(root, tf.float32), *shift)


def _fit_shift(
    z: Array, shift: Array, variance: Array, rng: np.random.Generator
) -> tuple[Array, Regressor]:
    """Returns a linear fit, which is exact for the last layer's weights, and one of the rest."""
    weight = 1 / (variance.mean(1) + np.median(variance))
    design, shares = np.c_[z, np.ones(len(z))], weight / weight.sum()
    gram = (design.T * shares) @ design + 1e-6 * np.eye(design.shape[1])
    solved = scipy.linalg.solve(gram, (design.T * shares) @ shift, assume_a="pos")
    rest = shift - design @ solved
    size = np.sqrt(shares @ rest**2) + 1e-30
    fitted = fit_regressor(z, rest / size, rng, is_log_variance=False)
    scaled = fitted._replace(kernel=fitted.kernel * size, bias=fitted.bias * size + solved[-1])
    return solved[:-1].astype(np.float32), scaled


def _log_size(squares: Tensor, weights: Tensor) -> Tensor:
    summed = tf.reshape(tf.cast(squares, tf.float32), [-1, squares.shape[-1]]) @ weights
    logs = tf.reshape(tf.math.log(summed + 1e-3), tf.concat([tf.shape(squares)[:2], [1]], 0))
    return tf.ensure_shape(logs, [*squares.shape[:2], 1])


def _reader_and_scale(features: Features) -> tuple[Reader, Array]:
    """A feature that is rarely active would be huge when it is, if its deviation were its scale.

    An extreme is one example's value, and must not be readable from the result. So each feature is
    clipped first.
    """
    weights = []
    for squares in (each[:, 0].astype(float) for each in features.squares):
        large = _large(squares)
        size = np.minimum(squares, large).mean(0) + 0.0025 * large
        inverse = np.divide(1 / len(size), size, where=size > 1e-30, out=np.zeros_like(size))
        weights.append(tf.constant(inverse[:, None], tf.float32))
    raw = Reader(weights, 0.0)(features).numpy().astype(float)
    middle = np.median(raw, 0)
    large = _large(np.abs(raw - middle))
    cut = raw.clip(middle - large, middle + large)
    centre, deviation = cut.mean(0), cut.std(0)
    varies = deviation > _LEAST_VARIATION * np.abs(cut).max(0) + 1e-30
    scale = varies / np.where(varies, deviation + 0.05 * large, 1)
    scale /= np.sqrt(np.mean((scale * deviation) ** 2)) or 1
    return Reader(weights, tf.constant(centre, tf.float32)), scale.astype(np.float32)


def _large(values: Array) -> Array:
    """Returns the mean of each column's 4th to 13th largest values."""
    return np.asarray(np.sort(values, 0)[-13:-3].mean(0))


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
