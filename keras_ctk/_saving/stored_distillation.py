"""A distilled model as JSON and groups of named arrays, and back. `docs/formats.md` lists them."""

from typing import Any

import keras

from keras_ctk._data.replicas import replicas_for
from keras_ctk._distillation.fidelity import Fidelity
from keras_ctk._distillation.head import Head
from keras_ctk._distillation.predictor import Distillation, DistilledPredictor
from keras_ctk._jacobian.cache import traces_of
from keras_ctk._network.signature import Signature
from keras_ctk._network.subset import resolve_subset
from keras_ctk._posterior.covariance import Groups
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._posterior.report import report_of
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._saving import stored_state


def to_arrays(fitted: Distillation) -> tuple[dict[str, Any], Groups]:
    facts, groups = stored_state.to_arrays(fitted, fitted.predictor)
    facts |= {"fidelity": fitted.fidelity.to_dict(), "widening": fitted.predictor.widening}
    heads = {f"head{n}": head.to_arrays() for n, head in enumerate(fitted.predictor.heads)}
    return facts, groups | heads


def from_arrays(
    facts: dict[str, Any], groups: Groups, model: keras.Model, options: PosteriorOptions
) -> Distillation:
    stored = stored_state.from_arrays(facts, groups, model, options)
    indices = resolve_subset(stored.structure, stored.chosen)
    traces = traces_of(stored.structure, indices, tuple(stored.readings))
    predictor = DistilledPredictor(
        Signature(stored.structure, traces.forward, stored.values, stored.x, traces.network.dtype),
        traces,
        stored.likelihoods,
        [Head.from_arrays(groups[f"head{n}"]) for n in range(len(stored.likelihoods))],
        stored.calibrations,
        stored.noises,
        facts["widening"],
        options.memory_budget,
        options.jit_compile,
        replicas_for(model),
    )
    report, fidelity = (
        report_of(predictor, **facts["report"]),
        Fidelity._from_dict(facts["fidelity"]),
    )
    return Distillation(Ensemble(predictor), report, fidelity=fidelity, **stored.state)
