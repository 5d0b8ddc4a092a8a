"""The ways to compute each product, best first.

Every route takes `(network, point, x, operand)`. J is the derivative of the outputs in the chosen
weights, times diag(`point.scale`). Operands and results over outputs have one tensor for each head.

| Product | Operand | Result |
| --- | --- | --- |
| `jvp` | (S, P) | (S, B, T, K): J v |
| `vjp` | (S, B, T, K) | (S, P): Jᵀu, summed over the batch |
| `rows` | (B, T, K) | (B, P): Jᵢᵀuᵢ for each example |
| `norms` | (B, T, K) | (B, variables): ‖Jᵢᵀuᵢ‖², variable by variable |
| `squares` | (B, T, K) | (P,): (Jᵢᵀuᵢ)², summed over the batch |
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_ctk._base.devices import crashes_on_broadcasts
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network.network import Forward, Network
from keras_ctk._network.pooling import linear_pooling


class Point(NamedTuple):
    """Where the network is linearised, and in which coordinates."""

    values: list[Tensor]
    """Of all the model's variables."""
    scale: Tensor
    """(P,): θ for connectivity, ones for weights. Nothing else tells the two apart."""


Route = Callable[[Network, Point, Nest, Nest], Nest]
_Map = Callable[[Callable[[Nest], Nest], Nest, Nest], Nest]


def pull_back(network: Network, point: Point, x: Nest, cotangents: list[Tensor]) -> list[Tensor]:
    """Jᵀu by one reverse pass, as a tensor for each variable. The others are checked against it."""
    gradients = _gradients(network, point, x, cotangents)
    return list(map(tf.multiply, gradients, network.split(point.scale)))


def gradients_of(
    network: Network, point: Point, x: Nest, cotangents: Callable[[Forward], list[Tensor]]
) -> list[Tensor]:
    """In the weights themselves, for cotangents that are made from the same forward pass."""
    weights = [tf.identity(value) for value in network.chosen(point.values)]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        forward = network(network.replace(point.values, weights), x)
        with tape.stop_recording():
            given = cotangents(forward)
        total = sum(tf.reduce_sum(f * u) for f, u in zip(forward.outputs, given, strict=True))
    return _dense(tape.gradient(total, weights), weights)


def _gradients(network: Network, point: Point, x: Nest, cotangents: list[Tensor]) -> list[Tensor]:
    return gradients_of(network, point, x, lambda _: cotangents)


