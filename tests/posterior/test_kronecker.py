"""The Kronecker posterior, against its dense oracle and with everything that it must work with."""

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.linalg
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._curvature import kronecker

ALPHA = 0.7
pytestmark = [
    pytest.mark.xdist_group("kronecker"),
    pytest.mark.filterwarnings("ignore:.*far less confident"),
]


def fitted(model, x, y, wrapper=ctk.ConnectivityLaplace, fit=None, **options):
    options = {"method": "kronecker", "prior_scale": ALPHA} | options
    return problems.fit(wrapper(model, **options), x, y, **fit or {})


def dense(case, likelihood, connectivity=True, sigma=1.0, weight=1.0):
    """The oracle's factors and G, and the Jacobians on both sets in the same coordinates."""
    variables = case.model.trainable_weights
    theta = np.concatenate([np.ravel(variable) for variable in variables])
    g = oracle.curvature(likelihood, case.train[0], case.train[1] / theta, sigma, weight)
    deviations, factors, approximate = oracle.kronecker(g, variables, connectivity)
    return factors, approximate, *(each[1] * deviations / theta for each in (case.train, case.test))


def covariance_of(bayes):
    """Dense, from the posterior's own factors."""
    pairs = [list(map(np.atleast_2d, f)) for f in bayes._fitted().predictor.covariance.factors]
    g = scipy.linalg.block_diag(*(np.kron(left, right) / np.trace(left) for left, right in pairs))
    return oracle.covariance(g, ALPHA)


@pytest.mark.parametrize("wrapper", [ctk.ConnectivityLaplace, ctk.LinearizedLaplace])
@pytest.mark.parametrize("likelihood", ["gaussian", "categorical", "bernoulli", "one_hot"])
@pytest.mark.ci_cases("categorical-ConnectivityLaplace", "gaussian-LinearizedLaplace")
def test_factors_and_samples_match_the_oracle(wrapper, likelihood):
    name = {"gaussian": "regression", "bernoulli": "binary"}.get(likelihood, "classifier")
    case, weight = getattr(problems, name)(), np.arange(70) % 3
    squared = (
        {"noise_scale": 0.4, "outputs": "logits"}
        if name == "regression" or likelihood == "one_hot"
        else {}
    )
    options = {"likelihood": likelihood, "num_samples": 2000, **squared}
    bayes = fitted(case.model, case.x, case.y, wrapper, {"sample_weight": weight}, **options)
    connectivity = wrapper is ctk.ConnectivityLaplace
    factors, _, _, jacobian = dense(case, likelihood, connectivity, 0.4, weight[:, None])

    found = bayes._fitted().predictor.covariance.factors
    for got, want in zip(found, factors, strict=True):
        # Each is a mean of 256 squares, which leaves a relative error of at most √(2/256).
        assert oracle.relative_error(got.left, want[0]) < 3 * (2 / 256) ** 0.5
        assert oracle.relative_error(got.right, want[1]) < 3 * (2 / 256) ** 0.5
    rows = jacobian.reshape(-1, jacobian.shape[-1])
    want = rows @ covariance_of(bayes) @ rows.T
    got = bayes.function_distribution(case.x_test, "joint").covariance()
    wishart = np.sqrt((1 + np.trace(want) ** 2 / np.sum(want**2)) / 2000)
    assert oracle.relative_error(got, want) < 2 * wishart
    assert bayes.report.stored_inputs == 0


def test_a_costly_network_takes_fewer_passes_for_factors_as_close_to_the_oracle(monkeypatch):
    case = problems.classifier()
    usual = fitted(case.model, case.x, case.y).report.passes
    monkeypatch.setattr(kronecker, "COSTLY", 0)
    bayes = fitted(case.model, case.x, case.y)
    assert bayes.report.passes < usual / 3
    found = bayes._fitted().predictor.covariance.factors
    for got, want in zip(found, dense(case, "categorical")[0], strict=True):
        assert oracle.relative_error(got.left, want[0]) < 3 * (2 / 256) ** 0.5
        assert oracle.relative_error(got.right, want[1]) < 3 * (2 / 256) ** 0.5


