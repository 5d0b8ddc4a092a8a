"""Keras metrics of prediction intervals, prediction sets and accepted examples.

On a conformalized wrapper, they measure the conformal intervals and sets.
"""

from typing import Any

import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor
from keras_ctk._decisions.scores import any_wrong, confidence
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._metrics.base import MeanScore, plain_options
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers import metric_inputs

# AURC bins `confidence`, which is minus the log of an example's expected number of errors. The
# range runs from e¹⁶ errors, for an example with very many labels, to a chance of error of e⁻⁴⁰.
_BINS, _LOWEST, _HIGHEST = 8192, -16.0, 40.0


class _OfRegion(MeanScore):
    needs_decisions = True

    """A metric of a prediction region, which is an interval or a set of classes."""

    def __init__(self, coverage: float, name: str, dtype: Any, **options: Any) -> None:
        super().__init__(
            name, dtype, {"coverage": arguments.fraction("coverage", coverage), **options}
        )

    def _region(self, given: Scored, y_pred: Tensor) -> dict[str, Tensor]:
        option, decisions = self._options.get, metric_inputs.attached(y_pred)
        if decisions is not None:
            return decisions.region(
                self._options["coverage"], option("joint", False), option("by_class", False)
            )
        if option("by_class"):
            raise ValueError("`by_class=True` needs a wrapper that has been conformalized.")
        level = tf.constant(option("coverage"), tf.float64)
        return given.family.likely_region(given.prediction, level, given.y.shape[-1])


