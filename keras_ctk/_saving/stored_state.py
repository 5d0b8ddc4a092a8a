"""The part of a file that a posterior and a distilled model share. `docs/formats.md` lists it."""

import contextlib
import math
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._data.seen import Seen
from keras_ctk._decisions.scores import Scores
from keras_ctk._jacobian.cache import structure_of
from keras_ctk._labelling import for_each_head
from keras_ctk._likelihoods import likelihood_from_config
from keras_ctk._likelihoods.base import Calibration, Likelihood
from keras_ctk._network.call import PureModel
from keras_ctk._network.copying import vocabularies
from keras_ctk._network.model_structure import (
    MaskHandling,
    ModelStructure,
    plain_outputs,
    same_outputs,
)
from keras_ctk._network.network import Reading
from keras_ctk._network.signature import Signature
from keras_ctk._posterior.covariance import Groups
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._posterior.noise.model import Noise, WithNoise
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._posterior.report import PER_OUTPUT
from keras_ctk._prediction.familiarity import Familiarity, Reference
from keras_ctk._saving import stored_inputs
from keras_ctk._saving.file_format import INCLUDE_EXAMPLES, numbered

_MOST_WITNESS_NUMBERS = 2**12


class Stored(NamedTuple):
    """The network and what its predictions need besides their variance, as read from a file.

    Attributes:
        x: The made-up inputs.
        values: The stored values of the model's variables.
        chosen: The variables that are uncertain.
        state: The fields of a `Fitted`, other than its ensemble and its report.
    """

    structure: ModelStructure
    x: Nest
    values: list[Tensor]
    chosen: list[keras.Variable]
    readings: list[Reading]
    likelihoods: list[Likelihood]
    calibrations: list[Calibration]
    noises: list[Noise]
    state: dict[str, Any]


def snapshot_weights(signature: Signature) -> list[Array]:
    """Returns the values that `fit` saw, in the order of `model.weights`."""
    values = dict(zip(map(id, signature.structure.pure.variables), signature.values, strict=True))
    if not set(map(id, signature.model.weights)) <= set(values):
        raise RuntimeError("The model has gained weights since `fit`. Call `fit` again.")
    return [values[id(weight)].numpy() for weight in signature.model.weights]


def reference_inputs(signature: Signature, may_be_real: bool) -> tuple[Nest, list[Array]]:
    """Returns made-up inputs with the model's outputs, by which to recognise the function."""
    probe, pure, values = signature.probe, signature.structure.pure, signature.values
    for x in stored_inputs.made_up(probe, vocabularies(signature.model)):
        with contextlib.suppress(ValueError):
            outputs = plain_outputs(pure, values, x)
            if all(np.isfinite(output).all() for output in outputs):
                return x, outputs
    if not may_be_real:
        raise ValueError(
            "Loading needs an input that the model takes, and it takes no made-up one. Call "
            "`save(path, include_examples=True)` to store a training input, or `export`, which "
            "needs none."
        )
    x = tf.nest.map_structure(lambda leaf: leaf[:1], probe)
    return x, plain_outputs(pure, values, x)


def to_arrays(fitted: Fitted, predictor: WithNoise) -> tuple[dict[str, Any], Groups]:
    signature, network = predictor.signature, predictor.network
    signature.check_unchanged()
    x, outputs = reference_inputs(signature, INCLUDE_EXAMPLES.get())
    if not INCLUDE_EXAMPLES.get():
        fitted = fitted.with_aggregate_familiarity()
        fitted = replace(fitted, report=replace(fitted.report, stored_inputs=0))
    groups: Groups = {
        "calibration": {
            f"{n}.{name}": tensor.numpy()
            for n, calibration in enumerate(predictor.calibrations)
            for name, tensor in calibration._asdict().items()
        },
        **{f"noise{n}": noise.to_arrays() for n, noise in enumerate(predictor.noises)},
        "witness": {str(n): _thinned(output) for n, output in enumerate(outputs)},
        "inputs": {},
        "seen": fitted.seen.to_arrays(),
        "tuned_on": fitted.tuned_on.to_arrays(),
        "conformal": {} if fitted.scores is None else fitted.scores.to_arrays(),
    }
    if fitted.familiarity:
        groups["familiarity"] = fitted.familiarity.references[0].to_arrays()
    places = {id(weight): n for n, weight in enumerate(signature.model.weights)}
    facts = {
        "report": {k: v for k, v in vars(fitted.report).items() if k not in PER_OUTPUT},
        "likelihoods": [{"name": each.name, **each.get_config()} for each in predictor.likelihoods],
        "logits": [reading.logits for reading in network.readings],
        "chosen": [places[id(variable)] for variable in network.variables],
        "witness": stored_inputs.encode(x, "witness", groups["inputs"]),
        "masks": signature.structure.mask_handling._asdict(),
        "columns": fitted.columns,
        "guarantee_ended": fitted.guarantee_ended,
    }
    return facts, groups


