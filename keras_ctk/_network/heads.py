"""Finding the logits behind an output, by walking back through the traced graph.

Keras's own record of the logits is lost after `tf.nn.softmax`, a cast, a reshape or
`TimeDistributed`. The graph still shows them.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor

Activation = Literal["softmax", "sigmoid", "log_softmax"]

_ACTIVATIONS: dict[str, Activation] = {
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "LogSoftmax": "log_softmax",
}
# Operations that only move numbers about, and so can be applied to the logits instead.
_MOVES = ("Reshape", "Squeeze", "ExpandDims", "Transpose", "StridedSlice", "Slice", "EnsureShape")


@dataclass(frozen=True)
class Head:
    """One output of a model.

    Attributes:
        name: Its name, for messages and for matching a dict of labels.
        path: Where it is in the nest of outputs.
        shape: Its shape on the first examples seen, without the batch axis.
        activation: The final activation, if its inputs were found.
        classes_last: False if a softmax runs over some other axis than the last.
        bounded: Whether it looks like probabilities although no activation was found.
        positions_last: Whether its last axis is one of positions, masked or of varying length.
        altered: Whether something after the activation may, for some inputs, change its result.
        lost_mask: If it has padded positions that no mask marks, the layer that lost the mask.
    """

    name: str
    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    activation: Activation | None = None
    classes_last: bool = True
    bounded: bool = False
    positions_last: bool = False
    altered: bool = False
    lost_mask: str = ""

    @property
    def width(self) -> int:
        """K, the length of the last axis once the output is arranged as (B, T, K)."""
        return 1 if self.positions_last or not self.shape else self.shape[-1]


def before_activation(
    output: Tensor, instead: Callable[[tf.Operation], Tensor] | None = None
) -> tuple[Tensor, Activation] | None:
    """What a traced `output` would be without its final softmax or sigmoid, if it has one.

    `instead` gives what to put in the place of that operation's result, with all that follows it.
    """
    op = output.op
    if op.type in _ACTIVATIONS:
        return instead(op) if instead else op.inputs[0], _ACTIVATIONS[op.type]
    if op.type in ("Identity", "Cast"):
        return before_activation(op.inputs[0], instead)
    if op.type == "SelectV2" and tf.get_static_value(op.inputs[2]) is not None:
        found = before_activation(op.inputs[1], instead)  # `Softmax` zeroes what its mask hides.
        if found and instead:
            return tf.where(op.inputs[0], found[0], tf.cast(op.inputs[2], found[0].dtype)), found[1]
        return found
    if _multiplies_by_mask(op):  # An older `Softmax` does it this way.
        found = before_activation(op.inputs[0], instead)
        if found and instead:
            return found[0] * tf.cast(op.inputs[1], found[0].dtype), found[1]
        return found
    if op.type in _MOVES:
        found = before_activation(op.inputs[0], instead)
        return found and (_repeat(op, [found[0], *op.inputs[1:]], output), found[1])
    if op.type in ("Pack", "ConcatV2"):
        count = op.get_attr("N")
        parts = [part for each in op.inputs[:count] if (part := before_activation(each, instead))]
        if len(parts) == count and len({activation for _, activation in parts}) == 1:
            logits = [tensor for tensor, _ in parts]
            return _repeat(op, [logits, *op.inputs[count:]], output), parts[0][1]
    return None


def may_be_altered(output: Tensor) -> bool:
    """Whether some of the final activation's results are replaced or dropped."""
    op = output.op
    if op.type in ("SelectV2", "Slice", "StridedSlice") or _multiplies_by_mask(op):
        return True
    following = op.inputs[: op.get_attr("N") if op.type in ("Pack", "ConcatV2") else 1]
    return op.type not in _ACTIVATIONS and any(map(may_be_altered, following))


def counted_by(mask: Tensor | None, output: Tensor) -> Tensor:
    """A Keras mask as 0 and 1, in a shape that broadcasts against the output."""
    if mask is None or not 0 <= output.shape.rank - mask.shape.rank <= 1:
        return tf.ones([])
    return tf.cast(mask if mask.shape.rank == output.shape.rank else mask[..., None], tf.float32)


def differs(activation: Activation, logits: Tensor, output: Tensor, axis: int = -1) -> Tensor:
    """For each number, whether the activation of the logits fails to give it."""
    logits, output = tf.cast(logits, tf.float32), tf.cast(output, tf.float32)
    if activation == "sigmoid":
        wanted = tf.sigmoid(logits)
    else:
        wanted = getattr(tf.nn, activation)(logits, axis)
    far = tf.abs(wanted - output) > 1e-2 + 1e-2 * tf.abs(output)
    return far | ((output == 0) & (tf.abs(wanted) > 1e-6))


def activation_axis(
    activation: Activation, logits: Array, output: Array, counted: Array
) -> int | None:
    """The axis over which `activation(logits)` gives `output`; None if there is none."""
    for axis in range(-1, -max(logits.ndim, 2), -1):
        if not np.any(differs(activation, logits, output, axis) & counted):
            return axis
    return None


def _multiplies_by_mask(op: tf.Operation) -> bool:
    if op.type != "Mul" or op.inputs[0].op.type != "Softmax":
        return False
    factor = op.inputs[1].op
    return factor.type == "Cast" and factor.inputs[0].dtype == tf.bool


def _repeat(op: tf.Operation, inputs: list[Tensor], output: Tensor) -> Tensor:
    function = getattr(tf.raw_ops, op.type)
    names = [name for name in inspect.signature(function).parameters if name != "name"]
    attributes = {name: op.get_attr(name) for name in names[len(inputs) :]}
    result = function(**dict(zip(names, inputs, strict=False)), **attributes)
    result.set_shape(output.shape)
    return result