class _Coverage(_OfRegion):
    """The share of labels that lie inside the prediction region."""

    def _weighted(self, given: Scored, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        covered = given.family.covers(self._region(given, y_pred), given.y)
        weight = given.weight
        if self._options.get("joint"):
            covered = tf.reduce_all(covered | (weight == 0), [1, 2], keepdims=True)
            weight = tf.reduce_max(weight, 1, keepdims=True)
        return tf.cast(covered, tf.float64), 0, weight


@serializable
class IntervalCoverage(_Coverage):
    """The share of labels that lie inside a regression wrapper's `predict_interval`.

    Args:
        coverage: The probability with which an interval should hold the label, between 0 and 1.
        joint: Whether to use the joint intervals, and count the share of examples whose labels for
            this output all lie inside them.
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.

    Raises:
        ValueError: If `coverage` is not between 0 and 1, or on an update if the model is not a
            wrapper for regression.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> x, y = np.ones((6, 1)), np.array([0.0, 1.0, 2.0, 2.0, 3.0, 9.0])
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian", noise_scale=1.0)
        >>> _ = bayes.fit(x, y, verbose=0)
        >>> bayes.compile(metrics=[ctk.metrics.IntervalCoverage(0.9)])
        >>> bayes.evaluate(x[2:], y[2:], verbose=0, return_dict=True)["coverage"]
        0.75
    """

    _for_classes = False

    def __init__(
        self,
        coverage: float = 0.95,
        *,
        joint: bool = False,
        name: str = "coverage",
        dtype: Any = None,
    ) -> None:
        super().__init__(coverage, name, dtype, joint=joint)
        del self._direction  # Neither more nor less is better, so callbacks must be given a mode.


@serializable
class IntervalWidth(_OfRegion):
    """The mean width of a regression wrapper's `predict_interval`, in the labels' units.

    Args:
        coverage: The probability with which an interval should hold the label, between 0 and 1.
        joint: Whether to measure the joint intervals, which hold all of an example's labels at
            once.
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.

    Raises:
        ValueError: If `coverage` is not between 0 and 1, or on an update if the model is not a
            wrapper for regression.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> x, y = np.ones((6, 1)), np.array([0.0, 1.0, 2.0, 2.0, 3.0, 9.0])
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian", noise_scale=1.0)
        >>> _ = bayes.fit(x, y, verbose=0)
        >>> bayes.compile(metrics=[ctk.metrics.IntervalWidth(0.9)])
        >>> round(bayes.evaluate(x, y, verbose=0, return_dict=True)["width"], 2)
        3.55
    """

    _for_classes = False

    def __init__(
        self, coverage: float = 0.95, *, joint: bool = False, name: str = "width", dtype: Any = None
    ) -> None:
        super().__init__(coverage, name, dtype, joint=joint)

    def _weighted(self, given: Scored, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        region = self._region(given, y_pred)
        return region["upper"] - region["lower"], 0, given.weight


@serializable
class SetCoverage(_Coverage):
    """The share of labels that lie inside a classifier's prediction sets.

    A wrapper's sets are those of `predict_set`. For a plain Keras classifier, each set is the
    smallest one whose probabilities add up to `coverage`.

    Args:
        coverage: The probability with which a set should hold the label, between 0 and 1.
        by_class: Whether to use the sets that have this coverage for each class. This needs a
            conformalized wrapper.
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.
        **options: For a plain classifier, `from_logits`, `multi_label` and `ignore_class`, as in
            `NegativeLogLikelihood`.

    Raises:
        ValueError: If `coverage` is not between 0 and 1. On an update, if the model is not a
            classifier, or `by_class` is set and the model is not a conformalized wrapper.

    Example:
        >>> import keras_ctk as ctk
        >>> float(ctk.metrics.SetCoverage(0.8)([1, 2], [[0.6, 0.3, 0.1]] * 2))
        0.5
    """

    _for_classes = True

    def __init__(
        self,
        coverage: float = 0.95,
        *,
        by_class: bool = False,
        name: str = "set_coverage",
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(coverage, name, dtype, by_class=by_class, **plain_options(**options))
        del self._direction  # Neither more nor less is better, so callbacks must be given a mode.


@serializable
class SetSize(_OfRegion):
    """The mean number of classes in a classifier's prediction sets. Lower is better.

    The sets are the ones that `SetCoverage` measures.

    Args:
        coverage: The probability with which a set should hold the label, between 0 and 1.
        by_class: Whether to use the sets that have this coverage for each class. This needs a
            conformalized wrapper.
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.
        **options: For a plain classifier, `from_logits`, `multi_label` and `ignore_class`, as in
            `NegativeLogLikelihood`.

    Raises:
        ValueError: If `coverage` is not between 0 and 1. On an update, if the model is not a
            classifier, or `by_class` is set and the model is not a conformalized wrapper.

    Example:
        >>> import keras_ctk as ctk
        >>> float(ctk.metrics.SetSize(0.8)([1], [[0.6, 0.3, 0.1]]))
        2.0
    """

    _for_classes = True

    def __init__(
        self,
        coverage: float = 0.95,
        *,
        by_class: bool = False,
        name: str = "set_size",
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(coverage, name, dtype, by_class=by_class, **plain_options(**options))

    def _weighted(self, given: Scored, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen = tf.cast(self._region(given, y_pred)["set"], tf.float64)
        return tf.reduce_sum(chosen, -1, keepdims=True), 0, given.weight


@serializable
class SelectiveRisk(MeanScore):
    """The error rate among the examples that a conformalized wrapper's `accept` accepts.

    The result is NaN if no example is accepted.

    Args:
        risk: The error rate that the accepted examples may have, between 0 and 1.
        delta: The probability that the guarantee on that error rate fails, between 0 and 1.
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.

    Raises:
        ValueError: If `risk` or `delta` is not between 0 and 1, or on an update if the model is not
            a conformalized wrapper of a classifier.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> dense = keras.layers.Dense(1, "sigmoid", use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), dense])
        >>> x, y = np.array([[-1.0], [1.0]]), np.array([0, 1])
        >>> bayes = ctk.ConnectivityLaplace(model)
        >>> _ = bayes.fit(x, y, verbose=0)
        >>> held_out = np.linspace(-3, 3, 100)[:, None]
        >>> _ = bayes.conformalize(held_out, held_out > 0, verbose=0)
        >>> bayes.compile(metrics=[ctk.metrics.SelectiveRisk(0.1)])
        >>> bayes.evaluate(2 * x, y, verbose=0, return_dict=True)["selective_risk"]
        0.0
    """

    _for_classes = True
    needs_decisions = True

    def __init__(
        self,
        risk: float = 0.01,
        *,
        delta: float = 0.05,
        name: str = "selective_risk",
        dtype: Any = None,
    ) -> None:
        options = {
            "risk": arguments.fraction("risk", risk),
            "delta": arguments.fraction("delta", delta),
        }
        super().__init__(name, dtype, options)

    def _weighted(self, given: Scored, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decisions = metric_inputs.attached(y_pred)
        if decisions is None:
            raise ValueError(
                "SelectiveRisk needs a wrapper that has been conformalized. For a plain classifier "
                "use `AURC`."
            )
        accepted = tf.cast(
            decisions.accepted(self._options["risk"], self._options["delta"]), tf.float64
        )
        weight = tf.reduce_max(given.weight, [1, 2]) * accepted
        return tf.cast(any_wrong([given]), tf.float64), 0, weight


@serializable
class AURC(MeanScore):
    """The area under a classifier's risk-coverage curve. Lower is better.

    It is the error rate among the k most confident examples, averaged over every k. To keep memory
    fixed, the confidences are counted in 8,192 bins. Use it with a wrapper or with a plain Keras
    classifier.

    Args:
        name: The metric's name, which is its key in the logs.
        dtype: The data type of the result.
        **options: For a plain classifier, `from_logits`, `multi_label` and `ignore_class`, as in
            `NegativeLogLikelihood`.

    Raises:
        ValueError: On an update, if the model is a wrapper for regression, or the labels' shape
            does not match the predictions'.

    Example:
        >>> import keras_ctk as ctk
        >>> round(float(ctk.metrics.AURC()([0, 1], [[0.9, 0.1], [0.6, 0.4]])), 3)
        0.25
    """

    _for_classes = True

    def __init__(self, *, name: str = "aurc", dtype: Any = None, **options: Any) -> None:
        # The first half of the sums counts each bin's errors, and the second half its examples.
        super().__init__(name, dtype, plain_options(**options), 2 * _BINS)

    def _weighted(self, given: Scored, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sure = confidence([given.family], [given.prediction])
        place = tf.clip_by_value((_HIGHEST - sure) / (_HIGHEST - _LOWEST) * _BINS, 0, _BINS - 1)
        bins, wrong = tf.cast(place, tf.int32), tf.cast(any_wrong([given]), tf.float64)
        weight = tf.reduce_max(given.weight, [1, 2])
        return tf.stack([wrong, 0 * wrong + 1]), tf.stack([bins, bins + _BINS]), weight

    def _total(self) -> Tensor:
        """Sums the error rate over every k, taking a bin's errors as spread evenly within it.

        The sum is doubled, because each example was added twice to the weight that it is divided
        by.
        """
        errors, counts = tf.split(self._sums.value, 2)
        before, errors_before = (tf.cumsum(each, exclusive=True) for each in (counts, errors))
        rate = tf.math.divide_no_nan(errors, counts)
        harmonic = tf.math.digamma(before + counts + 1) - tf.math.digamma(before + 1)
        return 2 * tf.reduce_sum(errors + (errors_before - rate * before) * harmonic)
