"""Calling a LoRA layer as x·W + (x·A)·B.

Keras computes x·(W + A·B). Each posterior sample would then have its own copy of the frozen kernel
W, and each derivative in A or B would pass through a tensor of that size.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from keras_ctk._base.types import Tensor


def has_lora(layer: keras.Layer) -> bool:
    return bool(getattr(layer, "lora_enabled", False))


def unmerged_call(layer: keras.Layer) -> Callable[..., Tensor] | None:
    """Returns the call of a LoRA layer without merging, or None if its own call must be used.

    That is so for a subclass that has a call of its own, and where B's axis is not the last one.
    """
    if not has_lora(layer) or layer.quantization_mode:
        return None
    call = getattr(layer.call, "__func__", None)
    if call is layers.Embedding.call:
        return functools.partial(_adapted, layer, "embeddings", _look_up)
    if call is layers.Dense.call:
        return functools.partial(_adapted, layer, "kernel", ops.matmul)
    if call is layers.EinsumDense.call:
        inputs, kernel, outputs = layer.equation.replace("->", ",").split(",")
        if kernel[-1] == outputs[-1] and kernel[-1] not in inputs:
            product = functools.partial(ops.einsum, layer.equation)
            return functools.partial(_adapted, layer, "kernel", product)
    is_plain = type(layer) in (layers.Conv1D, layers.Conv2D, layers.Conv3D) and layer.groups == 1
    if is_plain and call is type(layer).call and layer.data_format == "channels_last":
        return functools.partial(_adapted, layer, "kernel", functools.partial(_convolve, layer))
    return None


def _adapted(
    layer: keras.Layer,
    name: str,
    product: Callable[[Tensor, Tensor], Tensor],
    inputs: Tensor,
    **_: Any,
) -> Tensor:
    weights = {weight.name: ops.cast(weight, layer.compute_dtype) for weight in layer.weights}
    second = layer.lora_alpha / layer.lora_rank * weights[f"lora_{name}_b"]
    narrow = product(inputs, weights[f"lora_{name}_a"])
    outputs = product(inputs, weights[name]) + ops.tensordot(narrow, second, 1)
    if "bias" in weights:
        outputs += weights["bias"]
    activation = getattr(layer, "activation", None)
    return activation(outputs) if activation else outputs


def _convolve(layer: keras.Layer, inputs: Tensor, kernel: Tensor) -> Tensor:
    padding = layer.padding
    if padding == "causal":
        before = layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
        inputs, padding = ops.pad(inputs, [[0, 0], [before, 0], [0, 0]]), "valid"
    return ops.conv(inputs, kernel, layer.strides, padding, "channels_last", layer.dilation_rate)


def _look_up(indices: Tensor, table: Tensor) -> Tensor:
    return ops.take(table, indices if indices.dtype.is_integer else ops.cast(indices, "int32"), 0)
