"""A fitted posterior as JSON and groups of named arrays, and back. `docs/saving.md` lists them."""

import contextlib
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.seen import Seen
from keras_ctk._decisions.scores import Scores
from keras_ctk._jacobian.cache import structure_of
from keras_ctk._jacobian.forward_difference import is_faster
from keras_ctk._jacobian.linearisation import Linearisation, Space
from keras_ctk._labelling import for_each_head
from keras_ctk._likelihoods import likelihood_from_config
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._network.call import PureModel
from keras_ctk._network.copying import vocabularies
from keras_ctk._network.model_structure import MaskHandling, plain_outputs, same_outputs
from keras_ctk._network.network import Reading
from keras_ctk._posterior.covariance import Groups
from keras_ctk._posterior.divergence import Divergence
from keras_ctk._posterior.fitted import Posterior
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._posterior.methods import restore
from keras_ctk._posterior.noise.model import Noise
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._posterior.report import PER_OUTPUT, report_of
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.familiarity import Familiarity, Reference
from keras_ctk._saving import stored_inputs
from keras_ctk._saving.file_format import INCLUDE_EXAMPLES, numbered

_PLATFORM = [tf.__version__, keras.__version__]


def snapshot_weights(linear: Linearisation) -> list[Array]:
    """Returns the values that `fit` saw, in the order of `model.weights`."""
    values = dict(zip(map(id, linear.structure.pure.variables), linear.point.values, strict=True))
    if not set(map(id, linear.model.weights)) <= set(values):
        raise RuntimeError("The model has gained weights since `fit`. Call `fit` again.")
    return [values[id(weight)].numpy() for weight in linear.model.weights]


def reference_inputs(linear: Linearisation, may_be_real: bool) -> tuple[Nest, list[Array]]:
    """Returns made-up inputs with the model's outputs, by which to recognise the function."""
    probe, pure, values = linear.signature.probe, linear.structure.pure, linear.point.values
    for x in stored_inputs.made_up(probe, vocabularies(linear.model)):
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


def to_arrays(posterior: Posterior) -> tuple[dict[str, Any], Groups]:
    predictor, linear = posterior.predictor, posterior.predictor.linear
    linear.signature.check_unchanged()
    x, outputs = reference_inputs(linear, INCLUDE_EXAMPLES.get())
    rows = [[each.x, each.extra] for each in rebatch(predictor.covariance.rows, 2**31)]
    if not INCLUDE_EXAMPLES.get():
        posterior, rows = posterior.with_aggregate_familiarity(), []
        posterior = replace(posterior, report=replace(posterior.report, stored_inputs=0))
    groups: Groups = {
        **predictor.covariance.to_arrays(),
        "calibration": {
            f"{n}.{name}": tensor.numpy()
            for n, calibration in enumerate(predictor.calibrations)
            for name, tensor in calibration._asdict().items()
        },
        **{f"noise{n}": noise.to_arrays() for n, noise in enumerate(predictor.noises)},
        "witness": {str(n): output for n, output in enumerate(outputs)},
        "inputs": {},
        "seen": posterior.seen.to_arrays(),
        "tuned_on": posterior.tuned_on.to_arrays(),
        "conformal": {} if posterior.scores is None else posterior.scores.to_arrays(),
    }
    if posterior.familiarity:
        groups["familiarity"] = posterior.familiarity.references[0].to_arrays()
    if predictor.mean is not None:
        groups["posterior"]["mean"] = predictor.mean
    places = {id(weight): n for n, weight in enumerate(linear.model.weights)}
    facts = {
        "report": {k: v for k, v in vars(posterior.report).items() if k not in PER_OUTPUT},
        "log_evidence": posterior.log_evidence,
        "kl": posterior.kl,
        "likelihoods": [{"name": each.name, **each.get_config()} for each in predictor.likelihoods],
        "logits": [reading.logits for reading in linear.network.readings],
        "chosen": [places[id(variable)] for variable in linear.network.variables],
        "factors": linear.factors,
        "witness": stored_inputs.encode(x, "witness", groups["inputs"]),
        "rows": stored_inputs.encode(rows, "rows", groups["inputs"]),
        "routes": linear.products.passed(),
        "platform": _PLATFORM,
        "masks": linear.structure.mask_handling._asdict(),
        "columns": posterior.columns,
        "guarantee_ended": posterior.guarantee_ended,
        "difference_step": predictor.difference_step,
    }
    return facts, groups


