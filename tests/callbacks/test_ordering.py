"""The callbacks work in any order of the list, and leave nothing behind."""

import csv

import keras
import numpy as np
import problems
import pytest
import scipy.stats
from keras import layers
from keras.callbacks import CallbackList, History, LambdaCallback

import keras_ctk as ctk

X, Y = problems.regression_data(64)
pytestmark = pytest.mark.xdist_group("callback order")


@problems.shared
def line():
    model = problems.mlp(3, layers.Dense(1))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def sharpness_of(weights):
    """The Connectivity Sharpness of a linear model, in closed form."""
    kernel, bias = weights
    return float(np.mean(X**2 @ kernel**2) + bias[0] ** 2)


def sharpness_callback():
    return ctk.CSCallback(estimator="exact", jit_compile=False)


class SquaredNorm(ctk.sharpness.Callback):
    """Needs no tracing, and counts its measurements."""

    def __init__(self):
        super().__init__(self.measure, (X, Y), name="norm")
        self.measured = 0

    def measure(self, model, data, steps):
        self.measured += 1
        return ctk.Estimate(squared_norm(model), 0.0)


def squared_norm(model):
    return float(sum(np.sum(each**2) for each in model.get_weights()))


class Reader(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.logged, self.true = [], []

    def on_epoch_end(self, epoch, logs=None):
        self.logged.append(logs["norm"])
        self.true.append(squared_norm(self.model))


class Halve(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([each / 2 for each in self.model.get_weights()])


def interrupt(*args, **kwargs):
    raise KeyboardInterrupt


def test_each_callback_reads_the_figure_of_the_weights_that_it_sees():
    norm, readers = SquaredNorm(), (Reader(), Reader())
    for place in range(4):
        model, callbacks = line(), [readers[0], Halve(), readers[1]]
        callbacks.insert(place, norm)
        history = model.fit(X, Y, 64, 2, 0, callbacks).history
        assert history["norm"][-1] == squared_norm(model)
        for reader in readers:
            assert reader.logged == reader.true


def test_swapped_averages_are_measured_once_in_any_order():
    model, norm, reader = problems.mlp(3, layers.Dense(1)), SquaredNorm(), Reader()
    model.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
    for place in range(3):
        callbacks = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True), reader]
        callbacks.insert(place, norm)
        norm.measured = 0
        model.fit(X, Y, 16, 3, 0, callbacks)
        assert reader.logged == reader.true
        assert norm.measured == 1 + 3  # The first is the trial at the first batch.


@pytest.mark.parametrize("when", ["on_train_batch_begin", "on_train_end"])
def test_an_interrupted_fit_leaves_nothing_for_the_next(when):
    model, norm = line(), SquaredNorm()
    stop = LambdaCallback(**{when: interrupt})
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, 64, 2, 0, [History(), ctk.AveragingCallback((X, Y)), norm, stop])
    norm.measured = 0
    assert list(model.fit(X, -Y, 8, 3, 0).history) == ["loss"]
    assert norm.measured == 0
    assert model.evaluate(X, -Y, verbose=0) < 0.2


def test_the_users_own_history_does_not_bring_back_the_first_runs_weights():
    model, history = line(), History()
    model.fit(X, Y, 64, 3, 0, [history, ctk.AveragingCallback((X, Y))])
    trained = []
    record = LambdaCallback(on_epoch_end=lambda epoch, logs: trained.append(squared_norm(model)))
    model.fit(X, -Y, 64, 1, 0, [history, record])
    assert trained == [squared_norm(model)]


def test_averaging_has_the_last_word_when_the_users_history_comes_first():
    model, histories = line(), [History(), History()]
    stopper = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)
    stopper.patience = 9
    averaging = ctk.AveragingCallback((X, Y))
    jump = LambdaCallback(
        on_epoch_begin=lambda epoch, _: model.layers[0].bias.assign([(-1) ** epoch])
    )
    with pytest.warns(ctk.ReliabilityWarning, match="The history now ends with that"):
        model.fit(X, Y, 64, 8, 0, [*histories, sharpness_callback(), averaging, jump, stopper])
    assert len(averaging.epochs) > 1
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(averaging.loss, rel=1e-5)
    for history in histories:
        assert history.history["cs"][-1] == pytest.approx(sharpness_of(model.get_weights()), 1e-5)


