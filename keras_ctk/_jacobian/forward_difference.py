"""J v as (f(θ + hv) − f(θ))/h: one forward pass for each vector, and no derivative to trace.

Its error depends on the vectors. A posterior sample moves the weights much and the outputs little,
so the step is chosen, and checked, on the samples that it will be used for.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_ctk._base.devices import has_gpu
from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._jacobian.checks import move
from keras_ctk._jacobian.products import Products
from keras_ctk._jacobian.routes import Point
from keras_ctk._network.data_flow import Flow

_STEPS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
# An error of 5% in an image moves a variance by about 0.25%.
_TOLERANCE = 0.05
_VECTORS, _GROUPS = 8, 4
_SIGNS = np.array([-1, 1], np.int8)
# In a lighter network, or one of dense layers, forward mode is as quick.
_FEWEST_MULTIPLICATIONS = 1e5


def forward_differences(
    products: Products, point: Point, x: Nest, vectors: Tensor, step: float
) -> list[Tensor]:
    """Inside a trace, with the shapes of the product `jvp`."""
    one, network = one_difference(products, point, x, vectors, step), products.network
    # Mapping over the vectors themselves would copy them all.
    numbers, dtypes = tf.range(tf.shape(vectors)[0]), [network.dtype] * len(network.readings)
    return tf.map_fn(one, numbers, fn_output_signature=dtypes, parallel_iterations=1)


def one_difference(
    products: Products, point: Point, x: Nest, vectors: Tensor, step: float
) -> Callable[[Tensor], list[Tensor]]:
    """Returns the function from a vector's number to its J v, for each head as (B, T, K)."""
    network, base = products.network, products.forward(point.values, x).outputs
    scale = step * point.scale

    def one(number: Tensor) -> list[Tensor]:
        moved = products.forward(move(network, point.values, vectors[number] * scale), x)
        return [(after - before) / step for after, before in zip(moved.outputs, base, strict=True)]

    return one


def is_faster(products: Products, flow: Flow) -> bool:
    """Never under XLA or on a GPU, whose rounding differs from that of the check."""
    return is_heavy(flow) and not products.jit_compile and not has_gpu()


def is_heavy(flow: Flow) -> bool:
    """Whether forward mode takes much longer for each vector than a forward pass does."""
    return flow.multiplications - flow.factored >= _FEWEST_MULTIPLICATIONS


def best_step(products: Products, point: Point, probe: Nest, samples: Tensor) -> float:
    """The step that agrees best with reverse mode on the probe; 0 if none is close enough."""
    network, rng = products.network, np.random.default_rng(0)
    count = len(tf.nest.flatten(probe)[0])  # A large network's probe has few examples.
    order = np.linspace(0, count - 1, 4 * min(math.ceil(count / 4), _GROUPS)).astype(int)
    x = tf.nest.map_structure(lambda leaf: leaf[order], probe)
    base, vectors = products.forward(point.values, x), np.asarray(samples)[:_VECTORS]
    pairs = zip(base.outputs, base.masks, strict=True)
    cotangents = [mask.numpy() * rng.choice(_SIGNS, f.shape) for f, mask in pairs]

    def exact(example: int) -> Array:
        group = slice(example // 4 * 4, example // 4 * 4 + 4)  # The shape that has been traced.
        only = (np.arange(4) == example % 4)[:, None, None]
        inputs = tf.nest.map_structure(lambda leaf: leaf[group], x)
        row = products.reverse(point, inputs, [only * u[group] for u in cotangents])
        return np.asarray(vectors @ np.asarray(network.flatten(row)))

    def difference(vector: Array, step: float) -> Array:
        moved = products.forward(move(network, point.values, step * vector * point.scale), x)
        parts = zip(moved.outputs, base.outputs, cotangents, strict=True)
        return np.sum([np.sum((a - b) * u, (1, 2)) for a, b, u in parts], 0) / step

    wanted = np.stack([exact(example) for example in range(len(order))], 1)
    best, least = 0.0, np.inf
    for step in _STEPS:
        found = np.stack([difference(vector, step) for vector in vectors])
        error = float(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1))
        if error < least:
            best, least = step, error
        elif error > 2 * least:  # Rounding has taken over.
            break
    return best if least <= _TOLERANCE else 0.0
