"""The PAC-Bayes bound and its parts, against dense float64 algebra and SciPy."""

import functools
import math

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk

pytestmark = pytest.mark.xdist_group("bounds")
ALPHA, SIGMA = 0.3, 0.5


def kl_inverse(p, budget):
    def excess(q):
        return scipy.special.rel_entr(p, q) + scipy.special.rel_entr(1 - p, 1 - q) - budget

    return scipy.optimize.brentq(excess, max(p, 1e-300), 1 - 1e-15, xtol=1e-14)


def gaussian_kl(mean, covariance, alpha):
    ratio = covariance / alpha**2
    sharpness = (np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1]) / 2
    return mean @ mean / (2 * alpha**2), sharpness


def dense_q(result):
    """μ and α²(I − UDUᵀ), from the arrays that the posterior predicts with."""
    arrays = {k: v.numpy() for k, v in result.posterior._fitted().predictor.arrays.items()}
    alpha, u = arrays["prior_scale"], arrays["basis"].T
    d = 1 - 1 / (1 + alpha**2 * arrays["eigenvalues"])
    return arrays["mean"][0].astype(float), alpha**2 * (np.eye(len(u)) - u * d @ u.T)


@functools.cache
def held(connectivity=True):
    x, y = problems.class_data(300, seed=5)
    return x, y, *oracle.linearise(problems.classifier().reader, x, connectivity=connectivity)[0]


@functools.cache
def bound(**options):
    return ctk.pac_bayes_bound(problems.classifier().model, *held()[:2], verbose=0, **options)


def gibbs_error(mean, covariance, f, jacobian, y, draws=4000):
    c = np.random.default_rng(1).multivariate_normal(mean, covariance, draws)
    outputs = f[:, 0, :, None] + jacobian[:, 0] @ c.T
    errors = np.mean(outputs.argmax(1) != y[:, None], 0)
    return errors.mean(), scipy.stats.sem(errors)


ONE_HOT = {"likelihood": "one_hot", "outputs": "logits", "noise_scale": SIGMA}
ESTIMATE = {"certified": False, "prior_scale": ALPHA}


@pytest.mark.parametrize("space", ["connectivity", "weights"])
def test_equation_8_matches_the_oracle(space):
    _, y, f, jacobian = held(space == "connectivity")
    result = bound(**ESTIMATE, **ONE_HOT, space=space)
    mean = oracle.mode("gaussian", f, jacobian, np.eye(3)[y][:, None], ALPHA, SIGMA)
    covariance = oracle.covariance(oracle.curvature("gaussian", f, jacobian, SIGMA), ALPHA)
    terms = gaussian_kl(mean, covariance, ALPHA)
    assert (result.perturbation_kl, result.sharpness_kl) == pytest.approx(terms, rel=1e-3)
    error, stderr = gibbs_error(mean, covariance, f, jacobian, y)
    assert result.empirical_error == pytest.approx(error, abs=4 * stderr + 1e-3)
    gap = math.sqrt((sum(terms) + math.log(2 * math.sqrt(300) / 0.1)) / 600)
    assert result.bound == pytest.approx(result.empirical_error + gap, rel=1e-3)
    assert "an estimate, not certified" in str(result)


def test_the_matrix_free_kl_is_within_its_stated_error():
    stack = layers.Dense(40, "tanh"), layers.Dense(3)
    model, (x, y, *_) = problems.mlp(3, *stack), held()
    f, jacobian = oracle.linearise(model, x)[0]
    covariance = oracle.covariance(oracle.curvature("gaussian", f, jacobian, 0.1), 1.0)
    mean = oracle.mode("gaussian", f, jacobian, np.eye(3)[y][:, None], 1.0, 0.1)
    terms = gaussian_kl(mean, covariance, 1.0)
    options = {"likelihood": "one_hot", "noise_scale": 0.1, "prior_scale": 1.0, "rtol": 0.01}
    result = ctk.pac_bayes_bound(model, x, y, certified=False, method="rto", verbose=0, **options)
    assert 0 < result.kl_stderr < 0.05 * terms[1]
    assert abs(result.sharpness_kl - terms[1]) < 3 * result.kl_stderr
    assert result.perturbation_kl == pytest.approx(terms[0], rel=0.01)


