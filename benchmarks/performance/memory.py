"""The memory that `fit` and a prediction take at a small `memory_budget`.

Each model and method has a process of its own, which may not take more than 8 GiB. Linux only.
"""

import argparse
import itertools
import json
import resource
import warnings

import keras
import numpy as np
from keras import layers

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.timing import in_new_process, memory_growth

BUDGET = 2**28
METHODS = ("exact", "kronecker", "rto", "low_rank", "diagonal")


def long_lstm(rng):
    model = keras.Sequential([keras.Input((400, 1)), layers.LSTM(32), layers.Dense(3)])
    return model, rng.normal(size=(32, 400, 1)), rng.integers(3, size=32), 8


def attention(rng):
    inputs = keras.Input((512, 8))
    pooled = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 4)(inputs, inputs))
    model = keras.Model(inputs, layers.Dense(3)(pooled))
    return model, rng.normal(size=(64, 512, 8)), rng.integers(3, size=64), 8


MODELS = {each.__name__: each for each in (long_lstm, attention)}


def growth(name, method):
    resource.setrlimit(resource.RLIMIT_DATA, (2**33, 2**33))
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)  # The solver is stopped early.
    keras.utils.set_random_seed(0)
    model, x, y, samples = MODELS[name](np.random.default_rng(0))
    model.compile(loss=images.CROSS_ENTROPY)
    options = {"num_samples": samples, "max_iterations": 2, "rank": 64, "memory_budget": BUDGET}
    bayes, refused = ctk.ConnectivityLaplace(model, method=method, **options), []

    def run():
        try:
            bayes.fit(x, y, verbose=0)
            refused.append("prediction")
            bayes.predict(x[:4], verbose=0)
            refused.clear()
        except MemoryError:
            refused.append("fit")

    return {"gib": round(memory_growth(run) / 2**30, 2), "refused": (refused or [None])[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args, path = parser.parse_args(), images.RESULTS / "memory.json"
    for name, method in itertools.product(args.models, args.methods):
        row = {f"{name}, {method}": in_new_process(growth, name, method)}
        print(row, flush=True)
        earlier = json.loads(path.read_text())["rows"] if path.exists() else {}
        images.record("memory", {"budget_gib": BUDGET / 2**30, "rows": earlier | row}, show=False)
