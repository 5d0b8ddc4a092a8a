import pickle

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk

X, Y = problems.regression_data(12)
WEIGHTS = np.linspace(0.5, 2, 12, dtype="float32")
DECAY, RATE = 0.01, 0.1


def flat(weights):
    return np.concatenate([np.ravel(each) for each in weights])


def wrapped(model, optimizer=None, jit_compile=False, **options):
    trainer = ctk.SharpnessAware(model, **options)
    optimizer = optimizer or keras.optimizers.SGD(RATE)
    trainer.compile(optimizer, "mse", metrics=["mae"], jit_compile=jit_compile)
    return trainer


def two_layers(dtype=None):
    given = {"use_bias": False, "dtype": dtype}
    hidden = layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(DECAY), **given)
    return problems.mlp(3, hidden, layers.Dense(1, **given))


def gradient(theta, rows):
    """Of the weighted mean squared error of `two_layers`, by hand."""
    first, second = theta[:12].reshape(3, 4), theta[12:].reshape(4, 1)
    hidden = np.tanh(X[rows] @ first)
    back = 2 * WEIGHTS[rows, None] * (hidden @ second - Y[rows].reshape(-1, 1)) / len(hidden)
    return flat([X[rows].T @ (back @ second.T * (1 - hidden**2)), hidden.T @ back])


def oracle(theta, radius, space, rows=slice(None)):
    """Returns the change that one step makes."""
    scale = theta if space == "connectivity" else 1.0
    slope = scale * gradient(theta, rows)
    direction = slope / np.linalg.norm(slope)
    if radius == "auto":
        radius = min(2, 0.1 / np.abs(direction).max()) if space == "connectivity" else 0.05
    worst = theta + radius * scale * direction
    return -RATE * (gradient(worst, rows) + 2 * DECAY * worst * (np.arange(16) < 12))


@pytest.mark.ci_cases("auto-connectivity-True", "0.3-weights-False")
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("space", ["connectivity", "weights"])
@pytest.mark.parametrize("radius", ["auto", 0.3])
def test_one_step_and_its_logs(radius, space, xla):
    model = two_layers()
    theta, errors = flat(model.weights).astype(float), np.ravel(model(X)) - Y.ravel()
    trainer = wrapped(model, jit_compile=xla, radius=radius, space=space)
    logs = trainer.fit(X, Y, 12, verbose=0, sample_weight=WEIGHTS).history
    np.testing.assert_allclose(flat(model.weights) - theta, oracle(theta, radius, space), atol=1e-6)
    loss = np.mean(WEIGHTS * errors**2) + DECAY * np.sum(theta[:12] ** 2)
    assert logs == {"loss": [pytest.approx(loss)], "mae": [pytest.approx(np.abs(errors).mean())]}


def test_half_precision_with_a_scaled_loss():
    model = two_layers("mixed_float16")
    theta = flat(model.weights).astype(float)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 2.0**17)
    trainer = wrapped(model, optimizer, radius=0.3)
    trainer.fit(X, Y, 12, verbose=0, sample_weight=WEIGHTS)
    np.testing.assert_array_equal(flat(model.weights), theta)  # It overflowed, and was skipped.
    optimizer.dynamic_scale.assign(256.0)
    trainer.fit(X, Y, 12, verbose=0, sample_weight=WEIGHTS)
    want = oracle(theta, 0.3, "connectivity")
    np.testing.assert_allclose(flat(model.weights) - theta, want, atol=0.01 * np.abs(want).max())


def test_each_replica_steps_from_the_worst_point_of_its_own_examples():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = two_layers()
        trainer = wrapped(model, radius=0.3)
    theta, errors = flat(model.weights).astype(float), np.ravel(model(X)) - Y.ravel()
    logs = trainer.fit(X, Y, 12, verbose=0, sample_weight=WEIGHTS, shuffle=False).history
    want = np.mean([oracle(theta, 0.3, "connectivity", r) for r in (slice(6), slice(6, 12))], 0)
    np.testing.assert_allclose(flat(model.weights) - theta, want, atol=1e-6)
    loss = np.mean(WEIGHTS * errors**2) + DECAY * np.sum(theta[:12] ** 2)
    assert logs["loss"] == [pytest.approx(loss)]


def noisy():
    problems.reseed()
    stack = layers.Dense(8, activity_regularizer="l2"), layers.BatchNormalization(momentum=0.5)
    return problems.mlp(3, *stack, layers.Dropout(0.5, seed=1), layers.Dense(1))


def masked():
    keras.utils.set_random_seed(0)
    stack = layers.Embedding(4, 3, mask_zero=True), layers.Dropout(0.3, seed=1), layers.Dense(1)
    return keras.Sequential([keras.Input((3,), dtype="int32"), *stack])


