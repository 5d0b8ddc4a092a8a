"""A gradient pass and the paper's two algorithms, in plain TensorFlow. Models end at the logits."""

import time

import keras
import numpy as np
import tensorflow as tf

from benchmarks.shared import images
from benchmarks.shared.timing import seconds


def gradient_pass(model, x, y):
    """One gradient of the loss over the data, at the fastest of several settings."""

    def over(count, size, xla):
        @tf.function(jit_compile=xla)
        def gradient(x, y):
            with tf.GradientTape() as tape:
                loss = images.CROSS_ENTROPY(y, model(x))
            return tape.gradient(loss, model.trainable_weights)

        def run():
            for start in range(0, count, size):
                found = gradient(x[start : start + size], y[start : start + size])
            return found[0].numpy()

        return run

    def cost(setting):
        run = over(min(len(x), 2048), *setting)
        return min(seconds(run) for _ in range(3))

    return over(len(x), *min(((n, xla) for n in (64, 256, 1024) for xla in (0, 1)), key=cost))


class Algorithm2:
    """Hutchinson's estimate of CS with one probe for each batch, to a 1% standard error."""

    def __init__(self, model, x, size, xla):
        self.x, self.size, self._rng = x, size, np.random.default_rng(0)

        @tf.function(jit_compile=xla)
        def probe(x, signs):
            with tf.GradientTape() as tape:
                total = tf.reduce_sum(model(x) * signs)
            weights = model.trainable_weights
            pairs = zip(tape.gradient(total, weights), weights, strict=True)
            return sum(tf.reduce_sum(tf.square(g * w)) for g, w in pairs) / size

        self._probe = probe

    def probes(self, count):
        rows = self._rng.integers(len(self.x), size=(count, self.size))
        signs = self._rng.choice(np.float32([-1, 1]), (count, self.size, 10))
        return [float(self._probe(self.x[each], z)) for each, z in zip(rows, signs, strict=True)]

    def __call__(self):
        values = self.probes(32)
        while np.std(values, ddof=1) / len(values) ** 0.5 > 0.01 * np.mean(values):
            values += self.probes(32)
        return np.mean(values)

    def likely_seconds(self):
        """From a pilot run, to choose between settings."""
        self.probes(1)
        count, start = 16 + 2048 // self.size, time.perf_counter()
        values = self.probes(count)
        return (time.perf_counter() - start) / count * np.var(values) / np.mean(values) ** 2 * 1e4


def fastest_algorithm_2(model, x, sizes):
    modes = [Algorithm2(model, x, sizes[0], xla) for xla in (False, True)]
    xla = np.argmin([min(seconds(lambda m=m: m.probes(4)) for _ in range(3)) for m in modes])
    return min((Algorithm2(model, x, n, bool(xla)) for n in sizes), key=Algorithm2.likely_seconds)


class Algorithm1:
    """RTO by Adam on mini-batches, at α = 1, with the prior term over N as in the derivation."""

    BATCH = 500

    def __init__(self, model, x, samples):
        self.model, self.x, self._rng = model, x, np.random.default_rng(0)
        self._weights = [tf.convert_to_tensor(w) for w in model.trainable_weights]
        self.prior = [self._normal(samples, *w.shape) for w in self._weights]
        self._labels = self._normal(len(x), samples, 10)

    def _normal(self, *shape):
        return self._rng.standard_normal(shape, np.float32)

    def _logits(self, weights, x):
        return self.model.stateless_call(weights, [], x)[0]

    def outputs(self, vectors, x):
        """J c for each sample, as (S, B, K)."""

        def one(vector):
            steps = [c * w for c, w in zip(vector, self._weights, strict=True)]
            with tf.autodiff.ForwardAccumulator(self._weights, steps) as forward:
                logits = self._logits(self._weights, x)
            return forward.jvp(logits)

        return tf.vectorized_map(one, vectors)

    def data_gradient(self, vectors, x, noise):
        """JᵀB(BᵀJc − z), where B is the root of the softmax's curvature."""
        p, moved = tf.nn.softmax(self._logits(self._weights, x)), self.outputs(vectors, x)
        half = tf.sqrt(p) * (moved - tf.reduce_sum(p * moved, -1, keepdims=True))
        scaled = tf.sqrt(p) * (half - tf.transpose(noise, [1, 0, 2]))

        def one(cotangent):
            with tf.GradientTape() as tape:
                tape.watch(self._weights)
                total = tf.reduce_sum(self._logits(self._weights, x) * cotangent)
            pairs = zip(tape.gradient(total, self._weights), self._weights, strict=True)
            return [g * w for g, w in pairs]

        return tf.vectorized_map(one, scaled - p * tf.reduce_sum(scaled, -1, keepdims=True))

    def right_hand_side(self):
        """Of the linear systems that it converges to, as (S, P)."""
        parts = self.data_gradient([0 * each for each in self.prior], self.x, self._labels)
        return tf.concat(
            [tf.reshape(z - g, [len(z), -1]) for z, g in zip(self.prior, parts, strict=True)], 1
        )

    def passes(self, rate, count):
        """Yield the samples after each of `count` passes, under a cosine schedule."""
        steps = len(self.x) // self.BATCH
        vectors = [keras.Variable(each) for each in self.prior]
        adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps * count))
        adam.build(vectors)

        @tf.function(jit_compile=True)
        def step(x, noise, prior):
            now = [tf.convert_to_tensor(each) for each in vectors]
            parts = zip(self.data_gradient(now, x, noise), now, prior, strict=True)
            adam.apply([steps * g + c - z for g, c, z in parts])

        prior = list(map(tf.constant, self.prior))
        for _ in range(count):
            for rows in self._rng.permutation(len(self.x)).reshape(steps, -1):
                step(self.x[rows], self._labels[rows], prior)
            yield [each.numpy() for each in vectors]
