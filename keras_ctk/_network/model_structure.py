"""What can be learnt about a model from one traced call: its outputs, data flow and cost."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._data.pipelines import Expected
from keras_ctk._data.traced import Traced
from keras_ctk._network import internals
from keras_ctk._network.call import PureModel, describe
from keras_ctk._network.data_flow import Flow, read_flow
from keras_ctk._network.heads import Head, activation_axis, before_activation


class ModelStructure:
    """A model's outputs, data flow and cost, on inputs like `x`.

    Attributes:
        pure: The model as a pure function.
        heads: Its outputs, in the order of `tf.nest.flatten`.
        output_nest: The nest of outputs, with each replaced by its index in `heads`.
        flow: Data flow and cost.
        trainable: The ids of the variables that were trainable.
        example: The inputs that it was traced on.
    """

    flow: Flow
    heads: list[Head]
    output_nest: Nest

    def __init__(self, model: keras.Model, x: Nest) -> None:
        check_model(model)
        self.pure = PureModel(model)
        self.trainable = _trainable_ids(model)
        values = self.pure.snapshot()
        plain_outputs(self.pure, values, x)
        self._traced = Traced(self._trace)
        self.example = x
        outputs, logits = _numpy(self._traced(values, x))
        # Whatever stays inside [0, 1] under far larger weights is squashed by construction.
        pairs = list(zip(self.pure.variables, values, strict=True))
        larger = [
            _numpy(self._traced([w * factor if v.trainable else w for v, w in pairs], x))[0]
            for factor in (-4.0, 30.0, 1000.0)
        ]
        self.heads = list(map(_confirm, self.heads, outputs, logits, *larger))
        self._options = _options(model)

    def describes(self, model: keras.Model, x: Nest) -> bool:
        """Whether the model is still the function that was traced, whatever its weights.

        `x` is like `example`. A change may show only on new inputs, so both are tried.
        """
        same = list(map(id, PureModel(model).variables)) == list(map(id, self.pure.variables))
        if not same or _trainable_ids(model) != self.trainable or _options(model) != self._options:
            return False
        values = self.pure.snapshot()
        old, new = (len(tf.nest.flatten(each)[0]) for each in (self.example, x))
        rows = np.linspace(0, new - 1, old).astype(int)
        return all(
            same_outputs(
                plain_outputs(self.pure, values, each), _numpy(self._traced(values, each))[0], 1e-4
            )
            for each in (self.example, tf.nest.map_structure(lambda leaf: leaf[rows], x))
        )

    def last_layers(self) -> set[int]:
        """The indices of the trainable variables of the layers that no other one follows."""
        owners = self.pure.owners()
        last = {id(v) for i in self.flow.last for v in owners[i].weights} & self.trainable
        return {i for i, variable in enumerate(self.pure.variables) if id(variable) in last}

    def pack(self, per_head: list[Any]) -> Nest:
        """One item for each head, arranged like the model's outputs."""
        return tf.nest.map_structure(lambda index: per_head[index], self.output_nest)

    def _trace(self, values: list[Tensor], x: Nest) -> tuple[list[Tensor], list[Tensor]]:
        nest = self.pure(values, x).outputs
        outputs, inputs = tf.nest.flatten(nest), tf.nest.flatten(x)
        self.output_nest = tf.nest.pack_sequence_as(nest, range(len(outputs)))
        trainable = {
            i: values[i] for i, v in enumerate(self.pure.variables) if id(v) in self.trainable
        }
        self.flow = read_flow(inputs[0].graph, trainable, inputs, outputs)
        self.heads = []
        logits = []
        paths = {index: path for path, index in keras.tree.flatten_with_path(self.output_nest)}
        declared = (
            getattr(self.pure.model, "outputs", None)
            if expected_inputs(self.pure.model).names
            else None
        )
        for n, (name, output) in enumerate(
            zip(_names(self.pure.model, nest), outputs, strict=True)
        ):
            found, mask = before_activation(output), internals.mask_of(output)
            masked = mask is not None and mask.shape.rank == output.shape.rank == 2
            varies = declared is not None and declared[n].shape[1:] == (None,) and not found
            self.heads.append(
                Head(name, paths[n], (), found and found[1], positions_last=masked or varies)
            )
            logits.append(found[0] if found else output)
        return outputs, logits


