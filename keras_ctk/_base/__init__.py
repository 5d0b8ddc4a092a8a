"""What every layer shares: type names, argument checks, seeds and the warning class."""

import keras

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"keras-ctk needs Keras's TensorFlow backend, and Keras uses {keras.backend.backend()!r}: "
        "set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
    )
