"""Preprocessing that a model's `fit` and `predict` apply and its `call` does not, as in KerasHub.

It is applied while the data is read, so every derivative and XLA program starts at its outputs.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest
from keras_ctk._data.arrays import as_batch
from keras_ctk._data.batch import Batch, absent


class Preprocessed(Iterator[Any]):
    """Yields batches that have been through the preprocessor, and must not go through it again."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)

    def __next__(self) -> Any:
        return next(self._batches)


@dataclass(frozen=True)
class Preprocessing:
    """A model's preprocessing of batches.

    Attributes:
        function: Maps `x`, `y` and `sample_weight` to `x` or `(x, y[, sample_weight])`.
        reads_text: Whether it tokenises. Inputs without strings are then tokens already.
        labelled: Whether it may change or make labels and weights, as a language model's does.
    """

    function: Callable[..., Any]
    reads_text: bool
    labelled: bool = True

    def applies_to(self, x: Nest) -> bool:
        """Whether these arrays, tensors or specs are raw inputs."""
        dtypes = (tf.as_dtype(leaf.dtype) for leaf in tf.nest.flatten(x))
        return not self.reads_text or tf.string in dtypes

    def inputs(self, x: Nest) -> Nest:
        """Returns the model's inputs for a batch of tensors, inside or outside a graph."""
        return self._called(x, None, None)[0] if self.applies_to(x) else x

    def __call__(self, batch: Batch) -> Batch:
        if not self.applies_to(batch.x):
            return batch
        if not self.labelled:
            return batch._replace(x=as_batch(self.inputs(batch.x), None, None, None).x)
        found = as_batch(*self._called(*batch.parts), None)
        if absent(batch.y) and not absent(batch.weight) and not absent(found.y):
            raise ValueError(
                "The model's preprocessor makes its own labels and weights, and would drop your "
                "`sample_weight`. Leave it out, or pass tokens with their labels and weights."
            )
        return found

    def _called(self, *parts: Nest) -> tuple[Nest, Nest, Nest]:
        try:
            x, y, weight = tf.nest.map_structure(_tensor, parts)
            x = tf.nest.map_structure(_pixels_as_floats, x)
            return keras.utils.unpack_x_y_sample_weight(self.function(x, y, weight))
        except (ValueError, TypeError, KeyError, tf.errors.OpError) as error:
            given = tf.nest.map_structure(lambda leaf: f"{leaf.dtype}{leaf.shape}", parts[0])
            raise ValueError(
                f"The model's preprocessor cannot take a batch of `x`, which is {given}. Pass what "
                "the model's own `predict` takes, with no value missing. If the inputs are "
                f"preprocessed already, set `model.preprocessor = None`. It says: {error!s:.500}"
            ) from error


def _pixels_as_floats(leaf: Any) -> Any:
    """KerasHub rounds integer images after resizing them, but only outside a graph."""
    return tf.cast(leaf, tf.float32) if leaf.dtype.is_integer and leaf.shape.rank == 4 else leaf


def _tensor(leaf: Any) -> Any:
    return None if leaf is None else tf.convert_to_tensor(leaf)
