"""The callback that logs a certificate."""

import math
from typing import Any

import keras

from keras_ctk._base import arguments
from keras_ctk._bounds.independence import check_not_repeated, input_hashes
from keras_ctk._bounds.result import Bound
from keras_ctk._callbacks.capture_batches import on_next_train_step
from keras_ctk._callbacks.final_weights import LoggingCallback
from keras_ctk._callbacks.ordering import running_callbacks
from keras_ctk._callbacks.training_overlap import TrainingOverlap
from keras_ctk._data.examples import Examples, open_examples
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.suitability import weights_are_finite
from keras_ctk._wrappers.pac_bayes import Bounder


class BoundCallback(LoggingCallback):
    """Logs two bounds on a classifier's true error after every epoch.

    `"bound"` is the PAC-Bayes certificate of `pac_bayes_bound`, which is about one draw from a
    posterior. `"bound_holdout"` is the holdout bound of the network itself. Every other callback
    can read them, in any order of the list. Weights that have gone to NaN are logged as NaN.

    The t-th measurement spends δ/(t(t + 1)), counted across `fit` calls. So with probability
    1 − δ all the certificates hold at once, as do all the holdout bounds, and `ModelCheckpoint`
    or `EarlyStopping` may choose an epoch by either, with `mode="min"`.

    Args:
        data: Held-out examples with labels, in any form that `validation_data` takes. They must
            not steer training. The callback warns if it finds them among the training inputs.
        delta: δ, the probability that any of the logged certificates fails.
        name: The keys in the logs are `name` and `name + "_holdout"`.
        steps: How many batches to read, if `data` is endless or can be read only once.
        **options: The arguments of `pac_bayes_bound` that shape the posterior and the
            computation, such as `prior_scale`, `subset` and `batch_size`.

    Attributes:
        result: The latest `Bound`. It is None before the first epoch ends, and after the weights
            of an earlier epoch were restored.
        looks: t, the number of measurements so far. It is never less than the number of epochs
            done, so a run that resumes in a new process goes on counting.

    Raises:
        TypeError: If an option is unknown.
        ValueError: From `fit`, before it trains, if the model is not a classifier with one
            output, or if a `ReduceLROnPlateau` monitors one of the bounds.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
        >>> model.set_weights([np.array([[9.0]]), np.array([0.01])])
        >>> model.compile("sgd", "binary_crossentropy")
        >>> x = np.linspace(-1, 1, 200)[:, None]
        >>> callback = ctk.BoundCallback((x[::2], x[::2] > 0), prior_scale=0.1, jit_compile=False)
        >>> history = model.fit(x[1::2], x[1::2] > 0, verbose=0, callbacks=[callback]).history
        >>> round(history["bound_holdout"][0], 2)
        0.03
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
        if "certified" in options:
            raise TypeError("BoundCallback takes no argument 'certified'. It always certifies.")
        self._bounder = arguments.checked_options(
            "BoundCallback", Bounder, options | {"delta": delta}
        )
        self._data, self._steps, self._name = data, steps, name
        self._examples: Examples | None = None
        self.result: Bound | None = None
        self.looks = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._refuse_steering()
        super().on_train_begin(logs)
        if self._examples is None:
            reading = expected_inputs(self.model), self._steps, self._bounder.batch_size
            self._examples = open_examples(self._data, *reading)
            if self._steps is not None:
                check_not_repeated(input_hashes(self._examples))
        if self.model.built and weights_are_finite(self.model):
            self._bounder.prepare(self.model, self._examples)  # Refuses before an epoch is spent.
        self._overlap = TrainingOverlap(self._examples)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._overlap.wants_more:
            on_next_train_step(self.model, self._overlap.compare)

    def _refuse_steering(self) -> None:
        keys = self._name, f"{self._name}_holdout"
        for other in running_callbacks(self.model):
            if isinstance(other, keras.callbacks.ReduceLROnPlateau) and other.monitor in keys:
                raise ValueError(
                    f"`ReduceLROnPlateau` monitors {other.monitor!r}, so the held-out examples "
                    "would steer training and it would no longer be a bound. Have it monitor "
                    '"loss", or the "val_loss" of other examples.'
                )

    def _on_weights_restored(self) -> None:
        self.result = None  # It holds a whole posterior, so only the latest is kept.

    def _figures(self) -> dict[str, float]:
        assert self._examples is not None
        self._overlap.finish()
        self.looks, self.result = max(self.looks, self._last_epoch) + 1, None
        found = math.nan, math.nan
        if weights_are_finite(self.model):
            delta = self._bounder.delta / (self.looks * (self.looks + 1))
            self.result = self._bounder(self.model, self._examples, None, delta, 0)
            found = self.result.bound, self.result.holdout_bound
        return {self._name: found[0], f"{self._name}_holdout": found[1]}
