"""Keras metrics of predicted distributions. Each is a weighted mean over labelled positions."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods import scores
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers import metric_inputs


class _Score(keras.metrics.Metric):
    _for_classes: ClassVar[bool | None] = None

    def __init__(self, name: str, dtype: Any, options: dict[str, Any], bins: int = 1) -> None:
        super().__init__(name=name, dtype=dtype)
        self._options = options
        self._direction = "down"
        self._sums = self.add_variable((bins,), "zeros", dtype="float64", name="sums")
        self._weight = self.add_variable((), "zeros", dtype="float64", name="weight")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        given = self._read(y_true, y_pred, sample_weight)
        parameters, y, weight = tf.nest.map_structure(
            lambda tensor: tf.cast(tensor, tf.float64), given[1:]
        )
        if sample_weight is not None:
            weight *= tf.reshape(tf.cast(sample_weight, tf.float64), [tf.shape(y)[0], -1, 1])
        values, bins = self._measure(Scored(given.likelihood, parameters, y, weight))
        weight = tf.broadcast_to(weight, tf.shape(values))
        bins = tf.broadcast_to(bins, tf.shape(values))
        terms = tf.math.multiply_no_nan(values, weight)
        self._sums.assign_add(tf.math.unsorted_segment_sum(terms, bins, self._sums.shape[0]))
        self._weight.assign_add(tf.reduce_sum(weight))

    def result(self) -> Tensor:
        return tf.cast(self._total() / self._weight.value, self.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._options}

    def _read(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor) -> Scored:
        option = self._options.get
        given = None
        if self._for_classes is not False or metric_inputs.is_attached(y_pred):
            plain = (
                option("from_logits", False),
                option("multi_label", False),
                option("ignore_class"),
            )
            given = metric_inputs.read(y_true, y_pred, *plain, sample_weight)
        if given is None or self._for_classes not in (None, given.likelihood.classifies):
            wanted = "a classifier" if self._for_classes else "a Laplace wrapper for regression"
            raise ValueError(f"{type(self).__name__} is a metric for {wanted}.")
        return given

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        """Values as (B, T, any), and the bin of each."""
        raise NotImplementedError

    def _total(self) -> Tensor:
        return tf.reduce_sum(self._sums.value)


@serializable
class NegativeLogLikelihood(_Score):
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
        super().__init__(name, dtype, _plain_options(from_logits, multi_label, ignore_class))

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        terms = given.likelihood.predictive_loss(given.parameters, given.y)
        return tf.reduce_sum(terms, -1, keepdims=True), 0


@serializable
class BrierScore(_Score):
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
        super().__init__(name, dtype, _plain_options(from_logits, multi_label, ignore_class))

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        return scores.brier(given.parameters["prediction"], given.y, given.likelihood.binary), 0


@serializable
class ExpectedCalibrationError(_Score):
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
        options = _plain_options(from_logits, multi_label, ignore_class) | {"num_bins": num_bins}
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
class IntervalCoverage(_Score):
    """For a regression wrapper: the share of labels inside `predict_interval(x, coverage)`."""

    _for_classes = False

    def __init__(
        self, coverage: float = 0.95, *, name: str = "coverage", dtype: Any = None
    ) -> None:
        super().__init__(name, dtype, {"coverage": arguments.fraction("coverage", coverage)})
        self._direction = None  # type: ignore[assignment]

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        mean, stddev = given.parameters["prediction"], given.parameters["stddev"]
        return scores.covered(mean, stddev, given.y, self._options["coverage"]), 0


@serializable
class CRPS(_Score):
    """For a regression wrapper: the continuous ranked probability score, in the labels' units."""

    _for_classes = False

    def __init__(self, *, name: str = "crps", dtype: Any = None) -> None:
        super().__init__(name, dtype, {})

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        return scores.crps(given.parameters["prediction"], given.parameters["stddev"], given.y), 0


def _plain_options(
    from_logits: bool, multi_label: bool, ignore_class: int | None
) -> dict[str, Any]:
    return {"from_logits": from_logits, "multi_label": multi_label, "ignore_class": ignore_class}
