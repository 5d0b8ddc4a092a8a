"""What a likelihood provides. Each kind of caller needs one of its three parts.

The curvature and the solvers use `Loss`. Prediction and tuning use `Averaging`. Decisions and
metrics use `Predictive`, which a mixture of regressions also has without being a likelihood.
"""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.predictive import Prediction, Predictive

DRAWS = 512
FEWEST_DRAWS = 64


class Calibration(NamedTuple):
    """The numbers, all float64, that turn a Gaussian over one head's outputs into a prediction."""

    noise: Tensor
    """σ: a scalar, one for each unit, or within a batch one for each label."""
    spread: Tensor
    """A factor on the Gaussian's standard deviations."""
    temperature: Tensor
    bias: Tensor
    """Added to the logits after the temperature."""
    shape: Tensor
    """How much heavier the noise's tails are than a normal's or a Poisson's, which have 0."""


def calibration_at(noise: Array, shape: float = 0.0) -> Calibration:
    """Returns the untuned calibration for this noise."""
    return Calibration(*(tf.constant(each, tf.float64) for each in (noise, 1.0, 1.0, 0.0, shape)))


class NoiseFit(NamedTuple):
    """What the outputs and labels of some examples say of their noise."""

    likelihood: "Likelihood"
    variances: Array
    """σ² for each unit."""
    shape: float = 0.0
    information: float = 1.0
    """The Fisher information in f of one label, times σ²."""


class Loss(abc.ABC):
    """−log p(y | f) at σ = 1. H is its Fisher matrix in f, and B is a root of that: BBᵀ = H.

    Attributes:
        exact_loss: False if `loss` and `score` are those of a normal with the same curvature.
        losses: The Keras losses that equal it, spelled as `choice.loss_name` spells them.
    """

    exact_loss: ClassVar[bool] = True
    losses: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        """Returns −log p(y | f), up to a constant, as terms to sum over the last axis."""

    def log_normaliser(self, noise: float) -> float:
        """Returns the constant that `loss` leaves out, for each number of f."""
        return 0.0

    def num_loss_terms(self, outputs: float, width: int) -> float:
        """Returns how many terms the Keras loss averages, for this many numbers of f."""
        return outputs

    @abc.abstractmethod
    def score(self, f: Tensor, y: Tensor) -> Tensor:
        """Returns the gradient of log p(y | f) in f."""

    @abc.abstractmethod
    def root(self, f: Tensor, z: Tensor) -> Tensor:
        """Returns B z."""

    def root_transposed(self, f: Tensor, v: Tensor) -> Tensor:
        """Returns Bᵀv."""
        return self.root(f, v)

    def diagonal(self, f: Tensor) -> Tensor:
        """Returns the diagonal of H."""
        return tf.square(self.root(f, tf.ones_like(f)))


class Averaging(abc.ABC):
    """Averages the distribution of a label over a Gaussian f = mean + root·ξ.

    `mean` is (B, T, K), `root` is (B, T, K, R), and ξ is standard normal.
    """

    @property
    def num_draws(self) -> int:
        """How many values of f `predictive` averages over, or 0 if it has a closed form."""
        return 0

    @abc.abstractmethod
    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Prediction:
        """Returns the predictive distribution, arranged as (B, T, K)."""

    @abc.abstractmethod
    def tuned_parameters(self, width: int) -> dict[str, bool]:
        """Maps each part of a `Calibration` that may be tuned to whether each unit has its own."""

    @abc.abstractmethod
    def unfamiliarity(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Tensor:
        """Returns (B, T, 2): a measure of the total uncertainty, and the variance of f."""

    @abc.abstractmethod
    def distribution(self, prediction: Prediction) -> Any:
        """Returns a prediction in the model's own shapes as a TFP distribution."""

    @abc.abstractmethod
    def mix(self, members: Sequence[Prediction]) -> Prediction:
        """Returns the prediction of an equal mixture, for each label alone."""

    @abc.abstractmethod
    def mixture_distribution(self, mixed: Prediction, members: list[Any]) -> Any:
        """Returns the TFP distribution of a mixture, from `mix` and the members' distributions."""


@dataclass(frozen=True)
class Likelihood(Loss, Averaging, Predictive):
    """p(y | f): the three parts, with the checks of labels and outputs and a config.

    Attributes:
        has_noise: Whether it is a squared loss with a scale σ.
        additive: Whether a label is f plus σ times a noise, so that σ may vary with the unit and
            the input.
        has_shape: Whether its curvature depends on a shape that `noise_fit` must find first.
        domain: If not every output is valid, a sentence for error messages that says what is.
        ignore_class: A label that marks a position as having none, or a tuple of such labels.
        coordinates: If f is not the model's output itself, the map from that output to f.
        draws: For a classifier, how many points its probabilities are averaged over.
        many_classes: Whether it predicts and is tuned as the module of that name describes.
    """

    name: ClassVar[str]
    has_noise: ClassVar[bool]
    additive: ClassVar[bool] = False
    has_shape: ClassVar[bool] = False
    domain: ClassVar[str] = ""

    ignore_class: Any = None
    coordinates: Callable[[Tensor], Tensor] | None = None
    draws: int = DRAWS
    many_classes: bool = False

    @property
    def reads_logits(self) -> bool:
        return self.classifies and not self.has_noise

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Likelihood":
        made = cls(**config)
        listed = isinstance(made.ignore_class, list)
        return replace(made, ignore_class=tuple(made.ignore_class)) if listed else made

    def get_config(self) -> dict[str, Any]:
        config = {"ignore_class": self.ignore_class, "draws": self.draws}
        return config | ({"many_classes": True} if self.many_classes else {})

    def with_argument(self, given: Any) -> Self:
        """Completes the result of `from_config` with what only the `likelihood` argument holds."""
        return self

    def sized_for(self, outputs: int, multiplications: float) -> Self:
        """Returns it with so few draws that averaging costs less than a network of this size."""
        return self

    def for_width(self, width: int) -> Self:
        """Returns it in the form that suits an output with this many units."""
        return self

    def for_one_pass(self, outputs: int, multiplications: float, root_width: int) -> Self:
        """Returns it with so few draws that averaging costs only a part of that network's time."""
        return self

    def why_unsuited(self, width: int, classes_last: bool) -> str | None:
        """Returns why it cannot describe an output of this many units, with the remedy."""
        return None

    def for_outputs(self, name: str, outputs: Array, width: int) -> Self:
        """Checks the outputs for a few examples, in the model's shape, against `domain`."""
        return self

    def noise_fit(self, f: Array, y: Array, weight: Array, noise: float) -> NoiseFit:
        """Fits the noise to rows (n, K) with weights (n,). `noise` is σ if given, or else NaN."""
        return NoiseFit(self, np.ones(1))

    def reported_shape(self, shape: float) -> float | None:
        """Converts the shape of a `Calibration` to the distribution's own parameter."""
        return None

    @abc.abstractmethod
    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        """Checks labels against one example's output `shape`, whose last axis has `width` units.

        Returns them as (B, T, K), and as (B, T, 1) whether each position has one.
        """

    def classes(self, targets: Array) -> Array:
        """Returns the class at each position, as (B, T, 1), for `class_weight`."""
        raise ValueError(
            f"`class_weight` needs one class for each example, which the {self.name} likelihood "
            "does not have here. Use `sample_weight`."
        )


def domains(likelihoods: Iterable[Likelihood]) -> str:
    """Returns the causes of NaN that these likelihoods add, for an error message."""
    return "".join(f"{each} " for each in sorted({each.domain for each in likelihoods} - {""}))
