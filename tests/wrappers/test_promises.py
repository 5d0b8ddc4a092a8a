"""Nothing of the user's is changed or lost, and memory does not follow the data."""

import gc
import subprocess
import sys
import tracemalloc
import weakref

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
from keras import layers

import keras_ctk as ctk

X, Y = problems.regression_data(60)


def trained(*first):
    model = problems.mlp(
        3, *first, layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dense(1)
    )
    model.fit(X, Y, epochs=2, verbose=0)
    return model


def state(model):
    values = [v.numpy() for v in model.variables + model.optimizer.variables]
    return values, [(layer.trainable, layer.dtype_policy.name) for layer in model.layers]


def test_the_model_and_its_optimizer_are_left_alone():
    model = trained(layers.Dense(3, dtype="mixed_float16"), layers.Dropout(0.1))
    before = state(model)
    ctk.connectivity_sharpness(model, X)
    bayes = problems.fit(ctk.ConnectivityLaplace(model, shift_mean=True), X, Y)
    bayes.trainable = False
    bayes.compile(metrics=["mae"])
    bayes.evaluate(X, Y, verbose=0)
    np.testing.assert_equal(state(model), before)
    assert bayes.weights == []


@pytest.mark.parametrize("method", ["exact", "rto"])
@pytest.mark.ci_cases("exact")
def test_answers_stay_those_of_the_snapshot(method):
    model = trained()
    bayes = problems.fit(ctk.ConnectivityLaplace(model, method=method), X, Y)
    before, outputs = bayes(X).stddev(), model(X)
    model.fit(X, Y, epochs=5, verbose=0)
    np.testing.assert_array_equal(bayes(X).stddev(), before)
    np.testing.assert_allclose(bayes.predict(X, verbose=0), outputs, atol=1e-5)
    np.testing.assert_allclose(problems.fit(bayes, X, Y).predict(X, verbose=0), model(X), atol=1e-5)


def test_a_new_adapt_is_an_error_until_the_next_fit():
    scaler = layers.Normalization()
    scaler.adapt(X)
    model = trained(scaler)
    bayes = problems.fit(ctk.ConnectivityLaplace(model), X, Y)
    scaler.adapt(2 * X + 1)
    for call in (bayes, bayes.predict, lambda x: bayes.evaluate(x, Y)):
        with pytest.raises(RuntimeError, match=r"has changed since `fit`.*adapt"):
            call(X)
    np.testing.assert_allclose(problems.fit(bayes, X, Y).predict(X, verbose=0), model(X), atol=1e-5)
    [(_, jacobian)] = oracle.linearise(model, X)
    found = ctk.connectivity_sharpness(model, X, estimator="exact")
    assert found.total == pytest.approx((jacobian**2).sum(), rel=1e-4)


def test_a_new_vocabulary_is_an_error():
    words = layers.StringLookup(vocabulary=["a", "b", "c"], output_mode="multi_hot")
    model = keras.Sequential([keras.Input((1,), dtype="string"), words, layers.Dense(2, "softmax")])
    x = np.array([["a"], ["b"], ["c"]])
    bayes = problems.fit(ctk.ConnectivityLaplace(model), x, [0, 1, 1])
    words.set_vocabulary(["c", "a", "b"])
    with pytest.raises(RuntimeError, match="has changed since `fit`"):
        bayes.predict(x)


def test_an_interrupted_or_failed_fit_keeps_the_previous_posterior():
    model = trained(layers.Dense(3, dtype="mixed_float16"))
    bayes = problems.fit(ctk.ConnectivityLaplace(model, method="rto", num_samples=4), X, Y)
    before, report, weights = bayes(X).stddev(), bayes.report, state(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        problems.fit(
            bayes, 2 * X, Y, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
        )
    with pytest.raises(ValueError, match="labels have shape"):
        problems.fit(bayes, X, X)
    np.testing.assert_array_equal(bayes(X).stddev(), before)
    np.testing.assert_equal(state(model), weights)
    assert bayes.report == report


@pytest.mark.parametrize(
    ("method", "remedy"), [("exact", "rto"), ("rto", "num_samples"), ("low_rank", "subset")]
)
def test_work_beyond_the_budget_is_refused(method, remedy):
    bayes = ctk.ConnectivityLaplace(
        problems.regression().model, method=method, memory_budget=20_000
    )
    with pytest.raises(MemoryError, match=rf"needs about [\d.]+ KiB.*{remedy}.*memory_budget"):
        problems.fit(bayes, X, Y)


def test_a_joint_distribution_beyond_the_budget_is_refused():
    bayes = problems.fit(
        ctk.ConnectivityLaplace(problems.regression().model, memory_budget=2**20), X, Y
    )
    with pytest.raises(MemoryError, match="6,000 inputs needs about"):
        bayes.function_distribution(np.tile(X, (100, 1)), "joint")


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 400}], ids=["streamed", "recorded"])
@pytest.mark.ci_cases("streamed")
@pytest.mark.filterwarnings("ignore::keras_ctk.ReliabilityWarning")  # The solver is stopped early.
def test_data_is_never_held_whole(options):
    model = problems.mlp(2000, layers.Dense(1))
    data = tf.data.Dataset.range(400).map(
        lambda i: (tf.random.stateless_normal([100, 2000], [i, 0]), tf.zeros(100))
    )  # 305 MiB
    short = {"rank": 50, "num_samples": 2, "max_iterations": 1}
    bayes = ctk.ConnectivityLaplace(model, method="rto", noise_scale=9.0, **short)
    problems.fit(bayes, data.take(6))  # Tracing is slow under `tracemalloc`.
    ctk.connectivity_sharpness(model, data.take(6), rtol=0.05)
    tracemalloc.start()
    try:
        problems.fit(bayes, data, **options)
        ctk.connectivity_sharpness(model, data, rtol=0.05)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (150 if options else 80) * 2**20


def test_a_measured_model_can_be_freed():
    model = problems.mlp(3, layers.Dense(1))
    ctk.connectivity_sharpness(model, X)
    problems.fit(ctk.ConnectivityLaplace(model), X, Y).predict(X, verbose=0)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_another_backend_is_refused():
    """Keras's NumPy backend needs JAX, so the name of one is put in by hand."""
    code = "import keras; keras.backend.backend = lambda: 'jax'; import keras_ctk"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Keras uses 'jax'" in done.stderr
    assert "KERAS_BACKEND=tensorflow" in done.stderr
