"""Student's t, counts and `Custom`, against SciPy, quadrature and the dense oracle."""

import functools

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.integrate
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

import keras_ctk as ctk
from keras_ctk.likelihoods import Custom

tfd = tfp.distributions
pytestmark = pytest.mark.xdist_group("families")
X = problems.regression_data(6000)[0]
FEW, NEW, LEVELS = X[:150], X[-6:], np.array([0.05, 0.5, 0.95])


def fitted(model, x, y, validation=None, **options):
    bayes = ctk.ConnectivityLaplace(model, **{"jit_compile": False, "method": "exact"} | options)
    return problems.fit(bayes, x, y, validation_data=validation)


@functools.cache
def network(activation=None, units=1, loss="mse"):
    """It is the true function, so that the labels' noise is known."""
    model = problems.mlp(3, layers.Dense(4, "tanh"), layers.Dense(units, activation), loss=loss)
    model.layers[-1].bias.assign(np.full(units, 1.5))
    return model


def rates():
    return network("exponential", loss="poisson")


def counts(x, r=None):
    rate, rng = rates()(x).numpy()[:, 0], np.random.default_rng(1)
    return rng.poisson(rate if r is None else rng.gamma(r, rate / r))


def heavy(x):
    return network()(x).numpy()[:, 0] + 0.3 * np.random.default_rng(1).standard_t(3, len(x))


@functools.cache
def linearised(model):
    return oracle.linearise(model, FEW)[0], oracle.linearise(model, NEW)[0]


def output_covariance(model, hessian):
    """On `NEW`, given the Fisher matrix in the outputs on `FEW`."""
    (f, jacobian), (_, new) = linearised(model)
    g = np.einsum("nkp,nkl,nlq->pq", jacobian[:, 0], hessian(f[:, 0]), jacobian[:, 0])
    return oracle.output_covariance(new, oracle.covariance(g, 1.0))[:, 0]


def crps(cdf, y):
    below, above = (lambda t: cdf(t) ** 2, -np.inf, y), (lambda t: (1 - cdf(t)) ** 2, y, np.inf)
    return scipy.integrate.quad(*below)[0] + scipy.integrate.quad(*above)[0]


def test_student_t_against_scipy():
    y = heavy(FEW)
    bayes = fitted(
        network(), FEW, y, likelihood="student_t", noise_scale="constant", prior_scale=1.0
    )
    df, sigma = bayes.report.noise_shape, bayes.report.noise_scale
    best = scipy.stats.t.fit(y - network()(FEW).numpy()[:, 0], floc=0)
    assert df == pytest.approx(best[0], rel=0.01)
    assert best[2] < sigma < 1.1 * best[2]
    information = (df + 1) / (df + 3) / sigma**2
    variance = output_covariance(network(), lambda f: np.full((150, 1, 1), information))[:, 0]
    np.testing.assert_allclose(problems.variance(bayes, NEW), variance, rtol=1e-3)

    want, y = scipy.stats.t(df, network()(NEW).numpy(), np.sqrt(sigma**2 + variance)), heavy(NEW)
    np.testing.assert_allclose(bayes(NEW).log_prob(y), want.logpdf(y[:, None])[:, 0], atol=1e-3)
    quantiles = want.ppf(LEVELS[:, None, None])
    np.testing.assert_allclose(bayes.predict_quantiles(NEW, LEVELS), quantiles, atol=1e-3)
    np.testing.assert_allclose(bayes.predict_interval(NEW, 0.9), quantiles[::2], atol=1e-3)
    np.testing.assert_allclose(bayes.uncertainty(NEW).total, want.var(), rtol=1e-3)
    joint = bayes.predict_distribution(NEW, "outputs")
    np.testing.assert_allclose(joint.log_prob(y), bayes(NEW).log_prob(y), atol=1e-4)
    bayes.compile(metrics=[ctk.metrics.CRPS()])
    scores = [crps(lambda t, n=n: want.cdf(t)[n, 0], y[n]) for n in range(2)]
    wanted = -want.logpdf(y[:, None])[:2].mean(), np.mean(scores)
    np.testing.assert_allclose(bayes.evaluate(NEW[:2], y[:2], verbose=0), wanted, atol=1e-3)


