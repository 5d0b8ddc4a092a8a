"""Max-pooling whose derivatives are exact.

XLA's second derivative of max-pooling, which every Jacobian-vector product uses, finds the maximum
of a window in bfloat16, and so often follows the wrong element. TensorFlow's first derivative of 3D
pooling on a CPU can count every element that ties for the maximum. Here the position of each
maximum is found once, without any derivative, and the pooling is a `gather` at those positions.
Windows that tile an image are averaged under a mask instead, which is faster for many vectors.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import keras
import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._network import internals


@contextlib.contextmanager
def linear_pooling(which: Literal["all", "3d", "tiles"] = "all") -> Iterator[None]:
    """Replace the operations behind Keras's and TensorFlow's max-pooling, in this thread.

    `which` limits that to 3D pooling, or to windows that tile an image.
    """
    with internals.MODEL_LOCK, contextlib.ExitStack() as stack:
        for owner, name in internals.MAX_POOLS:
            if which == "all" or (which == "3d") == ("3d" in name.lower()):
                pool = functools.partial(_max_pool, getattr(owner, name), which == "tiles")
                stack.enter_context(internals.replaced(owner, name, pool))
        yield


def _max_pool(
    original: Callable[..., Tensor],
    only_tiles: bool,
    input: Tensor,
    ksize: Any,
    strides: Any,
    padding: str,
    **options: Any,
) -> Tensor:
    x = tf.convert_to_tensor(input)
    given = {"ksize": ksize, "strides": strides, "padding": padding, **options}
    sizes, steps = (tf.get_static_value(each) for each in (ksize, strides))
    if sizes is None or steps is None or not x.dtype.is_floating:
        return original(input=x, **given)
    if _are_tiles(list(sizes), list(steps), padding):
        unnamed = given | {"name": None}
        return _masked_mean(x, list(map(int, sizes)), lambda y: original(input=y, **unnamed))
    if only_tiles:
        return original(input=x, **given)
    # It checks the arguments and gives the shape. Nothing reads its result, so no graph runs it.
    result_shape = original(input=tf.stop_gradient(x), **given).shape
    shape = list(keras.ops.shape(x))
    # From the last axis on, so that a tie goes to the first element in row-major order.
    for axis in reversed(range(len(shape))):
        size, step, length = int(sizes[axis]), int(steps[axis]), shape[axis]
        if size == step == 1:
            continue
        if padding == "SAME":
            count = (length + step - 1) // step
            before = tf.maximum((count - 1) * step + size - length, 0) // 2
        else:
            before, after = (options.get("explicit_paddings") or [0] * 10)[2 * axis :][:2]
            count = (length + before + after - size) // step + 1
        # In place of padding a window repeats the element at the edge, which keeps its maximum.
        windows = step * tf.range(count)[:, None] + tf.range(size) - before
        x = _maxima(x, shape, axis, tf.clip_by_value(windows, 0, length - 1))
        shape[axis] = count
    x = tf.reshape(x, shape)
    x.set_shape(result_shape)
    return x


def _are_tiles(sizes: list[int], steps: list[int], padding: str) -> bool:
    """Whether small windows tile an image, and dividing by their area involves no rounding."""
    is_image = len(sizes) == 4 and sizes[0] == sizes[3] == 1
    return is_image and sizes == steps and padding == "VALID" and math.prod(sizes) in (2, 4, 8, 16)


def _masked_mean(x: Tensor, sizes: list[int], pool: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns the first maximum of each tile, as the tile's mean with zeros in all other places."""
    (_, height, width, _), area, values = sizes, math.prod(sizes), tf.stop_gradient(x)
    rows, columns = map(tf.range, keras.ops.shape(x)[1:3])

    def is_maximum(image: Tensor) -> Tensor:
        maxima = pool(image)
        for axis, places in ((2, columns // width), (1, rows // height)):
            last = keras.ops.shape(maxima)[axis] - 1  # No tile covers what is left at the edge.
            maxima = tf.gather(maxima, tf.minimum(places, last), axis=axis)
        return image >= maxima

    ranks = tf.cast(area - (rows % height * width)[:, None] - columns % width, x.dtype)[..., None]
    chosen = is_maximum(tf.cast(is_maximum(values), x.dtype) * ranks)
    return area * tf.nn.avg_pool2d(
        tf.where(chosen, x, tf.zeros([], x.dtype)), sizes, sizes, "VALID"
    )


def _maxima(x: Tensor, shape: list[Any], axis: int, windows: Tensor) -> Tensor:
    """The first maximum of each window, flattened. A row of `windows` has positions on `axis`."""
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    values = tf.gather(tf.reshape(tf.stop_gradient(x), [outer, length, inner]), windows, axis=1)
    smaller = values < tf.reduce_max(values, 2, keepdims=True)
    first = tf.reduce_min(tf.where(smaller, length, windows[..., None]), 2)
    places = (tf.range(outer)[:, None, None] * length + first) * inner + tf.range(inner)
    # Along axis 0 the derivative would be sparse, which forward mode does not take.
    return tf.gather(tf.reshape(x, [1, -1]), tf.reshape(places, [-1]), axis=1)
