"""The wrappers' members, and the distributions that they return."""

import functools

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
import zoo
from keras import layers

import keras_ctk as ctk

tfd = tfp.distributions


@functools.cache
def wrapped(name, **options):
    trained = getattr(problems, name)()
    return trained, problems.fit(
        ctk.ConnectivityLaplace(trained.model, **options), trained.x, trained.y
    )


def monte_carlo_logits(bayes, x):
    gaussian, rng = bayes.function_distribution(x, "outputs"), np.random.default_rng(0)
    pairs = zip(gaussian.mean().numpy(), gaussian.covariance().numpy(), strict=True)
    return np.stack(
        [rng.multivariate_normal(m, c, 200_000, check_valid="ignore") for m, c in pairs], 1
    )


def test_regression():
    trained, bayes = wrapped("regression")
    x, y, sigma = trained.x_test, trained.y_test, bayes.report.noise_scale
    dist, epistemic = bayes(x), problems.variance(bayes, x)
    normal = scipy.stats.norm(trained.model(x).numpy(), np.sqrt(epistemic + sigma**2))
    assert isinstance(bayes, keras.Model)
    assert isinstance(dist, tfd.Independent)
    assert isinstance(dist.distribution, tfd.Normal)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6, strict=False)
    close(bayes.predict(x, verbose=0), normal.mean())
    close(bayes.predict_distribution(x, batch_size=4).stddev(), normal.std())
    for labels in (y, y[:, None], list(y), y.astype("float64")):
        assert dist.log_prob(labels).shape == (13,)
        close(dist.log_prob(labels), normal.logpdf(y[:, None])[:, 0])
    close(dist.cdf(y), normal.cdf(y[:, None])[:, 0])
    close(dist.survival_function(y), normal.sf(y[:, None])[:, 0])
    assert dist.log_prob(dist.sample(5)).shape == (5, 13)
    close(dist[2:4].mean(), normal.mean()[2:4])
    close(bayes.predict_interval(x, 0.9), normal.interval(0.9))
    close(bayes.predict_quantiles(x, [0.2, 0.7]), [normal.ppf(0.2), normal.ppf(0.7)])
    split = bayes.uncertainty(x)
    close([split.total, split.epistemic], [normal.var(), epistemic])
    close(split.aleatoric, np.full((13, 1), sigma**2))
    with pytest.raises(ValueError, match="labels have shape"):
        dist.log_prob(y[:5])


@pytest.mark.parametrize("options", [{}, {"method": "rto", "num_samples": 2}], ids=str)
def test_classification(options):
    trained, bayes = wrapped("classifier", **options)
    x, y = trained.x_test, trained.y_test
    each = scipy.special.softmax(monte_carlo_logits(bayes, x), axis=-1)
    dist, split = bayes(x), bayes.uncertainty(x)
    probs = dist.probs_parameter().numpy()
    assert isinstance(dist, tfd.Categorical)
    np.testing.assert_allclose(probs, each.mean(0), atol=6e-3)
    np.testing.assert_allclose(bayes.predict(x, verbose=0), probs, atol=1e-5)
    np.testing.assert_allclose(split.total, dist.entropy(), atol=1e-5)
    np.testing.assert_allclose(
        split.aleatoric, scipy.stats.entropy(each, axis=-1).mean(0), atol=0.01
    )
    for labels in (y, y[:, None], np.eye(3)[y], y.astype(float)):
        np.testing.assert_allclose(dist.log_prob(labels), np.log(probs[range(13), y]), atol=1e-5)
    assert dist.log_prob(dist.sample(5)).shape == (5, 13)
    for nonsense in (dist.mean, dist.stddev, dist.variance):
        with pytest.raises(NotImplementedError):
            nonsense()
    with pytest.raises(ValueError, match="out of range"):
        dist.log_prob(y + 1)
    with pytest.raises(ValueError, match="for regression"):
        bayes.predict_interval(x)


def test_one_hot_predicts_the_chance_of_being_the_largest():
    trained, bayes = wrapped("classifier", likelihood="one_hot")
    outputs = monte_carlo_logits(bayes, trained.x_test)
    noise = (
        scipy.stats.gumbel_r.rvs(size=outputs.shape, random_state=1) / scipy.stats.gumbel_r.std()
    )
    winners = (outputs + bayes.report.noise_scale * noise).argmax(-1)
    np.testing.assert_allclose(
        bayes.predict(trained.x_test, verbose=0), np.eye(3)[winners].mean(0), atol=0.01
    )


