"""The last hidden features of a model: what goes into its last trainable layers."""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import internals
from keras_ctk._network.call import replaced_call
from keras_ctk._network.network import Forward, Network
from keras_ctk._network.time_distributed import call_of

_MOST_FEATURES = 256
"""Of one layer's input. Of more, evenly spaced ones are taken."""


def with_last_hidden(
    network: Network, values: Sequence[Tensor], x: Nest
) -> tuple[Forward, list[Tensor]]:
    """A forward pass, and for each head the features at each of its positions: (B, T, D).

    They are the last layers' inputs, the head's own outputs and, along a sequence, the position.
    Only in a trace.
    """
    pure = network.structure.pure
    last = [id(pure.variables[i]) for i in sorted(network.structure.last_layers())]
    held = {
        layer: set(map(id, layer.weights))
        for layer in internals.all_layers(pure.model)
        if layer is not pure.model and not set(last).isdisjoint(map(id, layer.weights))
    }
    for layer in list(held):
        if isinstance(layer, keras.layers.TimeDistributed):  # Its own input has all the steps.
            held = {k: v for k, v in held.items() if k not in internals.all_layers(layer)[1:]}
    inputs: dict[keras.Layer, list[Any]] = collections.defaultdict(list)

    def recording(layer: keras.Layer, call: Callable[..., Nest]) -> Callable[..., Nest]:
        def record(*args: Any, **kwargs: Any) -> Nest:
            outputs = call(*args, **kwargs)
            inputs[layer].append(next(iter(keras.tree.flatten(args)), None))
            return outputs

        return record

    with contextlib.ExitStack() as stack:
        for layer in held:
            stack.enter_context(replaced_call(layer, recording(layer, call_of(layer))))
        forward = network(values, x)
    # Inner layers finish first. One that is called in a loop gives way to an outer one.
    usable = [layer for layer, calls in inputs.items() if _usable(calls, values[0].graph)]
    chosen = (next((layer for layer in usable if v in held[layer]), None) for v in last)
    hidden = [inputs[layer][0] for layer in dict.fromkeys(chosen) if layer is not None]
    features = []
    for head, f in zip(network.structure.heads, forward.outputs, strict=True):
        parts = [_at_positions(each, f) for each in (*hidden, f)]
        if len(head.shape) == 2 or head.positions_last:
            step = tf.cumsum(tf.ones_like(f[..., :1]), 1)
            parts += [step, tf.math.log(step)]
        features.append(tf.concat(parts, -1))
    return forward, features


def mean_over_positions(values: Tensor, mask: Tensor) -> Tensor:
    """(B, T, D) to (B, D), where the mask has one number for each position."""
    share = tf.cast(tf.reshape(mask, tf.shape(values[..., :1])), values.dtype)
    return tf.math.divide_no_nan(tf.reduce_sum(share * values, 1), tf.reduce_sum(share, 1))


def _usable(calls: list[Any], graph: tf.Graph) -> bool:
    """Whether it had one call, on numbers whose first axis is the batch's."""
    given = calls[0]
    if len(calls) > 1 or not isinstance(given, tf.Tensor) or not given.dtype.is_floating:
        return False
    shaped = (given.shape.rank or 0) > 1 and given.shape[0] is None and given.shape[-1]
    return bool(shaped) and given.graph is graph


def _at_positions(hidden: Tensor, f: Tensor) -> Tensor:
    """Features that have other positions than f are averaged over those that are not masked."""
    mask, count, length = internals.mask_of(hidden), tf.shape(f)[0], tf.shape(f)[1]
    hidden = tf.cast(hidden[..., :: math.ceil(hidden.shape[-1] / _MOST_FEATURES)], f.dtype)
    shape = [count, length, hidden.shape[-1]]
    share = tf.ones_like(hidden[..., :1])
    if mask is not None and mask.shape.rank == hidden.shape.rank - 1:
        share = tf.cast(mask, f.dtype)[..., None]
    axes = list(range(1, hidden.shape.rank - 1))
    mean = tf.math.divide_no_nan(tf.reduce_sum(share * hidden, axes), tf.reduce_sum(share, axes))
    # By rows of one table, since XLA compiles both branches of a `tf.cond`, whatever their shapes.
    each = tf.reshape(hidden, [-1, hidden.shape[-1]])
    table, places = tf.concat([0 * mean[:1], mean, each], 0), tf.range(count * length)
    rows = tf.where(tf.size(share) == count * length, count + places, places // length) + 1
    rows *= tf.cast(tf.shape(hidden)[0] == count, tf.int32)
    return tf.ensure_shape(tf.reshape(tf.gather(table, rows), shape), [*f.shape[:2], shape[-1]])
