"""Checks of arguments, each with an error that says what was expected and what came."""

import inspect
import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, TypeVar

import keras

DEFAULT_MEMORY_BUDGET = 4 * 2**30
Function = TypeVar("Function", bound=Callable[..., Any])


def takes(options: type) -> Callable[[Function], Function]:
    """Shows the fields of a dataclass in a function's signature, in place of its `**options`."""

    def decorate(function: Any) -> Any:
        own = inspect.signature(function)
        *named, _ = own.parameters.values()
        fields = inspect.signature(options).parameters.values()
        function.__signature__ = own.replace(parameters=[*named, *fields])
        return function

    return decorate


def checked_options(caller: str, options: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Returns `options(**given)`. The error for an unknown name says which caller was given it."""
    known = inspect.signature(options).parameters
    if unknown := [name for name in given if name not in known]:
        raise TypeError(
            f"{caller} takes no argument {unknown[0]!r}. Its options are {', '.join(known)}."
        )
    return options(**given)


def one_of(name: str, value: Any, options: Collection[Any]) -> Any:
    if not any(isinstance(value, type(option)) and value == option for option in options):
        listed = ", ".join(repr(option) for option in options)
        raise ValueError(f"Unknown {name}={value!r}. Choose one of {listed}.")
    return value


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"`{name}` must be a positive, finite number; got {value!r}.")
    return float(value)


def scale(name: str, value: Any, rules: tuple[str, ...]) -> Any:
    """A positive number, or the name of a rule for choosing one."""
    return one_of(name, value, rules) if isinstance(value, str) else positive(name, value)


def fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"`{name}` must be a number between 0 and 1; got {value!r}.")
    return float(value)


def whole(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}; got {value!r}.")
    return int(value)


def shared_options(outputs: Any, seed: Any, jit_compile: Any, memory_budget: Any) -> None:
    """Check the arguments that mean the same at every entry point."""
    one_of("outputs", outputs, ("auto", "logits", "raw"))
    whole("seed", seed, minimum=0)
    one_of("jit_compile", jit_compile, ("auto", True, False))
    positive("memory_budget", memory_budget)


def keras_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        kind = type(model)
        raise TypeError(
            f"Expected a Keras 3 `keras.Model`; got a {kind.__module__}.{kind.__name__}. Wrap a "
            "single layer in `keras.Sequential`; build a `tf_keras` model again with `keras`."
        )


def within_budget(what: str, needed: float, budget: float, remedy: str) -> None:
    """Refuse work before it starts if it needs more bytes than the budget."""
    if needed > budget:
        raise MemoryError(
            f"{what} needs about {size_in_words(needed)}, and `memory_budget` is "
            f"{size_in_words(budget)}. {remedy}, or raise `memory_budget` (in bytes)."
        )


def size_in_words(count: float) -> str:
    power = min(max(int(math.log2(max(count, 1)) // 10), 0), 4)
    return f"{count / 1024**power:,.1f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
