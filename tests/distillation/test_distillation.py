"""A distilled model against the dense oracle of its posterior."""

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
from keras import layers

import keras_ctk as ctk
from keras_ctk._distillation import fidelity
from keras_ctk._distillation.far_inputs import far_inputs
from keras_ctk._distillation.features import Features
from keras_ctk._distillation.head import _reader_and_scale

pytestmark = pytest.mark.xdist_group("distillation")
X, Y = problems.regression_data(2300)
TRAIN, VALIDATION, HELD, NEW = slice(300), slice(300, 600), slice(600, 1099), slice(2200, None)
SCALES = {"prior_scale": 1.0, "noise_scale": 0.2, "jit_compile": False}


@problems.shared
def network():
    model = problems.mlp(3, layers.Dense(8, "relu"), layers.Dense(1))
    model.fit(X[TRAIN], Y[TRAIN], 300, 100, verbose=0)
    return model


def posterior(model=None, **options):
    bayes = ctk.ConnectivityLaplace(model or network(), **{"method": "exact"} | SCALES | options)
    return problems.fit(bayes, X[TRAIN], Y[TRAIN])


@functools.cache
def distilled():
    bayes = posterior()
    return bayes, bayes.distill(X[TRAIN], verbose=0)


def true_variance(x):
    (f, jacobian), (_, new) = (oracle.linearise(network(), each)[0] for each in (X[TRAIN], x))
    covariance = oracle.covariance(oracle.curvature("gaussian", f, jacobian, 0.2), 1.0)
    return oracle.output_covariance(new, covariance).ravel()


def test_it_has_the_networks_mean_and_nearly_the_oracles_variance_also_far_away():
    fast = distilled()[1]
    for scale, side in ((1, "near"), (4, "far")):
        x = scale * X[NEW]
        found, wanted = problems.variance(fast, x).ravel(), true_variance(x)
        np.testing.assert_allclose(fast.predict(x, verbose=0), network()(x), atol=1e-5)
        assert scipy.stats.spearmanr(found, wanted).statistic > 0.85
        assert 0.67 < np.median(found / wanted) < 1.5
        assert getattr(fast.fidelity.rank_correlation, side) > 0.85
    assert type(fast(X[NEW])) is type(distilled()[0](X[NEW]))
    assert fast.report.method == "distilled"


def test_fidelity_is_measured_on_the_validation_inputs():
    bayes, x = distilled()[0], X[VALIDATION][:100]
    fast = bayes.distill(X[TRAIN], validation_data=(x, Y[VALIDATION][:100]), verbose=0)
    found, wanted = problems.variance(fast, x).ravel(), true_variance(x)
    correlation = scipy.stats.spearmanr(found, wanted).statistic
    assert fast.fidelity.rank_correlation.near == pytest.approx(correlation, abs=1e-3)
    assert fast.fidelity.variance_ratio.near == pytest.approx(np.median(found / wanted), rel=1e-2)


def test_a_head_that_cannot_follow_the_posterior_says_so():
    """The variance depends on a token that the hidden features hardly show."""
    rng = np.random.default_rng(0)
    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(400, 1)])
    model.add(layers.Dense(1))
    model.set_weights([rng.normal(size=(400, 1)), np.ones((1, 1)), np.zeros(1)])
    x = np.repeat(np.arange(400), np.where(np.arange(400) % 2, 1, 30))
    bayes = ctk.LinearizedLaplace(model, likelihood="gaussian", method="exact", **SCALES)
    problems.fit(bayes, x, model.predict(x, 10_000, 0))
    with pytest.warns(ctk.ReliabilityWarning, match="follows the posterior poorly"):
        correlation = bayes.distill(np.arange(400), verbose=0).fidelity.rank_correlation
    assert correlation.near < 0.5
    assert np.isnan(correlation.far)  # Swapping an input of one token gives another real input.


@pytest.mark.parametrize("method", ["exact", "kronecker", "rto", "low_rank", "diagonal"])
@pytest.mark.ci_cases("kronecker")
def test_every_method_is_followed_and_rescaling_changes_nothing(method):
    model = network()
    bayes = posterior(model, method=method, num_samples=256)
    found = problems.variance(bayes.distill(X[TRAIN], verbose=0), X[NEW])
    wanted = problems.variance(bayes, X[NEW])
    assert scipy.stats.spearmanr(found, wanted).statistic > 0.8
    assert 0.8 < np.median(found / wanted) < 1.25
    problems.rescale_units(model, exactly=True)  # Training the head amplifies any rounding.
    again = posterior(model, method=method, num_samples=256).distill(X[TRAIN], verbose=0)
    assert oracle.relative_error(problems.variance(again, X[NEW]), found) < 1e-4


