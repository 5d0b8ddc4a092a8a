"""`AveragingCallback` against averages and statistics that are worked out in NumPy."""

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._linalg.averages import Blocks

X = np.random.default_rng(0).normal(size=(1004, 21)).astype("float32")
X, Y = X[:, 1:], X[:, 0] + X[:, 1]
TRAIN, HELD = (X[:200], Y[:200]), (X[200:], Y[200:])


class Weights(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.kept = []

    def on_epoch_end(self, epoch, logs=None):
        self.kept.append(self.model.get_weights())


def noisy(*middle, rate=0.1):
    """A linear model whose steps are so large that an average is better than any epoch."""
    problems.reseed()
    model = problems.mlp(20, layers.Dense(6), *middle, layers.Dense(1))
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def train(model, *callbacks, epochs=12, **options):
    weights = Weights()
    history = model.fit(*TRAIN, 8, epochs, 0, [weights, *callbacks], **options)
    return weights.kept, history.history


def assert_weights(got, want, rtol=0.0):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol, rtol / 10)


def test_the_average_and_its_statistics_are_the_oracles_and_training_is_unchanged():
    def build():
        # Normalisation shrinks the steps as the weights grow, so they must start larger.
        return noisy(layers.Dropout(0.1), layers.BatchNormalization(), rate=0.3)

    plain, _ = train(build(), validation_data=HELD)
    model, averaging = build(), ctk.AveragingCallback(HELD, max_copies=5, batch_size=64)
    kept, history = train(model, averaging, validation_data=HELD)
    for got, want in zip(kept, plain, strict=True):
        assert_weights(got, want)
    assert len(averaging.epochs) > 1
    want = [np.mean(each, 0) for each in zip(*(kept[n] for n in averaging.epochs), strict=True)]
    hidden = TRAIN[0] @ want[0] + want[1]
    want[4:6] = hidden.mean(0), hidden.var(0)
    assert_weights(model.get_weights(), want, 1e-4)
    assert averaging.loss == pytest.approx(model.evaluate(*HELD, verbose=0), rel=1e-5)
    assert averaging.loss < min(history["val_loss"])


def test_frozen_and_shared_normalisation():
    inputs, shared = keras.Input((20,)), layers.BatchNormalization(momentum=0.9)
    frozen = layers.BatchNormalization(trainable=False)
    hidden = layers.concatenate([shared(inputs), shared(inputs), frozen(inputs)])
    model = keras.Model(inputs, layers.Dense(1)(hidden))
    model.compile(keras.optimizers.Adam(0.3), "mse")
    averaging = ctk.AveragingCallback(HELD)
    train(model, averaging)
    assert len(averaging.epochs) > 1
    assert_weights(shared.get_weights()[2:], [TRAIN[0].mean(0), TRAIN[0].var(0)], 1e-4)
    assert_weights(frozen.get_weights()[2:], [np.zeros(20), np.ones(20)])


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.ci_cases("0")
def test_it_has_the_last_word_beside_other_callbacks(place, tmp_path):
    model, path = noisy(), tmp_path / "best.weights.h5"
    held = tf.data.Dataset.from_tensor_slices(HELD)
    averaging = (
        ctk.AveragingCallback(iter(held.batch(402)), steps=2)
        if place
        else ctk.AveragingCallback(held)
    )
    callbacks = [
        ctk.CSCallback(estimator="exact", jit_compile=False),
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True),
    ]
    callbacks.insert(place, averaging)
    with pytest.warns(ctk.ReliabilityWarning, match="`fit` returns"):
        _, history = train(model, *callbacks, validation_data=HELD)
    assert model.evaluate(*HELD, verbose=0) == pytest.approx(averaging.loss, rel=1e-5)
    assert averaging.loss < min(history["val_loss"])
    sharpness = ctk.connectivity_sharpness(model, TRAIN[0], estimator="exact", jit_compile=False)
    assert history["cs"][-1] == pytest.approx(sharpness.value, rel=1e-4)
    model.load_weights(path)
    assert model.evaluate(*HELD, verbose=0) == pytest.approx(min(history["val_loss"]), rel=1e-5)


def test_a_single_epoch_wins_where_it_is_best_and_nan_is_left_out():
    class Diverge(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 3:
                self.model.set_weights([np.nan * each for each in self.model.get_weights()])

    model, averaging = noisy(), ctk.AveragingCallback(HELD)
    model.compile(keras.optimizers.SGD(0.002), "mse")
    kept, _ = train(model, averaging, Diverge(), epochs=5)
    assert averaging.epochs == [2]
    assert_weights(model.get_weights(), kept[2])


@pytest.mark.parametrize("when", ["training", "searching"])
def test_an_interrupted_run_keeps_its_last_weights(when, monkeypatch):
    model, kept = noisy(), Weights()
    evaluate, calls = model.evaluate, iter(range(3 if when == "training" else 6, -1, -1))

    def interrupted(*args, **kwargs):
        if not next(calls):
            raise KeyboardInterrupt
        return evaluate(*args, **kwargs)

    monkeypatch.setattr(model, "evaluate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*TRAIN, 8, 4, 0, [kept, ctk.AveragingCallback(HELD)])
    assert_weights(model.get_weights(), kept.kept[-1])


def test_copies_are_bounded_and_the_search_finds_the_best_stretch():
    blocks, tried = Blocks(6), {}
    for number in range(96):
        blocks.add(number, [np.array(float(number))])
        assert len(blocks._blocks) <= 6

    def loss(block):
        assert block.mean[0] == pytest.approx(np.mean(block.numbers))
        ends = block.numbers[0], block.numbers[-1]
        return tried.setdefault(ends, abs(ends[0] - 25) + abs(ends[1] - 60))

    blocks.search(loss)
    starts, ends = (np.array([each.numbers[n] for each in blocks._blocks]) for n in (0, -1))
    assert min(tried.values()) == np.abs(starts - 25).min() + np.abs(ends - 60).min()
    assert np.diff(starts).max() <= 2 * 96 / 6


def test_bad_validation_data_is_refused_before_training():
    model = noisy()
    before = model.get_weights()
    with pytest.raises(ValueError, match="NaN"):
        train(model, ctk.AveragingCallback((np.nan * HELD[0], HELD[1])))
    assert_weights(model.get_weights(), before)
