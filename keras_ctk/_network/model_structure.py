"""What can be learnt about a model from one traced call: its outputs, data flow and cost."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._data.batch import example_size
from keras_ctk._data.pipelines import Expected
from keras_ctk._data.replicas import replicas_for, workers_of
from keras_ctk._data.traced import Traced
from keras_ctk._network import internals
from keras_ctk._network.call import PureModel, zeroed_by_cudnn
from keras_ctk._network.data_flow import Flow, read_flow
from keras_ctk._network.heads import (
    Head,
    activation_axis,
    before_activation,
    counted_by,
    may_be_altered,
)
from keras_ctk._network.identity import graph_digest
from keras_ctk._network.masks import MaskTracker, attach_recovered
from keras_ctk._network.preprocessor import preprocessing_of
from keras_ctk._network.suitability import check_finite_weights, check_model

_MOST_NUMBERS = 2**24
"""The checks take fewer examples of a model that would compute more numbers for them."""


class MaskHandling(NamedTuple):
    """How padding is read. That varies with the machine and the release, so files record it."""

    zeroed: tuple[int, ...] = ()
    """The recurrent layers that give zeros at masked steps, as `zeroed_by_cudnn` numbers them."""
    masked: tuple[int, ...] = ()
    """The heads that have a mask. Where Keras drops it, it is recovered."""


class ModelStructure:
    """A model's outputs, data flow and cost, on inputs like `x`.

    Args:
        model: The model.
        x: A few inputs.
        stored: The mask handling of a saved posterior, to use in place of the model's own.

    Attributes:
        pure: The model as a pure function.
        heads: Its outputs, in the order of `tf.nest.flatten`.
        output_nest: The nest of outputs, with each replaced by its index in `heads`.
        flow: Data flow and cost.
        trainable: The ids of the variables that were trainable.
        example: The inputs that it was traced on.
        mask_handling: The one in use.
        recovered: The heads that get back a mask which Keras has dropped.
        batch_first: The ids of the layers whose input has a row for each example.
    """

    batch_first: set[int]
    flow: Flow
    heads: list[Head]
    output_nest: Nest
    mask_handling: MaskHandling
    recovered: list[int]

    def __init__(self, model: keras.Model, x: Nest, stored: MaskHandling | None = None) -> None:
        check_model(model)
        self.pure, self._stored = PureModel(model, stored and stored.zeroed), stored
        self._had_class_loss = _has_class_loss(model)
        self.trainable = _trainable_ids(model)
        values = self.pure.snapshot()
        plain_outputs(self.pure, values, x, rows=2)
        self._tables = internals.lookup_tables(model)  # The traces would not keep them alive.
        traced, count = Traced(self._trace), len(tf.nest.flatten(x)[0])
        traced.concrete(values, x)
        fewer = max(3, int(_MOST_NUMBERS / self.flow.activations) | 1)
        if fewer < count:
            traced, x = Traced(self._trace), first_rows(x, fewer)
        self.example = x
        outputs, logits, masks = _numpy(_called(traced, values, x))
        # Whatever stays inside [0, 1] under far larger weights is squashed by construction.
        pairs = list(zip(self.pure.variables, values, strict=True))
        larger = [
            list(map(_extremes, traced([w * k if v.trainable else w for v, w in pairs], x)[0]))
            for k in (-4.0, 30.0, 1000.0)
        ]
        self.heads = list(map(_confirm, self.heads, outputs, logits, masks, *larger))

    def describes(self, model: keras.Model, stored: MaskHandling | None = None) -> bool:
        """Whether the model has the variables that were traced, and is still that function."""
        own = MaskHandling(zeroed_by_cudnn(model), self._maskable)
        if self.mask_handling != (stored or own):
            return False
        if self._depends_on_loss and self._had_class_loss != _has_class_loss(model):
            return False
        same = list(map(id, PureModel(model).variables)) == list(map(id, self.pure.variables))
        return same and _trainable_ids(model) == self.trainable and self.is_same_function()

    def is_same_function(self) -> bool:
        """Whatever its weights. It traces the model again."""
        found = []

        def trace(values: list[Tensor], x: Nest) -> None:
            self.pure(values, x)
            found.append(graph_digest(values[0].graph, self.pure.model))

        def spec(leaf: Any) -> tf.TensorSpec:
            return tf.TensorSpec(leaf.shape, tf.as_dtype(leaf.dtype))

        specs = tf.nest.map_structure(spec, (self.pure.variables, self.example))
        leaves = tf.nest.flatten(specs)
        flat = tf.function(lambda *a: trace(*tf.nest.pack_sequence_as(specs, a)), autograph=False)
        with contextlib.suppress(ValueError, TypeError, tf.errors.OpError):
            flat.get_concrete_function(*leaves)
        return found == [self._digest]

    def last_layers(self) -> set[int]:
        """The indices of the trainable variables of the layers that no other one follows."""
        owners = self.pure.owners()
        last = {id(v) for i in self.flow.last for v in owners[i].weights} & self.trainable
        return {i for i, variable in enumerate(self.pure.variables) if id(variable) in last}

    def last_but_not_head(self) -> list[keras.Variable]:
        """Returns the last variables that a frozen kernel follows, or that are tied embeddings."""
        owners = self.pure.owners()
        tied = {i for i in self.flow.reused if isinstance(owners[i], keras.layers.Embedding)}
        return [self.pure.variables[i] for i in sorted(self.flow.last - (self._final - tied))]

    def growth(self, input_size: int) -> float:
        """Returns how many times as many activations an example of this size has as `example`."""
        ratio = max(input_size / max(example_size(self.example), 1), 1)
        return ratio**2 if self.flow.attention else ratio

    def pack(self, per_head: list[Any]) -> Nest:
        """One item for each head, arranged like the model's outputs."""
        return tf.nest.map_structure(lambda index: per_head[index], self.output_nest)

    def masked_outputs(self, values: Sequence[Tensor], x: Nest) -> list[Tensor]:
        """Inside a trace: the model's outputs, flattened, with the masks that Keras has dropped."""
        if not self.recovered:
            return tf.nest.flatten(self.pure(values, x).outputs)
        tracker = MaskTracker()
        with tracker.recording(self.pure.model):
            outputs = tf.nest.flatten(self.pure(values, x).outputs)
        paddings = tracker.padding_of(outputs)
        for n in self.recovered:
            attach_recovered(outputs[n], paddings[n])
        return outputs

    def _recover_masks(self, outputs: list[Tensor], tracker: MaskTracker) -> list[str]:
        """Decide which heads get a mask back. For each other one, say where any mask was lost."""
        paddings, recoverable, lost = tracker.padding_of(outputs), [], [""] * len(outputs)
        attached = [
            n for n, each in enumerate(paddings) if each and each.is_attached_to(outputs[n])
        ]
        self._depends_on_loss = False
        for n, (output, padding) in enumerate(zip(outputs, paddings, strict=True)):
            if padding is None or n in attached:
                continue
            if padding.mask is not None and output.shape.rank == 2:
                # A softmax or a cross-entropy over the positions takes them for classes.
                found = before_activation(output)
                self._depends_on_loss |= not found
                if found[1] == "sigmoid" if found else not self._had_class_loss:
                    recoverable.append(n)
            elif padding.mask is not None and padding.mask.shape.rank < output.shape.rank:
                recoverable.append(n)
            elif output.shape[1:-1].num_elements() != 1:
                lost[n] = padding.lost_in or output.op.name
        self._maskable = tuple(sorted(attached + recoverable))
        self.mask_handling = self._stored or MaskHandling(self.pure.zeroed, self._maskable)
        self.recovered = [n for n in self.mask_handling.masked if n not in attached]
        for n in self.recovered:
            attach_recovered(outputs[n], paddings[n])
        for n in set(recoverable) - set(self.recovered):
            lost[n] = self.pure.model.name
        return lost

    def _trace(self, values: list[Tensor], x: Nest) -> tuple[list[Tensor], ...]:
        tracker = MaskTracker()
        with tracker.recording(self.pure.model):
            nest = self.pure(values, x).outputs
        self._digest = graph_digest(values[0].graph, self.pure.model)
        outputs, inputs = tf.nest.flatten(nest), tf.nest.flatten(x)
        self.batch_first = tracker.layers_given(inputs[0].shape[0])
        self.output_nest = tf.nest.pack_sequence_as(nest, range(len(outputs)))
        trainable = {
            i: values[i] for i, v in enumerate(self.pure.variables) if id(v) in self.trainable
        }
        self.flow = read_flow(inputs[0].graph, trainable, inputs, outputs)
        matrices = {i: value for i, value in enumerate(values) if value.shape.rank > 1} | trainable
        self._final = self.flow.last
        if len(matrices) > len(trainable):
            self._final = read_flow(inputs[0].graph, matrices, inputs, outputs).last
        self.heads, lost = [], self._recover_masks(outputs, tracker)
        logits, masks = [], []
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
            masked &= not found or found[1] == "sigmoid"  # A softmax's mask is of classes.
            varies = declared is not None and declared[n].shape[1:] == (None,) and not found
            self.heads.append(
                Head(
                    name,
                    paths[n],
                    (),
                    found and found[1],
                    positions_last=masked or varies,
                    altered=bool(found) and may_be_altered(output),
                    lost_mask=lost[n],
                )
            )
            logits.append(found[0] if found else output)
            masks.append(counted_by(mask, output))
        return outputs, logits, masks