def test_tails_too_heavy_for_a_variance_still_have_intervals():
    y = network()(X[:2000]).numpy() + np.random.default_rng(0).standard_t(1.3, (2000, 1))
    bayes = fitted(network(), X[:1000], y[:1000], likelihood="student_t")
    parts, (lower, upper) = bayes.uncertainty(NEW), bayes.predict_interval(X[1000:2000], 0.9)
    assert np.isinf(parts.aleatoric).all()
    assert np.isfinite(parts.epistemic).all()
    assert np.mean((lower <= y[1000:]) & (y[1000:] <= upper)) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("likelihood", ["auto", "negative_binomial"])
def test_counts_against_the_oracle_and_quadrature(likelihood):
    r = None if likelihood == "auto" else 3.0
    bayes = fitted(rates(), FEW, counts(FEW, r), likelihood=likelihood)
    assert bayes.report.likelihood == ("negative_binomial" if r else "poisson")
    a = 1 / bayes.report.noise_shape if r else 0
    variance = output_covariance(rates(), lambda mu: 1 / (mu + a * mu**2)[..., None])[:, 0, 0]
    rate = rates()(NEW).numpy()[:, 0].astype(float)
    np.testing.assert_allclose(problems.variance(bayes, NEW)[:, 0], variance / rate**2, rtol=1e-3)

    grid = np.arange(400)[:, None]
    nodes = scipy.stats.gamma(rate**2 / variance, scale=variance / rate).ppf(
        (np.arange(500)[:, None, None] + 0.5) / 500
    )
    given = scipy.stats.nbinom(1 / a, 1 / (1 + a * nodes)) if r else scipy.stats.poisson(nodes)
    want = given.pmf(grid).mean(0)
    got = bayes(NEW).prob(np.tile(grid[..., None], (1, 6, 1))).numpy()
    # Over a gamma rate, only a Poisson count is exactly negative binomial.
    assert np.abs(got - want).sum(0).max() < (0.04 if r else 0.005)
    np.testing.assert_allclose((got * grid**2).sum(0), (want * grid**2).sum(0), rtol=2e-3)
    total = np.sum(got * (grid - rate) ** 2, 0)
    np.testing.assert_allclose(bayes.uncertainty(NEW).total[:, 0], total, rtol=1e-3)
    np.testing.assert_allclose(bayes.uncertainty(NEW).epistemic[:, 0], variance, rtol=1e-3)
    quantiles = (got.cumsum(0) < LEVELS[:, None, None]).sum(1)[..., None]
    np.testing.assert_array_equal(bayes.predict_quantiles(NEW, LEVELS), quantiles)
    np.testing.assert_array_equal(bayes.predict_interval(NEW, 0.9), quantiles[::2])
    bayes.compile(metrics=[ctk.metrics.CRPS()])
    y = counts(NEW, r)
    wanted = -np.log(got[y, range(6)]).mean(), np.sum((got.cumsum(0) - (grid >= y)) ** 2) / 6
    np.testing.assert_allclose(bayes.evaluate(NEW, y, verbose=0), wanted, rtol=1e-4)


def test_overdispersed_counts_come_near_the_truth():
    y = counts(X, 2.0)
    model = problems.mlp(3, layers.Dense(8, "tanh"), layers.Dense(1, "softplus"), loss="poisson")
    model.fit(X[:2000], y[:2000], 500, 60, verbose=0)
    held = X[2000:3000], y[2000:3000]
    bayes = fitted(model, X[:2000], y[:2000], held, likelihood="negative_binomial")
    truth = scipy.stats.nbinom(2, 2 / (2 + rates()(X[3000:]).numpy()[:, 0])).logpmf(y[3000:])
    assert bayes.evaluate(X[3000:], y[3000:], verbose=0) < 0.03 - truth.mean()


