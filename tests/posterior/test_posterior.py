"""The methods, the mean shift and the default noise, against the dense oracle."""

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._curvature import sketch

ALPHA = 0.8


def setting(likelihood):
    """A trained model, its labels as (N, 1, K), σ, and the arguments that select them."""
    trained = {"gaussian": problems.regression, "bernoulli": problems.binary}.get(
        likelihood, problems.classifier
    )()
    options = {"likelihood": likelihood, "prior_scale": ALPHA}
    if likelihood in ("gaussian", "one_hot"):
        options |= {"noise_scale": 0.4, "outputs": "logits"}
    dense = np.eye(3)[trained.y] if likelihood in ("categorical", "one_hot") else trained.y
    return trained, dense.reshape(70, 1, -1), options.get("noise_scale", 1.0), options


def exact_covariance(likelihood):
    trained, _, sigma, _ = setting(likelihood)
    covariance = oracle.covariance(oracle.curvature(likelihood, *trained.train, sigma), ALPHA)
    jacobian = trained.test[1].reshape(-1, len(covariance))
    return jacobian @ covariance @ jacobian.T


def joint(bayes, trained):
    return bayes.function_distribution(trained.x_test, "joint").covariance()


LIKELIHOODS = ["gaussian", "categorical", "bernoulli", "one_hot"]


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("method", ["exact", "rto", "low_rank"])
@pytest.mark.ci_cases("rto-categorical", "low_rank-bernoulli", "exact-gaussian", "exact-one_hot")
def test_mean_shift_is_the_mode(likelihood, method):
    """On labels that the network has not fitted, where a single Newton step is far off."""
    trained, dense, sigma, options = setting(likelihood)
    if method != "exact":
        options |= {"rank": 10, "rtol": 3e-4, "num_samples": 4}
    y, dense = trained.y[::-1], dense[::-1]
    bayes = ctk.ConnectivityLaplace(trained.model, method=method, shift_mean=True, **options)
    mean = problems.fit(bayes, trained.x, y).function_distribution(trained.x_test).mean()
    f, jacobian = trained.test
    want = jacobian @ oracle.mode(likelihood, *trained.train, dense, ALPHA, sigma)
    assert oracle.relative_error(mean - f[:, 0], want) < (1e-3 if method == "exact" else 3e-3)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_exact_covariance_across_inputs(likelihood):
    trained, _, _, options = setting(likelihood)
    bayes = problems.fit(ctk.ConnectivityLaplace(trained.model, **options), trained.x, trained.y)
    assert oracle.relative_error(joint(bayes, trained), exact_covariance(likelihood)) < 1e-3
    assert (bayes.report.sampling_error, bayes.report.converged) == (0, True)


@pytest.mark.parametrize(
    ("likelihood", "method", "jit_compile"),
    [
        ("categorical", "rto", True),
        ("categorical", "rto", False),
        ("gaussian", "rto", True),
        ("bernoulli", "rto", True),
        ("one_hot", "rto", True),
        ("categorical", "low_rank", True),
    ],
)
@pytest.mark.ci_cases("categorical-rto-True", "categorical-low_rank-True")
def test_sample_covariance_converges(likelihood, method, jit_compile):
    trained, _, _, options = setting(likelihood)
    want = exact_covariance(likelihood)
    # Complete, the sketch makes low_rank exact. For RTO it is kept poor.
    options |= {"method": method, "jit_compile": jit_compile, "rank": 8 if method == "rto" else 999}
    for count in (25, 400):
        bayes = ctk.ConnectivityLaplace(trained.model, num_samples=count, rtol=0.01, **options)
        got = joint(problems.fit(bayes, trained.x, trained.y, batch_size=32), trained)
        # The root mean square error of a Wishart matrix.
        expected = np.sqrt((1 + np.trace(want) ** 2 / np.sum(want**2)) / count)
        assert oracle.relative_error(got, want) < 2 * expected
    assert np.trace(got) == pytest.approx(np.trace(want), rel=0.15)
    assert bayes.report.xla is jit_compile


def test_low_rank_from_sampled_rows_is_near_the_exact_posterior():
    trained, _, _, options = setting("categorical")
    x, y = np.tile(trained.x, (20, 1)), np.tile(trained.y, 20)
    bayes = ctk.ConnectivityLaplace(
        trained.model, method="low_rank", num_samples=2000, rank=600, **options
    )
    problems.fit(bayes, x, y, sample_weight=np.full(1400, 0.05))
    want = np.diag(exact_covariance("categorical"))
    assert oracle.relative_error(problems.variance(bayes, trained.x_test), want) < 0.1


