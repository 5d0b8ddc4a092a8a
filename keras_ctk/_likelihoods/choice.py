"""Choosing each output's likelihood, from the compiled loss or else the head and the labels."""

import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._likelihoods import LIKELIHOODS
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.counts import Counts
from keras_ctk._likelihoods.families.bernoulli import Bernoulli
from keras_ctk._likelihoods.families.custom import (
    Custom,
    FromDistribution,
    custom_named,
    function_name,
)
from keras_ctk._likelihoods.families.heteroscedastic import Heteroscedastic, MeanAndVariance
from keras_ctk._likelihoods.labels import same_but_for_ones
from keras_ctk._likelihoods.own_loss import CannotAsk, OwnLoss, UnknownMask

_ROBUST = ("meanabsoluteerror", "huber", "logcosh")
_LOSSES = {
    "meansquarederror": "gaussian",
    **dict.fromkeys(_ROBUST, "gaussian"),
    "categoricalcrossentropy": "categorical",
    "sparsecategoricalcrossentropy": "categorical",
    "categoricalfocalcrossentropy": "categorical",
    "kldivergence": "categorical",
    "binarycrossentropy": "bernoulli",
    "binaryfocalcrossentropy": "bernoulli",
    "poisson": "poisson",
}
_ACTIVATIONS = {"softmax": "categorical", "log_softmax": "categorical", "sigmoid": "bernoulli"}


def check_argument(given: Any) -> None:
    if not isinstance(given, Heteroscedastic | Custom):
        arguments.one_of("likelihood", given, ("auto", *LIKELIHOODS))


def argument_as_text(given: Any) -> Any:
    if isinstance(given, Heteroscedastic):
        return " ".join(map(str, ("heteroscedastic", *dataclasses.astuple(given))))
    return f"custom {function_name(given)}" if isinstance(given, Custom) else given


def argument_from_text(text: str) -> Any:
    if text.startswith("custom "):
        return custom_named(text.removeprefix("custom "))
    if not text.startswith("heteroscedastic"):
        return text
    _, layout, link, floor = text.split()
    return Heteroscedastic(layout=layout, link=link, floor=float(floor))  # type: ignore[arg-type]


def choose_likelihood(
    head: Any, given: Any, loss: Any, y: Array | None, outputs: str
) -> Likelihood:
    """`head` describes an output, `given` is the `likelihood` argument, and `y` a few labels."""
    config = loss.get_config() if loss_name(loss) and isinstance(loss, keras.losses.Loss) else {}
    if isinstance(given, Heteroscedastic):
        likelihood: Likelihood = MeanAndVariance.from_config(dataclasses.asdict(given))
    elif isinstance(given, Custom):
        likelihood = FromDistribution.of(given)
    else:
        name = given if given != "auto" else _from_loss(head, loss, y) or _from_head(head, y)
        likelihood = LIKELIHOODS[name](ignore_class=config.get("ignore_class"))
    _check_fits(likelihood, head, outputs == "raw")
    if loss is not None and likelihood.reads_logits and outputs != "logits" and not head.bounded:
        _check_reads_logits(likelihood, head, loss, config, chosen=given != "auto")
    if isinstance(likelihood, Counts) and loss is not None and not loss_name(loss):
        _check_reads_rate(head, OwnLoss(loss, None, head.width))
    return likelihood


def with_masked_labels(
    likelihood: Likelihood, head: Any, loss: Any, batches: Iterable[Any]
) -> Likelihood:
    """With the labels that a loss of the user's own skips. `batches` gives labels and shapes."""
    if loss is None or loss_name(loss):
        return likelihood
    try:
        masked = OwnLoss(loss, head.activation, head.width).masked_values(batches)
    except CannotAsk:
        return likelihood
    except UnknownMask:
        warn(
            f"The loss of the output {head.name!r} skips some labels, and not by the value of a "
            "whole position, so they count here. Give them a `sample_weight` of 0."
        )
        return likelihood
    return replace(likelihood, ignore_class=masked)


def loss_name(loss: Any) -> str:
    """One spelling for a Keras loss's class and its function; empty for any other loss."""
    kind = type(loss) if isinstance(loss, keras.losses.Loss) else loss
    from_keras = (getattr(kind, "__module__", None) or "").startswith("keras.")
    name = kind.__name__.replace("_", "").lower() if from_keras else ""
    return "" if name == "lossfunctionwrapper" else name


def _from_loss(head: Any, loss: Any, y: Array | None) -> str | None:
    """None if there is no loss."""
    name = loss_name(loss)
    if loss is not None and not name:
        return _from_own_loss(head, OwnLoss(loss, head.activation, head.width), y)
    if name in _ROBUST:
        warn(
            f"The output {head.name!r} was trained with a robust loss, and gets the Gaussian "
            "likelihood, under which outliers inflate the noise and widen every interval. Use "
            '`likelihood="student_t"` if there are any; `likelihood="gaussian"` silences this.'
        )
    if name and name not in _LOSSES:
        raise _refusal(head, f"the loss {name} corresponds to none")
    return _LOSSES.get(name)


