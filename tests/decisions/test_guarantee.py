"""A guarantee holds for every answer that is given, and never ends in silence."""

import pickle

import keras
import numpy as np
import problems
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk

pytestmark = pytest.mark.xdist_group("guarantee")


def line(count, seed, noise=0.3, offset=0.0):
    """Skewed noise, so that the two sides of an interval differ."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3)).astype("float32")
    return x, x @ [2.0, -1.0, 0.5] + noise * (rng.exponential(size=count) - 1) + offset


@problems.shared
def linear_model():
    return problems.mlp(3, layers.Dense(1))


def fitted(x, y, bias=0.0, **options):
    model = linear_model()
    model.set_weights([np.array([[2.0], [-1.0], [0.5]]), np.array([bias])])
    options = {"prior_scale": 1.0, "jit_compile": False} | options
    return problems.fit(ctk.ConnectivityLaplace(model, **options), x, y)


def conformalized():
    bayes = fitted(*line(100, 0))
    bayes.conformalize(*line(199, 1, noise=1), verbose=0)
    return bayes


@pytest.mark.parametrize("how", ["fit", "update", "update twice", "load_weights", "mixture"])
def test_what_was_guaranteed_is_refused_until_it_is_renewed_or_given_up(how, tmp_path):
    bayes, (x, y) = conformalized(), line(50, 2)
    if how == "mixture":
        bayes = ctk.Mixture([fitted(x, y), bayes])
    elif how == "load_weights":
        fitted(x, y).save_weights(tmp_path / "a.weights.h5")
        bayes.load_weights(tmp_path / "a.weights.h5")
    else:
        for seed, _ in enumerate(how.split()):
            getattr(bayes, how.split()[0])(*line(50, 10 + seed), verbose=0)
    bayes.compile(metrics=[ctk.metrics.IntervalCoverage()])
    calls = [
        lambda: bayes.predict_interval(x),
        lambda: bayes.predict_quantiles(x, 0.9),
        lambda: bayes.evaluate(x, y, verbose=0),
        lambda: bayes.export(tmp_path / "served", coverage=0.9),
        lambda: bayes.as_layer(coverage=0.9),
    ]
    if how in ("update", "mixture"):
        calls.append(lambda: pickle.loads(pickle.dumps(bayes)).predict_interval(x))
    for call in calls:
        with pytest.raises(RuntimeError, match=r"guarantee has ended.*conformalize\(None\)"):
            call()
    assert np.isfinite(bayes.predict(x, verbose=0)).all()
    bayes.conformalize(None)
    own = bayes.predict_interval(x, 0.9)
    bayes.conformalize(*line(199, 3, noise=3), verbose=0)
    assert np.all(np.diff(bayes.predict_interval(x, 0.9), axis=0) > 2 * np.diff(own, axis=0))
    bayes.conformalize(None)
    np.testing.assert_array_equal(bayes.predict_interval(x, 0.9), own)
    assert bayes.report.num_conformal == 0


def test_sets_are_refused_too_and_an_accept_that_takes_nothing_says_why():
    case, (x, y) = problems.classifier(), problems.class_data(700, seed=1)
    bayes = problems.fit(ctk.ConnectivityLaplace(case.model, prior_scale=1.0), case.x, case.y)
    bayes.conformalize(x, y, verbose=0)
    wrong = np.mean(bayes.predict(x, verbose=0).argmax(1) != y)
    with pytest.warns(ctk.ReliabilityWarning, match=rf"wrong on {wrong:.1%}.*a risk of 0\.[1-5]"):
        assert not bayes.accept(x, 0.01).any()
    with pytest.raises(RuntimeError, match="guarantee has ended"):
        problems.fit(bayes, case.x, case.y).predict_set(x)


@pytest.mark.parametrize("kind", ["one", "mixture"])
def test_quantiles_are_guaranteed_one_sided_limits(kind):
    """Of n = 199 scores, the limit at level q has exactly 200q of the labels on its inner side."""
    bayes, (x, y) = fitted(*line(100, 0)), line(199, 1, noise=1)
    if kind == "mixture":
        bayes = ctk.Mixture([bayes, fitted(*line(100, 5, noise=0.6))])
    bayes.conformalize(x, y, verbose=0)
    limits = bayes.predict_quantiles(x, [0.07, 0.3, 0.5, 0.95])[..., 0]
    assert [np.sum(y >= each) for each in limits[:2]] == [186, 140]
    assert [np.sum(y <= each) for each in limits[2:]] == [100, 190]
    with pytest.warns(ctk.ReliabilityWarning, match="needs at least 999"):
        assert bayes.predict_quantiles(x[:1], [0.001, 0.999]).ravel().tolist() == [-np.inf, np.inf]


def test_timestamps_keep_their_precision_in_scores_ends_metrics_and_exports(tmp_path):
    """float32 has steps of 128 there."""
    (x, y), offset = line(199, 1, 60, 1.7e9), 1.7e9
    train = line(2000, 0, 60, offset)
    bayes = fitted(*train, bias=offset, noise_scale="constant")
    residuals = train[1] - bayes.model(train[0]).numpy()[:, 0]
    assert bayes.report.noise_scale == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=0.01)
    normal = scipy.stats.norm(*(each.numpy().astype(float)[:, 0] for each in moments(bayes(x))))
    error = keras.metrics.MeanAbsoluteError(dtype="float64")
    bayes.compile(metrics=[ctk.metrics.IntervalCoverage(0.5), error])
    loss, covered, error = bayes.evaluate(x, y, verbose=0)
    assert error == pytest.approx(np.abs(y - normal.mean()).mean(), rel=1e-6)
    assert loss == pytest.approx(-normal.logpdf(y).mean(), rel=1e-6)
    assert covered == pytest.approx(np.mean(np.abs(normal.cdf(y) - 0.5) <= 0.25))
    bayes.conformalize(x, y, verbose=0)
    bayes.export(tmp_path, coverage=0.5, verbose=False)
    module = tf.saved_model.load(tmp_path)
    served, layer = module.serve(x), bayes.as_layer(coverage=0.5)(x)
    for ends in (
        bayes.predict_interval(x, 0.5),
        *((e["lower"], e["upper"]) for e in (served, layer)),
    ):
        lower, upper = np.asarray(ends)[..., 0]
        assert np.sum((lower <= y) & (y <= upper)) == 100


def test_served_ends_keep_their_guarantee_on_targets_far_larger_than_those_of_fit(tmp_path):
    bayes, x = conformalized(), line(200, 5)[0]
    x[:, 0] += 1e7
    lower, upper = bayes.predict_interval(x, 0.9)
    bayes.export(tmp_path, coverage=0.9, verbose=False)
    module = tf.saved_model.load(tmp_path)
    for served in (module.serve(x), bayes.as_layer(coverage=0.9)(x)):
        assert served["lower"].dtype == tf.float32
        assert np.all((served["lower"].numpy() <= lower) & (upper <= served["upper"].numpy()))


def test_a_posterior_that_is_first_read_in_a_trace_still_predicts_outside_it():
    bayes, x = fitted(*line(100, 0), method="exact"), line(3, 1)[0]
    traced = tf.function(lambda x: bayes(x).stddev())(x)
    np.testing.assert_allclose(bayes(x).stddev(), traced, rtol=1e-6)


def moments(distribution):
    return distribution.mean(), distribution.stddev()


def test_an_export_keeps_the_models_type_where_that_will_do_and_takes_an_empty_batch(tmp_path):
    bayes, x = conformalized(), line(3, 0)[0]
    bayes.export(tmp_path, coverage=0.9, verbose=False)
    module = tf.saved_model.load(tmp_path)
    for count in (3, 0):
        found = module.serve(x[:count])
        assert {(each.dtype, *each.shape) for each in found.values()} == {(tf.float32, count, 1)}


def test_the_network_is_at_hand_after_loading():
    bayes, x = fitted(*line(100, 0)), line(3, 0)[0]
    loaded = pickle.loads(pickle.dumps(bayes))
    assert bayes.model is not loaded.model
    assert isinstance(loaded.model, keras.Model)
    np.testing.assert_array_equal(loaded.model(x), bayes.model(x))
