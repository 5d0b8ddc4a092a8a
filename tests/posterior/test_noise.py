"""Noise that differs by column, varies with the input, or is correlated between outputs."""

import functools

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._posterior.noise.correlation import shrunk_correlation

pytestmark = pytest.mark.xdist_group("noise")
X = np.random.default_rng(0).uniform(-3, 3, (6000, 1)).astype("float32")
NORMAL = np.random.default_rng(1).normal(size=(6000, 6))
SIGMA = 0.05 + (X + 3) ** 2 / 40
Y = np.sin(2 * X) + SIGMA * NORMAL[:, :1]


def fitted(model, x, y, validation=None, **options):
    bayes = ctk.ConnectivityLaplace(model, **{"jit_compile": False, "method": "exact"} | options)
    return problems.fit(bayes, x, y, validation_data=validation)


def on_wave(y, validated=True, model=None, **options):
    held = (X[2000:2500], y[2000:2500]) if validated else None
    return fitted(model or wave(), X[:2000], y[:2000], held, **options)


@functools.cache
def wave():
    model = problems.mlp(1, layers.Dense(24, "relu"), layers.Dense(12, "tanh"), layers.Dense(1))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 3000)),
        "mse",
        steps_per_execution=100,
    )
    model.fit(X[:2000].repeat(150, 0), Y[:2000].repeat(150, 0), 100, verbose=0)
    return model


@pytest.mark.parametrize(
    ("validated", "options"),
    [
        (False, {}),
        (True, {}),
        (True, {"method": "kronecker", "noise_scale": "varying"}),
        (True, {"method": "rto", "likelihood": "student_t", "jit_compile": True}),
    ],
    ids=str,
)
@pytest.mark.ci_cases("False-{}", "True-{}")
def test_varying_noise_comes_near_the_truth(validated, options):
    truth = -scipy.stats.norm(np.sin(2 * X), SIGMA).logpdf(Y)[3000:].mean()
    bayes = on_wave(Y, validated, **options)
    assert (bayes.report.noise, type(bayes.report.noise_scale)) == ("varying", float)
    assert bayes.evaluate(X[3000:], Y[3000:], verbose=0) < truth + 0.15
    if not options:
        aleatoric = bayes.uncertainty(X[:2000]).aleatoric
        assert bayes.report.noise_scale**2 == pytest.approx(aleatoric.mean(), rel=1e-4)
        assert bayes.uncertainty(100 * X[:9]).aleatoric.max() <= aleatoric.max() * 1.001
        constant = on_wave(Y, validated, noise_scale="constant")
        assert constant.evaluate(X[3000:], Y[3000:], verbose=0) > truth + 0.35


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.ci_cases("False")
def test_constant_noise_is_left_constant(validated):
    for column in NORMAL.T:
        bayes = on_wave(wave()(X).numpy() + 0.3 * column[:, None], validated)
        assert bayes.report.noise == "constant"
        assert np.ptp(bayes.uncertainty(X[:50]).aleatoric) == 0


def test_validation_data_has_the_last_word():
    y = np.r_[Y[:2000], np.sin(2 * X[2000:]) + 0.4 * NORMAL[2000:, :1]]
    assert on_wave(y).report.noise == "constant"


def test_varying_noise_is_invariant_saved_and_exported(tmp_path):
    bayes, model = on_wave(Y), keras.models.clone_model(wave())
    want = bayes(X[-50:]).stddev()
    model.set_weights(wave().get_weights())
    problems.rescale_units(model)
    rescaled = on_wave(Y, model=model, likelihood="gaussian")
    np.testing.assert_allclose(rescaled(X[-50:]).stddev(), want, rtol=1e-3)
    bayes.save(tmp_path / "posterior.keras")
    loaded = keras.saving.load_model(tmp_path / "posterior.keras")
    assert loaded.report == bayes.report
    loaded.export(tmp_path / "served", verbose=False)
    module = tf.saved_model.load(tmp_path / "served")
    served = module.serve(X[-50:])
    np.testing.assert_allclose(served["stddev"], want, rtol=1e-4)


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [layers.Dense(4, "relu"), layers.TimeDistributed(layers.Dense(1))],
        lambda: [layers.Conv1D(4, 1, activation="relu"), layers.Conv1D(1, 1)],
        lambda: [
            layers.Dense(4, "relu"),
            layers.Dense(1),
            layers.Flatten(),
            layers.Reshape((5, 1)),
        ],
    ],
    ids=["time distributed", "convolution", "reshaped"],
)
@pytest.mark.ci_cases("time distributed", "reshaped")
def test_each_position_has_its_own_features_whose_scale_does_not_matter(stack):
    model = keras.Sequential([keras.Input((5, 1)), *stack()])
    x, noise, found = X.reshape(-1, 5, 1), NORMAL[:, 0].reshape(-1, 5, 1), []
    sigma = np.exp(np.abs(x) / 2 + np.arange(5)[:, None] / 4)
    for scale in (1, 100):
        weights = [[1, -1, 1, -1], [1, 1, -1, -1], [1, 1, -1, -1], [1]]
        triples = zip(weights, (scale, scale, 1 / scale, 1), model.weights, strict=True)
        model.set_weights([k * np.reshape(w, v.shape) for w, k, v in triples])
        y = model(x).numpy() + sigma * noise
        bayes = fitted(model, x, y, likelihood="gaussian", noise_scale="varying")
        found.append(np.sqrt(bayes.uncertainty(x).aleatoric))
    assert np.sqrt(np.mean(np.log(found[0] / sigma) ** 2)) < 0.12
    np.testing.assert_allclose(*found, rtol=1e-3)


@functools.cache
def forecaster():
    return problems.mlp(1, layers.Dense(3, "tanh"), layers.Dense(6))


