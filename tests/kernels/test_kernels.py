"""Kernels, their spectra, and rescaling."""

import random

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._linalg.lanczos import block_lanczos


def dense_kernel(first, second):
    return np.einsum("akp,blp->akbl", first[:, 0], second[:, 0])


def test_kernels_match_the_oracle_in_any_blocks():
    p = problems.classifier()
    want = dense_kernel(p.train[1], p.test[1])
    got = ctk.connectivity_kernel(p.model, tf.data.Dataset.from_tensor_slices((p.x, p.y)), p.x_test)
    assert got.shape == (70, 3, 13, 3)
    assert oracle.relative_error(got, want) < 1e-5
    plain = oracle.linearise(p.reader, p.x[:4], connectivity=False)[0][1]
    for budget in (1e9, 1e4, 4e3):  # Blocks of all examples, of one, and of part of one.
        got = ctk.neural_tangent_kernel(p.model, p.x[:4], memory_budget=budget, jit_compile=False)
        assert oracle.relative_error(got, dense_kernel(plain, plain)) < 1e-5
    with pytest.raises(MemoryError, match="kernel_spectrum"):
        ctk.connectivity_kernel(p.model, p.x, memory_budget=1e5)


def test_the_spectrum_matches_the_oracle():
    model, x = (
        problems.mlp(3, layers.Dense(50, "relu"), layers.Dense(3)),
        problems.class_data(90)[0],
    )
    rows = oracle.linearise(model, x)[0][1].reshape(270, -1)
    want = np.linalg.eigvalsh(rows @ rows.T)[::-1]
    spectrum = ctk.kernel_spectrum(model, x, num_nodes=96)
    np.testing.assert_allclose(spectrum.eigenvalues, want[:8], rtol=1e-3)
    assert abs(spectrum.trace.value - want.sum()) < 3 * spectrum.trace.stderr + 1e-5 * want.sum()
    assert spectrum.size == 270
    points = want[0] * np.logspace(-3, 0, 7)
    gaps = np.log10(points)[:, None] - np.log10(want[want > 0])
    density = scipy.stats.norm.pdf(gaps, scale=0.3).sum(1) / 270
    assert oracle.relative_error(spectrum.density(points, 0.3), density) < 0.1
    with pytest.warns(ctk.ReliabilityWarning, match="stopped at 16 nodes"):
        ctk.kernel_spectrum(model, x, max_iterations=2)


@pytest.mark.parametrize("copies", [1, 5, 20])
@pytest.mark.parametrize("steps", [6, 20])
def test_lanczos_sums_are_within_their_error_whatever_the_multiplicity(copies, steps):
    values = np.repeat(1e3 / np.arange(1, 1 + 600 // copies) ** 2, copies).astype("float32")
    want, scores = np.log1p(values).sum(), []
    for seed in range(20):
        start = np.sqrt(values) * np.random.default_rng(seed).standard_normal((8, 600), "f")
        *_, (_, found) = zip(range(steps), block_lanczos(lambda v: v * values, start), strict=False)
        estimate = found.total(np.log1p)
        scores.append((estimate.value - want) / estimate.stderr)
    assert np.sqrt(np.mean(np.square(scores))) < 1.5
    assert estimate.stderr < (0.05 if steps == 20 else 0.5) * want


def residual_network():
    def conv(x, width, **options):
        return layers.Conv2D(width, 3, padding="same", **options)(x)

    inputs = keras.Input((6, 6, 2))
    stem = layers.ReLU()(layers.BatchNormalization()(conv(inputs, 3)))
    branch = layers.BatchNormalization()(conv(conv(stem, 4, activation="relu"), 3))
    x = layers.Activation("relu")(layers.Add()([stem, branch]) + conv(stem, 3))
    x = layers.Concatenate()([layers.SeparableConv2D(2, 1)(x), layers.Conv2DTranspose(2, 1)(x)])
    head = keras.Sequential(
        [layers.Flatten(), layers.Dense(5, "leaky_relu"), layers.Dense(4, "tanh")]
    )
    model = keras.Model(inputs, layers.Dense(3, "softmax")(head(layers.MaxPool2D(3)(x))))
    rng = np.random.default_rng(0)
    model.set_weights(
        [w + rng.uniform(0, 0.2, w.shape) * (w.ndim == 1) for w in model.get_weights()]
    )
    model.compile(loss="sparse_categorical_crossentropy")
    return model, rng.normal(size=(4, 6, 6, 2)).astype("float32")


def test_rescaling_keeps_the_function_and_the_ctk_and_moves_the_ntk():
    model, x = residual_network()
    weights, state = model.get_weights(), random.getstate()
    by_units = ctk.rescale.units(model)
    copy = ctk.rescale.before_normalization(by_units, 3.0, x=x)
    assert random.getstate() == state
    assert copy.loss == model.loss
    np.testing.assert_equal(model.get_weights(), weights)
    np.testing.assert_allclose(copy(x), model(x), atol=1e-5)

    def moved(first, second):
        pairs = zip(first.trainable_weights, second.trainable_weights, strict=True)
        return [not np.allclose(a, b) for a, b in pairs if "kernel" in a.name]

    # All but the first, which only feeds batch normalisation, and the one after the tanh.
    assert moved(model, by_units) == [False, *[True] * 8, False]
    assert sum(moved(by_units, copy)) == 2
    for kernel, same in ((ctk.connectivity_kernel, True), (ctk.neural_tangent_kernel, False)):
        assert (oracle.relative_error(kernel(copy, x), kernel(model, x)) < 1e-3) == same
    np.testing.assert_allclose(copy(x, training=True), model(x, training=True), atol=1e-4)


def test_a_shared_layer_keeps_one_factor():
    inputs, shared = keras.Input((3,)), layers.Dense(4, "relu")
    model = keras.Model(inputs, layers.Dense(2)(shared(shared(layers.Dense(4)(inputs)))))
    shared.bias.trainable = False
    copy, x = ctk.rescale.units(model), problems.class_data(5)[0]
    assert len(copy.trainable_weights) == 5
    np.testing.assert_allclose(copy(x), model(x), atol=1e-5)
    assert not np.allclose(copy.layers[2].kernel, shared.kernel)


def test_rescaling_says_why_it_cannot():
    class Subclassed(keras.Model):
        def build(self, shape):
            self.gain = self.add_weight(())

    subclassed = Subclassed()
    subclassed.build((None, 1))
    capped = problems.mlp(3, layers.Dense(2), layers.ReLU(6.0), layers.Dense(1))
    for model, message in [
        (problems.regression().model, "No unit"),
        (capped, "No unit"),
        (subclassed, "is subclassed"),
    ]:
        with pytest.raises(ValueError, match=message):
            ctk.rescale.units(model)
    with pytest.raises(ValueError, match="No weights"):
        ctk.rescale.before_normalization(capped, 2.0)
    with pytest.raises(ValueError, match="`factor` must be"):
        ctk.rescale.units(capped, -1.0)
