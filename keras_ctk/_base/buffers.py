"""Large NumPy arrays that become tensors without the copy that would double the peak memory."""

import math

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor

_ALIGNMENT = 64


def empty_aligned(shape: tuple[int, ...], dtype: str) -> Array:
    """Returns an empty array that starts at an address which TensorFlow accepts."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def as_tensor(aligned: Array) -> Tensor:
    """Returns a tensor on the default device. On a CPU it shares the array's memory."""
    return tf.identity(tf.experimental.dlpack.from_dlpack(aligned.__dlpack__()))
