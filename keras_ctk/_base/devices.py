"""What the work runs on."""

import tensorflow as tf


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))