CERTIFICATES = {
    "laplace": {"prior_scale": ALPHA},
    "tuned": {},
    "two passes": {"prior_scale": ALPHA, "method": "rto", "rank": 5, "max_iterations": 2},
    "tuned in two passes": {"method": "low_rank", "rank": 5, "max_iterations": 2},
}


@pytest.mark.filterwarnings("ignore:The solver did not converge")
@pytest.mark.parametrize("name", CERTIFICATES)
@pytest.mark.ci_cases("laplace", "tuned in two passes")
def test_the_certificate_is_that_of_the_dense_q(name):
    x, y, f, jacobian = held()
    result = bound(**CERTIFICATES[name])
    mean, covariance = dense_q(result)
    terms = gaussian_kl(mean, covariance, result.prior_scale)
    assert (result.perturbation_kl, result.sharpness_kl) == pytest.approx(terms, rel=1e-6, abs=1e-9)

    gaussian = result.posterior.function_distribution(x, "outputs")
    want = oracle.output_covariance(jacobian, covariance)
    assert oracle.relative_error(gaussian.covariance(), want) < 1e-4
    assert oracle.relative_error(gaussian.mean(), f + jacobian @ mean) < 1e-4
    n, m, grid = 300, result.num_draws, 1 if "prior_scale" in CERTIFICATES[name] else 32
    assert (result.num_examples, result.grid_size, m >= 100) == (n, grid, True)
    assert grid == 1 or (2 * math.log2(result.prior_scale)) == pytest.approx(
        round(2 * math.log2(result.prior_scale))
    )
    error, stderr = gibbs_error(mean, covariance, f, jacobian, y)
    assert result.empirical_error == pytest.approx(error, abs=4 * (stderr + 0.5 / (n * m) ** 0.5))

    upper = kl_inverse(result.empirical_error, math.log(grid / 0.01) / (n * m))
    want = kl_inverse(upper, (sum(terms) + math.log(2 * grid * math.sqrt(n) / 0.09)) / n)
    assert result.bound == pytest.approx(want, abs=1e-7)


def test_a_fixed_scale_certifies_the_laplace_posterior_and_tuning_beats_it():
    _, y, f, jacobian = held()
    mean, covariance = dense_q(bound(prior_scale=ALPHA))
    labels = np.eye(3)[y][:, None]
    assert (
        oracle.relative_error(mean, oracle.mode("categorical", f, jacobian, labels, ALPHA)) < 1e-3
    )
    want = oracle.covariance(oracle.curvature("categorical", f, jacobian), ALPHA)
    assert oracle.relative_error(covariance, want) < 1e-4
    assert bound().bound < bound(prior_scale=ALPHA).bound


def test_the_baselines_and_the_table():
    _, y, f, _ = held()
    result, wrong = bound(), int(np.sum(f[:, 0].argmax(1) != y))
    assert result.network_error == pytest.approx(wrong / 300)
    assert result.holdout_bound == pytest.approx(scipy.stats.beta.ppf(0.9, wrong + 1, 300 - wrong))
    assert result.guess_error == pytest.approx(1 - np.bincount(y).max() / 300)
    for words in ("One draw", "certified", "The network itself", "commonest", "early stopping"):
        assert words in " ".join(str(result).split())
    assert not result.vacuous
    assert "vacuous" not in str(result)


def test_prior_data_teaches_the_posterior_and_does_not_count():
    p, (x, y, f, jacobian) = problems.classifier(), held()
    options = {"prior_data": (p.x, np.eye(3)[p.y]), "verbose": 0, **ESTIMATE, **ONE_HOT}
    result = ctk.pac_bayes_bound(p.model, x, y, **options)
    both = np.concatenate([p.train[0], f]), np.concatenate([p.train[1], jacobian])
    mean = oracle.mode("gaussian", *both, np.eye(3)[np.r_[p.y, y]][:, None], ALPHA, SIGMA)
    covariance = oracle.covariance(oracle.curvature("gaussian", *both, SIGMA), ALPHA)
    assert result.kl == pytest.approx(sum(gaussian_kl(mean, covariance, ALPHA)), rel=1e-3)
    error, stderr = gibbs_error(mean, covariance, f, jacobian, y)
    assert result.empirical_error == pytest.approx(error, abs=4 * stderr + 1e-3)
    assert result.num_examples == 300