def expected_inputs(model: keras.Model, labelled: bool = True) -> Expected:
    """The shapes and names of the model's inputs, as far as it declares them.

    Without `labelled`, its preprocessor is given the inputs alone, and makes no labels or weights.
    """
    preprocessing = preprocessing_of(model, labelled)
    try:
        nest = model.input if not isinstance(model, keras.Sequential) else model.inputs
    except (AttributeError, ValueError):
        shape: Any = (model.get_build_config() or {}).get("input_shape")
        single = isinstance(shape, tuple) and all(n is None or isinstance(n, int) for n in shape)
        return Expected((shape,) if single else None, (), preprocessing)
    inputs = tf.nest.flatten(nest)
    names = sorted(nest) if isinstance(nest, Mapping) else [tensor.name for tensor in inputs]
    return Expected(tuple(tuple(tensor.shape) for tensor in inputs), tuple(names), preprocessing)


def expected_shards(*models: keras.Model, labelled: bool = True) -> Expected:
    """Returns the last model's `expected_inputs`, for a call whose data may be sharded."""
    workers = workers_of(replicas_for(*models))
    return dataclasses.replace(expected_inputs(models[-1], labelled), workers=workers)


def plain_outputs(
    pure: PureModel, values: list[Tensor], x: Nest, rows: int | None = None
) -> list[Array]:
    """The outputs of an untraced call on so many rows, which shows the model as it is now."""
    check_finite_weights(pure, values)
    taken = first_rows(x, rows)
    outputs = tf.nest.flatten(_called(lambda *args: pure(args[0], taken).outputs, values, x))
    count = len(tf.nest.flatten(taken)[0])
    for output in outputs:
        if not tf.is_tensor(output) or not output.dtype.is_floating or output.shape[:1] != [count]:
            raise ValueError(
                "Every output must be a floating-point tensor with one row for each example; for "
                f"{count} examples the model returned {output!r:.200}. Pass a model without it."
            )
    return _numpy(outputs)


