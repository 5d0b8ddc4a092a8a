"""What the work runs on."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import tensorflow as tf

from keras_ctk._base.types import JitCompile
from keras_ctk._base.warnings import warn

_NO_XLA = (
    "TensorFlow lists a GPU, and XLA cannot use it: {} It needs CUDA's `libdevice` and `ptxas`, "
    'which `pip install "tensorflow[and-cuda]"` brings. '
)
_LOCK = threading.Lock()
_earlier: list[bool] = []
"""The TF32 setting that each call under way found. The first is the user's."""


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def crashes_on_broadcasts() -> bool:
    """Whether a vectorised product with batch axes may end the process.

    The oneDNN of TensorFlow 2.19 and 2.20 does so on AVX-512, for a transposed matrix that is
    broadcast along two axes. That of 2.22 does not.
    """
    old = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22)
    return old and not has_gpu() and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Turn off TF32, which on a GPU rounds a product's operands to 10 bits, and then restore it.

    That rounding fails the self-checks and stalls the solvers. TensorFlow has one switch for the
    whole process, so it is off until the last thread has left.
    """
    config = tf.config.experimental
    with _LOCK:
        _earlier.append(config.tensor_float_32_execution_enabled())
        config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _LOCK:
            config.enable_tensor_float_32_execution(_earlier.pop())


def usable(jit_compile: JitCompile) -> JitCompile:
    """The argument, or False if it is "auto" and XLA cannot use the GPU."""
    if not (jit_compile and has_gpu() and (failure := xla_failure())):
        return jit_compile
    if jit_compile is True:
        raise ValueError(_NO_XLA.format(failure) + 'Or use `jit_compile="auto"`.')
    _warn_once(_NO_XLA.format(failure) + "Plain graphs are used, which give the same results.")
    return False


@functools.cache
def xla_failure() -> str:
    """Why XLA cannot compile even a small function on the default device; empty if it can."""
    function = tf.function(lambda x: tf.math.log(tf.exp(x)), jit_compile=True, autograph=False)
    try:
        with tf.init_scope():
            function(tf.ones(2)).numpy()
    except tf.errors.OpError as error:
        return " ".join(error.message.split())[-300:] or type(error).__name__
    return ""


_warn_once = functools.cache(warn)