@problems.shared
def threshold_model():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid")])
    model.set_weights([np.array([[1.0]]), np.array([-0.4])])
    return model


def test_it_fails_no_more_often_than_delta_where_the_risk_is_known():
    """x is one of 16 points, so the true risk of a draw is a finite sum of normal integrals."""
    points = np.linspace(-1.5, 1.5, 16, dtype="float32")[:, None]
    chance, model, trials, delta = scipy.special.expit(4 * points[:, 0]), threshold_model(), 12, 0.2
    jacobian, failures, gains = np.c_[points, np.full(16, -0.4)], 0, []
    for trial in range(trials):
        rng = np.random.default_rng(trial)
        rows = rng.integers(16, size=512)
        x, y = points[rows], rng.random(512) < chance[rows]
        result = ctk.pac_bayes_bound(model, x, y, delta=delta, jit_compile=False, verbose=0)
        mean, covariance = dense_q(result)
        deviation = np.sqrt(np.sum(jacobian @ covariance * jacobian, 1))
        yes = scipy.stats.norm.cdf((points[:, 0] - 0.4 + jacobian @ mean) / deviation)
        risk = np.mean(yes * (1 - chance) + (1 - yes) * chance)
        failures += risk > result.bound
        gains.append(result.network_error - result.empirical_error)
        assert result.bound < risk + 0.15
    assert failures <= delta * trials
    assert np.mean(gains) > 0.01  # The posterior did learn from the examples that it is judged on.


def test_a_bound_no_better_than_guessing_is_vacuous():
    x = np.linspace(0.5, 1, 40, dtype="float32")[:, None]
    result = ctk.pac_bayes_bound(threshold_model(), x, np.arange(40) > 0, **ESTIMATE, verbose=0)
    assert result.vacuous
    assert "vacuous" in str(result)


def test_tokens_and_padding_do_not_count_as_examples():
    tokens = keras.Input((6,), dtype="int32")
    model = keras.Model(
        tokens, layers.Dense(3, "softmax")(layers.Embedding(5, 4, mask_zero=True)(tokens))
    )
    rng = np.random.default_rng(0)
    x = rng.integers(1, 5, (40, 6)) * (np.arange(6) < rng.integers(7, size=(40, 1)))
    y, weight = x % 3, np.arange(40) >= 5
    result = ctk.pac_bayes_bound(model, x, y, sample_weight=weight, max_iterations=4, verbose=0)
    counted = weight & x.any(1)
    wrong = (model(x).numpy().argmax(-1) != y) & (x > 0)
    error = np.mean(wrong.sum(1)[counted] / (x > 0).sum(1)[counted])
    assert (result.num_examples, result.network_error) == (counted.sum(), pytest.approx(error))
    assert result.holdout_bound == pytest.approx(kl_inverse(error, math.log(10) / counted.sum()))


def test_the_formulas():
    budget = (12.0 + math.log(2 * math.sqrt(900) / 0.05)) / 900
    for error in (0.0, 0.2):
        assert ctk.bounds.kl_inverse_bound(error, 12.0, 900, 0.05) == pytest.approx(
            kl_inverse(error, budget)
        )
    assert ctk.bounds.kl_inverse_bound(1.0, 12.0, 900, 0.05) == 1
    assert ctk.bounds.mcallester(0.2, 12.0, 900, 0.05) == pytest.approx(0.2 + (budget / 2) ** 0.5)
    for bad in ((20.0, 1.0, 9, 0.1), (0.2, -1.0, 9, 0.1), (0.2, 1.0, 0, 0.1), (0.2, 1.0, 9, 1.0)):
        with pytest.raises(ValueError, match="must be"):
            ctk.bounds.mcallester(*bad)


def test_refusals():
    r, p = problems.regression(), problems.classifier()
    for model, data, options, message in [
        (r.model, (r.x, r.y), {}, "regression model"),
        (p.model, (p.x, p.y), {"delta": 1.0}, "`delta` must be"),
        (p.model, (p.x, p.y), {"sample_weight": np.full(70, 2.0)}, "other than 0 and 1"),
        (p.model, (p.x, p.y), {"sample_weight": np.zeros(70)}, "No label counts"),
        (p.model, (p.x[:0], p.y[:0]), {}, "empty"),
        (p.model, (p.x,), {}, "no labels"),
        (p.model, (p.x, p.y), {"noise_scale": 2.0}, "has no noise"),
    ]:
        with pytest.raises(ValueError, match=message):
            ctk.pac_bayes_bound(model, *data, verbose=0, **options)


