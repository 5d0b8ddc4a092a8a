"""Copies of a model with rescaled weights."""

import random

import keras
import numpy as np
import oracle
import problems
import pytest
from keras import layers

import keras_ctk as ctk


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
