import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import zoo
from keras import layers

import keras_ctk as ctk


def test_exact_regression_is_the_widest_posterior_of_the_oracle_that_is_not_rejected():
    trained = problems.regression()
    x, y = problems.regression_data(200, seed=1)
    [(f, jacobian)] = oracle.linearise(trained.model, x)

    def predictive(alpha, sigma):
        covariance = oracle.covariance(oracle.curvature("gaussian", *trained.train, sigma), alpha)
        variance = oracle.output_covariance(jacobian, covariance).ravel() + sigma**2
        return scipy.stats.norm(f.ravel(), np.sqrt(variance))

    bayes = ctk.ConnectivityLaplace(trained.model)
    report = problems.fit(bayes, trained.x, trained.y, validation_data=(x, y)).report
    want = predictive(report.prior_scale, report.noise_scale)
    assert report.spread == 1
    assert oracle.relative_error(bayes(x).stddev(), want.std()) < 1e-3
    grid = [(a, s) for a in np.logspace(-2, 2, 17) for s in np.linspace(0.1, 0.5, 21)]
    losses = {point: -predictive(*point).logpdf(y) for point in grid}
    best = min(losses.values(), key=np.mean)
    limit = best.mean() + scipy.stats.sem(best)
    assert bayes.evaluate(x, y, verbose=0) < limit
    widest = max(alpha for (alpha, _), each in losses.items() if each.mean() <= limit)
    assert report.prior_scale == pytest.approx(min(widest, 20), rel=0.3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classifier", {"method": "exact"}),
        ("classifier", {"method": "rto"}),
        ("classifier", {"method": "low_rank", "likelihood": "one_hot", "noise_scale": 0.2}),
        ("binary", {"method": "exact"}),
    ],
    ids=str,
)
@pytest.mark.ci_cases("classifier-{'method': 'rto'}", "binary-{'method': 'exact'}")
def test_never_worse_than_the_defaults_or_temperature_scaling(name, options):
    trained = getattr(problems, name)()
    x, y = problems.class_data(300, 3 if name == "classifier" else 2, seed=1)
    bayes = ctk.ConnectivityLaplace(trained.model, **options)
    default = problems.fit(bayes, trained.x, trained.y).evaluate(x, y, verbose=0)
    logits = (trained.model if "likelihood" in options else trained.reader)(x).numpy().astype(float)
    if name == "binary":
        logits = np.hstack([0 * logits, logits])
    scaled = scipy.optimize.minimize_scalar(
        lambda t: -scipy.special.log_softmax(logits / np.exp(t), axis=1)[range(300), y].mean()
    )
    tuned = problems.fit(bayes, trained.x, trained.y, validation_data=(x, y)).evaluate(
        x, y, verbose=0
    )
    assert tuned < default
    assert tuned < scaled.fun + 1e-5


@pytest.mark.parametrize("method", ["exact", pytest.param("rto", marks=pytest.mark.exhaustive)])
def test_both_kinds_of_uncertainty_are_stable_between_small_validation_sets(method):
    trained, (x, y) = problems.binary(), problems.class_data(300, 2, seed=1)
    bayes, parts = ctk.ConnectivityLaplace(trained.model, method=method), []
    for rows in np.split(np.arange(300), 6):
        problems.fit(bayes, trained.x, trained.y, validation_data=(x[rows], y[rows]))
        found = bayes.uncertainty(x, verbose=0)
        parts.append([found.aleatoric.mean(), found.epistemic.mean()])
    assert np.all(np.max(parts, 0) < 3 * np.min(parts, 0))


def test_a_classifier_is_tuned_to_the_mode_of_the_documented_prior():
    trained, (x, y) = problems.binary(), problems.class_data(50, 2, seed=1)
    y[::2] = 1  # So that a bias is due.
    bayes = ctk.ConnectivityLaplace(trained.model, method="kronecker")
    untuned = problems.fit(bayes, trained.x, trained.y).report.spread
    logits, (nodes, weights) = bayes.function_distribution(x), scipy.special.roots_hermitenorm(200)
    mean, deviation = logits.mean().numpy(), logits.stddev().numpy()

    options = {"validation_data": (x, y, np.full(50, 7.0))}  # The weights' scale plays no part.
    report = problems.fit(bayes, trained.x, trained.y, **options).report

    def objective(logs):
        (spread, temperature), bias = np.exp(logs[:2]), logs[2]
        draws = (mean + spread * deviation * nodes) / temperature + bias
        draws *= 2 * y[:, None] - 1
        loss = -np.log(scipy.special.expit(draws) @ weights / weights.sum()).sum()
        return loss - scipy.stats.norm(0, [0.5, 1, 1]).logpdf([logs[0] - logs[1], *logs[1:]]).sum()

    want = np.exp(scipy.optimize.minimize(objective, [0, 0, 0]).x)
    found = report.spread / untuned, report.temperature, *np.exp(report.class_bias)
    np.testing.assert_allclose(found, want, rtol=0.01)


def test_given_scales_are_kept():
    trained = problems.regression()
    bayes = ctk.ConnectivityLaplace(trained.model, prior_scale=0.3, noise_scale=2.0)
    want = problems.fit(bayes, trained.x, trained.y)(trained.x_test).stddev()
    problems.fit(bayes, trained.x, trained.y, validation_data=(trained.x_test, trained.y_test))
    assert (bayes.report.prior_scale, bayes.report.noise_scale, bayes.report.spread) == (0.3, 2, 1)
    np.testing.assert_allclose(bayes(trained.x_test).stddev(), want, rtol=1e-6)


