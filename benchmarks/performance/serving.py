"""A posterior's file size and exported latency, relative to the plain network.

The SavedModels take turns, and each figure is the median over rounds of the ratio within a round.
"""

import functools
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.networks import perceptron, resnet

EXAMPLES, ROUNDS = 256, 7
ALL = ("exact", "kronecker", "rto", "low_rank", "diagonal")
# The data, the network, and the methods for the last layer and for all weights.
CASES = {
    "MLP": ("fashion_mnist", perceptron, ALL, ALL[1:]),
    "ResNet": ("cifar10", functools.partial(resnet, blocks=3, stem_stride=1), ALL, ()),
}


def stored(model, folder):
    model.save(folder / "model.keras")
    model.export(folder / "export", verbose=False)
    return (folder / "model.keras").stat().st_size, tf.saved_model.load(folder / "export")


def seconds(serve, x):
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < 0.1:
        tf.nest.map_structure(np.asarray, serve(x))
        calls += 1
    return (time.perf_counter() - start) / calls


def measure(x, y, network, last_layer, all_weights):
    keras.utils.set_random_seed(0)
    body = network(x.shape[1:], 10)
    model = keras.Model(body.input, keras.layers.Softmax()(body.output))
    models = {"plain": model}
    for subset, methods in (("last_layer", last_layer), (None, all_weights)):
        for method in methods:
            bayes = ctk.ConnectivityLaplace(model, method=method, subset=subset, jit_compile=False)
            bayes.fit(x, y, verbose=0)
            models[f"{method}, {subset or 'all weights'}"] = bayes
    with tempfile.TemporaryDirectory() as folder:
        found = {name: stored(each, Path(folder)) for name, each in models.items()}
    figures = {
        name: {"size": round(size / found["plain"][0], 1)} for name, (size, _) in found.items()
    }
    for batch in (1, 256):
        inputs = tf.constant(x[:batch])
        times = [
            [seconds(each.serve, inputs) for _, each in found.values()] for _ in range(ROUNDS + 1)
        ]
        times = np.array(times[1:])
        for name, ratios in zip(found, (times / times[:, :1]).T, strict=True):
            figures[name][f"latency {batch}"] = np.quantile(ratios, [0.5, 0, 1]).round(2).tolist()
        figures["plain"][f"milliseconds {batch}"] = round(1000 * np.median(times[:, 0]), 2)
    figures["plain"] |= {"bytes": found["plain"][0], "weights": model.count_params()}
    return figures


def main():
    args = images.parser(__doc__).parse_args()
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)  # The networks are not trained.
    figures = {}
    for name, (dataset, *case) in CASES.items():
        x, y = (part[:EXAMPLES].copy() for part in images.load(args.data, dataset, "test"))
        figures[name] = measure(x, y, *case)
    images.record("serving", figures)
