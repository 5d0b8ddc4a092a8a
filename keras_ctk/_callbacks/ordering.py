"""Running a callback before or after the others, wherever the user listed it.

Keras calls the callbacks in order, and shows none of them the list. So the `CallbackList` is found
on the call stack and rearranged. `fit` makes a new one for each call, and therefore nothing
remains on the model or on the user's list, even if training is interrupted.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import keras


class _Hook(keras.callbacks.Callback):
    """A callback that this module has added to a `CallbackList`."""


class _BetweenCallbacks(_Hook):
    def __init__(self, action: Callable[[int, Any], None]) -> None:
        super().__init__()
        self.action = action

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.action(epoch, logs)


class _AfterCallbacks(_Hook):
    def __init__(self, running: keras.callbacks.CallbackList, action: Callable[[], None]) -> None:
        super().__init__()
        self._running = running
        self._action: Callable[[], None] | None = action

    def on_train_begin(self, logs: Any = None) -> None:
        self._action = None  # An interrupted `fit` left this in the user's own `CallbackList`.

    def on_train_end(self, logs: Any = None) -> None:
        running = self._running
        running.callbacks = [each for each in running.callbacks if not isinstance(each, _Hook)]
        if self._action is not None:
            self._action()


def running_callbacks(model: keras.Model) -> list[keras.callbacks.Callback]:
    """Returns the callbacks of the current `fit`. Call it as training begins or ends."""
    running = _running_list(model)
    return [] if running is None else running.callbacks


def log_before_readers(
    callback: keras.callbacks.Callback,
    refresh: Callable[[int, Any], None],
    non_readers: tuple[type, ...],
) -> None:
    """Moves `callback` in front of all that may read its logs. Call it from `on_train_begin`.

    The other callbacks keep their order. Any of them may change the weights at the end of an
    epoch, so `refresh(epoch, logs)` is called before each later reader. Callbacks of the classes
    in `non_readers` are known not to read the logs.
    """
    running = _running_list(callback.model)
    if running is None or callback not in running.callbacks:
        return
    ordered, placed = [], False
    for other in running.callbacks:
        if other is callback or (isinstance(other, _BetweenCallbacks) and other.action == refresh):
            continue
        if not isinstance(other, (_Hook, *non_readers)):
            ordered.append(_BetweenCallbacks(refresh) if placed else callback)
            placed = True
        ordered.append(other)
    # Keras is looping over the old list, so each `on_train_begin` is still called once.
    running.callbacks = ordered if placed else [*ordered, callback]


def after_other_callbacks(
    model: keras.Model, action: Callable[[], None], first: bool = False
) -> None:
    """Calls `action` after every callback's `on_train_end`, which may change the weights.

    Call it from `on_train_end`. With `first`, the action comes before other such actions.
    """
    running = _running_list(model)
    if running is None:
        action()
        return
    callbacks, place = running.callbacks, len(running.callbacks)
    while first and isinstance(callbacks[place - 1], _AfterCallbacks):
        place -= 1
    callbacks.insert(place, _AfterCallbacks(running, action))  # Keras's loop will reach it.


def _running_list(model: keras.Model) -> keras.callbacks.CallbackList | None:
    """Returns the model's outermost list, or None if the user calls the callback directly."""
    found = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name in ("on_train_begin", "on_train_end"):
            caller = frame.f_locals.get("self")
            is_list = isinstance(caller, keras.callbacks.CallbackList)
            if is_list and getattr(caller, "model", None) is model:
                found = caller
    return found
