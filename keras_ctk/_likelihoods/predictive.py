"""The prediction for one output of a model, and what decisions and metrics can ask of it."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from keras_ctk._base.types import Array, Tensor


class Prediction(NamedTuple):
    """The predictive distribution of one head, for a batch. A field that does not apply is `()`.

    The tensors are arranged either as (B, T, K) or like the model's output, all in the same way.

    Attributes:
        mean: The predictive mean, or a classifier's probabilities.
        aleatoric: The variance of the noise. For a classifier, the expected entropy at each
            position.
        epistemic: The variance that comes from the weights. For a classifier, the mutual
            information at each position.
        stddev: For a regression, the predictive standard deviation.
        logits: For a classifier, the logarithms of the probabilities, or their log-odds if each
            unit is a decision of its own.
        extra: A named tuple of any further parameters that the likelihood needs.
        mask: 0 at the positions that the model masks, and 1 elsewhere.
        votes: The chance that one draw from the posterior gives each answer.
        covariance: The covariance of each output with all the outputs of its example, without
            the noise.
        features: The last hidden features, as a `Pooled`.
        members: For a mixture, the prediction of each member.
    """

    mean: Tensor
    aleatoric: Tensor = ()
    epistemic: Tensor = ()
    stddev: Tensor = ()
    logits: Tensor = ()
    extra: Any = ()
    mask: Tensor = 1.0
    votes: Tensor = ()
    covariance: Tensor = ()
    features: Tensor = ()
    members: tuple[Any, ...] = ()

    def cast(self, dtype: tf.DType) -> "Prediction":
        return tf.nest.map_structure(lambda tensor: tf.cast(tensor, dtype), self)


Region = dict[str, Tensor]
"""An interval as "lower" and "upper", or a "set" of classes. An export serves these names."""


class Predictive(abc.ABC):
    """A family of predictive distributions: it scores predictions and makes regions from them.

    Attributes:
        classifies: Whether the labels are classes.
        binary: For a classifier, whether each unit is a decision of its own.
        threshold_range: The thresholds between which `region` grows, and is finite.
    """

    classifies: ClassVar[bool]
    binary: ClassVar[bool] = False
    threshold_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    @abc.abstractmethod
    def served(self, prediction: Prediction) -> dict[str, Tensor]:
        """Returns the fields that an export serves besides the uncertainties."""

    @abc.abstractmethod
    def predictive_loss(self, prediction: Prediction, y: Tensor) -> Tensor:
        """Returns −log of the predictive probability of y, as terms to sum over the last axis."""

    @abc.abstractmethod
    def region(self, prediction: Prediction, threshold: Tensor) -> Region:
        """Returns the labels whose conformal score is at most the threshold."""

    @abc.abstractmethod
    def likely_region(self, prediction: Prediction, coverage: Tensor, width: int) -> Region:
        """Returns, for each position, the region that has this predictive probability."""

    @abc.abstractmethod
    def covers(self, region: Region, y: Tensor) -> Tensor:
        """Returns whether the region holds the labels, as (B, T, K or 1)."""

    @abc.abstractmethod
    def label_value(self, prediction: Prediction) -> Array:
        """Returns how much could be learnt from each label, as (B, T, K or 1)."""

    @abc.abstractmethod
    def mutual_information(self, aleatoric: Array, epistemic: Array) -> Array:
        """Returns the mutual information between a label and the weights, in nats."""
