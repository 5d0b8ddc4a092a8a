"""Keras metrics of intervals, sets and acceptance. A conformalized wrapper's are its own."""

from typing import Any

import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor
from keras_ctk._decisions.scores import any_wrong, confidence
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._metrics.base import MeanScore, plain_options
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers import metric_inputs

# Of `confidence`, from many decisions that are each a guess to one error in e⁴⁰.
_BINS, _LEAST, _MOST = 8192, -16.0, 40.0


class _OfRegion(MeanScore):
    def __init__(self, coverage: float, name: str, dtype: Any, **options: Any) -> None:
        super().__init__(
            name, dtype, {"coverage": arguments.fraction("coverage", coverage), **options}
        )

    def _region(self, given: Scored, y_pred: Tensor) -> dict[str, Tensor]:
        option, decisions = self._options.get, metric_inputs.for_decisions(y_pred)
        if decisions is not None:
            found = decisions.region(
                self._options["coverage"], option("joint", False), option("by_class", False)
            )
            return {k: v if k == "set" else tf.cast(v, tf.float64) for k, v in found.items()}
        if option("by_class"):
            raise ValueError("`by_class=True` needs a wrapper that has been conformalized.")
        level = tf.constant(option("coverage"), tf.float64)
        return given.likelihood.likely_region(given.parameters, level, given.y.shape[-1])


class _Coverage(_OfRegion):
    def _weighted(self, given: Scored, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        covered = given.likelihood.covers(self._region(given, y_pred), given.y)
        weight = given.weight
        if self._options.get("joint"):
            covered = tf.reduce_all(covered | (weight == 0), [1, 2], keepdims=True)
            weight = tf.reduce_max(weight, 1, keepdims=True)
        return tf.cast(covered, tf.float64), 0, weight


@serializable
class IntervalCoverage(_Coverage):
    """For a regression wrapper: the share of labels inside `predict_interval(x, coverage)`.

    With `joint=True`, the share of examples whose labels for this output are all inside.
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
        self._direction = None  # type: ignore[assignment]


@serializable
class IntervalWidth(_OfRegion):
    """For a regression wrapper: the mean width of `predict_interval(x, coverage, joint=joint)`."""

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
    """The share of labels inside `predict_set(x, coverage, by_class=by_class)`.

    For a plain classifier the set is the smallest with that probability, and `options` are those of
    `NegativeLogLikelihood`.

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
        self._direction = None  # type: ignore[assignment]


@serializable
class SetSize(_OfRegion):
    """The mean number of classes in that set. It takes the arguments of `SetCoverage`."""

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
    """For a conformalized wrapper: the error rate among the examples of `accept(x, risk)`.

    It is NaN if none is accepted.
    """

    _for_classes = True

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
        decisions = metric_inputs.for_decisions(y_pred)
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
    """The area under the risk-coverage curve. Lower is better.

    It is the error rate among the most confident examples, averaged over how many are taken.
    Confidences are put in 8,192 bins. `options` are those of `NegativeLogLikelihood`.
    """

    _for_classes = True

    def __init__(self, *, name: str = "aurc", dtype: Any = None, **options: Any) -> None:
        # The errors in each bin, and then the examples.
        super().__init__(name, dtype, plain_options(**options), 2 * _BINS)

    def _weighted(self, given: Scored, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        counted = tf.cast(given.weight > 0, tf.float64)
        sure = confidence([given.likelihood], [{"mask": counted} | given.parameters])
        place = tf.clip_by_value((_MOST - sure) / (_MOST - _LEAST) * _BINS, 0, _BINS - 1)
        bins, wrong = tf.cast(place, tf.int32), tf.cast(any_wrong([given]), tf.float64)
        weight = tf.reduce_max(given.weight, [1, 2])
        return tf.stack([wrong, 0 * wrong + 1]), tf.stack([bins, bins + _BINS]), weight

    def _total(self) -> Tensor:
        """A bin's errors are spread evenly over its examples. The weight counts each twice."""
        errors, counts = tf.split(self._sums.value, 2)
        before, errors_before = (tf.cumsum(each, exclusive=True) for each in (counts, errors))
        rate = tf.math.divide_no_nan(errors, counts)
        harmonic = tf.math.digamma(before + counts + 1) - tf.math.digamma(before + 1)
        return 2 * tf.reduce_sum(errors + (errors_before - rate * before) * harmonic)