def first_rows(x: Nest, count: int | None) -> Nest:
    return tf.nest.map_structure(lambda leaf: leaf[:count], x)


def _called(function: Callable[..., Nest], values: list[Tensor], x: Nest) -> Nest:
    try:
        return function(values, x)
    except NotImplementedError as error:
        raise ValueError(
            "The model has no `call`, so it is no function of `x`. Define one, or pass the part "
            f"that you mean, such as its encoder. Keras says: {error}"
        ) from error
    except (ValueError, TypeError, tf.errors.OpError) as error:
        given = tf.nest.map_structure(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", x)
        raise ValueError(
            f"The model cannot be called on a batch of `x`, which is {given}. Check its shape, "
            f"and call `.batch(...)` on a dataset of single examples. Keras says: {error}"
        ) from error


def same_outputs(first: list[Array], second: list[Array], tolerance: float) -> bool:
    """Whether they agree, relative to how much the outputs vary and to their rounding."""
    return len(first) == len(second) and all(
        a.shape == b.shape
        and np.allclose(a, b, rtol=1e-6, atol=tolerance * float(a.std()), equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _numpy(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda tensor: tf.cast(tensor, tf.float64).numpy(), nest)


def _has_class_loss(model: keras.Model) -> bool:
    losses = tf.nest.flatten(vars(model).get("loss"))
    names = (getattr(each, "__name__", None) or f"{each} {type(each)}" for each in losses)
    return any("categorical" in name.lower() for name in names)


def _trainable_ids(model: keras.Model) -> set[int]:
    return set(map(id, model.trainable_weights))


def _names(model: keras.Model, outputs: Nest) -> list[str]:
    count = len(tf.nest.flatten(outputs))
    names = sorted(outputs) if isinstance(outputs, Mapping) else getattr(model, "output_names", ())
    return list(names) if len(set(names)) == count else [f"output_{i}" for i in range(count)]


def _extremes(output: Tensor) -> Array:
    """The least and the greatest of its finite numbers, if it has any."""
    numbers = np.asarray(output)
    numbers = numbers[np.isfinite(numbers)]
    return np.array([numbers.min(), numbers.max()] if numbers.size else [], np.float64)


def _confirm(head: Head, output: Array, logits: Array, counted: Array, *larger: Array) -> Head:
    """Keep the activation that the graph showed only if the numbers bear it out."""
    axis = head.activation and activation_axis(head.activation, logits, output, counted > 0)
    seen = np.concatenate([_extremes(output), *larger])
    sums_to_one = output.ndim > 1 and np.allclose(output.sum(-1), 1, atol=1e-3)
    inside = seen.size > 0 and seen.min() >= 0 and seen.max() <= 1
    bounded = not axis and inside and (sums_to_one or seen.max() > 0.5)
    return dataclasses.replace(
        head,
        shape=output.shape[1:],
        activation=head.activation if axis else None,
        classes_last=axis in (None, -1),
        bounded=bool(bounded or (head.altered and not axis)),
    )
