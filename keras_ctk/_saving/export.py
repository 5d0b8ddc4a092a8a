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
from keras_ctk._network.signature import Signature
from keras_ctk._prediction.ensemble import Results
from keras_ctk._prediction.summaries import KeepMoments, Predict, Summary

Fields = Callable[[Callable[[Summary[Any]], Results[Any]]], dict[str, Tensor]]
"""Returns the served tensors, given a function that runs a summary on their inputs."""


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
        """Works out the thresholds, and refuses now what could not be served later."""
        regions = accept = None
        if self.coverage is not None:
            regions = decisions.regions(self.coverage, joint=self.joint, by_class=self.by_class)
        if self.risk is not None:
            accept = decisions.acceptance(self.risk, self.delta)
        wanted = arguments.one_of("familiarity", self.familiarity, (False, True))
        familiarity = decisions.familiarity() if wanted else None

        ensemble, heads = decisions.ensemble, decisions.ensemble.signature.heads

        def fields(run: Callable[[Summary[Any]], Results[Any]]) -> dict[str, Tensor]:
            predictions, named = ensemble.mix(run(Predict())), dict[str, Tensor]()
            found = regions(predictions) if regions else [{}] * len(heads)
            for head, family, p, region in zip(
                heads, ensemble.families, predictions, found, strict=True
            ):
                own = family.served(p) | {"aleatoric": p.aleatoric, "epistemic": p.epistemic}
                own |= {"total": p.aleatoric + p.epistemic} | region
                prefix = f"{head.name}_" if len(heads) > 1 else ""
                named |= {prefix + name: tensor for name, tensor in own.items()}
            if familiarity:
                named["familiarity"] = familiarity(run(KeepMoments()))
            return named | {"accept": accept(predictions)} if accept else named

        return fields


def export(
    decisions: Decisions, served: Served, path: Any, verbose: bool, specs: Any, jit_compile: bool
) -> None:
    ensemble, fields = decisions.ensemble, served.fields(decisions)
    ensemble.check_unchanged()
    # As variables and not constants, which a graph has room for only 2 GiB of.
    tensors, module = ensemble.tensors(), tf.Module()
    module.state = [tf.Variable(each, trainable=False) for each in tf.nest.flatten(tensors)]
    module.tables = internals.lookup_tables(*(each.signature.model for each in ensemble.members))

    def serve(*inputs: Nest) -> dict[str, Tensor]:
        values = tf.nest.pack_sequence_as(tensors, list(map(tf.convert_to_tensor, module.state)))
        x = inputs[0] if len(inputs) == 1 else list(inputs)
        return fields(lambda summary: ensemble.in_graph(summary, x, values))

    specs = [_input_specs(ensemble.signature)] if specs is None else specs
    specs = keras.tree.map_structure(_tensor_spec, specs)
    module.serve = tf.function(serve, specs, jit_compile=jit_compile, autograph=False)
    tf.saved_model.save(module, str(path), module.serve.get_concrete_function())
    if verbose:
        names = sorted(module.serve.get_concrete_function().structured_outputs)
        print(f"Saved a SavedModel at {path}. Its endpoint `serve` returns {names}.")


def _input_specs(signature: Signature) -> Nest:
    """Returns the model's own inputs if it declares them, and otherwise those of `fit`."""
    model = signature.model
    if expected_inputs(model).names:
        declared = model.inputs[0] if len(model.inputs) == 1 else model.inputs
        return declared if isinstance(model, keras.Sequential) else model.input

    def like(leaf: Any) -> tf.TensorSpec:
        dtype = {"f": signature.dtype, "O": tf.string}.get(leaf.dtype.kind, leaf.dtype)
        return tf.TensorSpec([None, *leaf.shape[1:]], dtype)

    return tf.nest.map_structure(like, signature.probe)


def _tensor_spec(spec: Any) -> tf.TensorSpec:
    if isinstance(spec, tf.TensorSpec):
        return spec
    return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype or "float32", spec.name)