def test_the_mean_of_counts_moves_to_the_mode():
    y = 2 * counts(FEW)
    bayes = fitted(rates(), FEW, y, shift_mean=True)
    (rate, jacobian), _ = linearised(rates())
    rate, jacobian, c = rate.ravel(), jacobian[:, 0, 0] / rate[:, 0], np.zeros(jacobian.shape[-1])
    for _ in range(30):
        moved = rate * np.exp(jacobian @ c)
        c += np.linalg.solve(
            np.eye(len(c)) + jacobian.T * moved @ jacobian, (y - moved) @ jacobian - c
        )
    np.testing.assert_allclose(bayes.predict(FEW, verbose=0)[:, 0], moved, rtol=1e-3)


def laplace(outputs):
    return tfd.Laplace(outputs, 0.4)


def test_custom_with_a_normal_is_the_gaussian_likelihood():
    y, normal = heavy(FEW), Custom(lambda outputs: tfd.Normal(outputs[:, 0], 0.4))
    ours, theirs = (
        fitted(network(), FEW, y, **e)
        for e in ({"likelihood": normal}, {"noise_scale": 0.4, "prior_scale": 1.0})
    )
    for bayes in (ours, theirs):
        bayes.compile(metrics=[ctk.metrics.CRPS()])
    for result in (
        lambda bayes: problems.variance(bayes, NEW),
        lambda bayes: bayes(NEW).log_prob(heavy(NEW)),
        lambda bayes: bayes.uncertainty(NEW).epistemic,
        lambda bayes: bayes.uncertainty(NEW).aleatoric,
        lambda bayes: bayes.predict_quantiles(NEW, LEVELS),
        lambda bayes: bayes.predict_interval(NEW),
        lambda bayes: bayes.evaluate(NEW, heavy(NEW), verbose=0),
    ):
        np.testing.assert_allclose(result(ours), result(theirs), rtol=1e-3, atol=1e-4)
    draws, want = ours(NEW).sample(4000, seed=(0, 1)).numpy(), theirs(NEW)
    np.testing.assert_allclose(draws.mean(0), want.mean(), atol=0.03)
    np.testing.assert_allclose(draws.std(0), want.stddev(), rtol=0.05)


def _diagonal(*entries):
    return np.stack(np.broadcast_arrays(*entries), -1)[..., None] * np.eye(len(entries))


@pytest.mark.parametrize(
    ("units", "make", "fisher", "tolerance"),
    [
        (1, laplace, lambda f: _diagonal(0 * f[:, 0] + 0.4**-2), 1e-3),
        (1, lambda f: tfd.Poisson(rate=f), lambda f: _diagonal(1 / f[:, 0]), 0.05),
        (
            2,
            lambda f: tfd.Normal(f[:, :1], f[:, 1:]),
            lambda f: _diagonal(1, 2) / f[:, 1:, None] ** 2,
            1e-3,
        ),
        (
            2,
            lambda f: tfd.Independent(tfd.Normal(f, 1.0), 1),
            lambda f: _diagonal(0 * f[:, 0] + 1, 1),
            1e-3,
        ),
        (2, tfd.MultivariateNormalDiag, lambda f: _diagonal(0 * f[:, 0] + 1, 1), 0.05),
    ],
    ids=["laplace", "poisson", "mean and scale", "two labels", "multivariate"],
)
@pytest.mark.ci_cases("mean and scale", "multivariate")
def test_the_curvature_of_custom_is_the_fisher_information(units, make, fisher, tolerance):
    model = rates() if units == 1 else network("softplus", 2)
    y = make(model(FEW)).sample(seed=(0, 0)).numpy()
    bayes = fitted(model, FEW, y, likelihood=Custom(make))
    got = bayes.function_distribution(NEW, "outputs").covariance()
    want = output_covariance(model, fisher)
    assert oracle.relative_error(got, want) < tolerance
    means = model(NEW).numpy()
    draws = [
        np.random.default_rng(0).multivariate_normal(m, c, 20_000)
        for m, c in zip(means, want, strict=True)
    ]
    each = make(tf.constant(np.concatenate(draws), tf.float32))
    labels = make(model(NEW)).sample(seed=(0, 1)).numpy()
    chances = np.nanmean(each.prob(labels.repeat(20_000, 0)).numpy().reshape(6, -1), 1)
    np.testing.assert_allclose(bayes(NEW).log_prob(labels), np.log(chances), atol=0.02)


