"""Calling a layer at θ + θ⊙c, or linearised in c, in training or at inference."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import internals
from keras_ctk._network.call import differentiable, zeroed_by_cudnn
from keras_ctk._network.heads import before_activation
from keras_ctk._network.pooling import linear_pooling


def perturbed_call(
    layer: keras.Layer,
    variables: Sequence[keras.Variable],
    chosen: Sequence[int],
    linearize: bool,
    training: bool,
    values: list[Tensor],
    changes: list[Tensor],
    inputs: Nest,
    mask: Nest,
) -> tuple[Nest, list[Tensor | None], dict[int, Tensor]]:
    """The outputs, their masks, and what the call assigns to variables. Only inside a trace.

    The layer is called once, so that f and its derivative share their dropout.
    """
    weights = [tf.identity(values[i]) for i in chosen]
    steps = list(map(tf.multiply, weights, changes))
    if mask is not None:
        for tensor, each in zip(tf.nest.flatten(inputs), tf.nest.flatten(mask), strict=True):
            internals.attach_mask(tensor, each)
    updates: dict[int, Tensor] = {}
    called: list[Nest] = []

    def logits_at(weights: list[Tensor]) -> list[Tensor]:
        replaced = dict(zip(chosen, weights, strict=True))
        state = [(each, replaced.get(i, values[i])) for i, each in enumerate(variables)]
        with differentiable(layer, zeroed_by_cudnn(layer)), keras.StatelessScope(state) as scope:
            given = list(map(scope.get_current_value, variables))
            called.append(layer(inputs, training=training))
        now = map(scope.get_current_value, variables)
        updates.update({i: new for i, new in enumerate(now) if new is not given[i]})
        return [each for output in tf.nest.flatten(called[0]) for each in _logits(output)]

    if linearize:
        with linear_pooling():
            logits, slopes = _two_tapes(logits_at, weights, steps)
        moved = {f.ref(): f if d is None else f + d for f, d in zip(logits, slopes, strict=True)}
        outputs = tf.nest.map_structure(lambda output: _activated(output, moved), called[0])
    else:
        logits_at(list(map(tf.add, weights, steps)))
        outputs = called[0]
    return outputs, list(map(internals.mask_of, tf.nest.flatten(called[0]))), updates


def _logits(output: Tensor) -> list[Tensor]:
    """What goes into the output's final activations, or else the output."""
    found: list[Tensor] = []

    def note(op: tf.Operation) -> Tensor:
        found.append(op.inputs[0])
        return op.outputs[0]

    return found if before_activation(output, note) else [output]


def _activated(output: Tensor, moved: dict[object, Tensor]) -> Tensor:
    if output.ref() in moved:
        return moved[output.ref()]

    def again(op: tf.Operation) -> Tensor:
        logits = moved[op.inputs[0].ref()]
        if op.type == "Sigmoid":
            return tf.sigmoid(logits)
        return tf.nn.softmax(logits) if op.type == "Softmax" else tf.nn.log_softmax(logits)

    found = before_activation(output, again)
    assert found is not None
    return tf.cast(found[0], output.dtype)


def _two_tapes(
    function: Callable[[list[Tensor]], list[Tensor]], at: list[Tensor], along: list[Tensor]
) -> tuple[Nest, Nest]:
    """The outputs, and J v as the gradient in u of ⟨Jᵀu, v⟩.

    Training through forward mode makes XLA compile at every step, and recurrent layers lack it.
    """
    with tf.GradientTape(watch_accessed_variables=False) as outer:
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(at)
            outputs = function(at)
        cotangents = list(map(tf.zeros_like, outputs))
        outer.watch(cotangents)
        pulled = inner.gradient(outputs, at, cotangents, unconnected_gradients="zero")
        total = sum(
            tf.reduce_sum(tf.convert_to_tensor(g) * v) for g, v in zip(pulled, along, strict=True)
        )
    return outputs, outer.gradient(total, cotangents)
