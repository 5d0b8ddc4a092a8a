"""What is kept of a head's moments. Roots are large, so they are summarised inside the graph.

The results are arranged like the model's output, except for those of `KeepMoments`.
"""

import abc
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor
from keras_ctk._data.batch import absent
from keras_ctk._likelihoods.base import DRAWS, FEWEST_DRAWS, Calibration, Likelihood
from keras_ctk._likelihoods.classes import narrow_root
from keras_ctk._likelihoods.classifier import Classifier
from keras_ctk._likelihoods.many_classes import LIKELIEST, as_root, sampled_classes
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.symmetric import Symmetric
from keras_ctk._network.heads import Head
from keras_ctk._network.last_hidden import Pooled
from keras_ctk._prediction.predictor import Moments, Request

Result = TypeVar("Result")


class Summary(abc.ABC, Generic[Result]):
    """A function of one head's moments. Summaries that are equal share their graphs."""

    takes_draws: ClassVar[bool] = False
    """Whether it can do without the whole root of a head that has `many_classes`."""

    def request(self) -> Request:
        return Request()

    @abc.abstractmethod
    def __call__(
        self, moments: Moments, head: Head, likelihood: Likelihood, calibration: Calibration
    ) -> Result: ...

    def working_numbers(self, draws: int, outputs: int) -> int:
        """Returns how many numbers it needs for each output, besides the root."""
        return 0

    def check_memory(self, count: int, outputs: int, root_width: int, budget: float) -> None:
        """Refuses this many examples if their results cannot be held together."""


@dataclass(frozen=True)
class Predict(Summary[Prediction]):
    """The predictive distribution. Each option adds the `Prediction`'s field of that name."""

    takes_draws = True

    votes: bool = False
    covariance: bool = False
    features: bool = False

    def request(self) -> Request:
        return Request(hidden=self.features)

    def __call__(
        self, moments: Moments, head: Head, likelihood: Likelihood, calibration: Calibration
    ) -> Prediction:
        mean, root = moments.mean, moments.root
        if not absent(moments.noise_factor):
            calibration = calibration._replace(noise=calibration.noise * moments.noise_factor)
        found = likelihood.predictive(mean, root, calibration)._replace(mask=moments.mask)
        if self.votes and isinstance(likelihood, Classifier):
            found = found._replace(votes=likelihood.votes(mean, root, calibration))
        found = found.cast(mean.dtype)
        if self.covariance and isinstance(likelihood, Symmetric):
            root = _spread(root[..., : found.mean.shape[-1], :], calibration)
            flat = tf.reshape(root, [tf.shape(root)[0], -1, tf.shape(root)[-1]])
            found = found._replace(covariance=tf.einsum("btkr,bmr->btkm", root, flat))
        shaped = _like_output(found, moments, head)
        if likelihood.classifies:  # Its entropies are for whole positions.
            aleatoric, epistemic = _like_output(found[1:3], moments, head, keep_units=False)
            shaped = shaped._replace(aleatoric=aleatoric, epistemic=epistemic)
        if self.features:
            shaped = shaped._replace(features=moments.pooled())
        return shaped

    def working_numbers(self, draws: int, outputs: int) -> int:
        return (DRAWS if draws and self.votes else draws) + outputs * self.covariance

    def check_memory(self, count: int, outputs: int, root_width: int, budget: float) -> None:
        arguments.within_budget(
            f"A covariance over {outputs:,} outputs for each of {count:,} inputs",
            32 * count * outputs**2 * self.covariance,
            budget,
            'Pass fewer inputs at a time, use `covariance="diagonal"`',
        )


class OutputGaussian(NamedTuple):
    """A Gaussian over a head's outputs. `scale` is their standard deviations, or a float64 root."""

    mean: Tensor
    scale: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Outputs(Summary[OutputGaussian]):
    """The Gaussian over the outputs, with the `covariance` of `function_distribution`."""

    covariance: str

    def __call__(
        self, moments: Moments, head: Head, likelihood: Likelihood, calibration: Calibration
    ) -> OutputGaussian:
        scale = _spread(as_root(moments.root, moments.mean), calibration)
        if self.covariance == "diagonal":
            variance = tf.reduce_sum(tf.square(scale), -1)
            # The square root's gradient at zero is infinite, and would turn others into NaN.
            safe = tf.sqrt(tf.where(variance == 0, tf.ones_like(variance), variance))
            scale = tf.cast(tf.where(variance == 0, variance, safe), moments.mean.dtype)
        elif self.covariance == "outputs":
            scale = narrow_root(scale)
        return _like_output(OutputGaussian(moments.mean, scale, moments.mask), moments, head)

    def check_memory(self, count: int, outputs: int, root_width: int, budget: float) -> None:
        arguments.within_budget(
            f"The joint distribution over {count:,} inputs",
            16 * count * outputs * root_width * (self.covariance == "joint"),
            budget,
            'Pass fewer inputs, or use `covariance="outputs"`',
        )


class Uncalibrated(NamedTuple):
    """The fields of `Moments` with a root for tuning, and the pooled hidden features.

    For a head with `many_classes`, `mean` and `root` have only each position's likeliest classes.

    Attributes:
        sampled: For such a head with labels, the mean, root and weights of `sampled_classes`.
    """

    mean: Tensor
    root: Tensor
    mask: Tensor
    noise_factor: Tensor
    features: Pooled
    sampled: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class KeepMoments(Summary[Uncalibrated]):
    """The moments before any calibration, which tuning and familiarity read."""

    takes_draws = True

    classes: bool = False

    def request(self) -> Request:
        return Request(hidden=True, for_tuning=True, classes=self.classes)

    def __call__(
        self, moments: Moments, head: Head, likelihood: Likelihood, calibration: Calibration
    ) -> Uncalibrated:
        found = Uncalibrated(*moments[:4], moments.pooled())
        if not likelihood.many_classes:
            return found
        classes = tf.math.top_k(moments.mean, LIKELIEST).indices
        if not absent(moments.classes):
            classes, weights = sampled_classes(moments.mean, classes, moments.classes)
        mean = tf.gather(moments.mean, classes, batch_dims=2)
        root = as_root(moments.root, moments.mean, classes)
        found = found._replace(mean=mean[:, :, :LIKELIEST], root=root[:, :, :LIKELIEST])
        return found if absent(moments.classes) else found._replace(sampled=(mean, root, weights))

    def working_numbers(self, draws: int, outputs: int) -> int:
        return min(draws, FEWEST_DRAWS)


def _spread(root: Tensor, calibration: Calibration) -> Tensor:
    return tf.cast(root, tf.float64) * calibration.spread[..., None]


def _like_output(tensors: Result, moments: Moments, head: Head, keep_units: bool = True) -> Result:
    """Reshapes tensors of (B, T, K, ...) to have the model's own axes in place of B and T."""
    has_units, shape = bool(head.shape) and not head.positions_last, tf.shape(moments.native)
    positions, first = shape[:-1] if has_units else shape, 2 if has_units and keep_units else 3

    def reshaped(tensor: Tensor) -> Tensor:
        result = tf.reshape(tensor, tf.concat([positions, tf.shape(tensor)[first:]], 0))
        return tf.ensure_shape(result, [*[None] * positions.shape[0], *tensor.shape[first:]])

    return tf.nest.map_structure(reshaped, tensors)
