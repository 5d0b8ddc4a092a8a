"""A mixture's answers against those worked out from its members."""

import functools
import pickle

import keras
import numpy as np
import problems
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk

pytestmark = [
    pytest.mark.xdist_group("mixture"),
    pytest.mark.filterwarnings("ignore:.*far less confident"),
]
X, Y = problems.regression_data(900)
CLASSES = problems.class_data(900)[1]
LABELS = {
    "classes": CLASSES,
    "columns": np.c_[Y, X[:, 2] + np.roll(Y, 1) / 3],
    "labels": 1.0 * np.c_[Y > 0, CLASSES == 1],
    "counts": CLASSES[:, None] ** 2 * 1.0,
    "t": Y[:, None],
}
LIKELIHOODS = {"classes": "categorical", "columns": "gaussian", "labels": "bernoulli"}
LIKELIHOODS |= {"counts": "poisson", "t": "student_t"}
NEW = slice(300, 330)


@functools.cache
def members(name):
    """One model with several outputs, which gives two posteriors from different weights."""
    names = ["classes"] if name == "classifier" else sorted(set(LABELS) - {"classes"})
    inputs = keras.Input((3,))
    hidden = layers.Dense(6, "tanh")(inputs)
    heads = {"classes": (3, "softmax"), "columns": (2,), "labels": (2, "sigmoid"), "t": (1,)}
    heads["counts"] = 1, "softplus"
    model = keras.Model(inputs, {n: layers.Dense(*heads[n], name=n)(hidden) for n in names})
    losses = {"classes": "sparse_categorical_crossentropy", "labels": "binary_crossentropy"}
    model.compile(keras.optimizers.Adam(0.03), {n: losses.get(n, "mse") for n in names})
    found = []
    for _ in range(2):
        model.fit(X[:100], labels(names, slice(100)), epochs=5, verbose=0)
        options = {"method": "kronecker", "likelihood": {n: LIKELIHOODS[n] for n in names}}
        bayes = ctk.ConnectivityLaplace(model, **options)
        held = X[100:300], labels(names, slice(100, 300))
        found.append(problems.fit(bayes, X[:100], labels(names, slice(100)), validation_data=held))
    return found


def labels(names, rows):
    return {name: LABELS[name][rows] for name in names}


@pytest.mark.parametrize("kind", ["classifier", "several"])
@pytest.mark.ci_cases("classifier")
def test_predictions_variances_and_densities(kind):
    each, mixture, x = members(kind), ctk.Mixture(members(kind)), X[NEW]
    own, mixed = [bayes.predict_distribution(x) for bayes in each], mixture.predict_distribution(x)
    means, splits = [bayes.predict(x) for bayes in each], [bayes.uncertainty(x) for bayes in each]
    predicted, split, loss = mixture.predict(x), mixture.uncertainty(x), 0
    for name, distribution in mixed.items():
        y, centres = LABELS[name][NEW], np.array([mean[name] for mean in means])
        assert np.abs(centres[0] - centres[1]).max() > 0.02
        np.testing.assert_allclose(predicted[name], centres.mean(0), 1e-5, 1e-6)
        logs = scipy.special.logsumexp([one[name].log_prob(y) for one in own], 0) - np.log(2)
        np.testing.assert_allclose(distribution.log_prob(y), logs, 1e-4, 1e-5)
        loss -= logs.mean()
        aleatoric = np.mean([one[name].aleatoric for one in splits], 0)
        np.testing.assert_allclose(split[name].aleatoric, aleatoric, 1e-5)
        p = centres.mean(0)
        if name in ("classes", "labels"):
            np.testing.assert_allclose(distribution.probs_parameter(), p, 1e-4)
            total = np.sum(
                scipy.special.entr(p) + (name == "labels") * scipy.special.entr(1 - p), 1
            )
        else:
            total = np.mean([one[name].variance() for one in own], 0) + centres.var(0)
            np.testing.assert_allclose(distribution.variance(), total, 1e-4)
        np.testing.assert_allclose(split[name].total, total, 1e-4)
    assert mixture.evaluate(x, labels(mixed, NEW), verbose=0) == pytest.approx(loss, rel=1e-5)
    assert mixture.report.num_weights == 2 * each[0].report.num_weights


