"""The Connectivity layer."""

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.special
import tensorflow as tf
from keras import layers

import keras_ctk as ctk

ALPHA, SIGMA = 0.7, 0.3


def test_training_the_linearised_layer_reaches_equation_6():
    p = problems.regression()
    weights = p.model.get_weights()
    layer = ctk.layers.Connectivity(p.model, prior_scale=ALPHA, num_examples=70)
    model = keras.Sequential([keras.Input((3,)), layer])
    rate = keras.optimizers.schedules.CosineDecay(0.01, 4000)
    options = {"loss_weights": 1 / (2 * SIGMA**2), "steps_per_execution": 500, "jit_compile": True}
    model.compile(keras.optimizers.Adam(rate), "mse", **options)
    model.fit(tf.data.Dataset.from_tensors((p.x, p.y)).repeat(4000), shuffle=False, verbose=0)
    got = np.concatenate([c.numpy().ravel() for c in model.trainable_weights])
    want = oracle.mode("gaussian", *p.train, p.y[:, None, None], ALPHA, SIGMA)
    assert oracle.relative_error(got, want) < 1e-2
    np.testing.assert_equal(p.model.get_weights(), weights)
    assert p.model.trainable


def with_random_connectivity(layer, x):
    layer(x)
    rng = np.random.default_rng(0)
    for c in layer.trainable_weights:
        c.assign(rng.normal(0, 0.3, c.shape))
    return np.concatenate([c.numpy().ravel() for c in layer.trainable_weights])


def test_a_final_softmax_is_applied_after_the_linearisation():
    p = problems.classifier()
    layer = ctk.layers.Connectivity(p.model)
    c = with_random_connectivity(layer, p.x_test)
    want = scipy.special.softmax(p.test[0] + p.test[1] @ c, -1)
    assert oracle.relative_error(layer(p.x_test), want) < 1e-5


def test_training_reaches_the_layer_and_merge_gives_the_same_function():
    stack = layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)
    inner, (x, y) = problems.mlp(3, *stack), problems.regression_data(32)
    before = [each.numpy() for each in inner.variables]
    layer = ctk.layers.Connectivity(inner, linearize=False)
    model = keras.Sequential([keras.Input((3,)), layer])
    np.testing.assert_allclose(model(x), inner(x), atol=1e-6)
    model.compile("adam", "mse")
    model.fit(x, y, epochs=3, verbose=0)
    assert not np.allclose(model(x, training=True), model(x, training=True))
    merged = layer.merge()
    np.testing.assert_allclose(merged(x), model(x), atol=1e-5)
    assert not np.allclose(merged.layers[1].moving_mean, 0)
    np.testing.assert_equal([each.numpy() for each in inner.variables], before)
    layer.trainable = False
    model(x + 5, training=True)
    np.testing.assert_allclose(merged(x), model(x), atol=1e-5)


def test_masks_pass_in_and_out_of_a_recurrent_layer():
    tokens, lstm = keras.Input((None,), dtype="int32"), layers.GRU(2, return_sequences=True)
    embedded, pool = layers.Embedding(5, 3, mask_zero=True)(tokens), layers.GlobalAveragePooling1D()
    plain = keras.Model(tokens, pool(lstm(embedded)))
    layer = ctk.layers.Connectivity(lstm)
    model = keras.Model(tokens, pool(layer(embedded)))
    x = np.array([[1, 0, 3, 0], [4, 2, 0, 0]])
    c = with_random_connectivity(layer, np.zeros((1, 4, 3), "float32"))
    f, jacobian = oracle.linearise(plain, np.array([[1, 3], [4, 2]]), lstm.trainable_weights)[0]
    with tf.GradientTape() as tape:
        got = model(x)
    assert oracle.relative_error(got, f + jacobian @ c) < 1e-5
    gradient = np.concatenate([np.ravel(g) for g in tape.gradient(got, layer.trainable_weights)])
    assert oracle.relative_error(gradient, jacobian.sum((0, 1, 2))) < 1e-4


def test_what_the_layer_refuses():
    with pytest.raises(ValueError, match="both `prior_scale` and `num_examples`"):
        ctk.layers.Connectivity(layers.Dense(1), prior_scale=1.0)
    with pytest.raises(ValueError, match="no trainable weights"):
        ctk.layers.Connectivity(layers.ReLU())(np.ones((1, 1)))
