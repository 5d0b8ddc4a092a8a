"""Bounds on the true error as Keras metrics, over the examples seen since the last reset."""

from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor
from keras_ctk._bounds import errors, formulas
from keras_ctk._likelihoods.scores import Scored, hard
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers import metric_inputs


class _Counting(keras.metrics.Metric):
    """Sums the examples' errors and counts the examples."""

    def __init__(self, name: str, dtype: Any, **options: Any) -> None:
        super().__init__(name=name, dtype=dtype)
        self._options, self._direction = options, "down"
        self._wrong, self._count = self._scalar("wrong"), self._scalar("count")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._options}

    def _scalar(self, name: str) -> keras.Variable:
        return self.add_variable((), "zeros", dtype="float64", name=name)

    def _add(self, given: Scored, votes: Tensor, y_pred: Tensor, sample_weight: Tensor) -> None:
        attached = metric_inputs.for_bounds(y_pred)
        weight = tf.cast(attached.weight if attached else given.weight, tf.float64)
        if sample_weight is not None:
            weight *= tf.reshape(tf.cast(sample_weight, tf.float64), [tf.shape(weight)[0], -1, 1])
        plain = tf.reduce_all((weight == 0) | (weight == 1))
        if tf.executing_eagerly() and not plain:
            raise ValueError(errors.WEIGHTS_REFUSED)
        tf.debugging.Assert(plain, [errors.WEIGHTS_REFUSED])
        binary = given.likelihood.binary
        wrong, count = errors.summed_errors(votes, given.y, weight, binary)
        self._wrong.assign_add(tf.where(plain, wrong, float("nan")))  # XLA drops assertions.
        self._count.assign_add(count)

    def _error(self) -> Tensor:
        return self._wrong.value / self._count.value


@serializable
class HoldoutBound(_Counting):
    """A bound on a classifier's true error that holds with probability 1 − δ.

    It is the one-sided Clopper-Pearson bound, and holds only on examples that played no part in
    training. So in `fit`, read `val_holdout_bound`. Besides `delta` it takes the arguments of
    `NegativeLogLikelihood`; `from_logits` matters only for binary labels.

    >>> import keras_ctk as ctk
    >>> round(float(ctk.metrics.HoldoutBound(delta=0.1)([0] * 100, [[0.9, 0.1]] * 100)), 4)
    0.0228
    """

    def __init__(
        self,
        delta: float = 0.1,
        *,
        from_logits: bool = False,
        multi_label: bool = False,
        ignore_class: int | None = None,
        name: str = "holdout_bound",
        dtype: Any = None,
    ) -> None:
        plain = {"from_logits": from_logits, "multi_label": multi_label}
        delta = arguments.fraction("delta", delta)
        super().__init__(name, dtype, delta=delta, ignore_class=ignore_class, **plain)
        self._partial = self._scalar("partial")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        options = self._options
        if not tf.is_tensor(y_pred):
            y_pred = tf.convert_to_tensor(y_pred)
        several = y_pred.shape.rank > 1 and y_pred.shape[-1] > 1 and not options["multi_label"]
        from_logits = options["from_logits"] or several
        given = metric_inputs.read(
            y_true,
            y_pred,
            from_logits,
            options["multi_label"],
            options["ignore_class"],
            sample_weight,
        )
        errors.check_classifier([given.likelihood])
        binary, p = given.likelihood.binary, given.parameters["prediction"]
        self._add(given, hard(p, binary), y_pred, sample_weight)
        decisions = tf.shape(p)[1] * (tf.shape(p)[2] if binary else 1)
        self._partial.assign_add(tf.cast(decisions > 1, tf.float64))

    def result(self) -> Tensor:
        whole, delta = self._partial.value == 0, self._options["delta"]
        return tf.cast(formulas.holdout(self._error(), self._count.value, delta, whole), self.dtype)


class _OfPosterior(_Counting):
    needs_votes = needs_kl = True

    def __init__(self, name: str, dtype: Any, **options: Any) -> None:
        super().__init__(name, dtype, **options)
        self._kl = self._scalar("kl")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        attached = metric_inputs.for_bounds(y_pred)
        if attached is None:
            raise ValueError(
                f"{type(self).__name__} needs a posterior. Compile it into a `ConnectivityLaplace` "
                "or a `LinearizedLaplace`; for a plain classifier use `HoldoutBound`."
            )
        given = metric_inputs.read(y_true, y_pred, False, False, None)
        errors.check_classifier([given.likelihood])
        if self.needs_kl and attached.kl is None:
            raise ValueError(
                f"{type(self).__name__} needs the posterior's KL, which was not computed. Call "
                "`compile` with this metric before `fit`."
            )
        self._add(given, given.parameters["votes"], y_pred, sample_weight)
        self._kl.assign(attached.kl or 0.0)  # With every batch, since a reset zeroes it.


@serializable
class GibbsError(_OfPosterior):
    """For a wrapper: an estimate of the mean error of one draw from its posterior."""

    needs_kl = False

    def __init__(self, *, name: str = "gibbs_error", dtype: Any = None) -> None:
        super().__init__(name, dtype)

    def result(self) -> Tensor:
        return tf.cast(self._error(), self.dtype)


@serializable
class PosteriorKL(_OfPosterior):
    """For a wrapper that was compiled before `fit`: its KL divergence from the prior, in nats.

    Under `method="rto"` it is an estimate.
    """

    def __init__(self, *, name: str = "kl", dtype: Any = None) -> None:
        super().__init__(name, dtype)

    def result(self) -> Tensor:
        return tf.cast(self._kl.value, self.dtype)


@serializable
class PACBayesBound(_OfPosterior):
    """For a wrapper that was compiled before `fit`: the paper's equation 8, capped at 1.

    It is an estimate, and pays neither for sampling nor for a choice of α. `pac_bayes_bound` gives
    a certificate. The examples must have played no part in training the wrapped model.
    """

    def __init__(
        self, delta: float = 0.1, *, name: str = "pac_bayes_bound", dtype: Any = None
    ) -> None:
        super().__init__(name, dtype, delta=arguments.fraction("delta", delta))

    def result(self) -> Tensor:
        terms = self._error(), self._kl.value, self._count.value, self._options["delta"]
        return tf.cast(tf.clip_by_value(formulas.mcallester(*terms), 0, 1), self.dtype)
