"""A Keras metric that is a weighted mean over labelled positions."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._wrappers import metric_inputs


class MeanScore(keras.metrics.Metric):
    _for_classes: ClassVar[bool | None] = None

    def __init__(self, name: str, dtype: Any, options: dict[str, Any], bins: int = 1) -> None:
        super().__init__(name=name, dtype=dtype)
        self._options = options
        self._direction = "down"
        self._sums = self.add_variable((bins,), "zeros", dtype="float64", name="sums")
        self._weight = self.add_variable((), "zeros", dtype="float64", name="weight")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        given = self._read(y_true, y_pred, sample_weight)
        prediction, y, weight = tf.nest.map_structure(
            lambda tensor: tf.cast(tensor, tf.float64), given[1:]
        )
        if sample_weight is not None:
            weight *= tf.reshape(tf.cast(sample_weight, tf.float64), [tf.shape(y)[0], -1, 1])
        values, bins, weight = self._weighted(Scored(given.family, prediction, y, weight), y_pred)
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
        if self._for_classes is not False or metric_inputs.attached(y_pred):
            plain = (
                option("from_logits", False),
                option("multi_label", False),
                option("ignore_class"),
            )
            given = metric_inputs.read(y_true, y_pred, *plain, sample_weight)
        if given is None or self._for_classes not in (None, given.family.classifies):
            wanted = "a classifier" if self._for_classes else "a Laplace wrapper for regression"
            raise ValueError(f"{type(self).__name__} is a metric for {wanted}.")
        return given

    def _weighted(self, given: Scored, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `_measure` gives, and the weights of its values."""
        return *self._measure(given), given.weight

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        """Values as (B, T, any), and the bin of each."""
        raise NotImplementedError

    def _total(self) -> Tensor:
        return tf.reduce_sum(self._sums.value)


def plain_options(
    from_logits: bool = False, multi_label: bool = False, ignore_class: int | None = None
) -> dict[str, Any]:
    return {"from_logits": from_logits, "multi_label": multi_label, "ignore_class": ignore_class}
