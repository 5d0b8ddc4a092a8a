"""Showing a fit's progress to the user and to Keras callbacks."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_ctk._base import arguments
from keras_ctk._base.types import Verbose
from keras_ctk._curvature.ggn import Monitor


class Progress(Monitor):
    """A progress bar over passes. To callbacks, each step of a solver is an epoch."""

    def __init__(
        self, model: keras.Model, callbacks: Sequence[Any] | None, verbose: Verbose, passes: int = 0
    ) -> None:
        self._model, self.passes = model, passes
        arguments.one_of("verbose", verbose, ("auto", 0, 1, 2))
        self._verbose = 1 if verbose == "auto" else verbose
        self.history = keras.callbacks.History()
        self._callbacks = keras.callbacks.CallbackList(
            [*(callbacks or ()), self.history], model=model, verbose=0, epochs=None, steps=None
        )
        self._bar = keras.utils.Progbar(
            None, verbose=self._verbose, stateful_metrics=["residual"], unit_name="pass"
        )
        self._steps = 0
        self._shown: list[tuple[str, float]] = []
        self._started = False

    def begin(self, message: str) -> None:
        if self._verbose:
            print(message)
        self._started = True
        self._model.stop_training = False
        self._callbacks.on_train_begin()
        self.history.history["residual"] = []

    def on_pass(self) -> None:
        super().on_pass()
        if self._started:
            self._bar.update(self.passes, self._shown)

    def on_residual(self, residual: float) -> bool:
        self._shown = [("residual", residual)]
        self._callbacks.on_epoch_begin(self._steps)
        self._callbacks.on_epoch_end(self._steps, dict(self._shown))
        self._steps += 1
        return bool(self._model.stop_training)

    def end(self) -> None:
        self._bar.target = self.passes
        self._bar.update(self.passes, self._shown, finalize=True)
        self._callbacks.on_train_end(dict(self._shown))
