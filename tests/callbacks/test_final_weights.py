"""A callback's last figure is about the weights that `fit` returns, or a warning says it is not."""

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk

X, Y = problems.class_data(150)
EXACT = {"estimator": "exact", "jit_compile": False}
pytestmark = pytest.mark.xdist_group("final weights")


@problems.shared
def linear():
    return problems.mlp(3, layers.Dense(3))


def wrong_at_first(**averaging):
    model = linear()
    model.set_weights([-np.eye(3), np.zeros(3)])
    model.compile(keras.optimizers.Adam(0.3, **averaging), zoo.LOGITS)
    return model


def test_an_optimizers_averages_are_measured_afresh():
    model, held = wrong_at_first(use_ema=True, ema_momentum=0.999), problems.class_data(200, seed=1)
    options = {"prior_scale": 0.01, "jit_compile": False}
    callbacks = [ctk.CSCallback(**EXACT), ctk.BoundCallback(held, **options)]
    with pytest.warns(ctk.ReliabilityWarning, match="after epoch 2.*averages, with (cs|bound) = "):
        history = model.fit(X, Y, epochs=2, verbose=0, callbacks=callbacks).history
    error = np.mean(model.predict(held[0], verbose=0).argmax(1) != held[1])
    assert history["bound_holdout"][-1] > error > 0.7
    assert callbacks[1].result.network_error == pytest.approx(error)
    assert history["cs"][-1] == pytest.approx(ctk.connectivity_sharpness(model, X, **EXACT).value)


@pytest.mark.parametrize("swapped_first", [True, False])
def test_swapped_averages(swapped_first):
    model, swap = wrong_at_first(use_ema=True), keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    callbacks = [swap, ctk.CSCallback(**EXACT)][:: 1 if swapped_first else -1]
    found = model.fit(X, Y, epochs=2, verbose=0, callbacks=callbacks).history["cs"][-1]
    assert found == pytest.approx(ctk.connectivity_sharpness(model, X, **EXACT).value)


@pytest.mark.parametrize("order", [1, -1])
def test_restored_weights_are_named_wherever_the_callback_stands(order):
    model = wrong_at_first()
    stopper = keras.callbacks.EarlyStopping(
        "loss", mode="max", patience=2, restore_best_weights=True
    )
    callbacks = [ctk.CSCallback(**EXACT), stopper][::order]
    with pytest.warns(ctk.ReliabilityWarning, match="after epoch 3.*those of epoch 1") as caught:
        history = model.fit(X, Y, epochs=9, verbose=0, callbacks=callbacks)
    assert [each.category for each in caught].count(ctk.ReliabilityWarning) == 1
    assert history.history["cs"][0] == pytest.approx(
        ctk.connectivity_sharpness(model, X, **EXACT).value
    )


def test_the_last_epoch_restored_over_averages_keeps_its_own_figure():
    model = wrong_at_first(use_ema=True, ema_momentum=0.999)
    stopper = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
    history = model.fit(X, Y, epochs=2, verbose=0, callbacks=[ctk.CSCallback(**EXACT), stopper])
    truth = ctk.connectivity_sharpness(model, X, **EXACT).value
    assert history.history["cs"][-1] == pytest.approx(truth)


class Autoencoder(keras.Model):
    """Its `train_step` calls its parts, so Keras never marks it as built."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers.Dense(2), layers.Dense(3)

    def call(self, x):
        return self.decoder(self.encoder(x))

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.decoder(self.encoder(x)) - x) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.filterwarnings("ignore:.*build.*")
def test_a_model_that_was_trained_without_being_built():
    watched, plain = Autoencoder(), Autoencoder()
    for model in (watched, plain):
        model.compile("adam")
    found = watched.fit(X, callbacks=[ctk.CSCallback(**EXACT)], verbose=0).history["cs"][0]
    assert found == pytest.approx(np.sum(oracle.linearise(watched, X)[0][1] ** 2) / 150, rel=1e-4)
    plain.fit(X, verbose=0)
    assert not plain.built
    bayes = problems.fit(ctk.ConnectivityLaplace(plain, likelihood="gaussian"), X, X)
    np.testing.assert_allclose(bayes.predict(X, verbose=0), plain(X), atol=1e-5)


def test_rare_large_examples_are_sampled():
    x = np.random.default_rng(1).normal(size=(5000, 3)).astype("float32")
    x[77::2000] *= 300
    model = problems.mlp(3, layers.Dense(1, use_bias=False))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    callbacks = [
        ctk.CSCallback(data, max_examples=256, name=n) for n, data in (("fed", None), ("given", x))
    ]
    logs = model.fit(x, x[:, 0], 500, verbose=0, callbacks=callbacks).history
    truth = np.mean(x.astype(float) ** 2 @ model.get_weights()[0] ** 2)
    for name in ("fed", "given"):
        assert abs(logs[name][0] - truth) < 3 * logs[f"{name}_stderr"][0] < truth
