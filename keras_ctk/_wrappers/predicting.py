"""What a fitted wrapper answers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.results import Result
from keras_ctk._base.types import Nest, Verbose
from keras_ctk._curvature.ggn import DEFAULT_BATCH_SIZE
from keras_ctk._data.batch import Batch
from keras_ctk._data.columns import check_columns
from keras_ctk._data.sources import Source, checked, open_source
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._posterior.distributions import distributions
from keras_ctk._posterior.fitting import Fitted
from keras_ctk._posterior.noise.multivariate import check_multivariate
from keras_ctk._posterior.predictor import Answer, Query, concatenate
from keras_ctk._posterior.report import Report
from keras_ctk._saving.safe_saving import SafeSaving
from keras_ctk._wrappers import evaluation, metric_inputs
from keras_ctk._wrappers.progress import with_bar
from keras_ctk._wrappers.storing import NotFitted
from keras_ctk._wrappers.summary import summary_lines


@dataclass(frozen=True)
class Uncertainty(Result):
    """What `uncertainty` returns: variances for regression, entropies in nats for classifiers.

    Variances are shaped like the model's output. Entropies lack its last axis.

    Attributes:
        total: The sum of the other two.
        aleatoric: The part that more data would not remove.
        epistemic: The part that comes from the weights; for classifiers, the mutual information.
    """

    total: Any
    aleatoric: Any
    epistemic: Any


class Predicting(SafeSaving):
    _untracked: Any

    def _fitted(self) -> Fitted:
        raise NotImplementedError

    @property
    def report(self) -> Report:
        """How the posterior was fitted."""
        return self._fitted().report

    def compile(self, *, metrics: Any = None, weighted_metrics: Any = None, **others: Any) -> None:
        """Set the metrics that `evaluate` computes on `predict`'s result. Optional."""
        if unknown := [
            name for name in ("optimizer", "loss") if others.pop(name, None) is not None
        ]:
            raise ValueError(
                f"This wrapper is not trained by gradient descent, so it takes no {unknown[0]}. "
                "Pass `metrics` alone; the loss is always the negative log-likelihood."
            )
        super().compile(
            optimizer=None, metrics=metrics, weighted_metrics=weighted_metrics, **others
        )
        self._untracked.needs = metric_inputs.needed_by([metrics, weighted_metrics])

    def get_build_config(self) -> None:
        """There is nothing to build."""

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def summary(
        self, *args: Any, print_fn: Callable[[str], Any] | None = None, **kwargs: Any
    ) -> None:
        """Print the posterior: its method, likelihood, scales and size, and what is calibrated.

        The layers are in the model's own `summary`.
        """
        try:
            lines = summary_lines(self._fitted())
        except NotFitted:
            lines = ["Not fitted."]
        (print_fn or print)("\n".join([f"{type(self).__name__} {self.name!r}", *lines]))

    def call(self, x: Nest) -> Any:
        """The predictive distribution over y for a batch. It is differentiable in `x`."""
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
        """The predictive distribution over y, for any amount of data.

        It is a TFP distribution of the likelihood's kind, such as an `Independent(Normal)` or a
        `Categorical`, and for tensors it is differentiable in `x`.

        With `covariance="outputs"` it is a multivariate normal or t over each example's M outputs,
        flattened, with the correlation of both the noise and the posterior. Of several outputs of
        a model, those that have no such distribution are None.
        """
        query: Query = "predictive"
        if arguments.one_of("covariance", covariance, ("diagonal", "outputs")) == "outputs":
            query = "correlated"
            for member in self._fitted().predictor.members:
                check_multivariate(member)
        return self._distributions(query, x, batch_size, steps, verbose)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
    ) -> Any:
        """Predictive means or class probabilities, as NumPy arrays like the model's output."""
        listeners = keras.callbacks.CallbackList(
            callbacks, model=self, verbose=verbose, epochs=1, steps=None
        )
        results = self._stream(
            "predictive", self._open(x, None, None, batch_size, steps), batch_size, verbose
        )
        listeners.on_predict_begin()
        parts = []
        for step, (_, answer) in enumerate(results):
            listeners.on_predict_batch_begin(step)
            parts.append([{"prediction": each["prediction"]} for each in answer])
            outputs = self._pack([each["prediction"] for each in answer])
            listeners.on_predict_batch_end(step, {"outputs": outputs})
        listeners.on_predict_end()
        return self._pack([each["prediction"].numpy() for each in concatenate(parts)])

    def predict_quantiles(
        self,
        x: Any,
        q: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """For regression, the quantiles of y at the levels `q`, whose axes come first.

        They are the posterior's own, whatever `conformalize` found. With several outputs, those of
        classifiers are None.
        """
        levels = np.asarray(q, np.float64)
        if not np.all((levels > 0) & (levels < 1)):
            raise ValueError(f"`q` must be between 0 and 1, such as [0.1, 0.5, 0.9]; got {q}.")
        self._require_regression()
        answer = self._answer("predictive", x, batch_size, steps, verbose)
        pairs = zip(self._fitted().predictor.likelihoods, answer, strict=True)
        return self._pack([likelihood.quantiles(each, levels) for likelihood, each in pairs])

    def function_distribution(
        self,
        x: Any,
        covariance: Literal["diagonal", "outputs", "joint"] = "diagonal",
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """The Gaussian over the model's outputs (a classifier's logits), without noise.

        `mean()`, `stddev()` and each sample are shaped like the model's output.

        Args:
            x: The inputs. For tensors the result is differentiable in them.
            covariance: `"diagonal"` treats each number alone. `"outputs"` gives each example a
                covariance, (B, K, K). `"joint"` gives one across all inputs, (BK, BK). The last
                two may be singular, and refuse `log_prob`.
            batch_size: The most examples to compute on at once.
            steps: How many batches to read from endless data.
            verbose: 0 for no progress bar, which otherwise appears after two seconds.
        """
        arguments.one_of("covariance", covariance, ("diagonal", "outputs", "joint"))
        return self._distributions(covariance, x, batch_size, steps, verbose)

    def uncertainty(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbose = "auto",
    ) -> Any:
        """Each prediction's `Uncertainty`, split into noise and what is unknown of the weights."""
        parts = [
            (each["aleatoric"].numpy(), each["epistemic"].numpy())
            for each in self._answer("predictive", x, batch_size, steps, verbose)
        ]
        return self._pack(
            [Uncertainty(noise + unknown, noise, unknown) for noise, unknown in parts]
        )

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
        """The mean negative log-likelihood of an example as the loss, then the compiled metrics."""
        source = self._open(x, y, sample_weight, batch_size, steps)
        query: Query = "votes" if "votes" in self._untracked.needs else "predictive"
        results = self._stream(query, source, batch_size, verbose)
        logs = evaluation.evaluate(self, self._fitted(), results, callbacks, verbose)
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

    def _require_regression(self) -> None:
        if all(likelihood.classifies for likelihood in self._fitted().predictor.likelihoods):
            raise ValueError(
                "Intervals and quantiles are for regression, and this model is a classifier. Use "
                "`predict` for its probabilities, or `predict_set`."
            )

    def _distributions(self, query: Query, x: Any, *reading: Any) -> Any:
        answer = self._answer(query, x, *reading)
        return self._pack(distributions(self._fitted().predictor, query, answer))

    def _pack(self, per_head: list[Any]) -> Any:
        return self._fitted().predictor.linear.structure.pack(per_head)

    def _open(
        self, x: Any, y: Any, weight: Any, batch_size: int | None, steps: int | None
    ) -> Source:
        check_columns(x, self._fitted().columns)
        expected = expected_inputs(self._fitted().predictor.linear.model)
        return open_source(x, y, weight, expected=expected, steps=steps, batch_size=batch_size)

    def _stream(
        self, query: Query, source: Source, batch_size: int | None, verbose: Verbose
    ) -> Iterator[tuple[Batch, Answer]]:
        predictor = self._fitted().predictor
        predictor.check_unchanged()
        most = batch_size or DEFAULT_BATCH_SIZE
        return with_bar(lambda batches: predictor.stream(query, batches, most), source, verbose)

    def _answer(
        self, query: Query, x: Any, batch_size: int | None, steps: int | None, verbose: Verbose = 0
    ) -> Answer:
        predictor = self._fitted().predictor
        parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
        watched = any(isinstance(part, tf.Tensor | tf.Variable) for part in parts) and steps is None
        if watched and not tf.executing_eagerly():
            predictor.check_unchanged()
            return predictor(query, x, DEFAULT_BATCH_SIZE)
        source = self._open(x, None, None, batch_size, steps)
        if source.arrays is not None:
            predictor.check_memory(query, source.arrays.size)
        if watched and source.arrays is not None:
            predictor.check_unchanged()
            for _ in checked(source.read()):  # Refuses NaN and empty data.
                pass
            tensors = tf.nest.flatten(x)
            if len(tensors) != len(tf.nest.flatten(source.arrays.x)):
                tensors = [tf.stack(x)]
            x = tf.nest.pack_sequence_as(source.arrays.x, tensors)
            return predictor(query, x, batch_size or DEFAULT_BATCH_SIZE)
        answers, count = [], 0
        for batch, answer in self._stream(query, source, batch_size, verbose):
            answers.append(answer)
            count += batch.size
            predictor.check_memory(query, count)
        return concatenate(answers)
