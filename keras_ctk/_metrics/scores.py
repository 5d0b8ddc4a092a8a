"""Keras metrics of predicted distributions. Each is a weighted mean over labelled positions."""

from typing import Any

import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods import scores
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._metrics.base import MeanScore, plain_options
from keras_ctk._saving.file_format import serializable


@serializable
class NegativeLogLikelihood(MeanScore):
    """−log p(y | x) in nats: for each example, or for each token or pixel if it has several.

    Args:
        from_logits: For a plain classifier, whether its outputs are logits.
        multi_label: For a plain classifier, whether each unit is a label of its own.
        ignore_class: For a plain classifier, a label that does not count. A wrapper knows all
            three by itself.

    >>> import keras_ctk as ctk
    >>> round(float(ctk.metrics.NegativeLogLikelihood()([0], [[0.5, 0.5]])), 3)
    0.693
    """

    def __init__(
        self,
        *,
        from_logits: bool = False,
        multi_label: bool = False,
        ignore_class: int | None = None,
        name: str = "nll",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, dtype, plain_options(from_logits, multi_label, ignore_class))

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        terms = given.likelihood.predictive_loss(given.parameters, given.y)
        return tf.reduce_sum(terms, -1, keepdims=True), 0


@serializable
class BrierScore(MeanScore):
    """Σₖ(pₖ − yₖ)² over the classes, or (p − y)² for each binary label.

    It takes the arguments of `NegativeLogLikelihood`.
    """

    _for_classes = True

    def __init__(
        self,
        *,
        from_logits: bool = False,
        multi_label: bool = False,
        ignore_class: int | None = None,
        name: str = "brier",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, dtype, plain_options(from_logits, multi_label, ignore_class))

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        return scores.brier(given.parameters["prediction"], given.y, given.likelihood.binary), 0


@serializable
class ExpectedCalibrationError(MeanScore):
    """The mean gap between confidence in the likeliest class and accuracy, over equal bins.

    Chance alone makes it positive, so compare it only on data of one size. Besides `num_bins` it
    takes the arguments of `NegativeLogLikelihood`.
    """

    _for_classes = True

    def __init__(
        self,
        num_bins: int = 15,
        *,
        from_logits: bool = False,
        multi_label: bool = False,
        ignore_class: int | None = None,
        name: str = "ece",
        dtype: Any = None,
    ) -> None:
        options = plain_options(from_logits, multi_label, ignore_class) | {"num_bins": num_bins}
        super().__init__(name, dtype, options, arguments.whole("num_bins", num_bins))

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        confidence, right = scores.top_label(
            given.parameters["prediction"], given.y, given.likelihood.binary
        )
        count = self._options["num_bins"]
        bins = tf.clip_by_value(tf.cast(confidence * count, tf.int32), 0, count - 1)
        return confidence - right, bins

    def _total(self) -> Tensor:
        return tf.reduce_sum(tf.abs(self._sums.value))


@serializable
class CRPS(MeanScore):
    """For a regression wrapper: the continuous ranked probability score, in the labels' units."""

    _for_classes = False

    def __init__(self, *, name: str = "crps", dtype: Any = None) -> None:
        super().__init__(name, dtype, {})

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        return given.likelihood.crps(given.parameters, given.y), 0