def check_model(model: keras.Model) -> None:
    """Refuse a model that has no derivatives to take, whatever the data."""
    arguments.keras_model(model)
    if not model.built:
        raise ValueError(
            f"The model {model.name!r} is not built, so it has no weights yet. Train it or load "
            "its weights first."
        )
    for layer in internals.all_layers(model):
        if layer.quantization_mode is not None:
            raise ValueError(
                f"The {describe(layer)} is quantised ({layer.quantization_mode}), and integer "
                "weights have no derivatives. Use the model as it was before `quantize`."
            )
        if getattr(layer, "stateful", False):
            raise ValueError(
                f"The model is stateful: what the {describe(layer)} gives depends on earlier "
                "batches. Build it with `stateful=False`, and copy the weights with `set_weights`."
            )
    for variable in model.trainable_weights:
        if variable.dtype not in ("float32", "float64"):
            raise ValueError(
                f"The variable {variable.path!r} is stored as {variable.dtype}, which is too "
                'coarse for derivatives. Build the model under "float32" or a "mixed_" policy, '
                "and copy the weights with `set_weights`."
            )
    if not model.trainable_weights:
        raise ValueError(
            f"The model {model.name!r} has no trainable weights: it is wholly frozen. Set "
            "`trainable = True` on the layers that should count."
        )


def _options(model: keras.Model) -> list[str]:
    """The layers' plain attributes, which a trace holds as constants.

    `compile` and `fit` set flags, counts and functions on a model, so only its floats count.
    """
    plain = (int, float, str, types.FunctionType, types.NoneType)
    return [
        f"{name}={value!r}"
        for layer in internals.all_layers(model)
        for name, value in vars(layer).items()
        if name[0] != "_" and isinstance(value, float if isinstance(layer, keras.Model) else plain)
    ]


def weights_are_finite(model: keras.Model) -> bool:
    return all(np.isfinite(weight.numpy()).all() for weight in model.trainable_weights)


def expected_inputs(model: keras.Model) -> Expected:
    """The shapes and names of the model's inputs, as far as it declares them."""
    try:
        nest = model.input if not isinstance(model, keras.Sequential) else model.inputs
    except (AttributeError, ValueError):
        shape: Any = (model.get_build_config() or {}).get("input_shape")
        single = isinstance(shape, tuple) and all(n is None or isinstance(n, int) for n in shape)
        return Expected((shape,)) if single else Expected()
    inputs = tf.nest.flatten(nest)
    names = sorted(nest) if isinstance(nest, Mapping) else [tensor.name for tensor in inputs]
    return Expected(tuple(tuple(tensor.shape) for tensor in inputs), tuple(names))


def plain_outputs(pure: PureModel, values: list[Tensor], x: Nest) -> list[Array]:
    """The outputs of an untraced call, which shows the model as it is at this moment."""
    for variable, value in zip(pure.variables, values, strict=True):
        if variable.trainable and not np.isfinite(value).all():
            raise ValueError(
                f"The weights {variable.path!r} hold NaN or infinity: training has diverged. "
                "Restore a checkpoint, or train again with a lower learning rate."
            )
    try:
        outputs = tf.nest.flatten(pure(values, x).outputs)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        given = tf.nest.map_structure(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", x)
        raise ValueError(
            f"The model cannot be called on a batch of `x`, which is {given}. Check its shape, "
            f"and call `.batch(...)` on a dataset of single examples. Keras says: {error}"
        ) from error
    count = len(tf.nest.flatten(x)[0])
    for output in outputs:
        if not tf.is_tensor(output) or not output.dtype.is_floating or output.shape[:1] != [count]:
            raise ValueError(
                "Every output must be a floating-point tensor with one row for each example; for "
                f"{count} examples the model returned {output!r:.200}. Pass a model without it."
            )
    return _numpy(outputs)


def same_outputs(first: list[Array], second: list[Array], tolerance: float) -> bool:
    """Whether they agree, relative to how much the outputs vary and to their rounding."""
    return len(first) == len(second) and all(
        a.shape == b.shape
        and np.allclose(a, b, rtol=1e-6, atol=tolerance * float(a.std()), equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _numpy(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda tensor: tf.cast(tensor, tf.float64).numpy(), nest)


def _trainable_ids(model: keras.Model) -> set[int]:
    return set(map(id, model.trainable_weights))


def _names(model: keras.Model, outputs: Nest) -> list[str]:
    count = len(tf.nest.flatten(outputs))
    names = sorted(outputs) if isinstance(outputs, Mapping) else getattr(model, "output_names", ())
    return list(names) if len(set(names)) == count else [f"output_{i}" for i in range(count)]


def _confirm(head: Head, output: Array, logits: Array, *larger: Array) -> Head:
    """Keep the activation that the graph showed only if the numbers bear it out."""
    axis = head.activation and activation_axis(head.activation, logits, output)
    seen = np.stack([output, *larger])
    seen = seen[np.isfinite(seen)]
    sums_to_one = output.ndim > 1 and np.allclose(output.sum(-1), 1, atol=1e-3)
    inside = seen.size > 0 and seen.min() >= 0 and seen.max() <= 1
    bounded = not axis and inside and (sums_to_one or seen.max() > 0.5)
    return dataclasses.replace(
        head,
        shape=output.shape[1:],
        activation=head.activation if axis else None,
        classes_last=axis in (None, -1),
        bounded=bool(bounded),
    )
