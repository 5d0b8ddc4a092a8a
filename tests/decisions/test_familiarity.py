"""`familiarity` is uniform on data like the validation data, and small on other data."""

import functools

import keras
import numpy as np
import problems
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._prediction import familiarity, feature_summary
from keras_ctk._prediction.summaries import KeepMoments

pytestmark = [
    pytest.mark.xdist_group("familiarity"),
]
DATA = {"classes": problems.class_data, "regression": problems.regression_data}


@functools.cache
def network(kind):
    classes = kind == "classes"
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True) if classes else "mse"
    model = problems.mlp(3, layers.Dense(24, "relu"), layers.Dense(3 if classes else 1), loss=loss)
    model.fit(*DATA[kind](300), epochs=10, verbose=0)
    return model


def fitted(kind, validation, **options):
    bayes = ctk.ConnectivityLaplace(network(kind), **{"method": "exact"} | options)
    return problems.fit(bayes, *DATA[kind](300), validation_data=validation)


@pytest.mark.parametrize(("kind", "method"), [("classes", "kronecker"), ("regression", "exact")])
@pytest.mark.ci_cases("regression-exact")
def test_uniform_on_fresh_data_and_small_on_shifted_data(kind, method):
    bayes, fresh = (
        fitted(kind, DATA[kind](3000, seed=1), method=method),
        DATA[kind](3000, seed=2)[0],
    )
    p = bayes.familiarity(fresh)
    # Two samples of 3,000 are this far apart once in a thousand times.
    assert scipy.stats.kstest(p, "uniform").statistic < 1.95 * np.sqrt(2 / 3000)
    assert np.mean(p < 0.05) == pytest.approx(0.05, abs=3 * np.sqrt(2 * 0.05 / 3000))
    assert np.median(bayes.familiarity(fresh[:200] + 4)) < 0.02
    assert p.min() >= 1 / 3001
    assert bayes.report.stored_features == 0
    batches = tf.data.Dataset.from_tensor_slices(fresh[:99]).batch(7)
    np.testing.assert_allclose(bayes.familiarity(batches), p[:99], atol=2e-3)


def test_false_alarms_with_fewer_examples_than_features_and_with_repeated_inputs():
    """Either may only make them rarer."""
    bayes, rng = fitted("regression", None), np.random.default_rng(0)
    predictor, pool = bayes._fitted().predictor, DATA["regression"](4000, seed=3)[0]
    ensemble = bayes._fitted().ensemble
    [heads] = ensemble.in_graph(KeepMoments(), pool)

    def rows(which):
        return tf.nest.map_structure(lambda tensor: tensor.numpy()[which], heads)

    for distinct in (4000, 4):
        rates = []
        for _ in range(40):
            held, fresh = (rng.integers(distinct, size=size) for size in (19, 200))
            collector = familiarity.Collector(predictor, predictor.wide_scales)
            collector.add(pool[held], rows(held), np.ones(19))
            p = collector.result().p_values(ensemble, [rows(fresh)])
            rates.append(np.mean(p <= 0.2))
        assert np.mean(rates) < 0.2


@pytest.mark.parametrize("method", ["exact", "kronecker"])
@pytest.mark.ci_cases("kronecker")
def test_neither_tuning_nor_rescaling_changes_it(method):
    (x, y), fresh = DATA["classes"](400, seed=1), 2 * DATA["classes"](100, seed=2)[0]
    bayes, model = fitted("classes", (x, y), method=method), network("classes")
    want, weights = bayes.familiarity(fresh), model.get_weights()
    other = fitted("classes", (x, np.where(np.arange(400) % 2, y, 0)), method=method)
    assert other.report.temperature > 1.5 * bayes.report.temperature
    np.testing.assert_array_equal(other.familiarity(fresh), want)
    try:
        problems.rescale_units(model)
        rescaled = fitted("classes", (x, y), method=method)
    finally:
        model.set_weights(weights)
    np.testing.assert_allclose(rescaled.familiarity(fresh), want, atol=3 / 400)


