"""Keeping a callback's last figure true of the weights that `fit` returns."""

from collections.abc import Callable
from typing import Any

import keras

from keras_ctk._base.warnings import warn
from keras_ctk._data.fingerprint import digest


def after_other_callbacks(
    model: keras.Model, action: Callable[[], None], first: bool = False
) -> None:
    """From `on_train_end`: act once later callbacks, which may change the weights, have ended.

    Keras calls the model's `History` last. With `first`, it comes before other such actions.
    """
    history = model.history
    original = history.on_train_end

    def ending(logs: Any = None) -> None:
        vars(history).pop("on_train_end", None)
        if first:
            action()
        original(logs)
        if not first:
            action()

    history.on_train_end = ending


class LoggingCallback(keras.callbacks.Callback):
    """Logs what `_figures` gives after each epoch.

    An optimizer's averaging, `SwapEMAWeights` and `restore_best_weights` change the weights after
    the last epoch. It then says so, with the figures of the final weights.
    """

    def _figures(self) -> dict[str, float]:
        """At the model's present weights."""
        raise NotImplementedError

    def _return_to(self, epoch: int) -> None:
        """The model has the weights of that epoch again."""

    def on_train_begin(self, logs: Any = None) -> None:
        self._epochs: dict[int, int] = {}  # By the digest of the weights.
        self._logged: dict[str, dict[int, float]] = {}  # By name, then by epoch.
        self._last_digest: int | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures, self._last_digest = self._figures(), digest(self.model.get_weights())
        self._epochs[self._last_digest] = self._last_epoch = epoch
        for name, value in figures.items():
            self._logged.setdefault(name, {})[epoch] = value
        logs.update(figures)

    def on_train_end(self, logs: Any = None) -> None:
        self._check_weights()
        after_other_callbacks(self.model, self._check_weights)

    def _figures_of(self, epoch: int) -> dict[str, float]:
        return {name: values[epoch] for name, values in self._logged.items()}

    def _end_history_with(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.model.history.history.get(name, [0])[-1] = value

    def _check_weights(self) -> None:
        now = digest(self.model.get_weights())
        if self._last_digest is None or now == self._last_digest:
            return
        last, self._last_digest = self._last_epoch + 1, now
        if now in self._epochs:
            epoch = self._epochs[now]
            figures = self._figures_of(epoch)
            self._return_to(epoch)
            # An earlier check may have put the figures of an optimizer's averages there.
            self._end_history_with(self._figures_of(self._last_epoch))
            which, remedy = f"those of epoch {epoch + 1}", "Read that epoch's entry in the history."
        else:
            figures = self._figures()
            self._end_history_with(figures)
            which = "others, such as an optimizer's averages"
            remedy = "The history now ends with that, and other logs do not."
        shown = ", ".join(f"{name} = {value:.4g}" for name, value in figures.items())
        warn(
            f"What was logged last is about the weights after epoch {last}, and `fit` returns "
            f"{which}, with {shown}. {remedy}"
        )
