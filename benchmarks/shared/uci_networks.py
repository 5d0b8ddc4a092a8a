"""The splits of the UCI regression sets, and the one-hidden-layer networks trained on them.

Many networks are trained at once, as one XLA program, because one by one it takes hours.
"""

import functools
import math
from types import SimpleNamespace

import keras
import numpy as np
import tensorflow as tf

SETS = ("boston", "concrete", "energy", "kin8nm", "naval", "power", "protein", "wine", "yacht")
DECAYS = (1e-6, 1e-4, 1e-3, 1e-2)
STEPS, BATCH, LEARNING_RATE = 40_000, 64, 0.01


def forward(weights, x, keep=1.0):
    w1, b1, w2, b2 = weights
    return (tf.nn.relu(x @ w1 + b1) * keep) @ w2 + b2


def dropout_mask(shape, rate, seed):
    return tf.cast(tf.random.stateless_uniform(shape, seed) >= rate, "float32") / (1 - rate)


@tf.function(jit_compile=True)
def _adam(weights, x, y, decay, rate, drops):
    """Adam on squared error plus L2, with a cosine schedule. The first axis is the network."""
    first, second = ([tf.zeros_like(w) for w in weights] for _ in range(2))
    for step in tf.range(STEPS):
        rows = tf.random.stateless_uniform([BATCH], [step, 0], 0, x.shape[1], "int32")
        keep = dropout_mask([BATCH, weights[0].shape[-1]], rate, [step, 1]) if drops else 1.0
        with tf.GradientTape() as tape:
            tape.watch(weights)
            errors = forward(weights, tf.gather(x, rows, axis=1), keep) - tf.gather(y, rows, axis=1)
            penalty = sum(tf.reduce_sum(decay * w**2) for w in weights[::2])
            loss = tf.reduce_sum(errors**2) / BATCH + penalty
        gradients, t = tape.gradient(loss, weights), tf.cast(step + 1, "float32")
        first = [0.9 * m + 0.1 * g for m, g in zip(first, gradients, strict=True)]
        second = [0.999 * v + 0.001 * g**2 for v, g in zip(second, gradients, strict=True)]
        size = LEARNING_RATE * (1 + tf.cos(math.pi * t / STEPS)) / 2
        size *= tf.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        moments = zip(weights, first, second, strict=True)
        weights = [w - size * m / (tf.sqrt(v) + 1e-7) for w, m, v in moments]
    return weights


def train(jobs, units, seed):
    """Each job is (x, y, L2 strength, dropout rate). Returns each network's four arrays."""
    x, y, decay, rate = (np.array(part, "float32") for part in zip(*jobs, strict=True))
    rng, count = np.random.default_rng(seed), len(jobs)
    weights = []
    for rows, columns in ((x.shape[-1], units), (units, 1)):
        glorot = rng.uniform(-1, 1, (count, rows, columns)) * math.sqrt(6 / (rows + columns))
        weights += [tf.constant(glorot, "float32"), tf.zeros((count, 1, columns))]
    trained = _adam(weights, x, y, decay[:, None, None], rate[:, None, None], bool(rate.any()))
    return list(zip(*(w.numpy() for w in trained), strict=True))


def splits(folder, name, kind):
    """Standardised with the statistics of each split's training rows."""
    with np.load(folder / f"{name}.npz") as arrays:
        x, y, tests = arrays["x"], arrays["y"][:, None], arrays["test_index"]
    if kind == "gap":
        tests = np.argsort(x, axis=0, kind="stable").T[:, len(x) // 3 : 2 * len(x) // 3]
    for n, test in enumerate(tests):
        rows = np.random.default_rng(n).permutation(np.setdiff1d(np.arange(len(x)), test))
        held, rows = np.split(rows, [len(rows) // 10])
        spread = x[rows].std(0)
        inputs = (x - x[rows].mean(0)) / np.where(spread > 1e-9, spread, 1)
        targets = (y - y[rows].mean()) / y[rows].std()
        parts = [(inputs[i].astype("f"), targets[i].astype("f")) for i in (rows, held, test)]
        yield SimpleNamespace(train=parts[0], held=parts[1], test=parts[2], unit=y[rows].std())


def grouped(items, size):
    return [items[i : i + size] for i in range(0, len(items), size)]


def with_networks(all_splits, units, path):
    """Yields each split with a model that has its best network's weights. `path` keeps them."""
    if not path.exists():
        jobs = [(*split.train, decay, 0) for split in all_splits for decay in DECAYS]
        np.savez(path, *map(np.stack, zip(*train(jobs, units, 0), strict=True)))
    networks = list(zip(*np.load(path).values(), strict=True))
    model = _model(all_splits[0].train[0].shape[1], units)
    for split, candidates in zip(all_splits, grouped(networks, len(DECAYS)), strict=True):
        x, y = split.held
        best = np.argmin([np.mean((forward(weights, x) - y) ** 2) for weights in candidates])
        split.decay, split.weights = DECAYS[best], candidates[best]
        model.set_weights(
            [w.reshape(v.shape) for w, v in zip(split.weights, model.weights, strict=True)]
        )
        yield split, model


@functools.cache
def _model(inputs, units):
    stack = keras.layers.Dense(units, "relu"), keras.layers.Dense(1)
    return keras.Sequential([keras.Input((inputs,)), *stack])