def test_the_users_own_callback_list_can_be_used_again_after_an_interruption():
    model, reader, norm = line(), Reader(), SquaredNorm()
    stop = LambdaCallback(on_train_end=interrupt)
    given = [reader, ctk.AveragingCallback((X, Y)), norm, stop]
    callbacks = CallbackList(given, add_history=True, model=model, epochs=3)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, -Y, 64, 3, 0, callbacks)
    callbacks.callbacks.remove(stop)
    given[1].on_train_end = lambda logs: None  # So only a stale action could change the weights.
    model.fit(X, Y, 64, 3, 0, callbacks)
    assert reader.logged == reader.true
    assert reader.true[-1] == squared_norm(model)
    assert len(callbacks.callbacks) == 4


INPUTS = np.linspace(-2, 2, 200, dtype="float32")[:, None]
TRAIN, HELD = ((INPUTS[start::2], 1.0 * (INPUTS[start::2] > 0.3)) for start in (0, 1))
BOUND = {"prior_scale": 0.1, "jit_compile": False}


@problems.shared
def classifier():
    model = problems.mlp(1, layers.Dense(1, "sigmoid"), loss="binary_crossentropy")
    model.set_weights([np.array([[4.0]]), np.array([0.1])])
    return model


def holdout_bound(model, delta):
    kernel, bias = model.get_weights()
    wrong = np.sum((HELD[0] @ kernel + bias > 0) != HELD[1])
    return scipy.stats.beta.ppf(1 - delta, wrong + 1, 100 - wrong)


def test_a_resumed_run_logs_its_bounds_last_in_the_list_and_goes_on_counting(tmp_path):
    model, path = classifier(), tmp_path / "log.csv"
    callbacks = [keras.callbacks.CSVLogger(path), ctk.BoundCallback(HELD, **BOUND)]
    model.fit(*TRAIN, epochs=5, initial_epoch=4, verbose=0, callbacks=callbacks)
    with path.open() as file:
        [row] = csv.DictReader(file)
    assert float(row["bound"]) == callbacks[1].result.bound
    assert float(row["bound_holdout"]) == pytest.approx(holdout_bound(model, 0.1 / 30), 1e-5)


def test_held_out_examples_must_not_steer_training():
    plateau = keras.callbacks.ReduceLROnPlateau("bound_holdout", mode="min")
    with pytest.raises(ValueError, match="would steer training"):
        classifier().fit(*TRAIN, verbose=0, callbacks=[plateau, ctk.BoundCallback(HELD, **BOUND)])
    both = [np.concatenate(parts) for parts in zip(TRAIN, HELD, strict=True)]
    with pytest.raises(ctk.ReliabilityWarning, match="training on inputs that"):
        classifier().fit(*both, verbose=0, callbacks=[ctk.BoundCallback(HELD, **BOUND)])
    # Inputs of few values repeat by chance, which is no reason to warn.
    rounded = ctk.BoundCallback((HELD[0].round(1), HELD[1]), **BOUND)
    classifier().fit(TRAIN[0].round(1), TRAIN[1], verbose=0, callbacks=[rounded])


@pytest.mark.parametrize(
    "mode",
    [
        {"jit_compile": False},
        {"jit_compile": True},
        {"run_eagerly": True},
        pytest.param({"steps_per_execution": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_the_holdout_metric_has_no_figure_for_training_batches(mode):
    model, metric = problems.mlp(1, layers.Dense(1, "sigmoid")), ctk.metrics.HoldoutBound(0.05)
    model.compile("sgd", "binary_crossentropy", weighted_metrics=[metric], **mode)
    options = {"validation_data": HELD, "class_weight": {0: 1.0, 1: 3.0}, "verbose": 0}
    history = model.fit(*TRAIN, 50, 2, **options).history
    assert np.isnan(history["holdout_bound"]).all()
    want = pytest.approx(holdout_bound(model, 0.05), 1e-5)
    assert history["val_holdout_bound"][-1] == want
    assert model.evaluate(*HELD, 50, verbose=0)[1] == want
    metric.reset_state()
    assert float(metric(HELD[1], model(HELD[0]))) == want
