"""Image resizing with derivatives that are right.

TensorFlow marks the gradient of bilinear resizing as having no gradient of its own, so every
Jacobian-vector product through it silently comes out as zero; it cannot be vectorised either.
Resizing is linear and acts on each axis alone, so it is two matrix products, and the matrices are
what the same operation makes of an identity matrix.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._network import internals


@contextlib.contextmanager
def resizing_by_matrices() -> Iterator[None]:
    """Replace `tf.image.resize`, which all of Keras's resizing calls, in this thread."""

    def resize(
        images: Tensor,
        size: Any,
        method: str = "bilinear",
        preserve_aspect_ratio: bool = False,
        antialias: bool = False,
        name: str | None = None,
    ) -> Tensor:
        if preserve_aspect_ratio or method == "nearest":
            return original(images, size, method, preserve_aspect_ratio, antialias, name)

        def matrix(axis: int, target: Any) -> Tensor:
            length = images.shape[axis] or tf.shape(images)[axis]
            static = isinstance(length, int) and isinstance(target, int)
            with tf.init_scope() if static else contextlib.nullcontext():
                # The identity's columns are channels, which resizing leaves alone.
                identity = tf.eye(length)[:, None, :]
                resized = original(identity, (target, 1), method, antialias=antialias)[:, 0]
            return tf.constant(resized.numpy()) if static else resized

        images = tf.cast(images, tf.float32)  # What `tf.image.resize` returns.
        images = tf.einsum("ih,...hwc->...iwc", matrix(-3, size[0]), images)
        return tf.einsum("jw,...iwc->...ijc", matrix(-2, size[1]), images)

    with internals.MODEL_LOCK:
        original = tf.image.resize
        with internals.replaced(tf.image, "resize", resize):
            yield
