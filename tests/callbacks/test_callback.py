import csv
import math

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import keras_ctk as ctk

X, Y = problems.class_data(150)
pytestmark = pytest.mark.xdist_group("callback")


def build(**options):
    problems.reseed()
    stack = layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.3)
    model = problems.mlp(3, *stack, layers.Dense(3, "softmax"))
    model.compile("adam", zoo.SPARSE, **options)
    return model


built = problems.shared(build)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, i):
        return X[32 * i : 32 * i + 32], Y[32 * i : 32 * i + 32]


def endless():
    while True:
        yield from (Batches()[i] for i in range(4))


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(150).batch(32)


def unbuilt_subclass():
    problems.reseed()
    model = zoo.Subclassed()
    model.compile("adam", zoo.SPARSE)
    return model


WAYS = {
    "arrays": (build, lambda: {"x": X, "y": Y}),
    "tf.data of unknown length": (build, lambda: {"x": dataset().filter(lambda x, y: True)}),
    "PyDataset": (build, lambda: {"x": Batches()}),
    "generator": (build, lambda: {"x": endless(), "steps_per_epoch": 3}),
    "XLA": (lambda: build(jit_compile=True), lambda: {"x": X, "y": Y}),
    "eager": (lambda: build(run_eagerly=True), lambda: {"x": X, "y": Y}),
    "several steps at once": (lambda: build(steps_per_execution=3), lambda: {"x": dataset()}),
    "own train_step, unbuilt": (unbuilt_subclass, lambda: {"x": X, "y": Y}),
}


@pytest.mark.filterwarnings("ignore:Your input ran out of data", "ignore:.*build.*")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.ci_cases("arrays", "own train_step, unbuilt")
def test_training_is_bit_identical(way):
    make, data = WAYS[way]
    tf.random.set_seed(0)  # It seeds the datasets' shuffling.
    plain = make()
    plain.fit(**data(), epochs=3, verbose=0)
    tf.random.set_seed(0)
    watched = make()
    history = watched.fit(**data(), epochs=3, verbose=0, callbacks=[ctk.CSCallback()]).history
    for a, b in zip(plain.get_weights(), watched.get_weights(), strict=True):
        np.testing.assert_array_equal(a, b)
    seen = X[:96] if way == "generator" else X
    exact = ctk.connectivity_sharpness(watched, seen, estimator="exact").value
    assert len(history["cs"]) == 3
    assert abs(history["cs"][-1] - exact) < 4 * history["cs_stderr"][-1] <= 0.08 * history["cs"][-1]


