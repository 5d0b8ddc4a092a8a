"""A model as a function from chosen variables to its logits or outputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import features, internals
from keras_ctk._network.heads import Head, before_activation, counted_by, differs
from keras_ctk._network.model_structure import ModelStructure

ALTERED = (
    "A model that zeroes or drops probabilities after its final activation gives this too: mask "
    "the logits instead."
)
"""The other cause of NaN, for the errors about it."""


class Forward(NamedTuple):
    """One forward pass, with an entry for each head.

    Every head is arranged as (B, T, K): examples, positions (tokens or pixels; 1 if there are
    none), and the units of the last axis.
    """

    outputs: list[Tensor]
    masks: list[Tensor]
    """(B, T, 1): 0 where the model masks a position, otherwise 1."""
    native: list[Tensor]
    """The outputs in the model's own shapes. Were the shapes returned instead, XLA would take
    every argument for a constant that they depend on, and compile again for each batch."""


class Reading(NamedTuple):
    """How to read one head."""

    logits: bool
    """Whether to read it before its final activation, if it has one."""
    coordinates: Callable[[Tensor], Tensor] | None = None
    """A map of its last axis to apply then."""


class Network:
    """The chosen variables of a model, and how to read each head.

    Attributes:
        dtype: The dtype of outputs and of vectors over the weights.
        size: P, the number of chosen weights.
    """

    def __init__(
        self, structure: ModelStructure, indices: tuple[int, ...], readings: Sequence[Reading]
    ) -> None:
        self.structure = structure
        self.indices = indices
        self.readings = readings
        self.variables = [structure.pure.variables[i] for i in indices]
        self._sizes = [math.prod(variable.shape) for variable in self.variables]
        self.size = sum(self._sizes)
        self.dtype = tf.as_dtype(max(variable.dtype for variable in self.variables))

    def __call__(self, values: Sequence[Tensor], x: Nest) -> Forward:
        """Run the model on inputs or features, with a value for each variable. Only in a trace."""
        forward, count = Forward([], [], []), keras.ops.shape(tf.nest.flatten(x)[0])[0]
        if features.are_features(x):
            outputs = tf.nest.flatten(
                features.outputs_from(self.structure, self.indices, values, x)
            )
        else:
            outputs = self.structure.masked_outputs(values, x)
        for head, reading, output in zip(self.structure.heads, self.readings, outputs, strict=True):
            mask = internals.mask_of(output)
            if reading.logits and head.activation:
                output = _logits_of(output, head, mask)
            arranged = arrange(tf.cast(output, self.dtype), head)
            if reading.coordinates is not None:
                arranged = reading.coordinates(arranged)
            # A step that reads only the masks then need not compute the outputs.
            positions = [count, keras.ops.shape(arranged)[1], 1]
            if mask is not None and mask.shape.rank == output.shape.rank - 1 + head.positions_last:
                forward.masks.append(tf.reshape(tf.cast(mask, self.dtype), positions))
            else:
                forward.masks.append(tf.ones(positions, self.dtype))
            forward.outputs.append(arranged)
            forward.native.append(output)
        return forward

    def chosen(self, values: Sequence[Tensor]) -> list[Tensor]:
        return [values[i] for i in self.indices]

    def replace(self, values: Sequence[Tensor], chosen: Sequence[Tensor]) -> list[Tensor]:
        replaced = dict(zip(self.indices, chosen, strict=True))
        return [replaced.get(i, value) for i, value in enumerate(values)]

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        """One tensor for each chosen variable, as a vector of length P."""
        return tf.concat([tf.reshape(tf.cast(part, self.dtype), [-1]) for part in parts], 0)

    def split(self, vector: Tensor) -> list[Tensor]:
        """The inverse of `flatten`."""
        return [
            tf.cast(tf.reshape(part, variable.shape), variable.dtype)
            for part, variable in zip(tf.split(vector, self._sizes), self.variables, strict=True)
        ]


def arrange(output: Tensor, head: Head) -> Tensor:
    """An output as (B, T, K)."""
    if output.shape.rank == 1 or head.positions_last:
        output = output[..., None]
    if output.shape.rank == 3:
        return output
    shape = tf.shape(output)
    arranged = tf.reshape(output, [shape[0], tf.reduce_prod(shape[1:-1]), shape[-1]])
    arranged.set_shape([output.shape[0], output.shape[1:-1].num_elements(), output.shape[-1]])
    return arranged


def check_logits(head: Head) -> None:
    """Refuse to read as logits an output that holds probabilities."""
    if head.bounded:
        raise ValueError(
            f"The output {head.name!r} looks like probabilities, and no final softmax or sigmoid "
            "was found that gives it. Pass a model that ends at the logits or at that activation; "
            "to forbid classes, use `Softmax()(logits, mask=allowed)`. For sharpness, "
            '`outputs="raw"` measures the output as it is.'
        )


def _logits_of(output: Tensor, head: Head, mask: Tensor | None) -> Tensor:
    """They are NaN, with their gradients, for an example whose output they do not give."""
    found = before_activation(output)
    if found is None:
        raise ValueError(
            f"The logits of the output {head.name!r} cannot be found for inputs of this shape. "
            "Pass a model that ends at the logits."
        )
    logits, activation = found
    if not (head.altered and head.classes_last):
        return logits
    wrong = differs(activation, logits, output) & (counted_by(mask, output) > 0)
    wrong = tf.reduce_any(wrong, list(range(1, output.shape.rank)), keepdims=True)
    return logits * tf.where(wrong, tf.constant(math.nan, logits.dtype), 1)
