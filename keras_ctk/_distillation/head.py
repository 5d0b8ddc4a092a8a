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
from keras_ctk._data.batch import Batch, absent
from keras_ctk._distillation.distance import Distance, fit_distance
from keras_ctk._distillation.features import Features
from keras_ctk._distillation.regressor import Regressor, fit_regressor
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._network.last_hidden import at_every_position

_MAX_ROOT_WIDTH = 32
_MAX_CORRELATED = 1024
"""More units than this get a random root, which makes them nearly independent."""
_NEAR_SHARE = 0.4
"""Of the rows that a regression's head trains on, however many far ones there are."""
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
        distance: A regression's `log_variance` also reads this, and gives what its slope leaves.
        shift_kernel: (D, K): the linear part of the shift, or `()` if the mean is not shifted.
        shift: Gives the rest of the shift, or `()`.
    """

    reader: Reader
    log_variance: Regressor
    correlation_root: Tensor
    distance: Distance | tuple[()] = ()
    shift_kernel: Tensor = ()
    shift: Regressor | tuple[()] = ()

    def __call__(self, features: Features, f: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean as (B, T, K) and the root as (B, T, K, R), for the network's output."""
        z, shape = self.reader(features), tf.shape(f)

        def like_output(rows: Tensor) -> Tensor:
            return tf.ensure_shape(tf.cast(tf.reshape(rows, shape), f.dtype), f.shape)

        deviation = like_output(tf.exp(_log_variance(self.log_variance, self.distance, z) * 0.5))
        if self.shift:
            f += like_output(z @ self.shift_kernel + self.shift(z))
        return f, deviation[..., None] * tf.cast(self.correlation_root, f.dtype)

    def to_arrays(self) -> dict[str, Array]:
        weights, centre = self.reader
        named = {f"channel_weights.{n}": each for n, each in enumerate(weights)}
        named |= {"centre": centre, "correlation_root": self.correlation_root}
        named |= {} if absent(self.shift_kernel) else {"shift_kernel": self.shift_kernel}
        for part in ("log_variance", "distance", "shift"):
            if values := getattr(self, part):
                named |= {f"{part}.{name}": each for name, each in values._asdict().items()}
        return {name: each.numpy() for name, each in named.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Head":
        named = {name: tf.constant(each) for name, each in arrays.items()}
        layers = range(sum(name.startswith("channel_weights.") for name in named))
        weights = [named[f"channel_weights.{n}"] for n in layers]

        def part(name: str, kind: Any) -> Any:
            keys = [f"{name}.{field}" for field in kind._fields]
            return kind(*(named[key] for key in keys)) if keys[0] in named else ()

        return cls(
            Reader(weights, named["centre"]),
            part("log_variance", Regressor),
            named["correlation_root"],
            part("distance", Distance),
            named.get("shift_kernel", ()),
            part("shift", Regressor),
        )


def fit_head(
    rows: Batch, likelihood: Likelihood, is_shifted: bool, is_noisy: bool, rng: np.random.Generator
) -> Head:
    """Fits a head to the training rows of `sample_rows`. `is_noisy` targets come from samples."""
    features, targets, is_far = rows.x, rows.y, rows.extra[1]
    reader, scale = _reader_and_scale(features)
    scaling = tf.constant(np.diag(scale))
    z, variance = reader(features).numpy() * scale, targets.variance.astype(float)
    # A regression's far rows can be larger by so much that they must set no scale.
    usual = np.full(len(z), True) if likelihood.classifies else ~is_far
    variance += 1e-6 * np.median(variance[usual], 0) + 1e-12 * variance[usual].mean(0) + 1e-36
    shift: tuple[Tensor, Any] = (), ()
    if is_shifted:  # What the head misses of the mean is uncertainty too.
        kernel, rest = _fit_shift(z, targets.shift, variance, rng)
        variance += (z @ kernel + rest(z).numpy() - targets.shift) ** 2
        shift = scaling @ kernel, rest.after(scaling)
    logs = np.log(variance)
    distance: Distance | tuple[()] = ()
    if likelihood.classifies:
        regressor = fit_regressor(z, logs, rng, is_log_variance=True, is_noisy=True)
    else:
        distance = fit_distance(z, is_far, logs)
        regressor = _fit_beside_distance(distance, z, logs, is_far, is_noisy, rng)
    # The logarithm of a variance from a few samples is too low in the mean, and this undoes that.
    ratios = np.exp((logs - _log_variance(regressor, distance, z).numpy())[usual].clip(max=3))
    regressor = regressor._replace(bias=regressor.bias + np.log(ratios.mean(0)))
    deviations = np.exp(_log_variance(regressor, distance, z)[..., None] / 2)
    root = _correlation_root(targets.root / deviations, is_centred(likelihood), rng)
    if distance:
        distance = distance._replace(kernel=scaling @ distance.kernel)
        scaling = tf.constant(np.diag(np.r_[scale, np.ones(len(distance.centre), np.float32)]))
    return Head(reader, regressor.after(scaling), tf.constant(root, tf.float32), distance, *shift)


def is_centred(likelihood: Likelihood) -> bool:
    """Whether a shift of all the units means nothing, so that it is left out of the variance."""
    return likelihood.classifies and not likelihood.binary


def _log_variance(regressor: Regressor, distance: Distance | tuple[()], z: Tensor) -> Tensor:
    if not distance:
        return regressor(z)
    distances = distance(z)
    return regressor(tf.concat([z, distances], 1)) + distance.slope * distances[:, :1]


def _fit_beside_distance(
    distance: Distance,
    z: Array,
    logs: Array,
    is_far: Array,
    is_noisy: bool,
    rng: np.random.Generator,
) -> Regressor:
    """Fits what the distance's slope leaves of the log-variances."""
    distances = distance(z).numpy()
    shares = np.where(is_far, (1 - _NEAR_SHARE) * np.mean(~is_far), _NEAR_SHARE * is_far.mean())
    rest = logs - float(distance.slope) * distances[:, :1]
    chances = shares / shares.sum() if is_far.any() else None
    return fit_regressor(np.c_[z, distances], rest, rng, True, is_noisy, chances)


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