@pytest.mark.parametrize("order", [-1, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_other_callbacks_see_the_value(order, tmp_path, capsys):
    stopper = keras.callbacks.EarlyStopping("cs", mode="min", patience=2, min_delta=1e6)
    checkpoint = keras.callbacks.ModelCheckpoint(
        str(tmp_path / "{epoch}-{cs:.3f}.keras"), "cs", mode="min", save_best_only=True
    )
    plateau = keras.callbacks.ReduceLROnPlateau("cs", mode="min", min_delta=0)
    callbacks = [
        ctk.CSCallback(by_layer=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board"),
        stopper,
        checkpoint,
        plateau,
        keras.callbacks.ProgbarLogger(),
        keras.callbacks.History(),
    ][::order]
    listed = list(callbacks)
    history = built().fit(X, Y, epochs=9, callbacks=callbacks).history
    cs, parts = (
        history["cs"],
        [f"cs/{each.name}" for each in built().layers if each.trainable_weights],
    )
    np.testing.assert_allclose(np.sum([history[key] for key in parts], 0), cs)
    assert callbacks == listed
    assert plateau.best == min(cs)
    assert len(cs) == 3
    assert all(type(value) is float for value in cs)
    assert f"cs: {cs[-1]:.4f}" in capsys.readouterr().out
    with open(tmp_path / "log.csv") as file:
        assert [float(row["cs"]) for row in csv.DictReader(file)] == cs
    [events] = (tmp_path / "board" / "train").glob("events.*")
    values = [
        value for event in EventFileLoader(str(events)).Load() for value in event.summary.value
    ]
    for key in ("cs", *parts):
        logged = [float(tf.make_ndarray(v.tensor)) for v in values if v.tag == f"epoch_{key}"]
        assert logged == pytest.approx(history[key])
    assert checkpoint.best == min(cs)
    assert (tmp_path / f"1-{cs[0]:.3f}.keras").exists()


@problems.shared
def standing_still():
    model = problems.mlp(3, layers.Dense(4, "relu"), layers.Dense(1))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


@pytest.mark.parametrize("estimator", ["per_example", "forward", "exact"])
def test_sorted_data_is_sampled_evenly_and_the_curve_has_no_noise(estimator):
    x, y = problems.regression_data(4000)
    x *= np.linspace(0.1, 3, 4000, dtype="float32")[:, None]
    model = standing_still()
    callback = ctk.CSCallback(estimator=estimator, max_examples=1024, name="sharp")
    history = model.fit(x, y, 100, 3, shuffle=False, verbose=0, callbacks=[callback]).history
    exact = ctk.connectivity_sharpness(model, x, estimator="exact").value
    assert len(set(history["sharp"])) == 1
    assert abs(history["sharp"][0] - exact) < 4 * history["sharp_stderr"][0] < 0.5 * exact


def test_given_data_and_a_second_fit():
    model, far = built(), 5 * X[:40]
    given, fed = (
        ctk.CSCallback((far, Y[:40]), estimator="exact", name="given"),
        ctk.CSCallback(estimator="exact"),
    )
    for x in (X, 2 * X):
        history = model.fit(x, Y, verbose=0, callbacks=[given, fed]).history
        for key, inputs in (("given", far), ("cs", x)):
            exact = ctk.connectivity_sharpness(model, inputs, estimator="exact").value
            assert history[key] == [pytest.approx(exact, rel=1e-5)]


def test_diverged_weights_are_logged_as_nan():
    model = build()

    def spoil(epoch, logs):
        if epoch == 1:
            model.layers[0].kernel.assign(np.full((3, 8), np.nan))

    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_begin=spoil),
        ctk.CSCallback(by_layer=True),
    ]
    history = model.fit(X, Y, epochs=3, verbose=0, callbacks=callbacks).history
    for key in ("cs", f"cs/{model.layers[0].name}"):
        assert [math.isnan(value) for value in history[key]] == [False, True, True]
    assert math.isnan(model.fit(X, Y, verbose=0, callbacks=callbacks[1:]).history["cs"][0])


def test_a_model_that_cannot_be_measured_is_refused_before_it_trains():
    start = keras.Input((3,))
    model = keras.Model(
        start, problems.always_training(layers.Dropout)(0.5)(layers.Dense(8)(start))
    )
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="random or stateful"):
        model.fit(X, X[:, :1], verbose=0, callbacks=[ctk.CSCallback()])
    assert int(model.optimizer.iterations) == 0
    model.fit(X, X[:, :1], verbose=0)
    assert int(model.optimizer.iterations) == 5


@pytest.mark.exhaustive
def test_200_epochs_trace_nothing_and_keep_nothing():
    counts = {}

    def count(epoch, logs):
        if epoch in (19, 199):
            counts[epoch] = problems.live_objects()

    callbacks = [ctk.CSCallback(), keras.callbacks.LambdaCallback(on_epoch_end=count)]
    build().fit(X, Y, 150, epochs=200, verbose=0, callbacks=callbacks)
    assert counts[199]["graphs"] <= counts[19]["graphs"]
    assert counts[199]["tensors"] <= counts[19]["tensors"]
    assert counts[199]["all"] - counts[19]["all"] < 180


@pytest.mark.parametrize("max_examples", [2048, 600])
def test_training_weights_count(max_examples):
    x, y = problems.regression_data(1500)
    weight = np.arange(1500) % 3 * 1.0
    x *= np.array([100, 1, 3], "float32")[weight.astype(int), None]
    model = problems.mlp(3, layers.Dense(1))
    callback = ctk.CSCallback(max_examples=max_examples)
    history = model.fit(x, y, 100, sample_weight=weight, verbose=0, callbacks=[callback]).history
    exact = ctk.connectivity_sharpness(model, x, sample_weight=weight, estimator="exact").value
    assert abs(history["cs"][0] - exact) <= 4 * history["cs_stderr"][0] + 1e-5 * exact < 0.3 * exact