def bound_metrics():
    return [ctk.metrics.PACBayesBound(), ctk.metrics.GibbsError(), ctk.metrics.PosteriorKL()]


@pytest.mark.filterwarnings("ignore:.*far less confident")
def test_the_metrics_agree_with_the_function_across_batches_resets_and_a_refit():
    x, y, *_ = held()
    result = bound(**ESTIMATE, **ONE_HOT, space="connectivity")
    options = {"prior_scale": ALPHA, "shift_mean": True, "jit_compile": True, **ONE_HOT}
    bayes = ctk.ConnectivityLaplace(problems.classifier().model, **options)
    bayes.compile(metrics=bound_metrics())
    other = problems.fit(bayes, x[:64], y[:64]).evaluate(x[:64], y[:64], verbose=0)
    problems.fit(bayes, x, y)
    for batch_size in (None, 64):
        got = bayes.evaluate(x, y, batch_size, verbose=0)
        assert got[1:] == pytest.approx([result.bound, result.empirical_error, result.kl], rel=1e-3)
    assert other[3] != pytest.approx(result.kl, rel=0.05)
    weighted = bayes.evaluate(x, y, sample_weight=np.arange(300) < 64, verbose=0)
    assert weighted[1:] == pytest.approx(bayes.evaluate(x[:64], y[:64], verbose=0)[1:], rel=1e-4)
    with pytest.raises(ValueError, match="other than 0 and 1"):
        bayes.evaluate(x, y, sample_weight=np.full(300, 0.5), verbose=0)
    with pytest.raises(ValueError, match="other than 0 and 1"):
        problems.fit(bayes, x, y, class_weight={0: 2.0})


@pytest.mark.filterwarnings("ignore:.*far less confident")
@pytest.mark.parametrize("method", ["low_rank", "diagonal"])
def test_the_kl_is_that_of_the_methods_own_gaussian(method):
    p = problems.binary()
    bayes = ctk.ConnectivityLaplace(p.model, prior_scale=ALPHA, method=method, jit_compile=False)
    bayes.compile(metrics=bound_metrics()[1:])
    _, error, kl = problems.fit(bayes, p.x, p.y).evaluate(p.x, p.y, verbose=0)
    g = oracle.curvature("bernoulli", *p.train)
    covariance = oracle.covariance(np.diag(np.diag(g)) if method == "diagonal" else g, ALPHA)
    assert kl == pytest.approx(gaussian_kl(np.zeros(len(g)), covariance, ALPHA)[1], rel=1e-3)
    outputs = bayes.function_distribution(p.x)
    scores = (outputs.mean() / outputs.stddev()).numpy()[:, 0] * (1 - 2 * p.y)
    assert error == pytest.approx(scipy.stats.norm.cdf(scores).mean(), rel=1e-4)


def test_what_the_metrics_refuse():
    p, r = problems.classifier(), problems.regression()
    bayes = problems.fit(ctk.ConnectivityLaplace(p.model, jit_compile=False), p.x, p.y)
    bayes.compile(metrics=bound_metrics())
    with pytest.raises(ValueError, match=r"`compile`.*before `fit`"):
        bayes.evaluate(p.x, p.y, verbose=0)
    bayes = ctk.ConnectivityLaplace(r.model)
    bayes.compile(metrics=bound_metrics())
    with pytest.raises(ValueError, match="regression model"):
        problems.fit(bayes, r.x, r.y)
    with pytest.raises(ValueError, match="needs a posterior"):
        ctk.metrics.GibbsError()(p.y, p.model(p.x))
    with pytest.raises(ValueError, match="`delta` must be"):
        ctk.metrics.PACBayesBound(delta=0)


