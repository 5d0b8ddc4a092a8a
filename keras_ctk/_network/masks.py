"""Following a Keras mask to the outputs, through the layers and operations that drop it.

Keras drops a mask at recurrent layers, `TimeDistributed`, convolutions and any `keras.ops` call,
although their outputs still have the padded positions. Handing the mask back to the next layer
would change what the model computes. So the calls of the layers are only recorded, and the mask is
followed afterwards: by a rule for each kind of layer, and otherwise through the traced operations.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import internals
from keras_ctk._network.call import call_of
from keras_ctk._network.data_flow import SHAPE_OPS

_RECURRENT = (layers.RNN, layers.Bidirectional)
_ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.Attention)
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "ArgMax", "ArgMin")
_MAY_MOVE_POSITIONS = re.compile(
    "Transpose|Reverse|Roll|Gather|Scatter|Slice|Pad|Tile|Conv|Pool|Resize|Space|While|If|Call|TopK"
)


class Padding(NamedTuple):
    """What is known of the padding in a tensor that has the positions of a masked input."""

    mask: Tensor | None
    """Of the tensor's leading axes. None once the positions have been moved, merged or dropped."""
    lost_in: str = ""
    """The name of the layer or operation that did that."""

    def is_attached_to(self, output: Tensor) -> bool:
        """Whether the output already carries this mask, in a shape that covers its positions."""
        own = internals.mask_of(output)
        covers = own is not None and own.shape.rank >= output.shape.rank - 1
        return bool(covers and own is self.mask)


class _Call(NamedTuple):
    layer: keras.Layer
    inputs: list[Tensor]
    """The tensors of its first argument."""
    mask: Any
    outputs: list[Any]


