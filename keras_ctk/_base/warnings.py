"""The package's one warning."""

import inspect
import warnings

_PASSED = ("keras_ctk", "keras", "contextlib")


class ReliabilityWarning(UserWarning):
    """A result was returned, and there is a known reason why it may be wrong.

    The message names the cause and the way out. To stop on every such warning:

    >>> import warnings
    >>> import keras_ctk as ctk
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", ctk.ReliabilityWarning)
    """


def warn(message: str) -> None:
    """Warn at the line of the user's program that led here."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _PASSED:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ReliabilityWarning, stacklevel=level)