def test_a_classifiers_large_factors_stay_in_float32(monkeypatch):
    """In float64 they would double the size of the file."""
    monkeypatch.setattr(kronecker, "_CHEAP", 50)
    stack = layers.Dense(8, "tanh"), layers.Dense(3, "softmax")
    model = problems.mlp(3, *stack, loss="sparse_categorical_crossentropy")
    factors = fitted(model, *problems.class_data(40))._fitted().predictor.covariance.factors
    assert factors[0].left.dtype == factors[0].right.dtype == np.float32


def test_a_long_side_keeps_its_diagonal(monkeypatch):
    case = problems.classifier()
    model = keras.models.clone_model(case.reader)
    model.set_weights(case.model.get_weights())
    monkeypatch.setattr(kronecker, "_LONGEST_SIDE", 5)
    bayes = fitted(model, case.x, case.y)
    left, right = bayes._fitted().predictor.covariance.factors[0]
    want = dense(case, "categorical")[0][0]
    assert oracle.relative_error(left, want[0]) < 0.2
    assert oracle.relative_error(right, np.diag(want[1])) < 0.2


@pytest.mark.parametrize("kind", ["dense", "convolution"])
@pytest.mark.ci_cases("dense")
def test_each_draw_is_invariant_under_rescaling(kind):
    if kind == "dense":
        stack = layers.Dense(12, "relu"), layers.Dense(9, "relu"), layers.Dense(1)
        model, (x, y) = problems.mlp(3, *stack), problems.regression_data(200)
        zoo.shake(model)
        copies = [ctk.rescale.units(model, (0.01, 100.0))]
    else:
        case = zoo.get("convolution")
        model, x, y = case.model, case.x, case.y
        copies = [ctk.rescale.units(model, (0.01, 100.0))]
        copies += [ctk.rescale.before_normalization(model, factor) for factor in (0.01, 100.0)]

    def draws(model, wrapper=ctk.ConnectivityLaplace):
        bayes = fitted(model, x, y, wrapper)
        return bayes.function_distribution(2 * x[:9], "joint").parameters["root"]

    for each in copies:
        assert oracle.relative_error(draws(each), draws(model)) < 1e-3
    usual = [draws(each, ctk.LinearizedLaplace) for each in (copies[0], model)]
    assert oracle.relative_error(*usual) > 0.1


def test_words_that_the_data_never_has_keep_their_prior():
    table = layers.Embedding(1500, 4)
    model = keras.Sequential([keras.Input((1,), dtype="int32"), table, layers.Flatten()])
    x = np.arange(400)[:, None] % 10
    options = {"likelihood": "gaussian", "noise_scale": 1e-3, "num_samples": 1000}
    variance = problems.variance(fitted(model, x, model(x), **options), np.arange(1500)[:, None])
    squares = np.square(table.embeddings, dtype=float)
    # Each row and each column of the prior matches the squared weights, in the mean of their ratio.
    ratio = ALPHA**2 * squares[10:] / variance[10:]
    np.testing.assert_allclose(ratio.mean(1), 1, rtol=0.25)
    np.testing.assert_allclose(ratio.mean(0), 1, rtol=0.03)
    assert np.median(variance[:10]) == pytest.approx(1e-6 / 40, rel=0.5)


def test_a_variable_of_zeros_has_no_variance_and_a_single_zero_has():
    model, x = problems.mlp(3, layers.Dense(2)), np.eye(3)
    model.layers[0].kernel.assign([[0, 1], [1, 2], [2, 1]])
    bayes = fitted(model, x[1:], np.zeros((2, 2)), noise_scale=1.0)
    assert problems.variance(bayes, 0 * x).max() == 0
    assert problems.variance(bayes, x)[0, 0] > 0.1