class MaskTracker:
    """Records one traced call of a model, and then finds the padding of its outputs."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._attached: dict[Any, Tensor] = {}
        self._corrected: dict[Any, Tensor] = {}
        self._found: dict[Any, Padding | None] = {}

    @contextlib.contextmanager
    def recording(self, model: keras.Layer) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in internals.called_layers(model):
                record = functools.partial(self._record, layer, call_of(layer))
                stack.enter_context(internals.replaced(layer, "call", record))
            yield

    def layers_given(self, count: int) -> set[int]:
        """Returns the ids of the layers whose first input had this length on its first axis."""
        given = (call for call in self._calls if call.inputs and call.inputs[0].shape.rank)
        return {id(call.layer) for call in given if call.inputs[0].shape[0] == count}

    def padding_of(self, outputs: Sequence[Tensor]) -> list[Padding | None]:
        """For each output of the recorded call. None if it has no masked input's positions."""
        made = [each for call in self._calls for each in call.outputs]
        masks = [*map(self._keras_mask, _traced(made)), *(call.mask for call in self._calls)]
        if not self._attached and not _traced(masks):
            return [None] * len(outputs)
        for call in self._calls:  # An inner layer has finished before the one that calls it.
            for n, output in enumerate(call.outputs):
                if _traced(output):
                    self._found[output.ref()] = self._through_layer(call, n)
        return list(map(self._padding, outputs))

    def _record(
        self, layer: keras.Layer, call: Callable[..., Nest], /, *args: Any, **kwargs: Any
    ) -> Nest:
        # Attention removes the masks from its inputs, so they are noted before the call.
        for tensor in _traced((args, kwargs)):
            if (mask := internals.mask_of(tensor)) is not None:
                self._attached.setdefault(tensor.ref(), mask)
        first = args[0] if args else kwargs.get("query", next(iter(kwargs.values()), None))
        outputs = call(*args, **kwargs)
        record = _Call(layer, _traced(first), kwargs.get("mask"), keras.tree.flatten(outputs))
        self._calls.append(record)
        return outputs

    def _keras_mask(self, tensor: Tensor) -> Tensor | None:
        mask = self._attached.get(tensor.ref(), internals.mask_of(tensor))
        return mask if _fits(mask, tensor) else None

    def _as_masked(self, mask: Tensor) -> Padding:
        return Padding(self._corrected.get(mask.ref(), mask))

    def _padding(self, tensor: Tensor) -> Padding | None:
        """Follows the operations since the layers before it. Graphs are too deep for recursion."""
        waiting = [tensor]
        while waiting:
            last = waiting.pop()
            if last.ref() in self._found:
                continue
            sources = [] if last.op.type in SHAPE_OPS else list(last.op.inputs)
            if unknown := [each for each in sources if each.ref() not in self._found]:
                waiting += [last, *unknown]
                continue
            found = _through_operation(last, [(each, self._found[each.ref()]) for each in sources])
            if _mask(found) is None and (own := self._keras_mask(last)) is not None:
                found = self._as_masked(own)
            self._found[last.ref()] = found
        return self._found[tensor.ref()]

    def _through_layer(self, call: _Call, n: int) -> Padding | None:
        layer, output = call.layer, call.outputs[n]
        by_operations = self._padding(output)
        if (own := self._keras_mask(output)) is not None:
            # Keras unmasks every position where a masked input is joined to one without a mask.
            joined = isinstance(layer, layers.Concatenate) and _mask(by_operations) is not None
            if joined and any(self._keras_mask(each) is None for each in call.inputs):
                self._corrected[own.ref()] = _mask(by_operations)
            return self._as_masked(own)
        if not call.inputs:
            return by_operations
        source, lost = call.inputs[0], Padding(None, layer.name)
        before = self._padding(source)
        if isinstance(layer, (*_RECURRENT, layers.TimeDistributed)) and _fits(call.mask, source):
            before = self._as_masked(call.mask)
        mask = _mask(before)
        kept = before if mask is None or _fits(mask, output) else lost

        if isinstance(layer, _RECURRENT):
            if before is None or output.shape.rank != source.shape.rank:  # A last step or a state.
                return None
            return lost if getattr(layer, "go_backwards", False) else kept
        if isinstance(layer, _ATTENTION):  # Its positions are those of the query.
            return kept if n == 0 else by_operations
        if isinstance(layer, layers.TimeDistributed):
            if mask is None or (kept is not lost and output.shape.rank > mask.shape.rank):
                return kept
            # As from characters to words: a step is padding if all that is in it is.
            return Padding(tf.reduce_any(tf.cast(mask, tf.bool), list(range(2, mask.shape.rank))))
        from_keras = type(layer).__module__.startswith("keras.")
        if mask is not None and from_keras and hasattr(layer, "strides"):
            return kept if _keeps_length(layer) else lost
        passes_masks = layer.supports_masking and len(call.inputs) == 1 and n == 0
        if mask is not None and passes_masks and output.shape.rank > mask.shape.rank:
            passed = keras.tree.flatten(layer.compute_mask(source, mask))[0]
            if passed is None:  # The layer removes the mask on purpose.
                return None
            return Padding(passed) if _fits(passed, output) else lost
        # After global pooling or `Flatten`, the example is one vector and has no positions.
        ranks = {source.shape.rank, output.shape.rank}
        known = from_keras and not isinstance(layer, keras.Model | layers.Lambda)
        if known and _mask(by_operations) is None and len(ranks) == 2 and 2 in ranks:
            return None
        return by_operations


def attach_recovered(output: Tensor, padding: Padding | None) -> None:
    """Gives the output the mask that Keras has dropped."""
    if (mask := _mask(padding)) is None:
        raise ValueError(
            "For inputs of this shape, the mask cannot be followed to the model's output. Give "
            "the last layer a `compute_mask` that returns it."
        )
    internals.attach_mask(output, for_positions(mask, output))


def for_positions(mask: Tensor, output: Tensor) -> Tensor:
    """Returns the mask, repeated along any further axes of positions that the output has."""
    if (missing := output.shape.rank - 1 - mask.shape.rank) > 0:
        mask = tf.broadcast_to(mask[(..., *[None] * missing)], tf.shape(output)[:-1])
        mask.set_shape(output.shape[:-1])
    return mask