def test_a_shifted_mean_is_followed_and_what_is_left_is_reported():
    """The update moves the mean so far that the head misses it by a visible amount."""
    bayes = posterior()
    bayes.update(X[HELD], Y[HELD] + 4 * X[HELD, 2] ** 2, verbose=0)
    fast = bayes.distill(X[TRAIN], verbose=0)
    wanted, plain = bayes.predict(X[NEW], verbose=0), network()(X[NEW]).numpy()
    errors = np.abs(fast.predict(X[NEW], verbose=0) - wanted)
    assert errors.mean() < 0.25 * np.abs(plain - wanted).mean()
    own, distilled = (problems.variance(each, X[NEW]) for each in (bayes, fast))
    assert 0.5 < np.mean((errors**2 + own) / distilled) < 2 < np.mean((errors**2 + own) / own)
    in_deviations = np.median(errors / np.sqrt(own))
    assert fast.fidelity.mean_error.near == pytest.approx(in_deviations, rel=0.5)


def test_a_mean_that_is_far_off_is_a_warning():
    variance = np.arange(1.0, 9.0)
    with pytest.warns(ctk.ReliabilityWarning, match="3 standard deviations off"):
        fidelity.measure([(np.arange(8) % 2, variance, variance, 9 * variance)])


def test_it_stays_wide_between_the_settings_of_a_machine_with_little_noise():
    """The inputs are functions of a few settings, so the variance leaps by orders between them."""
    rng = np.random.default_rng(0)

    def readings(settings, count):
        setting, wear = rng.choice(settings, count), rng.uniform(-1, 1, count)
        x = np.c_[setting, setting**2 + 0.1 * wear, np.sin(3 * setting)].astype("float32")
        return x, network().predict(x, count, 0) + 1e-3 * rng.normal(size=(count, 1))

    (x, y), validation = (readings([-2, -1.5, -1, 1, 1.5, 2], count) for count in (600, 100))
    bayes = ctk.ConnectivityLaplace(network(), method="exact", **SCALES | {"noise_scale": 1e-3})
    fast = problems.fit(bayes, x, y).distill(x, validation_data=validation, verbose=0)
    near, gap = validation[0], readings([-0.5, 0, 0.5], 100)[0]
    wanted, found = ([problems.variance(m, each) for each in (near, gap)] for m in (bayes, fast))
    assert np.median(wanted[1]) > 100 * np.median(wanted[0])
    assert 0.5 < np.median(found[0] / wanted[0]) < 2
    assert np.median(found[1] / wanted[1]) > 0.25


def test_a_classifier_keeps_its_probabilities_and_is_tuned_again():
    trained, (x, y) = problems.classifier(), problems.class_data(1000, seed=1)
    bayes = ctk.ConnectivityLaplace(trained.model, method="exact", prior_scale=1.0)
    fast = problems.fit(bayes, trained.x, trained.y).distill(x[:400], verbose=0)
    wanted = bayes.predict(x[400:], verbose=0)
    errors = (np.abs(each.predict(x[400:], verbose=0) - wanted) for each in (fast, trained.model))
    assert np.mean(next(errors)) < 0.3 * np.mean(next(errors))
    with pytest.raises(RuntimeError, match="keeps none"):
        fast.familiarity(x)

    y[::3] = np.roll(y[::3], 1)
    tuned = bayes.distill(trained.x, validation_data=(x[:400], y[:400]), verbose=0)
    assert tuned.report.spread == 1
    tuned.compile(metrics=["accuracy", ctk.metrics.BrierScore()])
    loss, accuracy, _ = tuned.evaluate(x[400:], y[400:], verbose=0)
    assert loss < fast.evaluate(x[400:], y[400:], verbose=0) - 0.05
    assert accuracy == pytest.approx(
        np.mean(tuned.predict(x[400:], verbose=0).argmax(1) == y[400:])
    )
    assert np.mean(tuned.familiarity(x[400:]) < 0.1) == pytest.approx(0.1, abs=0.05)
    assert np.mean(tuned.familiarity(x[400:] + 6) < 0.1) > 0.8
    with pytest.raises(ValueError, match="fitted or tuned on"):
        tuned.conformalize(x[:400], y[:400], verbose=0)


def test_a_regression_keeps_its_noise_unless_the_labels_reject_it():
    bayes = ctk.ConnectivityLaplace(network(), noise_scale="constant", method="exact")
    problems.fit(bayes, X[TRAIN], Y[TRAIN], validation_data=(X[VALIDATION], Y[VALIDATION]))
    same = bayes.distill(X[TRAIN], validation_data=(X[VALIDATION], Y[VALIDATION]), verbose=0)
    assert (same.report.noise_scale, same.report.spread) == (bayes.report.noise_scale, 1)
    noisier = X[HELD], Y[HELD] + np.random.default_rng(5).normal(size=499)
    other = bayes.distill(X[TRAIN], validation_data=noisier, verbose=0)
    assert other.report.noise_scale == pytest.approx(1, abs=0.15)


