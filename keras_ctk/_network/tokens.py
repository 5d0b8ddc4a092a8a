"""The mean of a Transformer's last hidden states over the tokens.

A classifier's head often reads one token only, which keeps little but what the labels needed. The
mean over all of them also shows the language and the topic.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import internals
from keras_ctk._network.call import call_of, replaced_call
from keras_ctk._network.model_structure import ModelStructure

_FEWEST_FEATURES, _MOST_FEATURES = 4, 256


def has_tokens(structure: ModelStructure) -> bool:
    """Whether the model has attention, and pools the positions before its first output."""
    head = structure.heads[0]
    return structure.flow.attention and len(head.shape) <= 1 and not head.positions_last


@contextlib.contextmanager
def recording_tokens(structure: ModelStructure, x: Nest) -> Iterator[Callable[[], Tensor]]:
    """Yields a function that, after a traced call on `x`, gives the mean as (B, D), or `()`."""
    sequences: list[Tensor] = []
    graph = tf.compat.v1.get_default_graph()

    def recording(call: Callable[..., Nest]) -> Callable[..., Nest]:
        def record(*args: Any, **kwargs: Any) -> Nest:
            outputs = call(*args, **kwargs)
            sequences.extend(each for each in tf.nest.flatten(outputs) if _is_sequence(each, graph))
            return outputs

        return record

    with contextlib.ExitStack() as stack:
        for layer in internals.all_layers(structure.pure.model) if has_tokens(structure) else ():
            if id(layer) in structure.batch_first:
                stack.enter_context(replaced_call(layer, recording(call_of(layer))))
        yield lambda: _mean(sequences[-1], x) if sequences else ()


def _is_sequence(value: Any, graph: tf.Graph) -> bool:
    if not (isinstance(value, tf.Tensor) and value.dtype.is_floating and value.shape.rank == 3):
        return False
    count, length, width = value.shape
    is_shaped = count is None and length != 1 and (width or 0) >= _FEWEST_FEATURES
    return is_shaped and value.graph is graph


def _mean(sequence: Tensor, x: Nest) -> Tensor:
    """Leaves out the padding that Keras's mask marks, or else KerasHub's `padding_mask` input."""
    mask, length = internals.mask_of(sequence), tf.shape(sequence)[1]
    if mask is None and isinstance(x, Mapping):
        mask = x.get("padding_mask")
    sequence = sequence[..., :: math.ceil(sequence.shape[-1] / _MOST_FEATURES)]
    if mask is None or mask.shape.rank != 2:
        return tf.reduce_mean(sequence, 1)
    # A model may put tokens of its own before those of its input.
    share = tf.cast(tf.cast(mask, tf.bool), sequence.dtype)[:, -length:]
    share = tf.pad(share, [[0, 0], [length - tf.shape(share)[1], 0]], constant_values=1)[..., None]
    return tf.math.divide_no_nan(tf.reduce_sum(share * sequence, 1), tf.reduce_sum(share, 1))
