"""The callback that logs a certificate."""

import inspect
import math
from typing import Any

from keras_ctk._bounds.independence import warn_if_repeated
from keras_ctk._bounds.result import Bound
from keras_ctk._callbacks.final_weights import LoggingCallback
from keras_ctk._data.examples import Examples, open_examples
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.suitability import weights_are_finite
from keras_ctk._wrappers.pac_bayes import Bounder, pac_bayes_bound


class BoundCallback(LoggingCallback):
    """Logs a certificate after every epoch, and the network's holdout bound beside it.

    The t-th look spends δ/(t(t + 1)), counted across `fit` calls. So with probability 1 − δ the
    certificates hold all at once, as do the holdout bounds, and a checkpoint may be chosen by
    either. Weights that have gone to NaN are logged as NaN.

    Args:
        data: Held-out examples, in the form of `validation_data`. They must not steer training.
        delta: δ.
        name: The keys are `name` and `name + "_holdout"`.
        steps: How many batches of `data` to read.
        **options: Those of `pac_bayes_bound` that shape the posterior and the computation.

    Attributes:
        result: The latest `Bound`; None if there is none, or if earlier weights were restored.
        looks: t so far. Set it when a run resumes in a new process.
    """

    def __init__(
        self,
        data: Any,
        *,
        delta: float = 0.1,
        name: str = "bound",
        steps: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        defaults = inspect.signature(pac_bayes_bound).parameters
        allowed = {key: defaults[key].default for key in inspect.signature(Bounder).parameters}
        if unknown := [key for key in options if key not in allowed or key == "certified"]:
            raise TypeError(f"BoundCallback takes no argument {unknown[0]!r}.")
        self._bounder = Bounder(**{**allowed, **options, "delta": delta})
        self._data, self._steps, self._name = data, steps, name
        self._examples: Examples | None = None
        self.result: Bound | None = None
        self.looks = 0

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if self._examples is None:
            reading = expected_inputs(self.model), self._steps, self._bounder.batch_size
            self._examples = open_examples(self._data, *reading)
            if self._steps is not None:
                warn_if_repeated(self._examples)
        if self.model.built and weights_are_finite(self.model):
            self._bounder.prepare(self.model, self._examples)  # Refuses before an epoch is spent.

    def _return_to(self, epoch: int) -> None:
        self.result = None  # It holds a whole posterior, so only the latest is kept.

    def _figures(self) -> dict[str, float]:
        assert self._examples is not None
        self.looks, self.result = self.looks + 1, None
        found = math.nan, math.nan
        if weights_are_finite(self.model):
            delta = self._bounder.delta / (self.looks * (self.looks + 1))
            self.result = self._bounder(self.model, self._examples, None, delta, 0)
            found = self.result.bound, self.result.holdout_bound
        return {self._name: found[0], f"{self._name}_holdout": found[1]}