def unmarked_padding(output: str, lost_in: str, remedy: str = "") -> ValueError:
    """Returns the error for an output whose labels are read while its padding is not known."""
    return ValueError(
        f"The model masks padding, and the mask cannot be followed through {lost_in!r} to "
        f"{output}, so the padding would count as labels. Say which positions count: pass a "
        "`sample_weight` with a 0 or 1 for each position, or give the padding a label of its own "
        f"and set `ignore_class`. {remedy}"
    )


def _traced(nest: Any) -> list[Tensor]:
    """The tensors in it that belong to the graph being traced, and so not to a loop's body."""
    graph = tf.compat.v1.get_default_graph()
    tensors = filter(tf.is_symbolic_tensor, keras.tree.flatten(nest))
    return [each for each in tensors if each.graph is graph and each.shape.rank is not None]


def _mask(padding: Padding | None) -> Tensor | None:
    return None if padding is None else padding.mask


def _fits(mask: Any, tensor: Tensor) -> bool:
    """Whether it is a mask of positions with the shape of the tensor's leading axes."""
    if not tf.is_tensor(mask) or not 2 <= (mask.shape.rank or 0) <= (tensor.shape.rank or 0):
        return False
    return bool(tensor.shape[: mask.shape.rank].is_compatible_with(mask.shape))


def _keeps_length(layer: keras.Layer) -> bool:
    """Whether a convolution or pooling layer gives one output at each position of its input."""
    window = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", 0)
    padded = getattr(layer, "padding", "valid") != "valid" or np.all(np.equal(window, 1))
    channels_last = getattr(layer, "data_format", None) == "channels_last"
    return bool(padded and channels_last and np.all(np.equal(layer.strides, 1)))


def _through_operation(
    result: Tensor, sources: list[tuple[Tensor, Padding | None]]
) -> Padding | None:
    padded = [(source, padding) for source, padding in sources if padding is not None]
    if not padded:
        return None
    kept = {
        mask.ref(): mask
        for source, (mask, _) in padded
        if mask is not None and _fits(mask, result) and _keeps_axes(source, result, mask.shape.rank)
    }
    if len({mask.shape.rank for mask in kept.values()}) != 1:
        return Padding(None, padded[0][1].lost_in or result.op.name)
    # As in Keras's merging layers, a position counts if it does in any of the masked inputs.
    return Padding(functools.reduce(keras.ops.logical_or, kept.values()))


def _keeps_axes(source: Tensor, result: Tensor, count: int) -> bool:
    """Whether the operation leaves the first `count` axes of this input as they are."""
    op = result.op
    if result.shape[1] == 1 and source.shape[1] != 1:
        return False
    if op.type in ("ConcatV2", "Split", "SplitV", *_REDUCTIONS):
        axes = tf.get_static_value(op.inputs[0 if op.type == "Split" else -1])
        return axes is not None and bool(np.all(axes % source.shape.rank >= count))
    if op.type in ("Pack", "Unpack"):
        return op.get_attr("axis") % max(source.shape.rank, result.shape.rank) >= count
    if op.type in ("Reshape", "Squeeze", "ExpandDims"):
        return result.shape.rank > count or source.shape[count:].num_elements() == 1
    if op.type == "StridedSlice":
        if op.get_attr("ellipsis_mask") == 1:  # As in `x[..., 0]`.
            return source.shape.rank - (op.inputs[1].shape[0] - 1) >= count
        leading, steps = 2**count - 1, tf.get_static_value(op.inputs[3])
        whole = op.get_attr("begin_mask") & op.get_attr("end_mask") & leading == leading
        return whole and steps is not None and bool(np.all(steps[:count] == 1))
    if "MatMul" in op.type:
        rows = "Batch" in op.type and source is op.inputs[0] and not op.get_attr("adj_x")
        return rows and source.shape.rank > count
    if op.type == "Einsum":
        operands, after = op.get_attr("equation").decode().split("->")
        before = operands.split(",")[0 if source is op.inputs[0] else 1]
        return before[:count] == after[:count] and source.shape.rank > count
    return source.shape.rank == result.shape.rank and not _MAY_MOVE_POSITIONS.search(op.type)
