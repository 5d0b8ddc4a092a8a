"""A posterior's predictions as plain named tensors, and files that serve them."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._decisions.rules import Decisions
from keras_ctk._network import internals
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.preprocessor import preprocessing_of
from keras_ctk._network.signature import Signature
from keras_ctk._prediction.ensemble import Ensemble, Results
from keras_ctk._prediction.predictor import Predictor
from keras_ctk._prediction.summaries import KeepMoments, Predict, Summary
from keras_ctk._saving import file_format
from keras_ctk._saving.formats.converting import convert
from keras_ctk._saving.formats.runtimes import FORMATS, require

Run = Callable[[Summary[Any], Nest], Results[Any]]
"""Runs a summary on some inputs."""
Fields = Callable[[Run, Nest], dict[str, Tensor]]
_FLOAT32_MARGIN = 2e-5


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
            return named

        return fields


def on_any_batch(fields: Fields, run: Run, x: Nest) -> dict[str, Tensor]:
    """Gives an empty batch one blank example, since many operations cannot take none."""
    count = tf.shape(tf.nest.flatten(x)[0])[0]

    def padded(tensor: Tensor) -> Tensor:
        rows = [[0, tf.nn.relu(1 - count)]] + [[0, 0]] * (len(tensor.shape) - 1)
        blank = tf.zeros([], tensor.dtype)
        return tensor if tensor.shape[0] else tf.pad(tensor, rows, constant_values=blank)

    named = fields(run, tf.nest.map_structure(padded, x))
    return {name: tensor[:count] for name, tensor in named.items()}


def example_fields(ensemble: Ensemble[Predictor], fields: Fields) -> dict[str, Tensor]:
    """Returns the served tensors for a few examples, in the types that they are to be served in.

    An interval's ends have the model's type, unless that is too coarse for the interval's width.
    """
    x = tf.nest.map_structure(lambda leaf: tf.constant(leaf[:8]), ensemble.signature.probe)
    named, dtype = fields(ensemble.in_graph, x), ensemble.signature.dtype
    for prefix in (name.removesuffix("lower") for name in named if name.endswith("lower")):
        lower, upper = named[prefix + "lower"], named[prefix + "upper"]
        size, width = tf.abs(named[prefix + "mean"]).numpy(), (upper - lower).numpy()
        if np.all((np.spacing(size) < 1e-3 * width) | (width == 0)):
            named[prefix + "lower"], named[prefix + "upper"] = tf.cast([lower, upper], dtype)
    return named


def as_served(name: str, tensor: Tensor, dtype: Any) -> Tensor:
    """Casts a served tensor. An interval's ends are rounded outwards, which keeps its guarantee."""
    rounded, side = tf.cast(tensor, dtype), name.endswith("upper") - name.endswith("lower")
    if not side or rounded.dtype == tensor.dtype:
        return rounded
    is_inside = side * tf.cast(rounded, tensor.dtype) < side * tensor
    return tf.where(is_inside, tf.math.nextafter(rounded, side * math.inf), rounded)


def export(
    decisions: Decisions, served: Served, path: Any, format: str, specs: Any, jit_compile: bool
) -> list[str]:
    """Writes a file in this format, and returns the names of its outputs."""
    arguments.one_of("format", format, ("tf_saved_model", *FORMATS))
    margin = _FLOAT32_MARGIN * (format in FORMATS)
    ensemble, fields = decisions.ensemble, served.fields(replace(decisions, margin=margin))
    ensemble.check_unchanged()
    is_saved_model = format == "tf_saved_model"
    specs = [_default_specs(ensemble.signature, is_saved_model)] if specs is None else specs
    specs = keras.tree.map_structure(_tensor_spec, specs)
    example = example_fields(ensemble, fields) if is_saved_model and served.coverage else {}
    fields = _after_preprocessing(ensemble.signature, fields)
    if is_saved_model:
        return _write_saved_model(ensemble, fields, example, specs, path, jit_compile)
    if jit_compile:
        raise ValueError(f"`jit_compile` is for a SavedModel. Leave it out for {format=}.")
    if any(member.takes_derivatives for member in ensemble.members):
        raise ValueError(
            f"This posterior predicts through the network's derivative, which {format=} cannot "
            "hold. Call `distill(x)` on it, and export the result. A posterior with "
            '`subset="last_layer"` can be exported as it is.'
        )
    names: list[str] = []

    def serve(*inputs: Nest) -> dict[str, Tensor]:
        named = _blank_unless_finite(inputs, fields(ensemble.in_graph, _as_one(inputs)))
        names[:] = sorted(named)
        return named

    content = convert(serve, specs, ensemble.signature.probe, require(format))
    with file_format.replacing(path) as temporary, tf.io.gfile.GFile(temporary, "wb") as file:
        file.write(content)
    return names


