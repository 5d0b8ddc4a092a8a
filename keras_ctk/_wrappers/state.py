"""Where a wrapper keeps its fitted state, so that several threads can use it."""

import contextlib
import threading
from collections.abc import Iterator

from keras_ctk._posterior.fitted import Fitted


class State:
    """Holds one immutable `Fitted`, out of reach of Keras's tracking.

    A call that only reads takes `fitted` once, and never waits. A call that replaces it does so
    inside `changing`, which it enters before it reads. So changes follow one another, and each
    starts from the result of the last.
    """

    def __init__(self) -> None:
        self.fitted: Fitted | None = None
        self._lock, self._is_changing = threading.RLock(), False

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self._lock:
            if self._is_changing:
                raise RuntimeError(
                    "This wrapper is in the middle of a `fit`, `update` or `conformalize`, which "
                    "would undo a change that is made from a callback. Make it afterwards."
                )
            self._is_changing = True
            try:
                yield
            finally:
                self._is_changing = False


class NotFitted(RuntimeError, AttributeError):
    """Also an `AttributeError`, so that tools which read every property pass over `report`."""
