"""The last hidden features of a model: what goes into its last trainable layers."""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import internals
from keras_ctk._network.call import call_of, replaced_call
from keras_ctk._network.network import Forward, Network
from keras_ctk._network.tokens import recording_tokens

_MOST_FEATURES = 256
"""Of one layer's input. Of more, evenly spaced ones are taken."""


class Hidden(NamedTuple):
    """The last hidden features of a batch.

    Attributes:
        heads: For each head, (B, T, D): the last layers' inputs, the head's own outputs and, along
            a sequence, the position.
        tokens: For a Transformer that pools its tokens, their mean as (B, D), or else `()`.
    """

    heads: list[Tensor]
    tokens: Tensor


class Pooled(NamedTuple):
    """One head's last hidden features as their mean over its positions, and `Hidden.tokens`."""

    last: Tensor
    tokens: Tensor


class LayerInput(NamedTuple):
    """What went into a layer, and whether it is known to have a row for each example."""

    tensor: Tensor
    batch_first: bool

    def at_positions(self, f: Tensor, square: bool = False) -> Tensor:
        """Returns it, or its square, at each position of the output f: (B, T, D).

        If it has other positions than f, it is averaged over those that are not masked. T is then 1
        if the shapes in the trace show that.
        """
        hidden, mask = self.tensor, internals.mask_of(self.tensor)
        if (stride := math.ceil(hidden.shape[-1] / _MOST_FEATURES)) > 1:
            hidden = hidden[..., ::stride]
        hidden = tf.square(tf.cast(hidden, f.dtype)) if square else tf.cast(hidden, f.dtype)
        width, positions = hidden.shape[-1], hidden.shape[1:-1].num_elements()
        if self.batch_first and positions is not None and positions == f.shape[1]:
            return tf.reshape(hidden, [-1, positions, width])
        axes = list(range(1, hidden.shape.rank - 1))
        if mask is not None and mask.shape.rank == hidden.shape.rank - 1:
            share = tf.cast(mask, f.dtype)[..., None]
            sums = tf.reduce_sum(share * hidden, axes), tf.reduce_sum(share, axes)
            mean = tf.math.divide_no_nan(*sums)
        else:
            mean = tf.reduce_mean(hidden, axes)
        if self.batch_first and None not in (positions, f.shape[1]):
            return mean[:, None]
        # By rows of one table, since XLA compiles both branches of a `tf.cond` for any shapes.
        count, length, each = tf.shape(f)[0], tf.shape(f)[1], tf.reshape(hidden, [-1, width])
        table, places = tf.concat([0 * mean[:1], mean, each], 0), tf.range(count * length)
        rows = tf.where(tf.shape(each)[0] == count * length, count + places, places // length) + 1
        rows *= tf.cast(tf.shape(hidden)[0] == count, tf.int32)
        found = tf.reshape(tf.gather(table, rows), [count, length, width])
        return tf.ensure_shape(found, [*f.shape[:2], width])


def with_last_hidden(network: Network, values: Sequence[Tensor], x: Nest) -> tuple[Forward, Hidden]:
    """Returns a forward pass with its last hidden features. It works only in a trace."""
    return with_layer_inputs(network, values, x, ())[:2]


def with_layer_inputs(
    network: Network, values: Sequence[Tensor], x: Nest, indices: Sequence[int]
) -> tuple[Forward, Hidden, list[LayerInput]]:
    """Also returns the other inputs of the layers that hold these variables, in order of use."""
    structure, pure = network.structure, network.structure.pure
    last = [id(pure.variables[i]) for i in sorted(structure.last_layers())]
    earlier = [id(pure.variables[i]) for i in indices]
    held = {
        layer: set(map(id, layer.weights))
        for layer in internals.all_layers(pure.model)
        if layer is not pure.model and not {*last, *earlier}.isdisjoint(map(id, layer.weights))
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
        tokens = stack.enter_context(recording_tokens(structure, x))
        forward = network(values, x)
    # Inner layers finish first. One that is called in a loop gives way to an outer one.
    usable = {
        layer: LayerInput(calls[0], id(layer) in structure.batch_first)
        for layer, calls in inputs.items()
        if _usable(calls, values[0].graph)
    }

    def holders(variables: list[int]) -> list[keras.Layer]:
        chosen = (next((layer for layer in usable if v in held[layer]), None) for v in variables)
        return [layer for layer in dict.fromkeys(chosen) if layer is not None]

    hidden, features = [usable[layer] for layer in holders(last)], []
    for head, f in zip(structure.heads, forward.outputs, strict=True):
        parts = [*(at_every_position(each.at_positions(f), f) for each in hidden)]
        parts.append(LayerInput(f, True).at_positions(f))
        if len(head.shape) == 2 or head.positions_last:
            step = tf.cumsum(tf.ones_like(f[..., :1]), 1)
            parts += [step, tf.math.log(step)]
        features.append(tf.concat(parts, -1))
    wanted, taken = set(holders(earlier)), {id(each.tensor) for each in hidden}
    others = {id(each.tensor): each for layer, each in usable.items() if layer in wanted}
    unused = [each for key, each in others.items() if each.batch_first and key not in taken]
    return forward, Hidden(features, tokens()), unused


def at_every_position(features: Tensor, f: Tensor) -> Tensor:
    """Repeats features of (B, 1, D) for each position of f."""
    repeats = f.shape[1] if features.shape[1] == 1 else 1
    return features if repeats == 1 else tf.tile(features, [1, repeats, 1])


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