def test_quantiles_covariances_and_samples():
    each, mixture, x = members("several"), ctk.Mixture(members("several")), X[NEW]
    own = [bayes.predict_distribution(x) for bayes in each]
    lower, upper = mixture.predict_interval(x, 0.8)

    def cdf(name, y):
        parts = [one[name].distribution for one in own]
        if name == "counts":
            chances = [
                scipy.stats.nbinom(p.total_count, scipy.special.expit(-p.logits)) for p in parts
            ]
        else:
            chances = [scipy.stats.t(getattr(p, "df", np.inf), p.loc, p.scale) for p in parts]
        return np.mean([chance.cdf(y) for chance in chances], 0)

    for name in ("columns", "t"):
        np.testing.assert_allclose(cdf(name, lower[name]), 0.1, atol=1e-4)
        np.testing.assert_allclose(cdf(name, upper[name]), 0.9, atol=1e-4)
    assert np.all(
        (cdf("counts", upper["counts"]) >= 0.9) & (cdf("counts", upper["counts"] - 1) < 0.9)
    )
    joint = mixture.predict_distribution(x, "outputs")["columns"]
    parts = [bayes.predict_distribution(x, "outputs")["columns"] for bayes in each]
    apart = (parts[0].mean() - parts[1].mean()) / 2
    want = (parts[0].covariance() + parts[1].covariance()) / 2 + apart[:, None] * apart[..., None]
    np.testing.assert_allclose(joint.covariance(), want, 1e-4, 1e-6)
    functions = mixture.function_distribution(x)["columns"]
    draws = functions.sample(20_000, seed=(1, 2))
    np.testing.assert_allclose(np.std(draws, 0), functions.stddev(), 0.04)


