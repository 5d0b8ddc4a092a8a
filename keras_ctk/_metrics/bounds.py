"""Bounds on the true error as Keras metrics, over the examples seen since the last reset."""

import inspect
import math
import traceback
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
        attached = metric_inputs.attached(y_pred)
        weight = tf.cast(attached.weight if attached else given.weight, tf.float64)
        if sample_weight is not None:
            weight *= tf.reshape(tf.cast(sample_weight, tf.float64), [tf.shape(weight)[0], -1, 1])
        plain = tf.reduce_all((weight == 0) | (weight == 1))
        if tf.executing_eagerly() and not plain:
            raise ValueError(errors.WEIGHTS_REFUSED)
        tf.debugging.Assert(plain, [errors.WEIGHTS_REFUSED])
        binary = given.family.binary
        wrong, count = errors.summed_errors(votes, given.y, weight, binary)
        self._wrong.assign_add(tf.where(plain, wrong, float("nan")))  # XLA drops assertions.
        self._count.assign_add(count)

    def _error(self) -> Tensor:
        return self._wrong.value / self._count.value


@serializable
class HoldoutBound(_Counting):
    """A bound on a classifier's true error that holds with probability 1 − δ.

    It is the one-sided Clopper-Pearson bound over the examples seen since the last reset, and
    holds only if they played no part in training. So it is NaN for training batches: in `fit`, read
    `val_holdout_bound`. It holds for each epoch alone. To choose the best of several epochs by a
    bound, use `BoundCallback`.

    Args:
        delta: δ, the probability that the bound fails.
        from_logits: Whether a plain classifier's outputs are logits. It matters only for binary
            labels.
        multi_label: Whether each output unit of a plain classifier is a binary label of its own.
        ignore_class: For a plain classifier, a label that does not count.
        name: The key in the logs.
        dtype: The dtype of the result.

    Raises:
        ValueError: If `delta` is not between 0 and 1. Also on an update, if the model is not a
            classifier or a sample weight is neither 0 nor 1. Under XLA such weights give NaN.

    Example:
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
        """Counts the errors in a batch.

        Args:
            y_true: The labels, as class indices or one-hot.
            y_pred: Probabilities or logits, of shape `(batch, ..., classes)`.
            sample_weight: 0 for the examples or positions to leave out, and 1 for the rest.
        """
        if _in_train_step():
            self._wrong.assign_add(math.nan)
            return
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
        errors.check_classifier([given.family])
        binary, p = given.family.binary, given.prediction.mean
        self._add(given, hard(p, binary), y_pred, sample_weight)
        decisions = tf.shape(p)[1] * (tf.shape(p)[2] if binary else 1)
        self._partial.assign_add(tf.cast(decisions > 1, tf.float64))

    def result(self) -> Tensor:
        """Returns the bound as a scalar tensor, or NaN if there is none."""
        all_or_nothing, delta = self._partial.value == 0, self._options["delta"]
        bound = formulas.holdout(self._error(), self._count.value, delta, all_or_nothing)
        return tf.cast(bound, self.dtype)


def _in_train_step() -> bool:
    """Returns whether a `train_step` is being run or traced, which Keras does not tell a metric."""
    frames = traceback.walk_stack(inspect.currentframe())
    # AutoGraph puts "tf__" before the name of a function that it converts.
    return any(frame.f_code.co_name.removeprefix("tf__") == "train_step" for frame, _ in frames)


class _OfPosterior(_Counting):
    """Counts the errors of draws from a wrapper's posterior, and keeps its KL."""

    needs_votes = needs_kl = True

    def __init__(self, name: str, dtype: Any, **options: Any) -> None:
        super().__init__(name, dtype, **options)
        self._kl = self._scalar("kl")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        """Counts the errors in a batch. A wrapper's `evaluate` calls it.

        Args:
            y_true: The labels.
            y_pred: The predictions, as the wrapper hands them to its metrics.
            sample_weight: 0 for the examples or positions to leave out, and 1 for the rest.
        """
        attached = metric_inputs.attached(y_pred)
        if attached is None:
            raise ValueError(
                f"{type(self).__name__} needs a posterior. Compile it into a `ConnectivityLaplace` "
                "or a `LinearizedLaplace`; for a plain classifier use `HoldoutBound`."
            )
        given = metric_inputs.read(y_true, y_pred, False, False, None)
        errors.check_classifier([given.family])
        if self.needs_kl and attached.kl is None:
            raise ValueError(
                f"{type(self).__name__} needs the posterior's KL, which was not computed. Call "
                "`compile` with this metric before `fit`. A mixture or a distilled model has none."
            )
        self._add(given, given.prediction.votes, y_pred, sample_weight)
        self._kl.assign(attached.kl or 0.0)  # With every batch, since a reset zeroes it.