def _from_own_loss(head: Any, loss: OwnLoss, y: Array | None) -> str:
    rng, reason = np.random.default_rng(0), "is none of the likelihoods"
    classes = rng.integers(head.width, size=(8, *head.shape[:-1]))
    made_up = [
        classes,
        np.eye(head.width, dtype="float32")[classes] if head.width < 4096 else classes,
        rng.integers(2, size=(8, *head.shape)),
    ]
    for labels in made_up if y is None else [y]:
        try:
            for name, kind in LIKELIHOODS.items():
                suited = not kind().why_unsuited(head.width, head.classes_last)
                suited &= not (kind.has_shape or kind().coordinates)
                if suited and loss.matches(kind(), labels, head.shape):
                    return name
        except CannotAsk as error:
            reason = f"cannot be called on made-up outputs ({error})"
    name = _from_head(head, y)
    if name == "categorical" and not head.activation:
        assert y is not None
        if "cannot" in reason or not loss.is_softmax(y, head.shape):
            raise _refusal(head, f"its loss {reason}")
    warn(
        f"The loss of the output {head.name!r} {reason}, so the {name} likelihood is a guess from "
        "the output and the labels. Pass `likelihood=` to confirm it or to choose another."
    )
    return name


def _check_reads_logits(
    likelihood: Likelihood, head: Any, loss: Any, config: dict[str, Any], chosen: bool
) -> None:
    """Refuse to take for logits what the loss was trained to read as something else."""
    name = loss_name(loss)
    if config.get("axis", -1) not in (-1, len(head.shape)) and not likelihood.binary:
        reason = "takes its classes from another axis than the last. End the model with a `Permute`"
    elif head.activation in ("softmax", "sigmoid") or config.get("from_logits"):
        return
    elif not _decides_at_zero(head, loss) if likelihood.binary else name and not chosen:
        reason = (
            "reads it as probabilities, and it has no final softmax or sigmoid. Train with that "
            'activation or with `from_logits=True`; if these are logits, pass `outputs="logits"`'
        )
    else:
        return
    raise ValueError(f"The loss of the output {head.name!r} {reason}.")


def _check_reads_rate(head: Any, loss: OwnLoss) -> None:
    """A loss that reads a rate is flat where the output equals the count."""
    counts = np.full((1, *head.shape), 5.0)
    with contextlib.suppress(CannotAsk):
        at, beyond = (np.abs(loss.gradient(counts, k * counts, False)).max() for k in (1, 1.5))
        if at > 0.02 * beyond:
            raise ValueError(
                f"The loss of the output {head.name!r} does not read it as a rate, as the "
                "likelihoods for counts do. If it is the rate's logarithm, wrap the model with an "
                '`Activation("exponential")` after it.'
            )


def _decides_at_zero(head: Any, loss: Any) -> bool:
    own, labels = OwnLoss(loss, None, head.width), np.indices((8, *head.shape)).sum(0) % 2
    with contextlib.suppress(CannotAsk):
        return own.matches(Bernoulli(), labels, head.shape) or own.decides_at_zero(head.shape)
    return True


def _from_head(head: Any, y: Array | None) -> str:
    if y is None:
        if head.activation:
            return _ACTIVATIONS[head.activation]
        raise _refusal(head, "it has no known loss, no final activation and no labels")
    y = np.nan_to_num(y) if y.dtype.kind == "f" else y
    like_output = same_but_for_ones(y.shape[1:], head.shape)
    whole = y.dtype.kind in "biu" or (y.dtype.kind == "f" and np.all(y == np.round(y)))
    if head.activation == "sigmoid" and not whole:
        raise _refusal(head, "a sigmoid with labels between 0 and 1 could also be a regression")
    if head.activation:
        return _ACTIVATIONS[head.activation]
    if whole and not like_output and head.width > 1:
        return "categorical"
    if like_output and y.dtype.kind == "f" and not whole and not head.bounded:
        soft = head.width > 1 and y.min() >= 0 and np.allclose(y.sum(-1), 1, atol=1e-3)
        if not soft:
            return "gaussian"
    raise _refusal(head, "it has no known loss, and its labels could be classes or quantities")


def _refusal(head: Any, reason: str) -> ValueError:
    return ValueError(
        f"Cannot tell the likelihood of the output {head.name!r}: {reason}. Pass `likelihood=` "
        f"as one of {list(LIKELIHOODS)}, or one from `ctk.likelihoods`."
    )


def _check_fits(likelihood: Likelihood, head: Any, raw: bool) -> None:
    reason = likelihood.why_unsuited(head.width, head.classes_last)
    if likelihood.reads_logits and head.activation and not reason:
        natural = _ACTIVATIONS[head.activation]
        if natural != likelihood.name:
            reason = f'it ends in a {head.activation}. Use `likelihood="{natural}"`'
        elif raw:
            reason = 'it needs logits, and `outputs="raw"` gives probabilities. Leave that out'
    if reason:
        raise ValueError(
            f"The {likelihood.name} likelihood does not suit the output {head.name!r}: {reason}."
        )