def from_arrays(
    facts: dict[str, Any], groups: Groups, model: keras.Model, options: PosteriorOptions
) -> Stored:
    """Reads the shared part around the stored weights. The model's own stay as they are."""
    # Formats 1 and 2 record no mask handling: they recovered no mask, and did not imitate cuDNN.
    masks = MaskHandling(**{name: tuple(each) for name, each in facts.get("masks", {}).items()})
    pure = PureModel(model, masks.zeroed)
    x = stored_inputs.decode(facts["witness"], groups["inputs"])
    values = _values(pure, numbered(groups["weights"]))
    pair = numbered(groups["witness"]), plain_outputs(pure, values, x)
    witnessed, found = (list(map(_thinned, outputs)) for outputs in pair)
    if not same_outputs(witnessed, found, 1e-2):
        raise ValueError(
            f"Given the stored weights, the model {model.name!r} is not the function that the "
            "posterior was fitted to. Build it with the same layers and the same `adapt`."
        )
    likelihoods = [likelihood_from_config(**each) for each in facts["likelihoods"]]
    structure = structure_of(model, x, masks)
    if "masks" not in facts and any(head.lost_mask for head in structure.heads):
        warn(
            "An earlier release saved this posterior, and did not see the mask of its outputs. "
            "Unless sample weights or `ignore_class` marked the padding, it counted as labels, and "
            "no guarantee holds for the real positions. Call `fit` and `conformalize` again."
        )
    given = for_each_head("likelihood", options.likelihood, structure.heads, shared=True)
    likelihoods = [each.with_argument(arg) for each, arg in zip(likelihoods, given, strict=True)]
    pairs = zip(facts["logits"], likelihoods, strict=True)
    readings = [Reading(logits, likelihood.coordinates) for logits, likelihood in pairs]
    heads = range(len(likelihoods))
    stored = {f"{n}.shape": np.zeros(()) for n in heads} | groups["calibration"]  # Not in format 1.
    calibrations = [
        Calibration(*(tf.constant(stored[f"{n}.{k}"]) for k in Calibration._fields)) for n in heads
    ]
    noises = [Noise.from_arrays(groups[f"noise{n}"]) for n in heads]
    seen, tuned_on = (Seen.from_arrays(groups[name]) for name in ("seen", "tuned_on"))
    if "1.hashes" in groups["seen"] and facts["report"].get(
        "tuned"
    ):  # Format 2 lists those second.
        training, validation, *updates = seen.others
        seen, tuned_on = Seen(others=(training, *updates)), Seen(others=(validation,))
    scores = Scores.from_arrays(groups["conformal"]) if groups["conformal"] else None
    known = Familiarity([Reference.from_arrays(kept)]) if (kept := groups["familiarity"]) else None
    state = {"seen": seen, "tuned_on": tuned_on, "scores": scores, "familiarity": known}
    state["columns"] = facts.get("columns", ())
    state["guarantee_ended"] = facts.get("guarantee_ended", False)
    chosen = [model.weights[n] for n in facts["chosen"]]
    return Stored(structure, x, values, chosen, readings, likelihoods, calibrations, noises, state)


def _thinned(output: Array) -> Array:
    """Returns evenly spaced numbers of a large output, which are enough to recognise a model."""
    stride = math.ceil(output.size / _MOST_WITNESS_NUMBERS)
    return output if stride <= 1 else output.ravel()[::stride]


def _values(pure: PureModel, weights: list[Array]) -> list[Tensor]:
    own = pure.model.weights
    if [(tuple(w.shape), w.dtype) for w in own] != [(w.shape, w.dtype.name) for w in weights]:
        raise ValueError(
            f"The weights of the model {pure.model.name!r} differ in number, shape or type from "
            "those in the file. Wrap a model of the same layers, or use `keras.saving.load_model`."
        )
    stored = dict(zip(map(id, own), weights, strict=True))
    pairs = zip(pure.variables, pure.snapshot(), strict=True)
    return [tf.constant(stored[id(v)]) if id(v) in stored else value for v, value in pairs]