def _flat_pull_back(network: Network, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
    return network.flatten(pull_back(network, point, x, cotangents))


def _dense(derivatives: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [
        tf.zeros_like(tensor) if derivative is None else tf.convert_to_tensor(derivative)
        for derivative, tensor in zip(derivatives, like, strict=True)
    ]


@linear_pooling()
def _accumulate(network: Network, point: Point, x: Nest, vector: Tensor) -> list[Tensor]:
    weights = [tf.identity(value) for value in network.chosen(point.values)]
    with tf.autodiff.ForwardAccumulator(weights, network.split(vector * point.scale)) as forward:
        outputs = network(network.replace(point.values, weights), x).outputs
    return _dense(forward.jvp(outputs), outputs)


@linear_pooling()
def _two_tapes(network: Network, point: Point, x: Nest, vector: Tensor) -> list[Tensor]:
    """J v as the gradient in u of ⟨Jᵀu, v⟩."""
    cotangents = [tf.zeros_like(output) for output in network(point.values, x).outputs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(cotangents)
        total = tf.reduce_sum(_flat_pull_back(network, point, x, cotangents) * vector)
    return _dense(tape.gradient(total, cotangents), cotangents)


@contextlib.contextmanager
def quiet_logs() -> Iterator[None]:
    """Hold back what TensorFlow logs in this thread about routes that fail or need a loop."""
    thread = threading.get_ident()

    def is_from_elsewhere(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    tf.get_logger().addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_from_elsewhere)


@quiet_logs()
def _vectorised(function: Callable[[Nest], Nest], elements: Nest, _: Nest) -> Nest:
    return tf.vectorized_map(function, elements, warn=False)


def _looped(function: Callable[[Nest], Nest], elements: Nest, dtypes: Nest) -> Nest:
    return tf.map_fn(function, elements, fn_output_signature=dtypes, parallel_iterations=2)


def _jvp(
    one: Route, over: _Map, network: Network, point: Point, x: Nest, vectors: Tensor
) -> list[Tensor]:
    dtypes = [network.dtype] * len(network.structure.heads)
    return over(lambda vector: one(network, point, x, vector), vectors, dtypes)


def _looped_vjp(network: Network, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
    return _looped(partial(_flat_pull_back, network, point, x), cotangents, network.dtype)


@linear_pooling("tiles")
def _vectorised_vjp(network: Network, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
    return _vectorised(partial(_rewritten, _by_broadcasting, network, point, x), cotangents, None)


def _by_broadcasting(gradient: Tensor) -> Tensor:
    """A dense kernel's gradient aᵀg, as a batched product that the vectors share a in.

    Vectorising the plain product gives one very wide matrix, which a CPU takes twice as long for.
    """
    if not _is_kernel_gradient(gradient) or crashes_on_broadcasts():
        return gradient
    a, g = gradient.op.inputs
    return tf.matmul(tf.transpose(a)[None], g[None])[0]


def _is_kernel_gradient(gradient: Tensor) -> bool:
    op = gradient.op
    return op.type == "MatMul" and op.get_attr("transpose_a") and not op.get_attr("transpose_b")


def _per_example(
    route: Route, over: _Map, network: Network, point: Point, x: Nest, cotangents: list[Tensor]
) -> Tensor:
    def one(example: Nest) -> Tensor:
        return route(network, point, *tf.nest.map_structure(lambda leaf: leaf[None], example))

    return over(one, (x, cotangents), network.dtype)


def _rewritten(
    rewrite: Callable[[Tensor], Tensor],
    network: Network,
    point: Point,
    x: Nest,
    cotangents: list[Tensor],
) -> Tensor:
    """Returns Jᵀu, with each variable's gradient rewritten in a form that vectorises well."""
    gradients = map(rewrite, _gradients(network, point, x, cotangents))
    return network.flatten(list(map(tf.multiply, gradients, network.split(point.scale))))


def _squared_norms(network: Network, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
    gradients = map(_by_patches, _gradients(network, point, x, cotangents))
    norms = map(_squared_norm, gradients, network.split(point.scale))
    return tf.stack([tf.cast(norm, network.dtype) for norm in norms])


def _squared_norm(gradient: Tensor, scale: Tensor) -> Tensor:
    """‖gradient ⊙ scale‖²."""
    if factors := _factors(gradient):
        a, g = factors
        return tf.reduce_sum(tf.square(a) @ tf.square(scale) * tf.square(g))
    return tf.reduce_sum(tf.square(gradient * scale))


def _factors(gradient: Tensor) -> list[Tensor]:
    """For one example a dense kernel's gradient is aᵀg, for two rows, and need not be formed."""
    inputs = list(gradient.op.inputs)
    return inputs if _is_kernel_gradient(gradient) and inputs[0].shape[0] == 1 else []


def _by_patches(gradient: Tensor) -> Tensor:
    """One example's gradient of a convolution's kernel, as a matrix product.

    TensorFlow vectorises its own operation, and `extract_patches`, by a loop over the examples.
    """
    op = gradient.op
    if op.type != "Conv2DBackpropFilter" or not gradient.shape.is_fully_defined():
        return gradient
    image, _, back = op.inputs
    height, width, channels, filters = gradient.shape
    strides, rates, padding, layout = map(
        op.get_attr, ("strides", "dilations", "padding", "data_format")
    )
    if layout != b"NHWC" or padding == b"EXPLICIT" or image.shape[-1] != channels:
        return gradient
    # One example can be several images, as it is in a dilated convolution.
    count, rows, columns, _ = keras.ops.shape(image)
    given = (rows, columns), keras.ops.shape(back)[1:3], (height, width), strides[1:3], rates[1:3]
    row, column = map(_positions, *given)
    row, column = row[:, None, :, None], column[:, None, :]
    inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
    pixels = tf.pad(tf.reshape(image, [count, rows * columns, channels]), [[0, 0], [1, 0], [0, 0]])
    patches = tf.gather(pixels, tf.where(inside, 1 + row * columns + column, 0), axis=1)
    patches = tf.reshape(patches, [-1, height * width * channels])
    product = tf.matmul(patches, tf.reshape(back, [-1, filters]), transpose_a=True)
    return tf.reshape(product, gradient.shape)


def _positions(length: Any, outputs: Any, size: int, stride: int, rate: int) -> Tensor:
    """Where each output's window lies on one axis of an image, as (outputs, size)."""
    padding = tf.maximum((outputs - 1) * stride + (size - 1) * rate + 1 - length, 0)
    return stride * tf.range(outputs)[:, None] + rate * tf.range(size) - padding // 2


def _factored_squares(network: Network, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
    def one(example: Nest) -> list[list[Tensor]]:
        alone = tf.nest.map_structure(lambda leaf: leaf[None], example)
        return [
            _factors(each) or [_by_patches(each)] for each in _gradients(network, point, *alone)
        ]

    sums = []
    for parts in _vectorised(one, (x, cotangents), None):
        squares = list(map(tf.square, parts))
        if len(parts) == 1:
            sums.append(tf.reduce_sum(squares[0], 0))
        else:
            sums.append(tf.matmul(squares[0][:, 0], squares[1][:, 0], transpose_a=True))
    return network.flatten(sums) * tf.square(point.scale)


def _looped_squares(network: Network, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
    rows = _per_example(_flat_pull_back, _looped, network, point, x, cotangents)
    return tf.reduce_sum(tf.square(rows), 0)


_MAPS: dict[str, _Map] = {"vectorised": _vectorised, "loop": _looped}
ROUTES: dict[str, dict[str, Route]] = {
    "jvp": {
        f"{name}, {how}": partial(_jvp, one, over)
        for name, one in (("forward mode", _accumulate), ("two tapes", _two_tapes))
        for how, over in _MAPS.items()
    },
    "vjp": {"vectorised": _vectorised_vjp, "loop": _looped_vjp},
    "rows": {
        "vectorised": partial(_per_example, partial(_rewritten, _by_patches), _vectorised),
        "loop": partial(_per_example, _flat_pull_back, _looped),
    },
    "norms": {how: partial(_per_example, _squared_norms, over) for how, over in _MAPS.items()},
    "squares": {"vectorised": _factored_squares, "loop": _looped_squares},
}
FREE_AXES = {"jvp": 1, "vjp": 2, "rows": 1, "norms": 1, "squares": 1}
"""How many of the operand's first axes may have any length."""
