"""What `prior_scale="auto"` comes to without validation data."""

import functools

import numpy as np
import oracle
import problems
import pytest
import scipy.special
from keras import layers

import keras_ctk as ctk

pytestmark = pytest.mark.xdist_group("default width")


def margins_and_variance(f, covariance):
    """From logits as (N, K) and their covariances: each margin, and the mean of their variances."""
    if f.shape[1] == 1:
        return np.abs(f[:, 0]), covariance.mean()
    order, eye = np.argsort(f), np.eye(f.shape[1])
    contrast = eye[order[:, -1]] - eye[order[:, -2]]
    return np.sum(contrast * f, 1), np.einsum("nj,njk,nk->n", contrast, covariance, contrast).mean()


@pytest.mark.parametrize(
    ("name", "method"), [("classifier", "exact"), ("classifier", "rto"), ("binary", "exact")]
)
def test_a_classifiers_margins_get_the_documented_variance(name, method):
    trained = getattr(problems, name)()
    bayes = problems.fit(
        ctk.ConnectivityLaplace(trained.model, method=method), trained.x, trained.y
    )
    covariance = bayes.function_distribution(trained.x, "outputs").covariance().numpy()
    margins, variance = margins_and_variance(trained.train[0][:, 0], covariance)
    allowed = 0.25 + margins.var() * scipy.special.expit(margins).mean() ** 20 / 2
    assert variance == pytest.approx(allowed, rel=5e-3)
    report = bayes.report
    narrowed, kept = (report.prior_scale, report.spread)[:: 1 if method == "exact" else -1]
    assert narrowed < 1 == kept
    if method == "exact":
        curvature = oracle.curvature(report.likelihood, *trained.train)
        want = oracle.output_covariance(trained.train[1], oracle.covariance(curvature, narrowed))
        assert oracle.relative_error(covariance, want) < 1e-3


def test_the_default_predicts_as_well_as_a_network_that_a_prior_of_one_makes_worse():
    model, known = problems.reference("softmax_cnn")
    x = known["x_test"]
    logits = known["outputs"].astype(float)
    p = scipy.special.softmax(logits, 1)

    def excess_loss(**options):
        """Over the network's, on labels for which the network is calibrated."""
        bayes = problems.fit(ctk.LinearizedLaplace(model, **options), known["x"], known["y"])
        return scipy.special.rel_entr(p, bayes.predict(x, verbose=0)).sum(1).mean()

    with pytest.warns(ctk.ReliabilityWarning, match="far less confident"):
        assert excess_loss(prior_scale=1.0) > 0.3
    assert excess_loss() < 0.05


def test_a_classifier_that_the_data_pins_down_keeps_its_posterior():
    trained, (x, y) = problems.binary(), problems.class_data(20_000, 2)
    report = problems.fit(ctk.ConnectivityLaplace(trained.model), x, y).report
    assert (report.prior_scale, report.spread) == (1, 1)


@pytest.mark.parametrize("noise_scale", ["auto", 0.2])
@pytest.mark.parametrize("count", [45, 2000])
def test_an_exact_regression_takes_the_widest_prior_within_its_limits(count, noise_scale):
    model, (x, y) = problems.regression().model, problems.regression_data(count)
    bayes = problems.fit(ctk.ConnectivityLaplace(model, noise_scale=noise_scale), x, y)
    [(f, jacobian)] = oracle.linearise(model, x[:45])
    if count > 45:  # So many labels leave room for every weight.
        assert bayes.report.prior_scale == pytest.approx(100)
        return

    def posterior(alpha):
        """σ, the covariance and NK − dof."""
        sigma = noise_scale
        if sigma == "auto":
            sigma = oracle.noise_scale(f, jacobian, y.reshape(f.shape), alpha)
        curvature = oracle.curvature("gaussian", f, jacobian, sigma)
        covariance = oracle.covariance(curvature, alpha)
        return sigma, covariance, count - np.trace(covariance @ curvature)

    sigma, covariance, freedom = posterior(bayes.report.prior_scale)
    assert freedom == pytest.approx(0.75 * posterior(1.0)[2], rel=1e-3)
    want = oracle.output_covariance(jacobian, covariance).ravel() + sigma**2
    assert oracle.relative_error(bayes(x).variance(), want) < 1e-3


def test_intervals_cover_a_gap_in_which_the_network_is_wrong():
    model = problems.mlp(1, layers.Dense(30, "tanh"), layers.Dense(1))
    rng, gap = np.random.default_rng(0), np.linspace(-1, 1, 50)[:, None]
    model.layers[0].set_weights([rng.normal(size=(1, 30)), rng.normal(size=30)])
    x = rng.uniform(2, 4, (300, 1)) * rng.choice([-1, 1], (300, 1))
    y = model(x).numpy() + 0.02 * rng.normal(size=x.shape)
    truth = model(gap).numpy() + 5 * np.sin(np.pi * (gap + 1) / 2)

    def coverage(**options):
        bayes = problems.fit(ctk.ConnectivityLaplace(model, jit_compile=False, **options), x, y)
        near, far = bayes(x), bayes(gap)
        assert near.stddev().numpy().mean() == pytest.approx(0.02, rel=0.15)
        return np.mean(np.abs(truth - far.mean()) < 1.96 * far.stddev())

    assert coverage(prior_scale=1.0) < 0.5
    assert coverage() > 0.9


@pytest.mark.parametrize("options", [{"method": "rto"}, {"shift_mean": True}], ids=str)
def test_a_regression_that_cannot_change_its_prior_gets_a_spread(options):
    trained = problems.regression()
    wrapper = functools.partial(ctk.ConnectivityLaplace, trained.model, **options)
    plain, default = (
        problems.fit(wrapper(prior_scale=scale), trained.x, trained.y) for scale in (1.0, "auto")
    )
    added = problems.variance(default, trained.x) - problems.variance(plain, trained.x)
    assert added.mean() == pytest.approx(plain.report.noise_scale**2 / 3, rel=1e-3)
    assert default.report.prior_scale == 1


def test_the_width_ignores_order_repeats_unweighted_rows_and_rescaling():
    model = problems.mlp(3, layers.Dense(8, "relu"), layers.Dense(3), loss=None)
    model.set_weights([3 * each for each in model.get_weights()])
    x, y = problems.class_data(400)

    def prior_scale(*data, **options):
        bayes = ctk.ConnectivityLaplace(
            model, likelihood="categorical", outputs="logits", jit_compile=False
        )
        return problems.fit(bayes, *data, **options).report.prior_scale

    want = prior_scale(x[:200], y[:200], sample_weight=np.full(200, 2.0))
    assert want < 0.9
    rows = np.random.default_rng(0).permutation(np.r_[:200, :400])
    weight = 1.0 * (rows < 200)
    assert prior_scale(x[rows], y[rows], sample_weight=weight) == pytest.approx(want, rel=1e-3)
    problems.rescale_units(model)
    assert prior_scale(x[rows], y[rows], sample_weight=weight) == pytest.approx(want, rel=1e-3)


def test_a_prior_for_the_kl_does_not_depend_on_the_data():
    trained = problems.classifier()

    def kl(**options):
        bayes = ctk.ConnectivityLaplace(trained.model, **options)
        bayes.compile(metrics=[ctk.metrics.PosteriorKL()])
        report = problems.fit(bayes, trained.x, trained.y).report
        assert (report.prior_scale, report.spread) == (1, 1)
        return bayes.evaluate(trained.x, trained.y, verbose=0, return_dict=True)["kl"]

    assert kl() == kl(prior_scale=1.0)