@pytest.mark.parametrize("build", [noisy, masked])
def test_radius_0_is_plain_training(build):
    """So the passes share their dropout and masks, and the statistics move once in each step."""
    x, y = (X, Y) if build is noisy else (np.arange(36).reshape(12, 3) % 4, X[..., None])
    plain, model = build(), build()
    plain.compile(keras.optimizers.SGD(RATE), "mse", metrics=["mae"], jit_compile=False)
    want, got = (
        each.fit(x, y, 5, 2, 0, shuffle=False).history for each in (plain, wrapped(model, radius=0))
    )
    np.testing.assert_allclose(flat(model.variables), flat(plain.variables), atol=1e-6)
    assert got == {name: pytest.approx(values, rel=1e-5) for name, values in want.items()}


def test_the_nearby_weights_reach_neither_the_statistics_nor_an_interrupted_model():
    def interrupting(y, outputs):
        passes.append(outputs)
        if len(passes) == 2:
            raise KeyboardInterrupt
        return keras.losses.mean_squared_error(y, outputs)

    plain, model, passes = noisy(), noisy(), []
    plain(X, training=True)
    trainer = ctk.SharpnessAware(model, radius=1.0)
    trainer.compile("sgd", interrupting, run_eagerly=True)
    with pytest.raises(KeyboardInterrupt):
        trainer.train_on_batch(X, Y)
    assert not np.allclose(*passes)
    np.testing.assert_array_equal(flat(model.variables), flat(plain.variables))


@pytest.mark.parametrize(("space", "is_invariant"), [("connectivity", True), ("weights", False)])
def test_the_perturbed_outputs_after_rescaling(space, is_invariant):
    def recording(y, outputs):
        passes.append(outputs)
        return keras.losses.mean_squared_error(y, outputs)

    passes = []
    for factors in (np.ones(4), np.array([0.1, 1, 5, 30])):
        model = problems.mlp(3, layers.Dense(4, "relu", kernel_regularizer="l2"), layers.Dense(1))
        first, bias, second, last = model.get_weights()
        model.set_weights(
            [first * factors, (bias + 0.1) * factors, second / factors[:, None], last]
        )
        trainer = ctk.SharpnessAware(model, space=space)
        trainer.compile("sgd", recording, run_eagerly=True)
        trainer.train_on_batch(X, Y)
    np.testing.assert_allclose(passes[0], passes[2], atol=1e-5)
    assert not np.allclose(passes[0], passes[1], atol=1e-3)
    assert np.allclose(passes[1], passes[3], atol=1e-5) == is_invariant


@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.ci_cases("backup")
@pytest.mark.parametrize("way", ["backup", "file", "pickle"])
def test_a_run_resumes_as_an_unbroken_one(way, tmp_path):
    def start():
        model = problems.mlp(3, layers.Dense(4, "relu"), layers.Dense(1))
        model.layers[0].enable_lora(2, a_initializer=keras.initializers.HeUniform(0))
        return wrapped(model, keras.optimizers.Adam(0.05), radius=0.4)

    def train(trainer, epochs, *callbacks):
        trainer.fit(X, Y, 12, epochs, 0, list(callbacks), shuffle=False)
        return trainer

    want = flat(train(start(), 4).weights)
    if way == "backup":
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", delete_checkpoint=False)
        train(start(), 2, backup)
        resumed = train(start(), 4, backup)
    elif way == "file":
        train(start(), 2).save(tmp_path / "a.keras")
        resumed = train(keras.saving.load_model(tmp_path / "a.keras"), 2)
    else:
        resumed = train(pickle.loads(pickle.dumps(train(start(), 2))), 2)
    np.testing.assert_allclose(flat(resumed.weights), want, atol=1e-6)


def test_callbacks_and_posteriors_see_the_model_through_it():
    x, y = problems.class_data(40)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax", name="head")])
    trainer = ctk.SharpnessAware(model)
    trainer.compile("adam", zoo.SPARSE)
    callback = ctk.CSCallback(estimator="exact", by_layer=True)
    logs = trainer.fit(x, y, verbose=0, callbacks=[callback]).history
    kernel, bias = model.get_weights()
    exact = np.mean(x**2 @ kernel**2 + bias**2, 0).sum()
    assert logs["cs"] == logs["cs/head"] == [pytest.approx(exact, rel=1e-5)]
    inner, outer = (
        problems.fit(ctk.ConnectivityLaplace(each, jit_compile=False), x, y).predict(x, verbose=0)
        for each in (model, trainer)
    )
    np.testing.assert_allclose(inner, outer, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"radius": -1}, "radius"), ({"radius": np.nan}, "radius"), ({"space": "ntk"}, "space")],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ctk.SharpnessAware(two_layers(), **options)


def test_a_train_step_that_would_be_skipped_is_refused():
    class Own(keras.Sequential):
        def train_step(self, data):
            return {}

    with pytest.raises(ValueError, match="its own `train_step`"):
        wrapped(Own([keras.Input((3,)), layers.Dense(1)]))
