"""`TimeDistributed` in a graph that takes sequences of any length.

There Keras 3.16 takes the batch size for the number of steps, so it fails or cuts sequences short.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor


def corrected_call(layer: keras.Layer) -> Callable[..., Nest] | None:
    """Returns a corrected call if the layer's is that of `TimeDistributed`, and otherwise None."""
    if getattr(layer.call, "__func__", None) is keras.layers.TimeDistributed.call:
        return functools.partial(_over_any_length, layer, layer.call)
    return None


def _over_any_length(
    layer: keras.Layer, call: Callable[..., Nest], inputs: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if inputs.shape[1] is not None:
        return call(inputs, *args, **kwargs)

    def as_single_steps(tensor: Tensor) -> Tensor:
        return tf.reshape(tensor, [-1, 1, *keras.ops.shape(tensor)[2:]])

    if kwargs.get("mask") is not None:
        kwargs["mask"] = as_single_steps(kwargs["mask"])
    outputs = call(as_single_steps(inputs), *args, **kwargs)
    return tf.reshape(outputs, [*keras.ops.shape(inputs)[:2], *keras.ops.shape(outputs)[2:]])