@pytest.mark.exhaustive
def test_a_sketch_too_large_to_store_gives_the_same_samples(monkeypatch):
    model = problems.mlp(3, layers.Dense(300, "tanh"), layers.Dense(3, "softmax"), loss=zoo.SPARSE)
    x, y = problems.class_data(40)
    used, original = [], sketch.row_products
    monkeypatch.setattr(sketch, "row_products", lambda *args: used.append(1) or original(*args))
    found = []
    for budget in (2**30, 1.5e6):
        bayes = ctk.ConnectivityLaplace(
            model, method="low_rank", num_samples=4, memory_budget=budget
        )
        found.append(problems.variance(problems.fit(bayes, x, y), 2 * x))
    assert used == [1]
    assert oracle.relative_error(*found) < 1e-3


@pytest.mark.parametrize(
    ("method", "tolerance"), [("exact", 1e-4), ("rto", 0.03), ("low_rank", 0.03)]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_default_noise(method, tolerance, weighted):
    trained = problems.regression()
    weight = np.arange(70) % 3 if weighted else np.ones(70)
    data = tf.data.Dataset.from_tensor_slices((trained.x, trained.y, weight)).shuffle(70, seed=0)
    bayes = ctk.ConnectivityLaplace(
        trained.model, method=method, rank=10, num_samples=128, prior_scale=1.0
    )
    problems.fit(bayes, data.batch(16))
    want = oracle.noise_scale(*trained.train, trained.y[:, None, None], 1.0, weight[:, None])
    assert bayes.report.noise_scale == pytest.approx(want, rel=tolerance)
    assert bayes.report.prior_scale == 1
    if method == "exact":
        g = oracle.curvature("gaussian", *trained.train, want, weight[:, None])
        variance = oracle.output_covariance(trained.test[1], oracle.covariance(g, 1.0))
        assert oracle.relative_error(bayes(trained.x_test).variance(), variance + want**2) < 1e-3


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-4), ("rto", 0.05)])
@pytest.mark.ci_cases("exact-0.0001")
def test_each_output_gets_its_own_noise(method, tolerance):
    problems.reseed()
    start = keras.Input((3,))
    body = layers.Dense(4, "tanh")(start)
    model = keras.Model(start, [layers.Dense(1)(body), layers.Dense(1)(body)])
    model.compile(loss="mse")
    x, rng = problems.regression_data(60)[0], np.random.default_rng(1)
    parts = oracle.linearise(model, x)
    y = [
        f[:, 0] + scale * rng.normal(size=(60, 1))
        for (f, _), scale in zip(parts, (0.05, 2), strict=True)
    ]
    sigmas = problems.fit(
        ctk.ConnectivityLaplace(model, method=method, prior_scale=1.0), x, y
    ).report.noise_scale
    shares = [oracle.curvature("gaussian", *part, s) for part, s in zip(parts, sigmas, strict=True)]
    covariance = oracle.covariance(sum(shares), 1.0)
    for sigma, share, (f, _), labels in zip(sigmas, shares, parts, y, strict=True):
        want = np.sqrt(np.sum((labels - f[:, 0]) ** 2) / (60 - np.trace(share @ covariance)))
        assert sigma == pytest.approx(want, rel=tolerance)


def test_noise_that_cannot_be_identified_is_warned_of():
    trained = problems.regression()
    with pytest.warns(ctk.ReliabilityWarning, match="`subset`.*validation_data.*noise_scale"):
        problems.fit(
            ctk.ConnectivityLaplace(trained.model, subset="last_layer"), trained.x, trained.y
        )
    x = trained.x[:8]
    y = trained.model(x).numpy() + 1e-4
    with pytest.warns(ctk.ReliabilityWarning, match="95%.*validation_data.*noise_scale"):
        problems.fit(ctk.ConnectivityLaplace(trained.model), x, y)


@pytest.mark.exhaustive
def test_large_targets_with_the_default_noise_and_a_shift():
    case = zoo.get("large_targets")
    x, rng = problems.regression_data(300)[0][:, [0, 1, 2, 0]], np.random.default_rng(0)
    [(f, jacobian)] = oracle.linearise(case.model, x)
    y = (f + 0.5 + 0.3 * rng.normal(size=f.shape)).astype("float32")
    sigma = oracle.noise_scale(f, jacobian, y, 1.0)
    covariance = oracle.covariance(oracle.curvature("gaussian", f, jacobian, sigma), 1.0)
    shift = covariance @ np.einsum("ntkp,ntk->p", jacobian, y - f) / sigma**2
    for method, tolerance in (("exact", 1e-3), ("rto", 0.3), ("low_rank", 0.3)):
        bayes = ctk.ConnectivityLaplace(
            case.model, method=method, prior_scale=1.0, shift_mean=True, num_samples=256
        )
        found = problems.fit(bayes, x, y[:, 0]).function_distribution(x)
        assert bayes.report.noise_scale == pytest.approx(sigma, rel=tolerance / 10)
        want = oracle.output_covariance(jacobian, covariance)
        assert oracle.relative_error(found.variance(), want) < tolerance
        # Near 1e5, float32 numbers are 0.008 apart.
        assert np.abs(found.mean() - (f + jacobian @ shift)[:, 0]).max() < 0.02


