"""Work that is done only once: tracing, compiling, and the frozen prefix of a network."""

import functools
import gc
import weakref

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.stats
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._data.step import Step
from keras_ctk._jacobian.linearisation import linearise
from keras_ctk._network import features

pytestmark = pytest.mark.xdist_group("reuse")


def test_a_second_round_of_calls_compiles_nothing_sees_new_weights_and_keeps_nothing(monkeypatch):
    model = problems.mlp(3, layers.Dense(4, "tanh"), layers.Dense(3), loss=zoo.LOGITS)

    def calls(model, seed):
        x, y = problems.class_data(40, seed=seed)
        found = ctk.connectivity_sharpness(model, x, estimator="exact").value
        ctk.fisher_diagonal(model, x, y)
        bayes = ctk.ConnectivityLaplace(model, method="rto", prior_scale=0.3, num_samples=4)
        problems.fit(bayes, x, y).predict(x, verbose=0)
        [(_, jacobian)] = oracle.linearise(model, x)
        assert found == pytest.approx(np.sum(jacobian**2) / 40, rel=1e-4)
        return weakref.ref(x)

    data = calls(model, 0)
    zoo.shake(model)
    with monkeypatch.context() as patch:
        patch.setattr("keras_ctk._data.traced.tf", Forbidding())
        patch.setattr(Step, "_try_xla", None)
        calls(model, 1)
    gc.collect()
    assert data() is None
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_one_graph_predicts_for_every_batch_size_and_entry_point(monkeypatch):
    model, (x, y) = problems.mlp(3, layers.Dense(1)), problems.regression_data(40)
    bayes = problems.fit(ctk.ConnectivityLaplace(model, noise_scale=0.5, prior_scale=1.0), x, y)
    design = np.c_[x, np.ones(40)] * np.append(*model.get_weights())
    covariance = oracle.covariance(design.T @ design / 0.25, 1.0)
    want = scipy.stats.norm(model(x)[:, 0], np.sqrt(np.sum(design @ covariance * design, 1) + 0.25))
    monkeypatch.setattr("keras_ctk._data.traced.tf", Forbidding())
    for given in (x[:1], x[:9], tf.constant(x[:5]), x):
        np.testing.assert_allclose(bayes(given).stddev()[:, 0], want.std()[: len(given)], 1e-4)
    assert bayes.evaluate(x, y, 16, verbose=0) == pytest.approx(-want.logpdf(y).mean(), rel=1e-4)


class Forbidding:
    """TensorFlow, without the means to trace."""

    def __getattr__(self, name):
        assert name != "function"
        return getattr(tf, name)


@functools.cache
def transfer():
    """A costly frozen front, and a head of 15 weights."""
    front = [layers.Dense(256, "tanh"), layers.Dense(256, "tanh"), layers.Dense(4, "tanh")]
    model = problems.mlp(3, *front, layers.Dense(3), loss=zoo.SPARSE)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for layer in front:
        layer.trainable = False
    zoo.shake(model.layers[-1])
    return model, *problems.class_data(60)


def head_covariance(model, x, x_test):
    body = keras.Model(model.inputs[0], model.layers[-2].output)
    head = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    head.set_weights(model.layers[-1].get_weights())
    [(f, jacobian)], [(_, test)] = (oracle.linearise(head, body(a).numpy()) for a in (x, x_test))
    curvature = oracle.curvature("categorical", f, jacobian)
    return oracle.output_covariance(test, oracle.covariance(curvature, 0.5))


