"""`python -m keras_ctk.check`: whether the best device gives the CPU's results, and how fast."""

import importlib.metadata
import platform
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_ctk._base.devices import has_gpu
from keras_ctk._base.types import Array
from keras_ctk._sharpness.connectivity import connectivity_sharpness
from keras_ctk._wrappers.laplace import ConnectivityLaplace

_TOLERANCE = 0.02
_EXAMPLES = 512
_Job = Callable[[], Any]


def _jobs(xla: bool) -> dict[str, _Job]:
    """On a small classifier with a convolution and max-pooling, on the present device."""
    rng, layers = np.random.default_rng(0), keras.layers
    stack = [layers.Conv2D(4, 3, activation="tanh"), layers.MaxPooling2D(3, 2, "same")]
    stack += [layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((9, 9, 1)), *stack])
    model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.weights])
    x = rng.normal(size=(_EXAMPLES, 9, 9, 1)).astype("float32")
    y = rng.integers(3, size=_EXAMPLES)  # The curvature does not depend on the labels.
    auto: Any = "auto" if xla else False
    shared: dict[str, Any] = {"prior_scale": 0.2, "num_samples": 8}
    rto = ConnectivityLaplace(model, method="rto", rtol=1e-3, rank=64, jit_compile=xla, **shared)
    kronecker = ConnectivityLaplace(model, method="kronecker", jit_compile=auto, **shared)

    def fitted(bayes: ConnectivityLaplace) -> Array:
        bayes.fit(x, y, verbose=0)
        return np.asarray(bayes.function_distribution(x, verbose=0).stddev())

    return {
        "Sharpness": lambda: (
            connectivity_sharpness(model, x, estimator="exact", jit_compile=auto).value
        ),
        "RTO under XLA": lambda: fitted(rto),
        "Kronecker": lambda: fitted(kronecker),
        "Prediction": lambda: kronecker.predict(x, verbose=0),
    }


def _timed(job: _Job, device: str) -> tuple[Array, list[float]]:
    """The result, and the seconds of a first call, which traces and compiles, and of a second."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        with tf.device(device):
            result = np.asarray(job())
        times.append(time.perf_counter() - start)
    return result, times


def main() -> int:
    """Print the comparison. It returns 0 if everything agrees."""
    print(
        f"keras-ctk {importlib.metadata.version('keras-ctk')}, Python {platform.python_version()}, "
        f"TensorFlow {tf.__version__}, Keras {keras.__version__}, TFP {tfp.__version__}, "
        f"NumPy {np.__version__}"
    )
    for each in tf.config.list_physical_devices():
        print(each.name, *tf.config.experimental.get_device_details(each).values())
    best = "GPU:0" if has_gpu() else "CPU:0"
    print(f"{best} is compared with plain graphs on CPU:0. Times are of a first and a second call.")
    with tf.device("CPU:0"):
        references = _jobs(xla=False)
    with tf.device(best):
        jobs = _jobs(xla=True)
    print(f"{'':<15}{'difference':>11}{f'{best}, s':>16}{'reference, s':>16}")
    failed = []
    for name, job in jobs.items():
        try:
            (got, times), (want, plain) = _timed(job, best), _timed(references[name], "CPU:0")
        except Exception as error:  # Whatever it is, the other rows are still worth reporting.
            print(f"{name:<15}{type(error).__name__}: {' '.join(str(error).split())[:600]}")
            failed.append(name)
            continue
        difference = np.linalg.norm(got - want) / np.linalg.norm(want)
        print(f"{name:<15}{difference:>11.1e}", *(f"{t:7.2f}" for t in (*times, *plain)))
        failed += [] if difference <= _TOLERANCE else [name]
    print(f"Failed: {', '.join(failed)}." if failed else f"All agree to {_TOLERANCE:.0%}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
