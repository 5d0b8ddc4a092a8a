"""Choosing each output's likelihood, from the compiled loss or else the head and the labels."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._likelihoods import LIKELIHOODS
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.families.heteroscedastic import Heteroscedastic, MeanAndVariance
from keras_ctk._likelihoods.labels import same_but_for_ones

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
}
_ACTIVATIONS = {"softmax": "categorical", "log_softmax": "categorical", "sigmoid": "bernoulli"}


def check_argument(given: Any) -> None:
    if not isinstance(given, Heteroscedastic):
        arguments.one_of("likelihood", given, ("auto", *LIKELIHOODS))


def argument_as_text(given: Any) -> Any:
    if isinstance(given, Heteroscedastic):
        return " ".join(map(str, ("heteroscedastic", *dataclasses.astuple(given))))
    return given


def argument_from_text(text: str) -> Any:
    if not text.startswith("heteroscedastic"):
        return text
    _, layout, link, floor = text.split()
    return Heteroscedastic(layout=layout, link=link, floor=float(floor))  # type: ignore[arg-type]


def choose_likelihood(head: Any, given: Any, loss: Any, y: Array | None, raw: bool) -> Likelihood:
    """`head` describes an output, `given` is the `likelihood` argument, and `y` a few labels."""
    if isinstance(given, Heteroscedastic):
        likelihood: Likelihood = MeanAndVariance.from_config(dataclasses.asdict(given))
    else:
        name = (_from_loss(head, loss) or _from_head(head, y)) if given == "auto" else given
        config = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
        likelihood = LIKELIHOODS[name](ignore_class=config.get("ignore_class"))
    _check_fits(likelihood, head, raw)
    return likelihood


def loss_name(loss: Any) -> str:
    """One spelling for a Keras loss's class and its function; empty for any other loss."""
    kind = type(loss) if isinstance(loss, keras.losses.Loss) else loss
    from_keras = (getattr(kind, "__module__", None) or "").startswith("keras.")
    return kind.__name__.replace("_", "").lower() if from_keras else ""


def _from_loss(head: Any, loss: Any) -> str | None:
    """None if there is no loss, or one of the user's own that tells nothing."""
    name = loss_name(loss)
    if name in _ROBUST:
        warn(
            f"The output {head.name!r} was trained with a robust loss, and gets the Gaussian "
            "likelihood, under which outliers inflate the noise and widen every interval. Set "
            '`noise_scale` if there are any; `likelihood="gaussian"` silences this.'
        )
    if name and name not in _LOSSES:
        raise _refusal(head, f"the loss {name} corresponds to none")
    return _LOSSES.get(name)


def _from_head(head: Any, y: Array | None) -> str:
    if y is None:
        if head.activation:
            return _ACTIVATIONS[head.activation]
        raise _refusal(head, "it has no known loss, no final activation and no labels")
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
        f"as one of {list(LIKELIHOODS)}, or a `ctk.likelihoods.Heteroscedastic`."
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