def test_saved_exported_and_as_a_layer(tmp_path):
    bayes = fitted("classes", DATA["classes"](200, seed=1), method="kronecker")
    x = 1.5 * DATA["classes"](50, seed=2)[0]
    want = bayes.familiarity(x)
    bayes.save(tmp_path / "posterior.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "posterior.keras").familiarity(x), want
    )
    bayes.export(tmp_path / "served", verbose=False, familiarity=True)
    loaded = tf.saved_model.load(tmp_path / "served")
    inputs = keras.Input((3,))
    layered = keras.Model(inputs, bayes.as_layer(familiarity=True)(inputs)).predict(x, verbose=0)
    for found in (loaded.serve(x), layered):
        np.testing.assert_allclose(found["familiarity"], want, atol=1 / 200)
    x[0, 1], x[1, 2] = np.nan, np.inf
    np.testing.assert_allclose(loaded.serve(x)["familiarity"][:2], 1 / 201)
    with pytest.raises(TypeError, match=r"no option 'familarity'.*familiarity"):
        bayes.export(tmp_path / "served", familarity=True)


def test_memory_is_bounded_and_weightless_examples_are_left_out(monkeypatch):
    monkeypatch.setattr(familiarity, "_MOST_SCORES", 600)
    monkeypatch.setattr(feature_summary, "_MAX_EXAMPLES", 100)
    x, y = DATA["regression"](4000, seed=1)
    x[::2] += 9
    bayes = fitted("regression", (x, y, np.arange(4000) % 2))
    [reference] = bayes._fitted().familiarity.references
    assert (len(reference.scores), len(reference.summary.centres)) == (600, 10)
    assert bayes.familiarity(x[:20:2]).max() < 0.05


def test_without_validation_data_it_says_what_to_pass(tmp_path):
    x, y = DATA["regression"](50, seed=1)
    bayes = fitted("regression", None)
    bayes.update(x[:5] + 1, y[:5], verbose=0)
    for each in (bayes, fitted("regression", None)):
        assert each.report.stored_features == 0
        with pytest.raises(RuntimeError, match="validation_data="):
            each.familiarity(x)
        with pytest.raises(RuntimeError, match="validation_data="):
            each.export(tmp_path, familiarity=True)


def test_copies_of_an_example_and_a_unit_of_its_own_do_not_expose_it():
    rng = np.random.default_rng(0)
    features, copies = rng.normal(size=(200, 30)), np.repeat(np.arange(200), 12)
    features[:, 0] = np.arange(200) == 7
    scores = rng.random((200, 2))
    reference = familiarity.Reference.of({}, features[copies], scores[copies], copies)
    summary = reference.summary
    directions = keras.utils.normalize(np.clip(features / summary.scale, -1, 1))
    assert len(summary.centres) == 20
    assert np.max(keras.utils.normalize(summary.centres) @ directions.T) < 0.9
    np.testing.assert_allclose(summary.covariance[0, 1:], 0, atol=1e-6)
    blurred = familiarity.Reference.of({}, features, scores, np.arange(200)).scores
    assert not np.isin(scores.astype("float32"), blurred).any()


def test_the_two_lists_of_surprises_are_in_unrelated_orders_and_a_mixture_knows_it():
    rng = np.random.default_rng(0)
    given = rng.normal(size=(400, 5)), rng.random((400, 2)), np.arange(400)
    first, second = (familiarity.Reference.of({"noise 0": np.ones(1)}, *given) for _ in range(2))
    assert abs(np.corrcoef(first.surprise, first.distance_surprise)[0, 1]) < 0.2
    updated = first.by_features_alone(), second.by_features_alone().by_features_alone()
    np.testing.assert_array_equal(updated[0].surprise, updated[1].surprise)
    familiarity.Familiarity(updated).warn_if_conservative()
    with pytest.warns(ctk.ReliabilityWarning, match="only some were updated"):
        familiarity.Familiarity([first, updated[1]]).warn_if_conservative()
