"""Showing progress and the time left to the user, and a solver's steps to Keras callbacks."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import keras

from keras_ctk._base import arguments
from keras_ctk._base.types import Verbose
from keras_ctk._data.monitor import Monitor

_QUIET_SECONDS = 2.0


class Bars(Monitor):
    """A bar in percent for each phase that has taken more than a moment."""

    def __init__(self, verbose: Verbose, passes: int = 0) -> None:
        arguments.one_of("verbose", verbose, ("auto", 0, 1, 2))
        self._verbose, self.passes = 1 if verbose == "auto" else verbose, passes
        self._shown = False
        self._values: list[tuple[str, float]] = []
        self.begin_phase("")

    def begin_phase(self, name: str, rounds: float = 1, rtol: float = 0.0) -> None:
        self.end_phase()
        self._name, self._rounds, self._rtol, self._done = name, rounds, rtol, 0
        self._first: tuple[int, float] | None = None
        self._start, self._values = time.monotonic(), []
        self._bar = keras.utils.Progbar(100, verbose=self._verbose, stateful_metrics=["residual"])

    def on_progress(self, share: float) -> None:
        percent = 100 * (self._done + share) / max(self._rounds, self._done + 1)
        self._done += share >= 1
        if self._verbose and time.monotonic() - self._start > _QUIET_SECONDS:
            if not self._shown:
                sys.stdout.write(f"{self._name}\n")
            self._shown = True
            self._bar.update(min(int(percent), 99), self._values, finalize=False)

    def on_residual(self, residual: float) -> bool:
        """The residual is expected to go on falling as it has."""
        if self._rtol and residual > 0:
            self._first = self._first or (self._done, residual)
            self._values, fallen = [("residual", residual)], math.log(self._first[1] / residual)
            if fallen > 0:
                left = math.log(residual / self._rtol) * (self._done - self._first[0]) / fallen
                self._rounds = self._done + max(left, 0) + 1
        return False

    def end_phase(self) -> None:
        if self._shown:
            self._bar.update(100, self._values, finalize=True)
        self._shown = False


class Progress(Bars):
    """For a fit. To callbacks, each step of a solver is an epoch."""

    def __init__(
        self, model: keras.Model, callbacks: Sequence[Any] | None, verbose: Verbose, passes: int = 0
    ) -> None:
        super().__init__(verbose, passes)
        self._model, self.history = model, keras.callbacks.History()
        self._callbacks = keras.callbacks.CallbackList(
            [*(callbacks or ()), self.history], model=model, verbose=0, epochs=None, steps=None
        )
        self._steps, self._began = 0, time.monotonic()
        self._logs: dict[str, float] = {}

    def begin(self, message: str) -> None:
        self.end_phase()
        if self._verbose:
            print(message)
        self._model.stop_training = False
        self._callbacks.on_train_begin()
        self.history.history["residual"] = []

    def on_residual(self, residual: float) -> bool:
        super().on_residual(residual)
        self._logs = {"residual": residual}
        self._callbacks.on_epoch_begin(self._steps)
        self._callbacks.on_epoch_end(self._steps, dict(self._logs))
        self._steps += 1
        return bool(self._model.stop_training)

    def end(self) -> None:
        self.end_phase()
        if self._verbose:
            print(f"{self.passes}/{self.passes} passes in {time.monotonic() - self._began:.0f} s")
        self._callbacks.on_train_end(dict(self._logs))