def test_decisions_metrics_saving_and_serving(tmp_path):
    mixture, x = ctk.Mixture(members("classifier")), X[600:]
    with pytest.raises(ValueError, match="fitted or tuned on"):
        mixture.conformalize(X[:300], labels(["classes"], slice(300)))
    mixture.conformalize(X[300:600], labels(["classes"], slice(300, 600)))
    sets, p = mixture.predict_set(x, 0.8)["classes"], mixture.familiarity(x)
    covered = sets[np.arange(300), CLASSES[600:]].mean()
    assert covered == pytest.approx(0.8, abs=3 * np.sqrt(2 * 0.16 / 300))
    assert scipy.stats.kstest(p, "uniform").statistic < 1.95 * np.sqrt(1 / 200 + 1 / 300)
    assert np.median(mixture.familiarity(x + 5)) < 0.1
    assert len(set(mixture.select(x, 20))) == 20
    mixture.compile(metrics={"classes": ctk.metrics.SetCoverage(0.8)})
    _, metric = mixture.evaluate(x, labels(["classes"], slice(600, None)), verbose=0)
    assert metric == pytest.approx(covered)

    mixture.save(tmp_path / "mixture.keras")
    mixture.save_weights(tmp_path / "mixture.weights.h5")
    other = ctk.Mixture(members("classifier")[:1] * 2)
    other.load_weights(tmp_path / "mixture.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "mixture.keras")
    for copy in (loaded, other, pickle.loads(pickle.dumps(mixture))):
        assert copy.report == mixture.report
        np.testing.assert_array_equal(copy.predict_set(x, 0.8)["classes"], sets)
    np.testing.assert_array_equal(loaded.familiarity(x), p)
    options = {"coverage": 0.8, "risk": 0.4, "familiarity": True}
    mixture.export(tmp_path / "served", verbose=False, **options)
    served = tf.saved_model.load(tmp_path / "served")
    for found in (served.serve(x), mixture.as_layer(**options)(x)):
        np.testing.assert_array_equal(found["set"], sets)
        np.testing.assert_array_equal(found["accept"], mixture.accept(x, 0.4))
        np.testing.assert_allclose(found["familiarity"], p, atol=0.01)


def test_the_entropy_that_tells_unfamiliar_inputs_is_that_of_the_mean_probabilities():
    each, sets = members("classifier"), (X[NEW], 3 * X[600:630])
    means = [np.mean([bayes.predict(x)["classes"] for bayes in each], 0) for x in sets]
    low, high = (scipy.stats.entropy(p, axis=1) for p in means)
    found = ctk.metrics.unfamiliar_auroc(ctk.Mixture(each), *sets)
    assert found == pytest.approx(np.mean(high[:, None] > low), abs=2 / 900)
    with pytest.raises(ValueError, match="no entropy in closed form"):
        ctk.metrics.unfamiliar_auroc(ctk.Mixture(members("several")), *sets)


@pytest.mark.exhaustive
def test_an_exported_regression_has_the_same_intervals(tmp_path):
    mixture, x = ctk.Mixture(members("several")), X[NEW]
    mixture.conformalize(X[600:], labels(mixture.report.likelihood, slice(600, None)))
    mixture.export(tmp_path, verbose=False, coverage=0.9)
    served, (lower, _) = tf.saved_model.load(tmp_path), mixture.predict_interval(x, 0.9)
    for name in ("columns", "counts", "t"):
        np.testing.assert_allclose(served.serve(x)[f"{name}_lower"], lower[name], 1e-4, 1e-4)


def test_it_keeps_its_members_as_they_were_and_a_failed_load_changes_nothing(tmp_path):
    first, second = members("classifier")
    third = ctk.ConnectivityLaplace(first._setup.model, method="kronecker")
    data = X[:100], labels(["classes"], slice(100))
    problems.fit(third, *data, validation_data=(X[300:400], labels(["classes"], slice(300, 400))))
    mixture = ctk.Mixture([first, third])
    want = mixture.predict(X[NEW])["classes"]
    with pytest.warns(ctk.ReliabilityWarning, match="different validation data"):
        assert np.mean(mixture.familiarity(X[600:]) < 0.1) < 0.1
    problems.fit(third, X[:20], labels(["classes"], slice(20)))
    with pytest.raises(RuntimeError, match="each member"):
        ctk.Mixture([first, third]).familiarity(X[NEW])
    ctk.Mixture([second, second, first]).save_weights(tmp_path / "three.weights.h5")
    with pytest.raises(ValueError, match="3 members"):
        mixture.load_weights(tmp_path / "three.weights.h5")
    np.testing.assert_array_equal(mixture.predict(X[NEW])["classes"], want)


def test_members_that_do_not_match_are_refused_by_name():
    def fitted(inputs, units, activation, likelihood):
        model = problems.mlp(inputs, layers.Dense(units, activation))
        bayes = ctk.ConnectivityLaplace(model, likelihood=likelihood, name="odd")
        y = np.eye(units)[CLASSES[:30] % 2]
        return problems.fit(bayes, X[:30, :inputs], y)

    first = fitted(3, 2, "softmax", "categorical")
    for other, message in (
        (fitted(3, 4, "softmax", "categorical"), r"output shapes \[\(4,\)\]"),
        (fitted(2, 2, "softmax", "categorical"), r"inputs of shape \(\(2,\),\)"),
        (fitted(3, 2, "sigmoid", "bernoulli"), "likelihoods.*bernoulli"),
        (ctk.ConnectivityLaplace(first._setup.model, name="odd"), "not fitted"),
    ):
        with pytest.raises(ValueError, match=rf"Member 1 \('odd'\).*{message}"):
            ctk.Mixture([first, other])
    with pytest.raises(TypeError, match=r"Member 0.*is a Sequential"):
        ctk.Mixture([first._setup.model, first])
    with pytest.raises(ValueError, match="at least two"):
        ctk.Mixture(first)