def test_binary():
    trained, bayes = wrapped("binary", prior_scale=3.0)
    x, y = trained.x_test, trained.y_test
    gaussian, dist = bayes.function_distribution(x), bayes(x)
    pairs = zip(gaussian.mean().numpy()[:, 0], gaussian.stddev().numpy()[:, 0], strict=True)
    want = np.array(
        [scipy.stats.norm(float(m), float(s)).expect(scipy.special.expit) for m, s in pairs]
    )
    assert isinstance(dist, tfd.Independent)
    assert isinstance(dist.distribution, tfd.Bernoulli)
    np.testing.assert_allclose(dist.probs_parameter()[:, 0], want, atol=1e-5)
    np.testing.assert_allclose(
        dist.log_prob(y == 1), np.log(np.where(y, want, 1 - want)), atol=1e-4
    )
    np.testing.assert_allclose(bayes.uncertainty(x).total, dist.entropy(), atol=1e-5)
    assert bayes.predict(x, verbose=0).shape == (13, 1)


@pytest.mark.parametrize("name", ["masked_tokens", "unet_per_pixel"])
def test_positions_without_a_label_do_not_count(name):
    case = zoo.get(name)
    bayes = problems.fit(ctk.ConnectivityLaplace(case.model), case.x, case.y)
    probs, (_, dense, weight) = bayes.predict(case.x, verbose=0), case.labels[0]
    assert probs.shape == case.model(case.x).shape
    want = (weight * np.log((probs.reshape(dense.shape) * dense).sum(-1))).sum(1)
    np.testing.assert_allclose(bayes(case.x).log_prob(case.y), want, rtol=1e-4)
    np.testing.assert_allclose(bayes(case.x)[:3].log_prob(case.y[:3]), want[:3], rtol=1e-4)
    assert bayes.evaluate(case.x, case.y, verbose=0) == pytest.approx(-want.mean(), rel=1e-4)


def test_several_outputs_keep_their_structure():
    case = zoo.get("outputs_as_dict")
    bayes = ctk.ConnectivityLaplace(case.model, noise_scale={"kind": "auto", "value": 0.3})
    bayes.compile(metrics={"kind": ["accuracy"], "value": ["mae"]})
    dists = problems.fit(bayes, case.x, case.y)(case.x)
    assert bayes.report.noise_scale == {"kind": None, "value": 0.3}
    assert bayes.predict_interval(case.x)[0]["kind"] is None
    assert bayes.uncertainty(case.x)["kind"].total.shape == (10,)
    logs = bayes.evaluate(case.x, case.y, verbose=0, return_dict=True)
    assert logs == pytest.approx(
        {
            "loss": -sum(np.mean(dists[name].log_prob(case.y[name])) for name in dists),
            "kind_accuracy": np.mean(dists["kind"].mode() == case.y["kind"]),
            "value_mae": np.abs(dists["value"].mean() - case.y["value"]).mean(),
        },
        rel=1e-4,
    )


def test_evaluate():
    trained = problems.classifier()
    x, y, weight = trained.x_test, trained.y_test, np.arange(13.0)
    bayes = problems.fit(ctk.ConnectivityLaplace(trained.model), trained.x, trained.y)
    losses, right = -bayes(x).log_prob(y).numpy(), bayes(x).mode().numpy() == y
    assert bayes.evaluate(x, y, verbose=0) == pytest.approx(losses.mean(), rel=1e-5)
    bayes.compile(
        metrics=["accuracy"], weighted_metrics=[keras.metrics.SparseCategoricalAccuracy("w")]
    )
    for _ in range(2):
        found = bayes.evaluate(x, y, batch_size=5, sample_weight=weight, verbose=0)
        want = [np.average(losses, weights=weight), right.mean(), np.average(right, weights=weight)]
        assert found == pytest.approx(want, rel=1e-5)
    problems.fit(bayes, trained.x[:5], trained.y[:5])
    assert bayes.evaluate(x, y, verbose=0)[0] == pytest.approx(
        -np.mean(bayes(x).log_prob(y)), rel=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"method": "rto"}], ids=str)
def test_singular_gaussians_sample_and_refuse_a_density(options):
    trained, bayes = wrapped("regression", **options)
    x = trained.x_test[[0, 1, 0, 2]]
    joint = bayes.function_distribution(x, "joint")
    draws = joint.sample(20_000, seed=1).numpy()
    assert (draws.shape, joint.covariance().shape) == ((20_000, 4, 1), (4, 4))
    np.testing.assert_allclose(draws[:, 0], draws[:, 2], atol=1e-5)
    assert oracle.relative_error(np.cov(draws[..., 0].T), joint.covariance()) < 0.05
    again = bayes.function_distribution(x[3:], "joint").sample(20_000, seed=1)
    np.testing.assert_allclose(again, draws[:, 3:], atol=1e-4)
    apart = bayes.function_distribution(x, "outputs")
    draws = apart.sample(20_000, seed=1).numpy()[..., 0]
    assert oracle.relative_error(np.cov(draws.T), np.diag(problems.variance(bayes, x)[:, 0])) < 0.05
    for gaussian in (joint, apart):
        with pytest.raises(NotImplementedError, match="singular"):
            gaussian.log_prob(gaussian.mean())


