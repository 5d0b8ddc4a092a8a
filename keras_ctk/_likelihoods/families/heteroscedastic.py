"""The Gaussian likelihood whose variance the network predicts too."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.regression import from_variances, output_variance
from keras_ctk._likelihoods.symmetric import Symmetric

# Each name's function, and the power of its result that is the variance.
_LINKS = {
    "log_variance": (tf.exp, 1),
    "log_stddev": (tf.exp, 2),
    "softplus_variance": (tf.nn.softplus, 1),
    "softplus_stddev": (tf.nn.softplus, 2),
    "variance": (tf.identity, 1),
    "stddev": (tf.identity, 2),
}


@dataclass(frozen=True, kw_only=True)
class Heteroscedastic:
    """A Gaussian `likelihood` for a model that predicts both a mean and its noise.

    The output's last axis holds K means and K numbers that give their noise. The network is
    linearised in the mean m and in s = log v, where v is the noise's variance. The curvature is the
    Fisher matrix diag(1/v, ½), because the Hessian is indefinite. A prediction has the variance
    Var(m) + exp(s), with s at its mean. `function_distribution` is over the K means followed by the
    K values of s.

    Args:
        layout: `"concatenated"` if all the means come first, or `"interleaved"` if each mean is
            followed by its noise.
        link: What the model's number for the noise is. `"log_variance"` and `"log_stddev"` go
            through an exponential, and `"softplus_variance"` and `"softplus_stddev"` through a
            softplus. Use `"variance"` or `"stddev"` if the model already makes it positive.
        floor: The constant that the training loss added to that variance or standard deviation.

    Raises:
        ValueError: If `layout` or `link` is unknown, or `floor` is negative.

    Example:
        >>> import keras, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        >>> likelihood = ctk.likelihoods.Heteroscedastic(layout="concatenated", link="log_variance")
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood=likelihood)
    """

    layout: Literal["concatenated", "interleaved"]
    link: str
    floor: float = 0.0

    def __post_init__(self) -> None:
        arguments.one_of("layout", self.layout, ("concatenated", "interleaved"))
        arguments.one_of("link", self.link, tuple(_LINKS))
        if self.floor != 0:
            arguments.positive("floor", self.floor)


@dataclass(frozen=True)
class _Coordinates:
    """The model's output ↦ (m, s). Equal ones share their traces."""

    form: Heteroscedastic

    def __call__(self, output: Tensor) -> Tensor:
        if self.form.layout == "interleaved":
            mean, noise = output[..., 0::2], output[..., 1::2]
        else:
            mean, noise = _halves(output)
        function, power = _LINKS[self.form.link]
        if function is not tf.exp or self.form.floor:
            noise = tf.math.log(function(noise) + self.form.floor)
        return tf.concat([mean, power * noise], -1)


class MeanAndVariance(Symmetric):
    """f is (m, s)."""

    name = "heteroscedastic"
    has_noise = False

    coordinates: _Coordinates

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MeanAndVariance":
        form = {name: value for name, value in config.items() if name != "ignore_class"}
        ignored = tuple(config.get("ignore_class") or ()) or None
        return cls(ignored, _Coordinates(Heteroscedastic(**form)))

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self.coordinates.form) | {"ignore_class": self.ignore_class}

    def why_unsuited(self, width: int, classes_last: bool) -> str | None:
        odd = "its last axis has odd length. Concatenate the means and their noise into it"
        return odd if width % 2 else None

    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        return super().targets(y, (*shape[:-1], width // 2), width // 2)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        mean, s = _halves(f)
        return (tf.square(y - mean) * tf.exp(-s) + s) / 2

    def log_normaliser(self, noise: float) -> float:
        return math.log(2 * math.pi) / 4

    def score(self, f: Tensor, y: Tensor) -> Tensor:
        mean, s = _halves(f)
        slope = (y - mean) * tf.exp(-s)
        return tf.concat([slope, (slope * (y - mean) - 1) / 2], -1)

    def root(self, f: Tensor, z: Tensor) -> Tensor:
        _, s = _halves(f)
        return z * tf.concat([tf.exp(-s / 2), tf.ones_like(s) * 0.5**0.5], -1)

    def standardised(self, f: Array, y: Array) -> Array:
        mean, s = _halves(f)
        return np.asarray((y - mean) * np.exp(-s / 2))

    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Prediction:
        mean, s = _halves(mean)
        noise = tf.exp(tf.cast(s, tf.float64))
        epistemic = output_variance(root[..., : s.shape[-1], :], calibration.spread)
        return from_variances(mean, noise, epistemic)


def _halves(f: Tensor) -> tuple[Tensor, Tensor]:
    return f[..., : f.shape[-1] // 2], f[..., f.shape[-1] // 2 :]