CASES = {
    "student_t": (network, heavy, "student_t"),
    "poisson": (rates, counts, "auto"),
    "negative_binomial": (rates, lambda x: counts(x, 3.0), "negative_binomial"),
    "custom": (network, heavy, Custom(laplace)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.ci_cases("negative_binomial", "student_t")
def test_every_method_agrees_with_the_exact_one(name):
    model, labels, likelihood = CASES[name]
    given = {"likelihood": likelihood, "prior_scale": 1.0, "num_samples": 500}
    want = problems.variance(fitted(model(), FEW, labels(FEW), **given), FEW).mean()
    for method, most in {"rto": 1.15, "low_rank": 1.15, "kronecker": 3, "diagonal": 3}.items():
        got = problems.variance(fitted(model(), FEW, labels(FEW), method=method, **given), FEW)
        assert 0.85 < got.mean() / want < most


@pytest.mark.parametrize("name", CASES)
@pytest.mark.ci_cases("poisson")
def test_tuned_conformalized_rescaled_saved_and_exported(name, tmp_path):
    _, labels, likelihood = CASES[name]
    last = layers.Dense(1, "exponential" if CASES[name][0] is rates else None)
    model = problems.mlp(3, layers.Dense(4, "relu"), last, loss=CASES[name][0]().loss)
    y = labels(X[:2000])
    model.fit(X[:300], y[:300], 300, 100, verbose=0)
    data = X[:300], y[:300], (X[300:500], y[300:500])
    bayes = fitted(model, *data, likelihood=likelihood)
    bayes.conformalize(X[500:1500], y[500:1500], verbose=0)
    lower, upper = bayes.predict_interval(X[500:1500], 0.9)
    covered = np.mean((lower[:, 0] <= y[500:1500]) & (y[500:1500] <= upper[:, 0]))
    assert 0.9 <= covered <= 0.902

    ends, scores = bayes.predict_interval(NEW, 0.9), bayes(NEW).log_prob(y[:6])
    bayes.save(tmp_path / "posterior.keras")
    loaded = keras.saving.load_model(tmp_path / "posterior.keras", {"laplace": laplace})
    assert loaded.report == bayes.report
    np.testing.assert_allclose(loaded(NEW).log_prob(y[:6]), scores, rtol=1e-5)
    loaded.export(tmp_path / "served", verbose=False, coverage=0.9)
    module = tf.saved_model.load(tmp_path / "served")
    served = module.serve(NEW)
    np.testing.assert_allclose([served["lower"], served["upper"]], ends, rtol=1e-4, atol=1e-5)

    problems.rescale_units(model)
    rescaled = fitted(model, *data, likelihood=likelihood)
    np.testing.assert_allclose(rescaled(NEW).log_prob(y[:6]), scores, rtol=1e-3, atol=1e-3)


def test_custom_is_loaded_only_with_its_own_function(tmp_path):
    bayes = fitted(network(), FEW, heavy(FEW), likelihood=Custom(lambda f: laplace(f)))
    bayes.save(path := tmp_path / "posterior.keras")
    with pytest.raises((ValueError, TypeError), match=r"custom_objects=.'make_distribution'"):
        keras.saving.load_model(path)
    with pytest.raises(ValueError, match="this is another"):
        keras.saving.load_model(path, {"make_distribution": lambda f: tfd.Laplace(f, 0.5)})


@pytest.mark.exhaustive
def test_a_masked_label_of_custom_may_be_impossible():
    gamma, y = Custom(lambda rate: tfd.Gamma(3.0, 3 / rate)), counts(FEW) + 0.5
    want = fitted(rates(), FEW[1:], y[1:], likelihood=gamma, shift_mean=True)
    y[0], weight = np.nan, np.arange(150) > 0
    bayes = ctk.ConnectivityLaplace(rates(), likelihood=gamma, shift_mean=True, jit_compile=False)
    problems.fit(bayes, FEW, y, sample_weight=weight)
    got = bayes.evaluate(FEW, y, sample_weight=weight, verbose=0)
    assert got == pytest.approx(want.evaluate(FEW[1:], y[1:], verbose=0), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "label", "options", "message"),
    [
        (rates, -1, {}, "-1 is negative.*whole numbers"),
        (rates, 2.5, {"likelihood": "negative_binomial"}, "2.5 is fractional.*whole numbers"),
        (
            lambda: problems.mlp(3, layers.Dense(1, "relu")),
            1,
            {"likelihood": "poisson"},
            "rate, which must be positive",
        ),
        (rates, 1, {"noise_scale": "varying"}, "no noise scale"),
        (network, 1, {"likelihood": "student_t", "shift_mean": True}, "no `shift_mean`"),
        (network, 1, {"likelihood": Custom(lambda f: tfd.Normal(f[0], 1.0))}, "wrong shape"),
        (network, 1, {"likelihood": Custom(lambda f: tfd.Normal(f, f[:, 0]))}, "wrong shape"),
        (network, 1, {"likelihood": Custom(lambda f: f)}, "must return a.*Distribution"),
        (network, 1, {"likelihood": Custom(lambda f: tfd.Normal(f, -f))}, "valid distribution"),
        (rates, -1, {"likelihood": Custom(lambda f: tfd.Gamma(3.0, f))}, "every label is possible"),
    ],
)
def test_refusals(model, label, options, message):
    y = np.ones((150, model().output_shape[-1]))
    y[-1] = label
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(model(), 10 * FEW, y, **options)


def test_a_rate_that_reaches_zero_only_later_or_is_a_logarithm():
    model = problems.mlp(1, layers.Dense(1, "relu"), loss="poisson")
    model.set_weights([np.ones((1, 1)), np.ones(1)])
    x = np.r_[np.linspace(0, 1, 999), -2][:, None]
    with pytest.raises(ValueError, match="rate, which must be positive"):
        fitted(model, x, np.ones(1000))
    with pytest.raises(ValueError, match="rate, which must be positive"):
        fitted(model, x[:-1], np.ones(999)).predict(x, verbose=0)
    model.compile(loss=tf.nn.log_poisson_loss)
    with pytest.raises(ValueError, match="does not read it as a rate"):
        fitted(model, x[:-1], np.ones(999), likelihood="poisson")


def test_what_a_likelihood_cannot_do_is_said():
    with pytest.raises(ValueError, match="only a posterior's `fit`"):
        ctk.fisher_diagonal(network(), FEW, heavy(FEW), likelihood="student_t")
    with pytest.raises(ValueError, match='no form for `covariance="outputs"`'):
        fitted(rates(), FEW, counts(FEW)).predict_distribution(NEW, "outputs")
    with pytest.raises(ValueError, match="no `update`"):
        fitted(network(), FEW, heavy(FEW), likelihood="student_t").update(NEW, heavy(NEW))
    model = network("softplus", 2)
    bayes = fitted(model, FEW, model(FEW), likelihood=Custom(tfd.MultivariateNormalDiag))
    with pytest.raises(ValueError, match="need a `cdf`"):
        bayes.predict_interval(NEW)
    with pytest.warns(ctk.ReliabilityWarning, match="robust loss.*student_t"):
        fitted(network(loss="mae"), FEW, heavy(FEW))


def test_student_t_has_a_scale_for_each_column_or_the_one_given():
    model, scales = network(units=2), np.array([0.1, 2.0])
    y = model(X).numpy() + scales * np.random.default_rng(0).standard_t(3, (6000, 2))
    bayes = fitted(model, X, y, likelihood="student_t")
    np.testing.assert_allclose(bayes(NEW).distribution.scale[0], scales, rtol=0.05)
    assert bayes.report.noise_shape == pytest.approx(3, rel=0.1)
    assert fitted(model, X, y, likelihood="student_t", noise_scale=1.0).report.noise_scale == 1
