"""Keras metrics of predicted distributions. Each is a weighted mean over labelled positions."""

from typing import Any, cast

import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods import scores
from keras_ctk._likelihoods.regression import Quantities
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._metrics.base import MeanScore, plain_options
from keras_ctk._saving.file_format import serializable


@serializable
class NegativeLogLikelihood(MeanScore):
    """The mean of −log p(y | x), in nats. Lower is better.

    The mean is over examples, or over tokens or pixels if an example has several labels. Use it
    with any wrapper, or with a plain Keras classifier. A wrapper supplies `from_logits`,
    `multi_label` and `ignore_class` itself.

    Args:
        from_logits: For a plain classifier, whether its outputs are logits.
        multi_label: For a plain classifier, whether each unit is a binary label of its own.
        ignore_class: For a plain classifier, a class number whose labels are left out.
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.

    Raises:
        ValueError: On an update, if the labels' shape does not match the predictions'.

    Example:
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
        terms = given.family.predictive_loss(given.prediction, given.y)
        return tf.reduce_sum(terms, -1, keepdims=True), 0


@serializable
class BrierScore(MeanScore):
    """The mean squared error of a classifier's probabilities. Lower is better.

    An example scores Σₖ(pₖ − yₖ)² over the classes, and a binary label scores (p − y)². Use it with
    a wrapper or with a plain Keras classifier.

    Args:
        from_logits: For a plain classifier, whether its outputs are logits.
        multi_label: For a plain classifier, whether each unit is a binary label of its own.
        ignore_class: For a plain classifier, a class number whose labels are left out.
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.

    Raises:
        ValueError: On an update, if the model is a wrapper for regression, or the labels' shape
            does not match the predictions'.

    Example:
        >>> import keras_ctk as ctk
        >>> float(ctk.metrics.BrierScore()([0], [[0.75, 0.25]]))
        0.125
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
        return scores.brier(given.prediction.mean, given.y, given.family.binary), 0


@serializable
class ExpectedCalibrationError(MeanScore):
    """The mean gap between a classifier's confidence and its accuracy. Lower is better.

    Predictions are binned by the probability of their most likely class, and each bin's gap is
    weighted by its size. Chance alone makes the result positive, so compare it only between data
    sets of the same size. Use it with a wrapper or with a plain Keras classifier.

    Args:
        num_bins: The number of bins of confidence, which have equal width.
        from_logits: For a plain classifier, whether its outputs are logits.
        multi_label: For a plain classifier, whether each unit is a binary label of its own.
        ignore_class: For a plain classifier, a class number whose labels are left out.
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.

    Raises:
        ValueError: If `num_bins` is not a positive integer. On an update, if the model is a wrapper
            for regression, or the labels' shape does not match the predictions'.

    Example:
        >>> import keras_ctk as ctk
        >>> metric = ctk.metrics.ExpectedCalibrationError()
        >>> float(metric([0, 1], [[0.75, 0.25], [0.75, 0.25]]))  # 75% confident and 50% right
        0.25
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
        confidence, right = scores.top_label(given.prediction.mean, given.y, given.family.binary)
        count = self._options["num_bins"]
        bins = tf.clip_by_value(tf.cast(confidence * count, tf.int32), 0, count - 1)
        return confidence - right, bins

    def _total(self) -> Tensor:
        return tf.reduce_sum(tf.abs(self._sums.value))


@serializable
class CRPS(MeanScore):
    """The continuous ranked probability score of a regression wrapper. Lower is better.

    It extends the mean absolute error to predicted distributions, and has the labels' units.

    Args:
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.

    Raises:
        ValueError: On an update, if the model is not a wrapper for regression.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> x, y = np.ones((6, 1)), np.array([0.0, 1.0, 2.0, 2.0, 3.0, 9.0])
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian", noise_scale=1.0)
        >>> _ = bayes.fit(x, y, verbose=0)
        >>> bayes.compile(metrics=[ctk.metrics.CRPS()])
        >>> round(bayes.evaluate(x[2:4], y[2:4], verbose=0, return_dict=True)["crps"], 3)
        0.252
    """

    _for_classes = False

    def __init__(self, *, name: str = "crps", dtype: Any = None) -> None:
        super().__init__(name, dtype, {})

    def _measure(self, given: Scored) -> tuple[Tensor, Tensor]:
        return cast(Quantities, given.family).crps(given.prediction, given.y), 0
