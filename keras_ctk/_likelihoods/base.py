"""What a likelihood provides."""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.mixture_distributions import MixturePrediction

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


class NoiseFit(NamedTuple):
    """What the outputs and labels of some examples say of their noise."""

    likelihood: "Likelihood"
    variances: Array
    """σ² for each unit."""
    shape: float = 0.0
    information: float = 1.0
    """The Fisher information in f of one label, times σ²."""


@dataclass(frozen=True)
class Likelihood(abc.ABC):
    """p(y | f) at σ = 1. H is its Fisher matrix in f, and B a root of that: BBᵀ = H.

    Attributes:
        ignore_class: A label that marks a position as having none, or a tuple of such labels.
        coordinates: If f is not the model's output itself, the map from that to f.
        draws: For a classifier, how many points its probabilities are averaged over.
    """

    name: ClassVar[str]
    classifies: ClassVar[bool]
    has_noise: ClassVar[bool]
    """Whether it is a squared loss with a scale σ."""
    additive: ClassVar[bool] = False
    """Whether a label is f plus σ times a noise, so that σ may vary with the unit and the input."""
    multivariate: ClassVar[bool] = False
    """Whether it has `standardised` and `multivariate_distribution`."""
    has_shape: ClassVar[bool] = False
    """Whether its curvature depends on a shape that `noise_fit` must find first."""
    exact_loss: ClassVar[bool] = True
    """False if `loss` and `score` are those of a normal with the same curvature."""
    domain: ClassVar[str] = ""
    """If not every output will do, what it must be and how to get there, for error messages."""
    binary: ClassVar[bool] = False
    """For a classifier, whether each unit is a decision of its own."""
    losses: ClassVar[tuple[str, ...]] = ()
    """The Keras losses that are its negative logarithm, spelled as by `choice.loss_name`."""
    served: ClassVar[dict[str, str]] = {"probabilities": "prediction"}
    """The parameter behind each field that `export` adds to the uncertainties."""

    ignore_class: Any = None
    coordinates: Callable[[Tensor], Tensor] | None = None
    draws: int = DRAWS

    @property
    def reads_logits(self) -> bool:
        return self.classifies and not self.has_noise

    @property
    def num_draws(self) -> int:
        """How many values of f `predictive` averages over, or 0 if it has a closed form."""
        return self.draws * self.classifies

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Likelihood":
        made = cls(**config)
        listed = isinstance(made.ignore_class, list)
        return replace(made, ignore_class=tuple(made.ignore_class)) if listed else made

    def get_config(self) -> dict[str, Any]:
        return {"ignore_class": self.ignore_class, "draws": self.draws}

    def sized_for(self, outputs: int, multiplications: float) -> Self:
        """With few enough draws that averaging costs less than a network of this size."""
        affordable = int(max(3 * DRAWS, multiplications / 64) / outputs) or 1
        draws = min(max(1 << (affordable.bit_length() - 1), FEWEST_DRAWS), DRAWS)
        return replace(self, draws=draws) if self.classifies else self

    def why_unsuited(self, width: int, classes_last: bool) -> str | None:
        """Why it cannot describe an output of this many units, and the way out."""
        return None

    def for_outputs(self, name: str, outputs: Array, width: int) -> Self:
        """If it has a `domain`: checked against a few examples' outputs, in the model's shape."""
        return self

    def with_argument(self, given: Any) -> Self:
        """After `from_config`, with what only the `likelihood` argument can hold."""
        return self

    def noise_fit(self, f: Array, y: Array, weight: Array, noise: float) -> NoiseFit:
        """From labelled positions, (n, K), and their weights, (n,). `noise` is a given σ or NaN."""
        return NoiseFit(self, np.ones(1))

    def reported_shape(self, shape: float) -> float | None:
        """A `Calibration`'s shape as the distribution's own parameter."""
        return None

    def num_loss_terms(self, outputs: float, width: int) -> float:
        """How many terms its Keras loss averages, for this many numbers of f."""
        return outputs

    def tuned_parameters(self, width: int) -> dict[str, bool]:
        """The parts of a `Calibration` that may be tuned, and whether each unit has its own."""
        return {"temperature": False, "spread": False, "bias": True}

    @abc.abstractmethod
    def targets(self, y: Array, shape: tuple[int, ...], width: int) -> tuple[Array, Array]:
        """Check labels against one example's output `shape`, whose last axis has `width` units.

        Returns them as (B, T, K), and as (B, T, 1) whether each position has one.
        """

    def classes(self, targets: Array) -> Array:
        """The class at each position, (B, T, 1), for `class_weight`."""
        raise ValueError(
            f"`class_weight` needs one class for each example, which the {self.name} likelihood "
            "does not have here. Use `sample_weight`."
        )

    @abc.abstractmethod
    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        """−log p(y | f), up to a constant, as terms to sum over the last axis."""

    def log_normaliser(self, noise: float) -> float:
        """The constant that `loss` leaves out, for each number of f."""
        return 0.0

    @abc.abstractmethod
    def score(self, f: Tensor, y: Tensor) -> Tensor:
        """The gradient of log p(y | f) in f."""

    @abc.abstractmethod
    def root(self, f: Tensor, z: Tensor) -> Tensor:
        """B z."""

    def root_transposed(self, f: Tensor, v: Tensor) -> Tensor:
        """Bᵀv."""
        return self.root(f, v)

    def diagonal(self, f: Tensor) -> Tensor:
        """The diagonal of H."""
        return tf.square(self.root(f, tf.ones_like(f)))

    @abc.abstractmethod
    def predictive(self, mean: Tensor, root: Tensor, calibration: Calibration) -> dict[str, Tensor]:
        """Integrate over f = mean + root·ξ, where `root` is (B, T, K, R) and ξ standard normal.

        Returns the distribution's parameters and "prediction", all (B, T, K); and "aleatoric" and
        "epistemic", which are (B, T, K) for regression and (B, T, 1) for classifiers.
        """

    def unfamiliarity(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Tensor:
        """(B, T, 2): a classifier's entropy, or else the variance of f; and that variance."""
        if self.classifies and not self.binary:  # A shift of all the logits means nothing.
            root -= tf.reduce_mean(root, -2, keepdims=True)
        variance = tf.cast(tf.reduce_sum(tf.square(root), [-2, -1])[..., None], tf.float64)
        if not self.classifies:
            return tf.concat([variance, variance], -1)
        found = self.predictive(mean, root, calibration)
        return tf.concat(
            [tf.cast(found["aleatoric"] + found["epistemic"], tf.float64), variance], -1
        )

    def votes(self, mean: Tensor, root: Tensor, calibration: Calibration) -> Tensor:
        """For a classifier, the chance that one draw of f gives each answer: (B, T, K)."""
        raise NotImplementedError

    @abc.abstractmethod
    def predictive_loss(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        """−log of the predictive probability of y, as terms to sum over the last axis."""

    @abc.abstractmethod
    def distribution(self, parameters: dict[str, Tensor]) -> Any:
        """The predictive distribution, from parameters in the model's own shapes."""

    def standardised(self, f: Array, y: Array) -> Array:
        """The residuals, each over any scale that f gives it."""
        raise NotImplementedError

    def multivariate_distribution(self, parameters: dict[str, Tensor], correlation: Array) -> Any:
        """Over each example's M outputs. "covariance" is that of f, with a last axis of M."""
        raise NotImplementedError

    def crps(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        """For regression, ∫(F(t) − [t ≥ y])² dt for the predictive distribution F of each label."""
        raise NotImplementedError

    def quantiles(self, parameters: dict[str, Tensor], levels: Array) -> Array | None:
        """Of the predictive distribution, with the axes of `levels` first; None for classes."""
        return None

    @abc.abstractmethod
    def nonconformity(self, parameters: dict[str, Tensor], y: Array) -> Array:
        """How unusual the labels are, as (B, T, K) or (B, T, 1): the least threshold of a `region`
        that holds them."""

    @abc.abstractmethod
    def region(self, parameters: dict[str, Tensor], threshold: Tensor) -> dict[str, Tensor]:
        """The labels that are no more unusual than that: "lower" and "upper", or a "set"."""

    @abc.abstractmethod
    def likely_region(
        self, parameters: dict[str, Tensor], coverage: Tensor, width: int
    ) -> dict[str, Tensor]:
        """The same with this probability under the predictive distribution, at each position."""

    @abc.abstractmethod
    def covers(self, region: dict[str, Tensor], y: Tensor) -> Tensor:
        """Whether the region holds the labels, in the shape of `nonconformity`."""

    def class_nonconformity(self, parameters: dict[str, Tensor], y: Array) -> Array | None:
        """For a classifier, (B, T, K): that of each true class, and NaN for the others."""
        return None

    def log_error_chances(self, parameters: dict[str, Tensor]) -> Tensor:
        """For a classifier, the logs of the probabilities of all answers but the likeliest."""
        raise NotImplementedError

    @abc.abstractmethod
    def mix(self, members: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """From the members' `predictive`, those of their mixture for each label alone."""

    def mixture_distribution(self, parameters: dict[str, Tensor], members: list[Any]) -> Any:
        """From the result of `mix`, and the members' distributions."""
        return MixturePrediction(members)

    @abc.abstractmethod
    def label_value(self, parameters: dict[str, Array]) -> Array:
        """How uncertain the answer is in a way that a label would mend, as (B, T, K or 1)."""

    def mutual_information(self, aleatoric: Array, epistemic: Array) -> Array:
        """Between a label and the weights, in nats."""
        return epistemic


def domains(likelihoods: Iterable[Likelihood]) -> str:
    """For an error about NaN, the causes that these likelihoods add."""
    return "".join(f"{each} " for each in sorted({each.domain for each in likelihoods} - {""}))