def from_arrays(
    facts: dict[str, Any],
    groups: Groups,
    model: keras.Model,
    options: PosteriorOptions,
    space: Space,
) -> Posterior:
    """Returns the posterior around the stored weights. The model's own stay as they are."""
    # Formats 1 and 2 record no mask handling: they recovered no mask, and did not imitate cuDNN.
    masks = MaskHandling(**{name: tuple(each) for name, each in facts.get("masks", {}).items()})
    pure = PureModel(model, masks.zeroed)
    x = stored_inputs.decode(facts["witness"], groups["inputs"])
    values = _values(pure, numbered(groups["weights"]))
    if not same_outputs(numbered(groups["witness"]), plain_outputs(pure, values, x), 1e-2):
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
    chosen = [model.weights[n] for n in facts["chosen"]]
    linear = Linearisation(
        structure,
        x,
        subset=chosen,
        readings=[Reading(logits, likelihood.coordinates) for logits, likelihood in pairs],
        space=space,
        jit_compile=options.jit_compile,
        values=values,
        # What passed on real inputs need not be checked again on made-up ones.
        trusted=facts["routes"] if facts["platform"] == _PLATFORM else None,
    )
    if list(map(id, linear.network.variables)) != list(map(id, chosen)):
        raise ValueError("The model lists its variables in another order than when it was saved.")
    if facts["factors"] is not None:
        linear = linear.scaled_by_variable(facts["factors"])
    heads = range(len(likelihoods))
    stored = {f"{n}.shape": np.zeros(()) for n in heads} | groups["calibration"]  # Not in format 1.
    calibrations = [
        Calibration(*(tf.constant(stored[f"{n}.{k}"]) for k in Calibration._fields)) for n in heads
    ]
    noises = [Noise.from_arrays(groups[f"noise{n}"]) for n in heads]
    report, mean = facts["report"], groups["posterior"].get("mean")
    rows = [Batch(x, extra=u) for x, u in stored_inputs.decode(facts["rows"], groups["inputs"])]
    covariance = restore(report["method"], report["prior_scale"], groups, rows)
    mean = None if mean is None else tf.constant(mean)
    linear = covariance.linearisation(
        linear if covariance.is_worth_compiling else linear.for_few_passes()
    )
    step = facts.get("difference_step", 0.0) * is_faster(linear.products, linear.flow)
    predictor = LinearisedPredictor(
        linear, likelihoods, covariance, mean, calibrations, noises, options.memory_budget, step
    )
    kl = facts["kl"] and Divergence(*facts["kl"])
    seen, tuned_on = (Seen.from_arrays(groups[name]) for name in ("seen", "tuned_on"))
    if "1.hashes" in groups["seen"] and report.get("tuned"):  # Format 2 lists those hashes second.
        training, validation, *updates = seen.others
        seen, tuned_on = Seen(others=(training, *updates)), Seen(others=(validation,))
    scores = Scores.from_arrays(groups["conformal"]) if groups["conformal"] else None
    known = Familiarity([Reference.from_arrays(kept)]) if (kept := groups["familiarity"]) else None
    report = report_of(predictor, **report)
    columns = facts.get("columns", ())
    return Posterior(
        Ensemble(predictor),
        report,
        seen,
        known,
        columns,
        scores,
        kl,
        facts["log_evidence"],
        tuned_on=tuned_on,
        guarantee_ended=facts.get("guarantee_ended", False),
    )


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