@pytest.mark.parametrize("method", ["exact", "rto"])
@pytest.mark.ci_cases("exact")
def test_each_column_gets_its_own_noise(method):
    model = problems.mlp(3, layers.Dense(2))
    x = problems.regression_data(2000)[0]
    y = model(x).numpy() + np.random.default_rng(1).normal(size=(2000, 2)) * [0.1, 3]
    bayes = problems.fit(ctk.ConnectivityLaplace(model, method=method), x, y, validation_split=0.5)
    residual = (y - model(x).numpy())[1000:]
    np.testing.assert_allclose(bayes(x).stddev().numpy().mean(0), residual.std(0), rtol=0.03)


def test_validation_split_holds_out_the_end():
    trained = problems.regression()
    x, y, bayes = trained.x, trained.y, ctk.ConnectivityLaplace(trained.model)
    split = problems.fit(bayes, x, y, validation_split=0.25).report
    assert problems.fit(bayes, x[:52], y[:52], validation_data=(x[52:], y[52:])).report == split
    with pytest.raises(ValueError, match="no examples on one side"):
        problems.fit(bayes, x, y, validation_split=1.0)
    with pytest.raises(ValueError, match="no labels"):
        problems.fit(bayes, x, y, validation_data=x)


@pytest.mark.parametrize(
    ("units", "activation", "loss"), [(1, "sigmoid", zoo.BINARY), (2, "softmax", zoo.SPARSE)]
)
@pytest.mark.ci_cases("2-softmax-sparse_categorical_crossentropy")
def test_the_base_rate_comes_back_after_class_weight(units, activation, loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 3)).astype("float32")
    y = (rng.random(6000) < scipy.special.expit(x[:, 0] - 2.7)) * 1
    model, weights = problems.mlp(3, layers.Dense(units, activation), loss=loss), {0: 1, 1: 10}
    model.fit(x[:2000], y[:2000], 500, 30, class_weight=weights, verbose=0)
    bayes = ctk.ConnectivityLaplace(model, prior_scale=1.0)
    problems.fit(
        bayes,
        x[:2000],
        y[:2000],
        class_weight=weights,
        validation_data=(x[2000:4000], y[2000:4000]),
    )
    assert model(x[4000:]).numpy()[:, -1].mean() > 0.3
    assert bayes.predict(x[4000:], verbose=0)[:, -1].mean() == pytest.approx(y.mean(), abs=0.02)


def test_an_underconfident_posterior_is_warned_of_unless_it_is_tuned():
    model, known = problems.reference("softmax_cnn")
    with pytest.warns(ctk.ReliabilityWarning, match="far less confident.*right.*validation_data"):
        problems.fit(ctk.LinearizedLaplace(model, prior_scale=1.0), known["x"], known["y"])
    trained = problems.regression()
    bayes = ctk.ConnectivityLaplace(
        trained.model, method="low_rank", rank=1, noise_scale=0.2, prior_scale=9.0
    )
    with pytest.warns(ctk.ReliabilityWarning, match="far less confident.*variance"):
        problems.fit(bayes, trained.x, trained.y)
    problems.fit(bayes, trained.x, trained.y, validation_data=(trained.x_test, trained.y_test))


@pytest.mark.parametrize("name", ["classifier", "binary"])
def test_validation_data_without_mistakes_or_without_a_class(name):
    trained = getattr(problems, name)()
    x, y = problems.class_data(200, 3 if name == "classifier" else 2, seed=1)
    bayes = ctk.ConnectivityLaplace(trained.model)
    default = problems.fit(bayes, trained.x, trained.y).evaluate(x, y, verbose=0)
    right = bayes(x).mode().numpy().ravel() == y
    right &= bayes(x).log_prob(y).numpy() > np.log(0.7)
    with pytest.warns(ctk.ReliabilityWarning, match="Every validation label.*keeps its defaults"):
        problems.fit(bayes, trained.x, trained.y, validation_data=(x[right], y[right]))
    assert bayes.evaluate(x, y, verbose=0) == pytest.approx(default)
    with pytest.warns(ctk.ReliabilityWarning, match="classes are missing"):
        problems.fit(bayes, trained.x, trained.y, validation_data=(x[y == 1], y[y == 1]))
    assert bayes.report.class_bias == 0


def test_a_sequence_of_varying_length_has_one_noise():
    squeezed = layers.Dense(1), layers.Lambda(lambda t: t[..., 0])
    model = keras.Sequential([keras.Input((None, 2)), *squeezed])
    x, y = zoo.normal(5, 2), zoo.normal(5)
    bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian")
    problems.fit(bayes, x, y, validation_split=0.5)
    assert np.ndim(bayes.report.noise_scale) == 0
    assert bayes(zoo.normal(7, 2)).stddev().shape == (13, 7)


def test_the_exact_posterior_keeps_its_precision_when_tuning_widens_the_prior():
    model = problems.mlp(1, layers.Dense(30, "tanh"), layers.Dense(1))
    x, far = np.linspace(-1, 1, 300)[:, None], np.array([[3.0], [4.0], [5.0], [6.0]])
    options = {"method": "exact", "noise_scale": 1e-3, "jit_compile": False}
    tuned = ctk.ConnectivityLaplace(model, **options)
    problems.fit(tuned, x, model(x), validation_data=(far, model(far) + 30))
    assert tuned.report.prior_scale > 1e3
    given = ctk.ConnectivityLaplace(model, prior_scale=tuned.report.prior_scale, **options)
    wanted = problems.variance(problems.fit(given, x, model(x)), far)
    np.testing.assert_allclose(problems.variance(tuned, far), wanted, rtol=1e-3)
