"""What a model takes and gives: all that labels, decisions and exports need to know of it."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._data.batch import Batch, example_shapes, example_size, repeat_rows
from keras_ctk._data.run import SMALL_WORK, batch_size_within
from keras_ctk._data.traced import Traced
from keras_ctk._network.features import are_features
from keras_ctk._network.identity import attributes
from keras_ctk._network.internals import MODEL_LOCK
from keras_ctk._network.model_structure import (
    ModelStructure,
    expected_inputs,
    first_rows,
    plain_outputs,
)


class Signature:
    """The inputs and outputs of a model at a snapshot of its weights.

    Args:
        structure: The model's structure.
        forward: Maps the values of the model's variables and a batch to a `Forward`.
        values: The snapshot.
        x: A few inputs. As many of them as the structure was traced on are kept as `probe`.
        dtype: The type of the outputs of `forward`.

    Attributes:
        structure: The model's structure.
        values: The snapshot.
        heads: The model's outputs, flattened.
        pack: Arranges a list with one item for each head like the model's outputs.
    """

    def __init__(
        self,
        structure: ModelStructure,
        forward: Traced,
        values: list[Tensor],
        x: Nest,
        dtype: tf.DType,
    ) -> None:
        self.model, self.heads, self.pack = structure.pure.model, structure.heads, structure.pack
        self.probe = first_rows(x, max(len(tf.nest.flatten(structure.example)[0]), 1))
        self.dtype, self.structure, self._forward, self.values = dtype, structure, forward, values
        self._masks = Traced(lambda *args: forward(*args).masks, (0, 1))
        self._shapes = {example_shapes(structure.example): [head.shape for head in self.heads]}
        self._checked_at_call, self._checked_attributes = -1, object()

    def masks(self, x: Nest) -> list[Tensor]:
        """Returns each head's mask, from a graph that leaves out what the masks do not need."""
        return self._masks(self.values, x)

    def output_shapes(self, x: Nest) -> list[tuple[int, ...]]:
        """Returns the outputs' shapes for one example. Refuses inputs that don't fit the model."""
        x = self.structure.example if are_features(x) else x
        layout = example_shapes(x)
        if layout not in self._shapes:
            first = first_rows(x, 1)
            # An untraced call words the error well, but is slow for each length of a sequence.
            if expected_inputs(self.model).accepts(first):
                outputs = self._forward(self.values, first).native
            else:
                outputs = plain_outputs(self.structure.pure, self.values, first)
            self._shapes[layout] = [tuple(output.shape[1:]) for output in outputs]
        return self._shapes[layout]

    def check_callable(self, x: Nest) -> None:
        """Refuses a batch whose values the model fails on."""
        try:
            self._forward(self.values, x)
        except tf.errors.OpError as cause:
            raise ValueError(
                "The model cannot be called on some of `x`. Check its shape and its range, such "
                f"as that of an embedding's indices. TensorFlow says: {cause.message[-400:]}"
            ) from cause

    def output_size(self, x: Nest) -> int:
        """Returns how many numbers the model gives for one example of `x`."""
        return sum(map(math.prod, self.output_shapes(x)))

    def each_output(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields each example once for each of its outputs, whose number is in `extra`."""
        for batch in batches:
            counts = np.full(batch.size, self.output_size(batch.x))
            size = batch_size_within(SMALL_WORK, 8 * example_size(batch), max(256, batch.size))
            for piece, numbers in repeat_rows(batch, counts, size):
                yield piece._replace(extra=numbers)

    def check_if_traced(self) -> None:
        """Checks the model again after a new trace, which sees any global that has changed."""
        if self._checked_at_call != self.structure.pure.calls:
            self.check_unchanged()

    def check_unchanged(self) -> None:
        """Refuses to go on if the model, given the snapshot's weights, is another function."""
        pure = self.structure.pure
        with MODEL_LOCK, tf.init_scope():
            checked = self._checked_at_call, self._checked_attributes
            if checked == (pure.calls, attributes(self.model)):
                return
            if self.structure.is_same_function():
                self._checked_at_call, self._checked_attributes = pure.calls, attributes(self.model)
                return
        raise RuntimeError(
            f"The model {self.model.name!r} has changed since `fit` in more than its weights, "
            "for instance by a new `adapt`. The posterior belongs to the old function: call "
            "`fit` again."
        )
