"""A fitted posterior as JSON and named arrays, and back. `docs/formats.md` lists them."""

from typing import Any

import keras
import tensorflow as tf

from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._jacobian.forward_difference import is_faster
from keras_ctk._jacobian.linearisation import Linearisation, Space
from keras_ctk._posterior.covariance import Groups
from keras_ctk._posterior.divergence import Divergence
from keras_ctk._posterior.fitted import Posterior
from keras_ctk._posterior.linearised import LinearisedPredictor, is_faster_by_rows
from keras_ctk._posterior.methods import restore
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._posterior.report import report_of
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._saving import stored_inputs, stored_state
from keras_ctk._saving.file_format import INCLUDE_EXAMPLES

_PLATFORM = [tf.__version__, keras.__version__]


def to_arrays(posterior: Posterior) -> tuple[dict[str, Any], Groups]:
    predictor, linear = posterior.predictor, posterior.predictor.linear
    facts, groups = stored_state.to_arrays(posterior, predictor)
    groups |= predictor.covariance.to_arrays()
    if predictor.mean is not None:
        groups["posterior"]["mean"] = predictor.mean
    kept = predictor.covariance.rows if INCLUDE_EXAMPLES.get() else ()
    rows = [[each.x, each.extra] for each in rebatch(kept, 2**31)]
    facts |= {
        "log_evidence": posterior.log_evidence,
        "kl": posterior.kl,
        "factors": linear.factors,
        "rows": stored_inputs.encode(rows, "rows", groups["inputs"]),
        "routes": linear.products.passed(),
        "platform": _PLATFORM,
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
    stored = stored_state.from_arrays(facts, groups, model, options)
    linear = Linearisation(
        stored.structure,
        stored.x,
        subset=stored.chosen,
        readings=stored.readings,
        space=space,
        jit_compile=options.jit_compile,
        values=stored.values,
        # What passed on real inputs need not be checked again on made-up ones.
        trusted=facts["routes"] if facts["platform"] == _PLATFORM else None,
    )
    if list(map(id, linear.network.variables)) != list(map(id, stored.chosen)):
        raise ValueError("The model lists its variables in another order than when it was saved.")
    if facts["factors"] is not None:
        linear = linear.scaled_by_variable(facts["factors"])
    report, mean = facts["report"], groups["posterior"].get("mean")
    rows = [Batch(x, extra=u) for x, u in stored_inputs.decode(facts["rows"], groups["inputs"])]
    covariance = restore(report["method"], report["prior_scale"], groups, rows)
    mean = None if mean is None else tf.constant(mean)
    linear = covariance.linearisation(
        linear if covariance.is_worth_compiling else linear.for_few_passes()
    )
    step = facts.get("difference_step", 0.0) * is_faster(linear.products, linear.flow)
    scales = stored.calibrations, stored.noises
    speed = step, not step and is_faster_by_rows(linear, covariance)
    predictor = LinearisedPredictor(
        linear, stored.likelihoods, covariance, mean, *scales, options.memory_budget, *speed
    )
    return Posterior(
        Ensemble(predictor),
        report_of(predictor, **report),
        kl=facts["kl"] and Divergence(*facts["kl"]),
        log_evidence=facts["log_evidence"],
        **stored.state,
    )
