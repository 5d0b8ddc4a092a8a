"""The activation of the logits that were found must give the model's outputs, on all the data."""

import keras
import numpy as np
import problems
import pytest
from keras import layers, ops

import keras_ctk as ctk

X, Y = problems.class_data(300)
GRAPH = {"jit_compile": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*far less confident")


def forbidding(least, properly=False):
    """A class is forbidden where its input is under `least`."""
    inputs = keras.Input((3,))
    logits, allowed = layers.Dense(3)(inputs), inputs > least
    if properly:
        return keras.Model(inputs, layers.Softmax()(logits, mask=allowed))
    return keras.Model(inputs, ops.where(allowed, layers.Softmax()(logits), 0))


def test_probabilities_that_are_zeroed_afterwards_are_refused():
    with pytest.raises(ValueError, match=r"no final softmax.*mask=allowed"):
        problems.fit(ctk.ConnectivityLaplace(forbidding(-1), likelihood="categorical"), X, Y)


def test_so_are_those_that_are_multiplied_by_a_mask():
    inputs = keras.Input((3,))
    outputs = layers.Dense(3, "softmax")(inputs) * ops.cast(inputs > -1, "float32")
    with pytest.raises(ValueError, match=r"no final softmax.*mask=allowed"):
        ctk.connectivity_sharpness(keras.Model(inputs, outputs), X)


def test_also_where_only_a_rare_row_shows_it():
    model, x = forbidding(-10), X.copy()
    x[101, 0] = -10.5
    model.layers[1].kernel.assign(0.01 * model.layers[1].kernel)
    bayes = problems.fit(ctk.ConnectivityLaplace(model, **GRAPH), X, Y)
    for call in (
        bayes,
        lambda x: bayes.predict(x, verbose=0),
        lambda x: problems.fit(bayes, x, Y),
        lambda x: ctk.connectivity_sharpness(model, x, estimator="exact", **GRAPH),
    ):
        with pytest.raises(ValueError, match="zeroes or drops probabilities"):
            call(x)


def test_masked_logits_keep_their_zeros():
    x = np.c_[X[:, :2], np.ones(300, "float32")]
    bayes = ctk.ConnectivityLaplace(forbidding(-1, properly=True), **GRAPH)
    found = problems.fit(bayes, x, np.full(300, 2)).predict(x, verbose=0)
    assert found[x <= -1].max() == 0
    np.testing.assert_allclose(found.sum(1), 1, rtol=1e-5)


def test_the_connectivity_layer_keeps_what_follows_the_activation():
    model = forbidding(-1)
    np.testing.assert_allclose(ctk.layers.Connectivity(model)(X), model(X), atol=1e-6)