def test_a_guarantee_must_be_renewed_and_the_posterior_keeps_its_own():
    bayes = posterior()
    bayes.conformalize(X[HELD], Y[HELD], verbose=0)
    before, fast = bayes.predict_interval(X[NEW]), bayes.distill(X[TRAIN], verbose=0)
    with pytest.raises(RuntimeError, match="guarantee has ended"):
        fast.predict_interval(X[NEW])
    fast.conformalize(X[HELD], Y[HELD], verbose=0)
    lower, upper = (end[:, 0] for end in fast.predict_interval(X[HELD], 0.9))
    assert np.sum((lower <= Y[HELD]) & (Y[HELD] <= upper)) == 450
    np.testing.assert_array_equal(bayes.predict_interval(X[NEW]), before)
    kept = weakref.ref(bayes._fitted().predictor.covariance)
    del bayes
    gc.collect()
    assert kept() is None


def test_a_stream_with_labels_is_read_once_and_gives_the_same_head():
    bayes, fast = distilled()
    batches = ((X[n : n + 50], Y[n : n + 50]) for n in range(0, 300, 50))
    again = bayes.distill(batches, verbose=0)
    np.testing.assert_array_equal(problems.variance(again, X[NEW]), problems.variance(fast, X[NEW]))


def test_what_is_refused():
    bayes, fast = distilled()
    with pytest.raises(ValueError, match="at least 20 inputs, and got 5"):
        bayes.distill(X[:5])
    with pytest.raises(ValueError, match="NaN"):
        bayes.distill(X * np.nan)
    with pytest.raises(ValueError, match="`validation_data` is in the posterior"):
        bayes.distill(X, validation_data=(X[TRAIN], Y[TRAIN]))
    with pytest.raises(ValueError, match="`validation_data` has no labels"):
        bayes.distill(X, validation_data=X[HELD])
    with pytest.raises(ValueError, match="fitted or tuned on"):
        bayes.distill(X[HELD], verbose=0).conformalize(X[HELD], Y[HELD], verbose=0)
    with pytest.raises(ValueError, match="describes each one alone"):
        fast.function_distribution(X[NEW], "joint")
    with pytest.raises(TypeError, match="call `distill"):
        ctk.Distilled(network())
    with pytest.raises(NotImplementedError, match="Fit the posterior"):
        fast.fit(X, Y)


def test_altered_inputs_that_the_model_fails_on_are_left_out():
    model = problems.mlp(3, layers.Activation(keras.ops.log), layers.Dense(1))
    bayes = ctk.ConnectivityLaplace(model, method="exact", **SCALES)
    x = np.exp(X[TRAIN])
    fast = problems.fit(bayes, x, Y[TRAIN]).distill(x, verbose=0)
    assert 0.8 < np.median(problems.variance(fast, x) / problems.variance(bayes, x)) < 1.25


def test_tokens_and_codes_are_only_swapped_and_with_their_mask():
    rng = np.random.default_rng(0)
    tokens = rng.integers(5, size=(200, 6)) * 10
    x = {"tokens": tokens, "mask": tokens > 0, "codes": tokens[:, :2] * 1.0, "real": X[:200]}
    far = far_inputs(x, rng)
    assert tf.nest.map_structure(lambda e: (e.shape, e.dtype), far) == {
        name: (each.shape, each.dtype) for name, each in x.items()
    }
    assert set(far["tokens"].flat) == set(far["codes"].flat) == {0, 10, 20, 30, 40}
    np.testing.assert_array_equal(far["mask"], far["tokens"] > 0)
    assert 0.1 < np.mean(far["tokens"] != tokens) < 0.5
    assert np.isin(far["real"], X).mean() < 0.5
    texts = far_inputs(np.array(["a b c d", "e f g h"] * 50, object), rng)
    assert {len(text.split()) for text in texts} == {4}
    assert len(set(texts)) > 30


def test_one_extreme_input_does_not_show_in_the_scales():
    scales = []
    for extreme in (1e3, 1e4):
        rows = np.r_[X[:500], [[extreme, 0, 0]]].astype("float32")[:, None]
        reader, scale = _reader_and_scale(Features(rows, [rows**2]))
        scales.append(np.concatenate([np.ravel(e) for e in tf.nest.flatten((reader, scale))]))
    np.testing.assert_array_equal(*scales)
