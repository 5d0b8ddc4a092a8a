"""Keeping a callback's figures true of the weights that other callbacks see and `fit` returns."""

from typing import Any

import keras

from keras_ctk._base.warnings import warn
from keras_ctk._callbacks.ordering import (
    after_other_callbacks,
    log_before_readers,
    running_callbacks,
)
from keras_ctk._data.fingerprint import digest


class LoggingCallback(keras.callbacks.Callback):
    """Logs what `_figures` returns after each epoch, where every other callback can read it.

    If a callback such as `SwapEMAWeights` changes the weights at the end of an epoch, the
    callbacks after it get the figures of the new weights. An optimizer's averaging and
    `restore_best_weights` change the weights after the last epoch. A warning then gives the
    figures of the final weights.
    """

    def _figures(self) -> dict[str, float]:
        """Returns the entries of the logs, measured at the model's present weights."""
        raise NotImplementedError

    def _on_weights_restored(self) -> None:
        """Called if training ends with weights that were measured before the last ones."""

    def on_train_begin(self, logs: Any = None) -> None:
        self._epoch_by_digest: dict[int, int] = {}
        self._figures_by_digest: dict[int, dict[str, float]] = {}
        self._last_digest: int | None = None
        self._last_epoch = -1
        log_before_readers(self, self._refresh, (LoggingCallback, keras.callbacks.SwapEMAWeights))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._last_epoch = epoch
        figures, self._last_digest = self._figures(), digest(self.model.get_weights())
        self._epoch_by_digest[self._last_digest] = epoch
        self._figures_by_digest[self._last_digest] = figures
        logs.update(figures)

    def on_train_end(self, logs: Any = None) -> None:
        after_other_callbacks(self.model, self._check_final_weights)

    def _refresh(self, epoch: int, logs: Any) -> None:
        if epoch == self._last_epoch and digest(self.model.get_weights()) != self._last_digest:
            self.on_epoch_end(epoch, logs)

    def _check_final_weights(self) -> None:
        now = digest(self.model.get_weights())
        if self._last_digest in (None, now):
            return
        if now in self._epoch_by_digest:
            figures = self._figures_by_digest[now]
            self._on_weights_restored()
            which, note = f"those of epoch {self._epoch_by_digest[now] + 1}", ""
        else:
            figures = self._figures()
            for callback in running_callbacks(self.model):
                if isinstance(callback, keras.callbacks.History):
                    for name in figures.keys() & callback.history.keys():
                        callback.history[name][-1] = figures[name]
            which = "others, such as an optimizer's averages"
            note = " The history now ends with that, and other logs do not."
        shown = ", ".join(f"{name} = {value:.4g}" for name, value in figures.items())
        warn(
            f"What was logged last is about the weights after epoch {self._last_epoch + 1}, and "
            f"`fit` returns {which}, with {shown}.{note}"
        )
