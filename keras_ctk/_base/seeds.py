"""Independent random streams from one seed, with no global state."""

import zlib

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """The stream that `seed` gives to one purpose."""
    return np.random.default_rng([seed, *(zlib.crc32(str(word).encode()) for word in purpose)])


def key(rng: np.random.Generator) -> Array:
    """A seed for TensorFlow's stateless random operations."""
    return rng.integers(2**31, size=2, dtype=np.int32)


def normal_like(shapes: list[Tensor], seed: Tensor, dtype: tf.DType) -> list[Tensor]:
    """Independent standard normal tensors, one for each shape."""
    return [tf.cast(tf.math.ndtri(each), dtype) for each in _uniform(shapes, seed)]


@tf.function(
    input_signature=[tf.TensorSpec([], tf.int64), tf.TensorSpec([2], tf.int64)], autograph=False
)
def normal_vector(size: Tensor, seed: Tensor) -> Tensor:
    """As `normal_like`, in float32 and as one graph, for many draws outside a step."""
    return normal_like([[size]], seed, tf.float32)[0]


def signs_like(shapes: list[Tensor], seed: Tensor, dtype: tf.DType) -> list[Tensor]:
    """Independent Rademacher tensors, one for each shape."""
    return [tf.cast(each < 0.5, dtype) * 2 - 1 for each in _uniform(shapes, seed)]


def _uniform(shapes: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Inside (0, 1), and the same with XLA as without, which `tf.random`'s draws are not."""
    key = tf.cast(seed, tf.int64)
    key = tf.cast(key[:1] * 2**31 + key[1:], tf.uint64)
    draws = []
    for n, shape in enumerate(shapes):
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[tf.reduce_prod(shape)],
            key=key,
            counter=tf.constant([0, n], tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.int32,
        )
        top = tf.cast(tf.bitwise.right_shift(bits, 9), tf.float32)
        draws.append(tf.reshape((top + 0.5) * 2.0**-23 + 0.5, shape))
    return draws
