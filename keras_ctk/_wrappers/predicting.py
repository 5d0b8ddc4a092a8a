"""The methods by which a fitted wrapper predicts.

Their examples continue the example of `ConnectivityLaplace`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.results import Result
from keras_ctk._base.types import Nest, Verbose
from keras_ctk._data.replicas import replicas_for, workers_of
from keras_ctk._data.workers import Workers
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._posterior.report import Report
from keras_ctk._prediction import distributions
from keras_ctk._prediction.ensemble import concatenate
from keras_ctk._prediction.summaries import Outputs, Predict
from keras_ctk._saving.safe_saving import SafeSaving
from keras_ctk._wrappers import evaluation
from keras_ctk._wrappers.inputs import Inputs
from keras_ctk._wrappers.metric_inputs import Needs
from keras_ctk._wrappers.state import NotFitted, State
from keras_ctk._wrappers.summary import summary_lines


@dataclass(frozen=True)
class Uncertainty(Result):
    """What `uncertainty` returns: variances for regression, entropies in nats for classifiers.

    Variances are shaped like the model's output. Entropies lack its last axis.

    Attributes:
        total: The sum of the other two.
        aleatoric: The part that more data would not remove.
        epistemic: The part that comes from the weights; for classifiers, the mutual information.

    Example:
        >>> import keras_ctk as ctk
        >>> ctk.Uncertainty(total=0.3, aleatoric=0.25, epistemic=0.05).to_dict()
        {'total': 0.3, 'aleatoric': 0.25, 'epistemic': 0.05}
    """

    total: Any
    aleatoric: Any
    epistemic: Any


class Predicting(SafeSaving):
    """A Keras model that predicts from a `Fitted`. Each method reads that state exactly once."""

    def __init__(self, name: str | None, seed: int) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        self._state, self._needs, self._seed = State(), Needs(), seed

    def _fitted(self) -> Fitted:
        if (fitted := self._state.fitted) is None:
            raise NotFitted(
                f"This {type(self).__name__} is not fitted. Call `fit(x, y)` first, with the data "
                "that the model was trained on."
            )
        return fitted

    def _workers(self) -> Workers:
        return workers_of(replicas_for(self, self._fitted().ensemble.signature.model))

    @property
    def report(self) -> Report:
        """How the posterior was fitted.

        Returns:
            A `Report` of the method, the scales and the solver's errors.

        Raises:
            RuntimeError: If the wrapper is not fitted.

        Example:
            >>> bayes.report.method, bayes.report.likelihood, bayes.report.num_weights
            ('exact', 'gaussian', 1)
        """
        return self._fitted().report

    def compile(self, *, metrics: Any = None, weighted_metrics: Any = None, **others: Any) -> None:
        """Sets the metrics that `evaluate` computes. Nothing else needs this call.

        Args:
            metrics: Metrics as for `keras.Model.compile`. Keras's own see the result of `predict`,
                and those of `ctk.metrics` see the whole predictive distribution.
            weighted_metrics: Metrics that are also given the sample weights.
            **others: The other arguments of `keras.Model.compile`.

        Raises:
            ValueError: If an `optimizer` or a `loss` is given, since nothing is trained.

        Example:
            >>> bayes.compile(metrics=["mae", ctk.metrics.IntervalCoverage(0.9)])
            >>> list(bayes.evaluate(x_test, y_test, return_dict=True, verbose=0))
            ['loss', 'mae', 'coverage']
        """
        for name in ("optimizer", "loss"):
            if others.pop(name, None) is not None:
                raise ValueError(
                    f"This wrapper is not trained by gradient descent, so it takes no {name}. "
                    "Pass `metrics` alone; the loss is always the negative log-likelihood."
                )
        super().compile(
            optimizer=None, metrics=metrics, weighted_metrics=weighted_metrics, **others
        )
        self._needs = Needs.of([metrics, weighted_metrics])

    def get_build_config(self) -> None:
        """Returns None, since there is nothing to build."""

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def summary(
        self, *args: Any, print_fn: Callable[[str], Any] | None = None, **kwargs: Any
    ) -> None:
        """Prints the posterior's method, likelihood, scales and size, and what is calibrated.

        The layers are in the model's own `summary`.

        Args:
            *args: Arguments of `keras.Model.summary`, which are ignored.
            print_fn: A function to call with the text, in place of `print`.
            **kwargs: Further arguments of `keras.Model.summary`, which are ignored.

        Example:
            >>> bayes.summary()
            ConnectivityLaplace '...'
              Method             exact
              Likelihood         gaussian
              ...
        """
        try:
            lines = summary_lines(self._fitted())
        except NotFitted:
            lines = ["Not fitted."]
        (print_fn or print)("\n".join([f"{type(self).__name__} {self.name!r}", *lines]))

    def call(self, x: Nest) -> Any:
        """Returns the predictive distribution over y for a batch. It is differentiable in `x`."""
        return self.predict_distribution(x)

    def predict_distribution(
        self,
        x: Any,
        covariance: Literal["diagonal", "outputs"] = "diagonal",
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """Returns the predictive distribution over y. `bayes(x)` is short for this.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
                If they are tensors, the result is differentiable in them.
            covariance: `"diagonal"` treats each number of the output alone. `"outputs"` gives a
                multivariate normal or t over each example's M outputs, flattened, with the
                correlation of both the noise and the posterior.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            A TFP distribution of the likelihood's kind, such as an `Independent(Normal)` or a
            `Categorical`, with the batch shape `(N,)`. A model with several outputs gets one for
            each, in their structure, with None for those that have no multivariate form.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.
            ValueError: If no output has a form for `covariance="outputs"`.
            MemoryError: If the covariances would not fit in `memory_budget`.

        Example:
            >>> dist = bayes.predict_distribution(x_test)
            >>> dist.mean().shape, dist.log_prob(y_test).shape
            (TensorShape([200, 1]), TensorShape([200]))
        """
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        ensemble, convert = inputs.fitted.ensemble, distributions.predictive
        if arguments.one_of("covariance", covariance, ("diagonal", "outputs")) == "outputs":
            distributions.check_multivariate(ensemble)
            convert = distributions.multivariate
        results = inputs.results(Predict(covariance=covariance == "outputs"), exact=False)
        return ensemble.signature.pack(convert(ensemble, results))

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
    ) -> Any:
        """Returns the predictive means, or a classifier's probabilities.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.
            callbacks: Keras callbacks, whose `on_predict_*` methods are called.

        Returns:
            NumPy arrays in the shapes and structure of the model's own `predict`.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.
            ValueError: If the model cannot take `x`, or gives NaN on it.
            MemoryError: If the probabilities of thousands of classes would not fit in
                `memory_budget`. Use `predict_top_k` then.

        Example:
            >>> bayes.predict(np.array([[1.0], [3.0]]), verbose=0).tolist()
            [[2.0], [6.0]]
        """
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        ensemble, listeners = inputs.fitted.ensemble, self._listeners(callbacks, verbose)
        listeners.on_predict_begin()
        begin, parts = listeners.on_predict_batch_begin, []
        batches = inputs.stream(Predict(), exact=False, kept_bytes=12, on_batch_begin=begin)
        for step, (_, results) in enumerate(batches):
            parts.append([np.asarray(each.mean) for each in ensemble.mix(results)])
            listeners.on_predict_batch_end(step, {"outputs": ensemble.signature.pack(parts[-1])})
        listeners.on_predict_end()
        return ensemble.signature.pack(list(map(np.array, concatenate(parts))))

    def function_distribution(
        self,
        x: Any,
        covariance: Literal["diagonal", "outputs", "joint"] = "diagonal",
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """Returns the Gaussian over the model's outputs, or a classifier's logits, without noise.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
                If they are tensors, the result is differentiable in them.
            covariance: `"diagonal"` treats each number alone. `"outputs"` gives each example a
                covariance, `(N, K, K)`. `"joint"` gives one across all inputs, `(NK, NK)`. The
                last two may be singular, and so refuse `log_prob`.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            A TFP distribution whose `mean()`, `stddev()` and samples are shaped like the model's
            output. A model with several outputs gets one for each, in their structure.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.
            MemoryError: If the joint distribution would not fit in `memory_budget`.

        Example:
            >>> functions = bayes.function_distribution(x_test, "joint")
            >>> functions.sample(5, seed=0).shape
            TensorShape([5, 200, 1])
        """
        arguments.one_of("covariance", covariance, ("diagonal", "outputs", "joint"))
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        if covariance == "joint":
            distributions.check_joint(inputs.fitted.ensemble, '`covariance="joint"`')
        results = inputs.results(Outputs(covariance), exact=False)
        return inputs.pack(distributions.over_outputs(results, covariance))

    def uncertainty(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """Splits each prediction's uncertainty into noise and what is unknown about the weights.

        Args:
            x: The inputs, in any form that `fit` takes. Labels in a dataset are ignored.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.

        Returns:
            An `Uncertainty` of NumPy arrays. For regression they are variances, shaped like the
            model's output. For a classifier they are entropies, without the axis of the classes.
            A model with several outputs gets one for each, in their structure.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.

        Example:
            >>> near, far = bayes.uncertainty(np.array([[1.0], [10.0]])).epistemic[:, 0]
            >>> round(far / near)
            100
        """
        inputs = Inputs(self._fitted(), x, batch_size, steps, verbose)
        parts = inputs.mapped(lambda heads, _: [(p.aleatoric, p.epistemic) for p in heads], False)
        return inputs.pack([Uncertainty(noise + own, noise, own) for noise, own in parts])

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Returns the mean negative log-likelihood of an example, and the compiled metrics.

        Args:
            x: The inputs, or a dataset of inputs and labels, in any form that `fit` takes.
            y: The labels, unless `x` holds them.
            sample_weight: How many times each example, or each position in it, counts.
            batch_size: The most examples to compute on at once. Defaults to 512, or fewer if
                memory requires it.
            steps: How many batches to read. Data that never ends needs it.
            verbose: 0 for no progress bar. By default one appears after two seconds.
            callbacks: Keras callbacks, whose `on_test_*` methods are called.
            return_dict: Whether to return the results by name.

        Returns:
            The loss as a float, or a list of the loss and the metrics if any are compiled. With
            `return_dict` it is a dict, in which the loss has the key `"loss"`.

        Raises:
            RuntimeError: If the wrapper is not fitted, or its model has changed since `fit`.
            ValueError: If labels are missing, or do not suit the likelihood.

        Example:
            >>> round(bayes.evaluate(x_test, y_test, verbose=0))
            1
        """
        given = x, batch_size, steps, verbose, y, sample_weight
        inputs = Inputs(self._fitted(), *given, self._workers())
        logs = evaluation.evaluate(self, inputs, self._needs, self._listeners(callbacks, verbose))
        if return_dict:
            return logs
        return list(logs.values()) if len(logs) > 1 else logs["loss"]

    def predict_on_batch(self, x: Any) -> Any:
        return self.predict(x, verbose=0)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        return self.evaluate(x, y, verbose=0, sample_weight=sample_weight, return_dict=return_dict)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The posterior needs all of the data at once. Use `fit`.")

    def _listeners(self, callbacks: Any, verbose: Verbose) -> keras.callbacks.CallbackList:
        return keras.callbacks.CallbackList(
            callbacks, model=self, verbose=verbose, epochs=1, steps=None
        )