@serializable
class GibbsError(_OfPosterior):
    """An estimate of the mean error of one draw from a wrapper's posterior.

    Args:
        name: The key in the logs.
        dtype: The dtype of the result.

    Raises:
        ValueError: From `evaluate`, unless the model is a Laplace wrapper of a classifier.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
        >>> model.set_weights([np.array([[4.0]]), np.array([0.1])])
        >>> x = np.tile([[-1.0], [1.0]], (50, 1))
        >>> bayes = ctk.ConnectivityLaplace(model, prior_scale=0.5, jit_compile=False)
        >>> bayes.compile(metrics=[ctk.metrics.GibbsError()])
        >>> history = bayes.fit(x, x > 0, verbose=0)
        >>> round(bayes.evaluate(x, x > 0, verbose=0, return_dict=True)["gibbs_error"], 2)
        0.0
    """

    needs_kl = False

    def __init__(self, *, name: str = "gibbs_error", dtype: Any = None) -> None:
        super().__init__(name, dtype)

    def result(self) -> Tensor:
        """Returns the error rate as a scalar tensor."""
        return tf.cast(self._error(), self.dtype)


@serializable
class PosteriorKL(_OfPosterior):
    """The KL divergence of a wrapper's posterior from its prior, in nats.

    Compile the wrapper with it before `fit`, which then computes the KL. Under `method="rto"` it is
    an estimate.

    Args:
        name: The key in the logs.
        dtype: The dtype of the result.

    Raises:
        ValueError: From `evaluate`, unless the model is a Laplace wrapper of a classifier and was
            compiled with this metric before `fit`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
        >>> model.set_weights([np.array([[4.0]]), np.array([0.1])])
        >>> x = np.tile([[-1.0], [1.0]], (50, 1))
        >>> bayes = ctk.ConnectivityLaplace(model, prior_scale=0.5, jit_compile=False)
        >>> bayes.compile(metrics=[ctk.metrics.PosteriorKL()])
        >>> history = bayes.fit(x, x > 0, verbose=0)
        >>> round(bayes.evaluate(x, x > 0, verbose=0, return_dict=True)["kl"], 1)
        0.6
    """

    def __init__(self, *, name: str = "kl", dtype: Any = None) -> None:
        super().__init__(name, dtype)

    def result(self) -> Tensor:
        """Returns the KL divergence as a scalar tensor."""
        return tf.cast(self._kl.value, self.dtype)


@serializable
class PACBayesBound(_OfPosterior):
    """An estimate of the PAC-Bayes bound on the error of one draw from a wrapper's posterior.

    This is equation 8 of Kim et al., capped at 1. It is no guarantee, because it pays neither for
    sampling error nor for a choice of the prior scale; `pac_bayes_bound` gives one. Compile the
    wrapper with it before `fit`. The examples must have played no part in training the network.

    Args:
        delta: δ in the formula, the probability that the bound fails.
        name: The key in the logs.
        dtype: The dtype of the result.

    Raises:
        ValueError: From `evaluate`, unless the model is a Laplace wrapper of a classifier and was
            compiled with this metric before `fit`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
        >>> model.set_weights([np.array([[4.0]]), np.array([0.1])])
        >>> x = np.tile([[-1.0], [1.0]], (50, 1))
        >>> bayes = ctk.ConnectivityLaplace(model, prior_scale=0.5, jit_compile=False)
        >>> bayes.compile(metrics=[ctk.metrics.PACBayesBound(delta=0.1)])
        >>> history = bayes.fit(x, x > 0, verbose=0)
        >>> round(bayes.evaluate(x, x > 0, verbose=0, return_dict=True)["pac_bayes_bound"], 1)
        0.2
    """

    def __init__(
        self, delta: float = 0.1, *, name: str = "pac_bayes_bound", dtype: Any = None
    ) -> None:
        super().__init__(name, dtype, delta=arguments.fraction("delta", delta))

    def result(self) -> Tensor:
        """Returns the estimate as a scalar tensor."""
        terms = self._error(), self._kl.value, self._count.value, self._options["delta"]
        return tf.cast(tf.clip_by_value(formulas.mcallester(*terms), 0, 1), self.dtype)