@pytest.mark.parametrize("name", ["regression", "classifier"])
@pytest.mark.parametrize("options", [{}, {"method": "rto"}], ids=str)
@pytest.mark.ci_cases("{'method': 'rto'}-classifier", "{}-regression")
def test_differentiable_in_x(name, options):
    trained, bayes = wrapped(name, **options)

    def value(x):
        dist = bayes(x)
        return dist.entropy() + dist.log_prob(trained.y_test)

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            found = value(x)
        return tape.gradient(found, x)

    x = tf.constant(trained.x_test)
    want = np.stack([(value(x + h) - value(x - h)) / 4e-3 for h in 2e-3 * np.eye(3)], 1)
    assert oracle.relative_error(gradient(x), want) < 1e-2
    assert oracle.relative_error(tf.function(gradient)(x), want) < 1e-2


def test_200_calls_of_varying_size_trace_nothing_and_keep_nothing():
    _, bayes = wrapped("classifier", method="rto")
    x = problems.class_data(200)[0]

    def call(sizes):
        for size in sizes:
            bayes(x[:size]), bayes.predict(x[:size], verbose=0)
        return problems.live_objects()

    before, after = call([1, 2, 4, 8, 16, 32, 64, 128, 200]), call(range(1, 201))
    assert after["graphs"] <= before["graphs"]
    assert after["tensors"] <= before["tensors"]
    assert after["all"] - before["all"] < 200


def test_3000_classes_need_no_array_of_classes_by_classes_or_weights(monkeypatch):
    model = problems.mlp(3, layers.Dense(2, "tanh"), layers.Dense(3000, "softmax"), loss=zoo.SPARSE)
    zoo.shake(model)
    x, y = problems.class_data(4)
    # The oracle in closed form, and in kernel space, since its Jacobian would not fit.
    w1, b1, w2, b2 = (w.astype(float) for w in model.get_weights())
    h = np.tanh(x @ w1 + b1)
    through = (1 - h**2) * np.sqrt(x**2 @ w1**2 + b1**2)
    want = np.sum(through**2 @ w2**2 + h**2 @ w2**2 + b2**2) / 4

    largest, original = [0], tf.function

    def watch(function, **options):
        def traced(*args):
            result = function(*args)
            graph = tf.compat.v1.get_default_graph()
            shapes = [t.shape for op in graph.get_operations() for t in op.outputs if t.shape.rank]
            largest[0] = max(largest[0], *(sum((n or 0) >= 3000 for n in s) for s in shapes))
            return result

        return original(traced, **options)

    monkeypatch.setattr(
        "keras_ctk._data.traced.tf", type("tf", (), {**vars(tf), "function": staticmethod(watch)})
    )
    assert ctk.connectivity_sharpness(model, x, estimator="exact").value == pytest.approx(
        want, rel=1e-4
    )
    for method in ("rto", "low_rank"):
        bayes = ctk.ConnectivityLaplace(model, method=method, rank=100, memory_budget=30 * 2**20)
        probs = problems.fit(bayes, x, y).predict(x, verbose=0)
        np.testing.assert_allclose(probs.sum(1), 1, rtol=1e-4)
        assert bayes.uncertainty(x).epistemic.min() > 0
    assert largest == [1]


@pytest.mark.exhaustive
def test_3000_classes_match_the_oracle():
    stack = layers.Dense(2, "tanh"), layers.Dense(3000), layers.Softmax()
    model = problems.mlp(3, *stack, loss=zoo.SPARSE)
    zoo.shake(model)
    x, y = problems.class_data(4)
    w1, b1, w2, b2 = (w.astype(float) for w in model.get_weights())
    h = np.tanh(x @ w1 + b1)
    inner = (
        np.concatenate([x[:, :, None] * w1, np.broadcast_to(b1, (4, 1, 2))], 1)
        * (1 - h**2)[:, None]
    )
    jacobian = np.einsum("nij,jk->nkij", inner, w2).reshape(4, 1, 3000, 8)
    g = oracle.curvature("categorical", (h @ w2 + b2)[:, None], jacobian)
    want = np.einsum("ntkp,pq,ntkq->nk", jacobian, oracle.covariance(g, 1.0), jacobian)
    for options, tolerance in (
        ({"method": "exact"}, 1e-3),
        ({"method": "rto", "num_samples": 500}, 0.15),
    ):
        bayes = problems.fit(ctk.ConnectivityLaplace(model, subset=[stack[0]], **options), x, y)
        assert oracle.relative_error(problems.variance(bayes, x), want) < tolerance
