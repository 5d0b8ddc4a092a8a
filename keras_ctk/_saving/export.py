"""A posterior's predictions as plain named tensors, and as a SavedModel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._decisions.rules import Decisions
from keras_ctk._network import internals
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._posterior.mixture import AnyPredictor
from keras_ctk._posterior.predictor import Answer, Query

Fields = Callable[[Callable[[Query], Answer]], dict[str, Tensor]]
"""The served tensors, given a way to ask about their inputs."""


@dataclass(frozen=True)
class Served:
    """Which decisions to serve beside the predictions."""

    coverage: float | None = None
    risk: float | None = None
    joint: bool = False
    by_class: bool = False
    delta: float = 0.05
    familiarity: bool = False

    @classmethod
    def of(cls, coverage: float | None, risk: float | None, options: dict[str, Any]) -> "Served":
        if unknown := [name for name in options if name not in cls.__annotations__]:
            raise TypeError(
                f"There is no option {unknown[0]!r}. Choose from {', '.join(cls.__annotations__)}."
            )
        return cls(coverage, risk, **options)

    def fields(self, decisions: Decisions) -> Fields:
        """It refuses now what cannot be served."""
        regions = accept = None
        if self.coverage is not None:
            regions = decisions.regions(self.coverage, joint=self.joint, by_class=self.by_class)
        if self.risk is not None:
            accept = decisions.acceptance(self.risk, self.delta)
        wanted = arguments.one_of("familiarity", self.familiarity, (False, True))
        familiarity = decisions.familiarity() if wanted else None

        def fields(ask: Callable[[Query], Answer]) -> dict[str, Tensor]:
            answer = ask("predictive")
            more = regions(answer) if regions else [{}] * len(answer)
            named = _named(decisions.predictor, answer, more)
            if familiarity:
                named["familiarity"] = familiarity(ask("tuning"))
            return named | {"accept": accept(answer)} if accept else named

        return fields


def _named(predictor: AnyPredictor, answer: Answer, regions: Answer) -> dict[str, Tensor]:
    """With several outputs, each name has its output's name and an underscore before it."""
    heads = predictor.linear.structure.heads
    named: dict[str, Tensor] = {}
    for head, likelihood, found, region in zip(
        heads, predictor.likelihoods, answer, regions, strict=True
    ):
        tensors = {name: found[parameter] for name, parameter in likelihood.served.items()}
        tensors |= {name: found[name] for name in ("aleatoric", "epistemic")}
        tensors["total"] = found["aleatoric"] + found["epistemic"]
        prefix = f"{head.name}_" if len(heads) > 1 else ""
        named |= {prefix + name: tensor for name, tensor in (tensors | region).items()}
    return named


def export(
    predictor: AnyPredictor,
    fields: Fields,
    filepath: Any,
    verbose: bool,
    signature: Any,
    jit_compile: bool,
) -> None:
    predictor.check_unchanged()
    predictor.check_routes()
    # As variables and not constants, which a graph has room for only 2 GiB of.
    state, module = predictor.state(), tf.Module()
    module.state = [tf.Variable(each, trainable=False) for each in tf.nest.flatten(state)]
    module.tables = internals.lookup_tables(*(each.linear.model for each in predictor.members))

    def serve(*inputs: Nest) -> dict[str, Tensor]:
        values = tf.nest.pack_sequence_as(state, list(map(tf.convert_to_tensor, module.state)))
        x = inputs[0] if len(inputs) == 1 else list(inputs)
        return fields(lambda query: predictor.answer(query, x, *values))

    if signature is None:
        signature = [_input_specs(predictor)]
    signature = keras.tree.map_structure(_tensor_spec, signature)
    module.serve = tf.function(serve, signature, jit_compile=jit_compile, autograph=False)
    tf.saved_model.save(module, str(filepath), module.serve.get_concrete_function())
    if verbose:
        names = sorted(module.serve.get_concrete_function().structured_outputs)
        print(f"Saved a SavedModel at {filepath}. Its endpoint `serve` returns {names}.")


def _input_specs(predictor: AnyPredictor) -> Nest:
    """The model's own inputs if it declares them, and otherwise like those of `fit`."""
    model = predictor.linear.model
    if expected_inputs(model).names:
        declared = model.inputs[0] if len(model.inputs) == 1 else model.inputs
        return declared if isinstance(model, keras.Sequential) else model.input

    def like(leaf: Any) -> tf.TensorSpec:
        dtype = {"f": predictor.linear.dtype, "O": tf.string}.get(leaf.dtype.kind, leaf.dtype)
        return tf.TensorSpec([None, *leaf.shape[1:]], dtype)

    return tf.nest.map_structure(like, predictor.linear.probe)


def _tensor_spec(spec: Any) -> tf.TensorSpec:
    if isinstance(spec, tf.TensorSpec):
        return spec
    return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype or "float32", spec.name)