@pytest.mark.parametrize("xla", [False, True])
def test_the_holdout_metric_on_a_plain_classifier(xla):
    x, y, f, _ = held()
    reader = problems.classifier().reader
    model = keras.Model(reader.input, reader.output)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, weighted_metrics=[ctk.metrics.HoldoutBound(0.05)], jit_compile=xla)
    for n in (300, 100):
        wrong = np.sum(f[:n, 0].argmax(1) != y[:n])
        got = model.evaluate(x, y, 50, 0, (np.arange(300) < n).astype("float32"))[1]
        assert got == pytest.approx(scipy.stats.beta.ppf(0.95, wrong + 1, n - wrong), rel=1e-5)
    if xla:
        assert np.isnan(model.evaluate(x, y, 50, 0, np.full(300, 2, "float32"))[1])
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="other than 0 and 1"):
            model.evaluate(x, y, 50, 0, np.full(300, 2, "float32"))


def test_the_callback_spends_less_delta_on_each_look_across_fits():
    x = np.linspace(-2, 2, 200, dtype="float32")[:, None]
    y, model = (x > 0).astype("float32"), threshold_model()
    model.compile("sgd", "binary_crossentropy")
    options = {"prior_scale": ALPHA, "jit_compile": False}
    callback = ctk.BoundCallback((x[::2], y[::2]), **options)
    model.fit(x[1::2], y[1::2], epochs=2, callbacks=[callback], verbose=0)
    logs = model.fit(x[1::2], y[1::2], callbacks=[callback], verbose=0).history
    want = ctk.pac_bayes_bound(model, x[::2], y[::2], delta=0.1 / 12, verbose=0, **options)
    assert logs["bound"] + logs["bound_holdout"] == pytest.approx([want.bound, want.holdout_bound])
    with pytest.raises(TypeError, match="certified"):
        ctk.BoundCallback((x, y), certified=False)


def test_repeated_and_seen_examples_are_pointed_out():
    model, x = threshold_model(), np.linspace(-1, 1, 20, dtype="float32")[:, None]
    endless = tf.data.Dataset.from_tensor_slices((x, x > 0)).repeat().batch(32)
    with pytest.raises(ValueError, match="Only 20 of the 96"):
        ctk.pac_bayes_bound(model, endless, steps=3)
    with pytest.raises(ctk.ReliabilityWarning, match=r"100% .* in `prior_data`"):
        ctk.pac_bayes_bound(model, x, x > 0, prior_data=endless, prior_steps=1)
    with pytest.raises(ValueError, match=r"100% .* in `prior_data`"):
        ctk.pac_bayes_bound(model, x, x > 0, prior_data=(x, x > 0))
    few = np.random.default_rng(0).choice(x[:, 0], (3, 32, 1))
    with pytest.raises(ctk.ReliabilityWarning, match="of the 96"):  # Chance explains these.
        ctk.pac_bayes_bound(model, ((each, each > 0) for each in few), steps=3)


def test_the_holdout_bound_is_for_the_network_in_its_own_precision():
    dense = layers.Dense(1, "sigmoid", dtype="mixed_bfloat16")
    model, x = keras.Sequential([keras.Input((1,)), dense]), np.arange(1980, 2020.0)[:, None]
    model.set_weights([np.ones((1, 1)), np.array([-2000.5])])
    wrong = np.mean((model(x).numpy().astype(float) > 0.5) != (x > 2000.5))
    options = {"prior_scale": 1e-4, "jit_compile": False, "verbose": 0}
    assert ctk.pac_bayes_bound(model, x, x > 2000.5, **options).network_error == wrong > 0


def test_a_spectrum_too_wide_for_float32_is_pointed_out():
    x = np.random.default_rng(0).normal(size=(64, 6)) * [1e4, 1, 1, 1, 1, 1]
    model = problems.mlp(6, layers.Dense(2))
    model.layers[0].kernel.assign(model.layers[0].kernel * [[1e-4], *[[1]] * 5])
    options = {"space": "weights", "jit_compile": False}
    with pytest.warns(ctk.ReliabilityWarning, match="Only 2 eigenvalues"):
        assert not ctk.kernel_spectrum(model, x, **options).eigenvalues[2:].any()
    options |= {"likelihood": "one_hot", "method": "rto", "verbose": 0, **ESTIMATE}
    with pytest.warns(ctk.ReliabilityWarning) as caught:
        ctk.pac_bayes_bound(model, x, x[:, 1] > 0, **options)
    assert any("may be far too low" in str(each.message) for each in caught)
