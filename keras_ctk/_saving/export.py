"""A posterior's predictions as plain named tensors, and as a SavedModel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._decisions.rules import Decisions
from keras_ctk._network import internals
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.signature import Signature
from keras_ctk._prediction.ensemble import Ensemble, Results
from keras_ctk._prediction.predictor import Predictor
from keras_ctk._prediction.summaries import KeepMoments, Predict, Summary

Run = Callable[[Summary[Any], Nest], Results[Any]]
"""Runs a summary on some inputs."""
Fields = Callable[[Run, Nest], dict[str, Tensor]]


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
        """Returns the function that computes the served tensors, or refuses to serve them."""
        regions = accept = None
        if self.coverage is not None:
            regions = decisions.regions(self.coverage, joint=self.joint, by_class=self.by_class)
        if self.risk is not None:
            accept = decisions.acceptance(self.risk, self.delta)
        wanted = arguments.one_of("familiarity", self.familiarity, (False, True))
        familiarity = decisions.familiarity() if wanted else None

        ensemble, heads = decisions.ensemble, decisions.ensemble.signature.heads

        def fields(run: Run, x: Nest) -> dict[str, Tensor]:
            count, x = tf.shape(tf.nest.flatten(x)[0])[0], tf.nest.map_structure(_not_empty, x)
            predictions, named = ensemble.mix(run(Predict(), x)), dict[str, Tensor]()
            found = regions(predictions) if regions else [{}] * len(heads)
            for head, family, p, region in zip(
                heads, ensemble.families, predictions, found, strict=True
            ):
                own = family.served(p) | {"aleatoric": p.aleatoric, "epistemic": p.epistemic}
                own |= {"total": p.aleatoric + p.epistemic} | region
                prefix = f"{head.name}_" if len(heads) > 1 else ""
                named |= {prefix + name: tensor for name, tensor in own.items()}
            if familiarity:
                named["familiarity"] = familiarity(run(KeepMoments(), x))
            named |= {"accept": accept(predictions)} if accept else {}
            return {name: tensor[:count] for name, tensor in named.items()}

        return fields


def _not_empty(tensor: Tensor) -> Tensor:
    """Gives an empty batch one blank example, since many operations cannot take none."""
    if tensor.shape[0]:
        return tensor
    rows = [[0, tf.nn.relu(1 - tf.shape(tensor)[0])]] + [[0, 0]] * (len(tensor.shape) - 1)
    return tf.pad(tensor, rows, constant_values=tf.zeros([], tensor.dtype))


def example_fields(ensemble: Ensemble[Predictor], fields: Fields) -> dict[str, Tensor]:
    """Returns the served tensors for one example, in the types that they are to be served in.

    An interval's ends have the model's type, unless that is too coarse for the interval's width.
    """
    x = tf.nest.map_structure(lambda leaf: tf.constant(leaf[:1]), ensemble.signature.probe)
    named, dtype = fields(ensemble.in_graph, x), ensemble.signature.dtype
    for prefix in (name.removesuffix("lower") for name in named if name.endswith("lower")):
        lower, upper = named[prefix + "lower"], named[prefix + "upper"]
        size, width = tf.abs(named[prefix + "mean"]).numpy(), (upper - lower).numpy()
        if np.all((np.spacing(size) < 1e-3 * width) | (width == 0)):
            named[prefix + "lower"], named[prefix + "upper"] = tf.cast([lower, upper], dtype)
    return named


def export(
    decisions: Decisions, served: Served, path: Any, verbose: bool, specs: Any, jit_compile: bool
) -> None:
    ensemble, fields = decisions.ensemble, served.fields(decisions)
    ensemble.check_unchanged()
    example = example_fields(ensemble, fields) if served.coverage else {}
    # As variables and not constants, which a graph has room for only 2 GiB of.
    tensors, module = ensemble.tensors(), tf.Module()
    module.state = [tf.Variable(each, trainable=False) for each in tf.nest.flatten(tensors)]
    module.tables = internals.lookup_tables(*(each.signature.model for each in ensemble.members))

    def serve(*inputs: Nest) -> dict[str, Tensor]:
        values = tf.nest.pack_sequence_as(tensors, list(map(tf.convert_to_tensor, module.state)))
        x = inputs[0] if len(inputs) == 1 else list(inputs)
        named = fields(functools.partial(ensemble.in_graph, tensors=values), x)
        return named | {name: tf.cast(named[name], each.dtype) for name, each in example.items()}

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