def test_the_shifted_mean_and_the_kl_are_those_of_its_prior():
    case = problems.classifier()
    options = {"prior_scale": ALPHA, "shift_mean": True, "rtol": 1e-3}
    bayes = ctk.ConnectivityLaplace(case.model, method="kronecker", **options)
    bayes.compile(metrics=[ctk.metrics.PosteriorKL()])
    problems.fit(bayes, case.x, case.y[::-1])
    _, g, train, test = dense(case, "categorical")
    mode = oracle.mode("categorical", case.train[0], train, np.eye(3)[case.y[::-1], None], ALPHA)
    shift = bayes.function_distribution(case.x_test).mean() - case.test[0][:, 0]
    assert oracle.relative_error(shift, test @ mode) < 5e-3
    shares = 1 / (1 + ALPHA**2 * np.linalg.eigvalsh(g))
    kl = mode @ mode / (2 * ALPHA**2) + np.sum(shares - np.log(shares) - 1) / 2
    assert bayes.evaluate(case.x, case.y, verbose=0)[1] == pytest.approx(kl, rel=0.03)


def test_an_update_adds_the_factors_and_takes_the_posterior_for_its_prior():
    case = problems.regression()
    options = {"noise_scale": 0.3, "num_samples": 2000, "rtol": 1e-3}
    bayes = fitted(case.model, case.x[:30], case.y[:30], **options)
    _, g, train, test = dense(case, "gaussian", sigma=0.3)
    kernel = train[30:, 0, 0] @ covariance_of(bayes) @ train[30:, 0, 0].T
    bayes.update(case.x[30:], case.y[30:] + 1, verbose=0)
    mean = case.train[0][30:, 0, 0]
    moved = kernel @ np.linalg.solve(kernel + 0.09 * np.eye(40), case.y[30:] + 1 - mean)
    got = bayes.function_distribution(case.x[30:]).mean()[:, 0] - mean
    assert oracle.relative_error(got, moved) < 5e-3
    want = oracle.output_covariance(test, oracle.covariance(g, ALPHA))
    assert oracle.relative_error(problems.variance(bayes, case.x_test), want) < 0.15


def test_the_noise_follows_its_rule_or_is_warned_of():
    case = problems.regression()
    x, y = problems.regression_data(1000)
    sigma = fitted(case.model, x, y, prior_scale=1.0).report.noise_scale
    [(f, jacobian)] = oracle.linearise(case.model, x)
    assert sigma == pytest.approx(oracle.noise_scale(f, jacobian, y[:, None, None], 1.0), rel=0.02)
    with pytest.warns(ctk.ReliabilityWarning, match="half the labels.*validation_data"):
        fitted(case.model, case.x[:12], case.y[:12])
    fitted(case.model, case.x[:12], case.y[:12], fit={"validation_data": (x, y)})


def test_a_subset_under_xla_is_the_same_and_tuning_helps():
    case = problems.classifier()
    graph, xla = (
        fitted(case.model, case.x, case.y, subset="last_layer", jit_compile=each)
        for each in ("auto", True)
    )
    assert (graph.report.xla, xla.report.xla, xla.report.num_weights) == (False, True, 27)
    assert oracle.relative_error(*(problems.variance(b, case.x_test) for b in (graph, xla))) < 1e-4
    held = problems.class_data(300, seed=1)
    tuned = fitted(case.model, case.x, case.y, fit={"validation_data": held}, prior_scale="auto")
    assert tuned.evaluate(*held, verbose=0) < graph.evaluate(*held, verbose=0)


def test_a_heteroscedastic_head_and_the_evidence():
    model, (x, y) = problems.mlp(3, layers.Dense(2)), problems.regression_data(400)
    zoo.shake(model)
    model.layers[0].kernel.assign(0.1 * model.layers[0].kernel)
    form = ctk.likelihoods.Heteroscedastic(layout="concatenated", link="log_variance")
    options = {"likelihood": form, "prior_scale": "evidence", "num_samples": 2000}
    found, exact = (
        fitted(model, x, y, ctk.LinearizedLaplace, **options, method=m)
        for m in ("kronecker", "exact")
    )
    assert found.report.prior_scale == pytest.approx(exact.report.prior_scale, rel=0.05)
    assert oracle.relative_error(*(problems.variance(each, x) for each in (found, exact))) < 0.2