def test_progress_history_and_report(capsys):
    trained, seen = problems.classifier(), []
    bayes = ctk.ConnectivityLaplace(trained.model, method="rto", num_samples=4, rank=5)
    listener = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: seen.append(logs["residual"])
    )
    history = bayes.fit(trained.x, trained.y, callbacks=[listener])
    report, printed = bayes.report, capsys.readouterr().out
    assert isinstance(history, keras.callbacks.History)
    assert history.history["residual"] == seen
    assert seen[0] > 0.05 >= seen[-1] == report.residual
    assert report.passes == len(seen) + 3
    assert (report.method, report.converged, report.noise_scale) == ("rto", True, None)
    assert report.sampling_error == pytest.approx(8**-0.5)
    assert "method rto" in printed
    assert f"{report.passes}/{report.passes}" in printed


@pytest.mark.parametrize("options", [{"method": "rto"}, {"method": "low_rank", "shift_mean": True}])
def test_an_unconverged_solve_is_reported(options):
    trained = problems.classifier()
    bayes = ctk.ConnectivityLaplace(
        trained.model, num_samples=2, rank=2, max_iterations=1, **options
    )
    with pytest.warns(ctk.ReliabilityWarning, match="did not converge.*max_iterations"):
        problems.fit(bayes, trained.x, trained.y[::-1])
    assert not bayes.report.converged


def test_auto_chooses_from_sizes(monkeypatch):
    class Chosen(Exception):
        pass

    def chosen(model, x):
        def stop(message, **_):
            raise Chosen(message)

        monkeypatch.setattr("keras_ctk._wrappers.progress.print", stop, raising=False)
        with pytest.raises(Chosen) as caught:
            ctk.ConnectivityLaplace(model).fit(x, np.zeros(len(x), int))
        return str(caught.value)

    wide = problems.mlp(3, layers.Dense(2000, "relu"), layers.Dense(3, "softmax"), loss=zoo.SPARSE)
    x = problems.class_data(5000)[0]
    assert "method exact" in chosen(wide, x[:10])
    assert "method kronecker" in chosen(wide, x[:50])  # The exact posterior's file has 17 MB.
    assert "method rto" in chosen(wide, x[:1000])
    assert "method kronecker" in chosen(wide, x)
    stack = [layers.Dense(64), layers.Reshape((8, 8, 1)), layers.UpSampling2D(2)]
    stack += [layers.Conv2D(64, 1), layers.Conv2D(64, 5, padding="same"), layers.GlobalMaxPool2D()]
    heavy = problems.mlp(3, *stack, layers.Dense(3, "softmax"), loss=zoo.SPARSE)
    assert "method kronecker" in chosen(heavy, x)


def test_a_large_shift_is_accurate_beside_the_posterior_spread():
    trained, sigma = problems.regression(), 1e-3
    options = {"noise_scale": sigma, "method": "rto", "shift_mean": True}
    bayes = problems.fit(ctk.ConnectivityLaplace(trained.model, **options), trained.x, trained.y)
    covariance = oracle.covariance(oracle.curvature("gaussian", *trained.train, sigma), 1.0)
    (f, jacobian), (f_test, jacobian_test) = trained.train, trained.test
    shift = covariance @ np.einsum("ntkp,ntk->p", jacobian, trained.y[:, None, None] - f) / sigma**2
    error = (
        bayes.function_distribution(trained.x_test).mean() - (f_test + jacobian_test @ shift)[:, 0]
    )
    variance = oracle.output_covariance(jacobian_test, covariance).ravel()
    assert np.sqrt(np.mean(np.ravel(error) ** 2 / variance)) < 0.1


def test_saturated_probabilities_do_not_put_xla_in_doubt():
    model = problems.mlp(3, layers.Dense(20, "relu"), layers.Dense(10, "softmax"), loss=zoo.SPARSE)
    model.set_weights([12 * weight for weight in model.get_weights()])
    x = problems.class_data(256)[0]
    bayes = ctk.ConnectivityLaplace(
        model, method="low_rank", rank=50, prior_scale=0.01, jit_compile=True
    )
    assert problems.fit(bayes, x, model(x).numpy().argmax(1)).report.xla