def test_a_frozen_prefix_runs_once_for_each_example(monkeypatch):
    model, x, y = transfer()
    fed, original = [], Step.choose

    def record(step, feed, *args):
        real = np.ones(len(feed.x)) if step.inputs_only else feed.real
        fed.append(0 if features.are_features(feed.x) else int(real.sum()))
        return original(step, feed, *args)

    monkeypatch.setattr(Step, "choose", record)
    bayes = problems.fit(ctk.ConnectivityLaplace(model, method="exact", prior_scale=0.5), x, y)
    assert sum(fed) == len(x)
    assert fed.count(0) >= 2
    found = bayes.function_distribution(x[:5] + 1, "outputs").covariance()
    assert oracle.relative_error(found, head_covariance(model, x, x[:5] + 1)) < 1e-3
    given = tf.constant(x[:5])
    with tf.GradientTape() as tape:
        tape.watch(given)
        spread = bayes.function_distribution(given).stddev()
    assert np.all(tape.gradient(spread, given).numpy() != 0)


def test_a_sketch_of_features_is_saved_and_updated(tmp_path):
    model, x, y = transfer()
    bayes = ctk.ConnectivityLaplace(model, method="low_rank", prior_scale=0.5, num_samples=4000)
    problems.fit(bayes, x[:30], y[:30]).save(tmp_path / "bayes.keras", include_examples=True)
    loaded = keras.saving.load_model(tmp_path / "bayes.keras")
    loaded.update(x[30:], y[30:], verbose=0)
    found = loaded.function_distribution(x[:5], "outputs").covariance()
    assert oracle.relative_error(found, head_covariance(model, x, x[:5])) < 3 * (2 / 4000) ** 0.5


@pytest.mark.parametrize("kind", ["plain", "skip", "mask"])
def test_there_are_features_only_where_nothing_goes_round_them(kind):
    inputs = keras.Input((5, 2))
    hidden = layers.Masking()(inputs) if kind == "mask" else inputs
    hidden = layers.Dense(2)(layers.Dense(128, "tanh")(layers.Dense(128, "tanh")(hidden)))
    head = layers.Dense(2)
    model = keras.Model(inputs, head(hidden) + hidden if kind == "skip" else head(hidden))
    linear = linearise(
        model, zoo.normal(5, 2), [head], "auto", "connectivity", False, use_prefix=True
    )
    assert (linear.prefix is not None) == (kind == "plain")


class PooledHead(layers.Layer):
    """Its sublayer reads the mask that rides on the input."""

    def build(self, shape):
        self.pool, self.kernel = layers.GlobalAveragePooling1D(), self.add_weight((4, 1), "ones")

    def call(self, hidden):
        return self.pool(hidden) @ self.kernel


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_features_never_drop_a_mask():
    stack = layers.Embedding(20, 96, mask_zero=True), layers.Dense(96), layers.Dense(4)
    model = keras.Sequential([keras.Input((8,), dtype="int32"), *stack, PooledHead()])
    x = np.random.default_rng(0).integers(1, 20, size=(7, 8))
    options = {"likelihood": "gaussian", "noise_scale": 1.0, "jit_compile": False}
    bayes = problems.fit(ctk.ConnectivityLaplace(model, subset="last_layer", **options), x, x[:, 0])
    x[:, 3:] = 0
    np.testing.assert_allclose(bayes.predict(x, verbose=0), model(x), atol=1e-6)


class Capped(layers.Layer):
    def __init__(self):
        super().__init__()
        self.cap, self._hidden_cap = 100.0, 100.0

    def call(self, x):
        return keras.ops.minimum(x, min(self.cap, self._hidden_cap))


@pytest.mark.parametrize(("name", "count"), [("cap", 1), ("_hidden_cap", 200)])
def test_a_change_that_the_first_inputs_do_not_show_is_noticed(name, count):
    model, x = problems.mlp(1, Capped(), layers.Dense(1, use_bias=False)), np.ones((200, 1))
    model.set_weights([np.ones((1, 1))])
    options = {"estimator": "exact", "jit_compile": False}
    assert ctk.connectivity_sharpness(model, x, **options).value == pytest.approx(1)
    setattr(model.layers[0], name, 6.0)
    x[:count] = 30
    found = ctk.connectivity_sharpness(model, x, **options).total
    assert found == pytest.approx(36 * count + 200 - count)
