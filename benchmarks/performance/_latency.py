"""The size and latency of exported models in three runtimes, relative to the plain network's.

The models take turns, and a ratio is the median over rounds of the ratio within a round.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_ctk._saving.formats.converting import convert
from keras_ctk._saving.formats.runtimes import FORMATS

ROUNDS, SECONDS, THREADS = 7, 0.1, 2


def export_network(model, path, format, x):
    """Keras's own LiteRT export of a recurrent layer needs TensorFlow's operations, so the network
    takes the same conversion as a posterior."""
    if format == "tf_saved_model":
        model.export(path, verbose=False)
    else:
        specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype, "x")]
        path.write_bytes(convert(lambda x: {"y": model(x)}, specs, x[:2], FORMATS[format]))


def saved_model(path, x):
    module, given = tf.saved_model.load(path), tf.constant(x)
    return lambda: tf.nest.map_structure(np.asarray, module.serve(given))


def litert(path, x):
    interpreter = Interpreter(str(path), num_threads=THREADS if len(x) > 1 else 1)
    [given], outputs = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(given["index"], x.shape)
    interpreter.allocate_tensors()

    def run():
        interpreter.set_tensor(given["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in outputs]

    return run


def onnx(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Idle threads of one session would otherwise slow the next one down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {session.get_inputs()[0].name: x})


RUNTIMES = {"tf_saved_model": saved_model, "litert": litert, "onnx": onnx}


def seconds(run):
    run()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


def size_of(path):
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def measure(network, served, x, formats=tuple(RUNTIMES), **options):
    """`served` maps names to models that have `export`. Each is compared with the `network`."""
    figures = {name: {} for name in ("network", *served)}
    for format in formats:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder) / str(n) for n in range(len(figures))]
            export_network(network, paths[0], format, x)
            for path, model in zip(paths[1:], served.values(), strict=True):
                model.export(path, format, verbose=False, **options)
            for batch in (256, 1) if format == "litert" else (256,):
                runs = [RUNTIMES[format](path, x[:batch]) for path in paths]
                times = np.array([list(map(seconds, runs)) for _ in range(ROUNDS)])
                for name, own, path in zip(figures, times.T, paths, strict=True):
                    figures[name][f"{format}, batch {batch}"] = {
                        "microseconds": round(1e6 * np.median(own), 1),
                        "ratio": np.quantile(own / times[:, 0], [0.5, 0, 1]).round(2).tolist(),
                        "bytes": size_of(path),
                    }
    return figures
