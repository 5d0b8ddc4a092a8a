"""Choosing examples to label."""

import tracemalloc

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._data.batch import Batch
from keras_ctk._decisions import selection


def test_the_picks_are_those_of_a_plain_greedy_search():
    rng = np.random.default_rng(0)
    features, values = rng.normal(size=(60, 5)), rng.random(60)
    scaled = features / np.abs(features).max(0)
    squares = np.sum((scaled[:, None] - scaled) ** 2, -1)
    similar, want = np.exp(-squares / (0.3 * squares.mean())), []
    for _ in range(20):
        want.append(np.argmax([similar[[*want, i]].max(0) @ values for i in range(60)]))
    rescaled = features * np.geomspace(0.01, 100, 5)
    assert selection.choose([Batch((rescaled, values))], 20, 0).tolist() == want


def test_a_flood_of_near_duplicates_gets_one_pick_and_memory_does_not_follow_the_pool():
    def pool(batches):
        rng = np.random.default_rng(0)
        for _ in range(batches):
            features, values = rng.normal(size=(500, 32)), rng.random(500) / 2
            features[::2], values[::2] = 1 + 0.01 * features[::2], 1
            yield Batch((features, values))

    peaks = []
    for batches in (10, 100):
        tracemalloc.start()
        picks = selection.choose(pool(batches), 50, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert np.sum(picks % 2 == 0) == 1
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("trained", [problems.classifier, problems.binary, problems.regression])
def test_it_picks_uncertain_examples_once_each_and_repeats(trained):
    trained, pool = trained(), problems.class_data(3000, seed=5)[0]
    bayes = problems.fit(ctk.ConnectivityLaplace(trained.model), trained.x, trained.y)
    picks = bayes.select(pool, 30)
    assert len(set(picks)) == 30
    again = bayes.select(tf.data.Dataset.from_tensor_slices(pool).batch(77), 30)
    np.testing.assert_array_equal(again, picks)
    split = bayes.uncertainty(pool)
    uncertainty = split.epistemic if bayes.report.likelihood == "gaussian" else split.total
    assert np.median(uncertainty[picks]) > np.quantile(uncertainty, 0.65)
    assert sorted(bayes.select(np.ones((7, 3)), 7)) == list(range(7))
    for n, message in ((8, "only 7 examples"), (0, "whole number"), (10**6, "limit is 20,000")):
        with pytest.raises(ValueError, match=message):
            bayes.select(pool[:7], n)


def test_padding_changes_neither_the_picks_nor_familiarity():
    stack = layers.Embedding(30, 4, mask_zero=True), layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    model.set_weights([20 * each for each in model.get_weights()[:1]] + model.get_weights()[1:])
    rng = np.random.default_rng(0)
    x = rng.integers(1, 30, (300, 5)) * (np.arange(5) < rng.integers(2, 6, (300, 1)))
    bayes = ctk.ConnectivityLaplace(model, method="kronecker")
    problems.fit(bayes, x[:100], x[:100] % 3, validation_data=(x[100:200], x[100:200] % 3))
    padded = np.pad(x[200:], [(0, 0), (0, 4)])
    np.testing.assert_array_equal(bayes.select(padded, 10), bayes.select(x[200:], 10))
    np.testing.assert_array_equal(bayes.familiarity(padded), bayes.familiarity(x[200:]))
