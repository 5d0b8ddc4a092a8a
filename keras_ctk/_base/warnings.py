"""The package's one warning."""

import inspect
import warnings

_PASSED = ("keras_ctk", "keras", "contextlib")


class ReliabilityWarning(UserWarning):
    """Warns that a result was returned, and that there is a known reason why it may be wrong.

    The message names the cause and the remedy. To stop the program instead, turn the warning into
    an error with Python's `warnings` filters.

    Example:
        >>> import warnings
        >>> import keras_ctk as ctk
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", ctk.ReliabilityWarning)
        ...     warnings.warn("The solver did not converge.", ctk.ReliabilityWarning)
        Traceback (most recent call last):
        keras_ctk._base.warnings.ReliabilityWarning: The solver did not converge.
    """


def warn(message: str) -> None:
    """Issues a `ReliabilityWarning`, attributed to the calling line of the user's program."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _PASSED:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ReliabilityWarning, stacklevel=level)