@pytest.mark.parametrize("method", ["exact", "rto"])
def test_each_column_has_its_own_noise_without_validation_data(method):
    model, x, scales = forecaster(), X[:200], np.geomspace(0.03, 3, 6)
    y = model(x).numpy() + scales * NORMAL[:200]
    bayes = fitted(model, x, y, method=method, num_samples=400, rtol=0.01, prior_scale=1.0)
    sigma = np.sqrt(bayes.uncertainty(x[:1]).aleatoric[0])
    np.testing.assert_allclose(sigma, scales * np.sqrt(np.mean(NORMAL[:200] ** 2, 0)), rtol=0.03)
    assert bayes.report.noise_scale == pytest.approx(np.sqrt(np.mean(sigma**2)), rel=1e-5)
    [(f, jacobian)] = oracle.linearise(model, x)
    covariance = oracle.covariance(oracle.curvature("gaussian", f, jacobian, sigma), 1.0)
    want = np.einsum("ntkk->k", oracle.output_covariance(jacobian, covariance)) / 200
    rtol = 1e-3 if method == "exact" else 0.2
    np.testing.assert_allclose(problems.variance(bayes, x).mean(0), want, rtol=rtol)


@pytest.mark.parametrize(("count", "validated"), [(500, False), (500, True), (60, False)])
def test_an_interval_for_the_total_of_correlated_outputs(count, validated, tmp_path):
    model, coverages = forecaster(), []
    y = model(X).numpy() + 0.2 * NORMAL.cumsum(1)
    for start in range(0, 1500, count * 3 // 2):
        rows, held = slice(start, start + count), slice(2000 + start, 2200 + start)
        bayes = fitted(model, X[rows], y[rows], (X[held], y[held]) if validated else None)
        joint = bayes.predict_distribution(X[4000:], covariance="outputs")
        covariance = joint.covariance().numpy()
        errors = np.abs((y[4000:] - joint.mean().numpy()).sum(1))
        coverages.append(np.mean(errors < 1.645 * np.sqrt(covariance.sum((1, 2)))))
    assert 0.86 < np.mean(coverages) < 0.94
    np.testing.assert_allclose(joint.stddev(), bayes(X[4000:]).stddev(), rtol=1e-4)
    want = scipy.stats.multivariate_normal(joint.mean()[0], covariance[0]).logpdf(y[4000])
    assert joint.log_prob(y[4000:].reshape(-1, 2, 3)).numpy()[0] == pytest.approx(want, rel=1e-3)
    if validated:
        bayes.save(tmp_path / "posterior.keras")
        loaded = keras.saving.load_model(tmp_path / "posterior.keras")
        again = loaded.predict_distribution(X[4000:], "outputs").covariance()
        np.testing.assert_allclose(again, covariance, rtol=1e-5)


def test_the_outputs_covariance_is_the_posteriors_plus_the_noises():
    model, far = forecaster(), 3 * X[:4]
    bayes = fitted(model, X[:900] / 30, model(X[:900] / 30) + NORMAL[:900] / 10, noise_scale=0.1)
    want = bayes.function_distribution(far, "outputs").covariance() + np.eye(6) / 100
    got = bayes.predict_distribution(far, "outputs").covariance()
    assert np.abs(want[:, 0, 1]).max() > 0.01
    np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.mark.parametrize("count", [1, 2, 5, 40])
@pytest.mark.parametrize("missing", [0, 0.5])
def test_the_correlation_is_sound_for_few_examples(count, missing):
    rng = np.random.default_rng(0)
    counted = rng.random((count, 30)) >= missing
    for residuals in (rng.normal(size=(count, 30)).cumsum(1), np.ones((count, 30))):
        found = shrunk_correlation(residuals * counted, counted, np.ones(count))
        np.testing.assert_array_equal(found.diagonal(), 1)
        assert np.linalg.eigvalsh(found).min() > 1e-4


def test_a_covariance_that_cannot_be_held_or_is_not_known_is_refused():
    model, y = forecaster(), NORMAL[:50]
    with pytest.raises(MemoryError, match=r"correlation between 6 outputs.*memory_budget"):
        fitted(model, X[:50], y, memory_budget=2**17).predict_distribution(X[:2], "outputs")
    with pytest.raises(MemoryError, match=r"6 outputs for each of 6,000 inputs"):
        fitted(model, X[:50], y, memory_budget=2**20).predict_distribution(X, "outputs")
    model = keras.Sequential([keras.Input((None, 1)), layers.Dense(1)])
    bayes = fitted(model, X[:60].reshape(20, 3, 1), Y[:60].reshape(20, 3, 1), likelihood="gaussian")
    with pytest.raises(ValueError, match="between 4 outputs is not known"):
        bayes.predict_distribution(X[:8].reshape(2, 4, 1), "outputs")


@pytest.mark.parametrize("method", ["exact", "kronecker", "rto", "low_rank"])
@pytest.mark.ci_cases("exact", "kronecker")
def test_tuning_keeps_the_intervals_wide_away_from_the_data(method):
    """The network is the true function, so the best prior on the validation data has no width."""
    model, x = wave(), X[np.abs(X[:, 0]) > 2][:1000]
    y = model(x).numpy() + 0.1 * NORMAL[:1000, :1]
    untuned = fitted(model, x[:900], y[:900], method=method, prior_scale=1.0)
    tuned = fitted(model, x[:900], y[:900], (x[900:], y[900:]), method=method)
    gap = np.zeros((1, 1))
    assert problems.variance(tuned, gap) >= problems.variance(untuned, gap) > 0.1
    assert tuned.evaluate(x, y, verbose=0) < untuned.evaluate(x, y, verbose=0) + 0.1