def _after_preprocessing(signature: Signature, fields: Fields) -> Fields:
    preprocessing = preprocessing_of(signature.model)
    return fields if preprocessing is None else lambda run, x: fields(run, preprocessing.inputs(x))


def _blank_unless_finite(x: Nest, named: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives no answer for an input with NaN, which a runtime's fused kernels can turn into 0."""
    floats = [leaf for leaf in tf.nest.flatten(x) if leaf.dtype.is_floating]
    if not floats:
        return named
    sums = (tf.reduce_sum(leaf, list(range(1, leaf.shape.rank))) for leaf in floats)
    is_finite = tf.math.is_finite(functools.reduce(tf.add, sums))

    def blanked(name: str, tensor: Tensor) -> Tensor:
        counts = tf.reshape(is_finite, [-1, *[1] * (tensor.shape.rank - 1)])
        if tensor.dtype == tf.bool:
            return counts & tensor
        return tf.where(
            counts, tensor, tf.constant(0 if name == "familiarity" else math.nan, tensor.dtype)
        )

    return {name: blanked(name, tensor) for name, tensor in named.items()}


def _as_one(inputs: tuple[Nest, ...]) -> Nest:
    return inputs[0] if len(inputs) == 1 else list(inputs)


def _write_saved_model(
    ensemble: Ensemble[Predictor],
    fields: Fields,
    example: dict[str, Tensor],
    specs: Nest,
    path: Any,
    jit_compile: bool,
) -> list[str]:
    # As variables and not constants, which a graph has room for only 2 GiB of.
    tensors, module = ensemble.tensors(), tf.Module()
    module.state = [tf.Variable(each, trainable=False) for each in tf.nest.flatten(tensors)]

    def serve(*inputs: Nest) -> dict[str, Tensor]:
        values = tf.nest.pack_sequence_as(tensors, list(map(tf.convert_to_tensor, module.state)))
        run = functools.partial(ensemble.in_graph, tensors=values)
        named = on_any_batch(fields, run, _as_one(inputs))
        return named | {n: as_served(n, named[n], each.dtype) for n, each in example.items()}

    module.serve = tf.function(serve, specs, jit_compile=jit_compile, autograph=False)
    traced = module.serve.get_concrete_function()  # A tokenizer makes its tables in this trace.
    module.tables = internals.lookup_tables(*(each.signature.model for each in ensemble.members))
    tf.saved_model.save(module, str(path), traced)
    return sorted(traced.structured_outputs)


def _default_specs(signature: Signature, is_saved_model: bool) -> Nest:
    """Returns the specs of raw text or images where the format can take them."""
    preprocessing, specs = preprocessing_of(signature.model), _input_specs(signature)
    if preprocessing is None:
        return specs
    if preprocessing.reads_text:
        return tf.TensorSpec([None], tf.string, "text") if is_saved_model else specs
    shape: tuple[int, ...] = getattr(signature.probe, "shape", ())
    if len(shape) != 4:
        raise ValueError(
            "The model's preprocessor takes neither plain text nor images, so the shape of its "
            "inputs is not known. Pass `input_signature`."
        )
    sides = (None, None) if is_saved_model else shape[1:3]
    return tf.TensorSpec([None, *sides, shape[3]], tf.float32, specs.name)


def _input_specs(signature: Signature) -> Nest:
    """Returns the model's own inputs if it declares them, and otherwise those of `fit`.

    An integer input that `fit` had as booleans, such as a padding mask, stays boolean.
    """
    model = signature.model
    if names := expected_inputs(model).names:
        declared = model.inputs[0] if len(model.inputs) == 1 else model.inputs
        declared = declared if isinstance(model, keras.Sequential) else model.input
        specs, given = list(map(_tensor_spec, tf.nest.flatten(declared))), signature.probe
        if isinstance(given, Mapping):
            given = [given[name] for name in names]
        for n, leaf in enumerate(tf.nest.flatten(given)):
            if leaf.dtype == bool and specs[n].dtype.is_integer:
                specs[n] = tf.TensorSpec(specs[n].shape, tf.bool, specs[n].name)
        return tf.nest.pack_sequence_as(declared, specs)

    def like(leaf: Any) -> tf.TensorSpec:
        dtype = {"f": signature.dtype, "O": tf.string}.get(leaf.dtype.kind, leaf.dtype)
        return tf.TensorSpec([None, *leaf.shape[1:]], dtype)

    return tf.nest.map_structure(like, signature.probe)


def _tensor_spec(spec: Any) -> tf.TensorSpec:
    if isinstance(spec, tf.TensorSpec):
        return spec
    return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype or "float32", spec.name)
