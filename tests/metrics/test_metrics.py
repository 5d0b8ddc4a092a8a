import types

import keras
import numpy as np
import problems
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
import sklearn.metrics
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk import metrics


def class_metrics(**options):
    kinds = metrics.NegativeLogLikelihood, metrics.BrierScore, metrics.ExpectedCalibrationError
    return [kind(**options) for kind in kinds]


def expected(p, y, weight):
    """By scikit-learn, and a plain loop over bins."""
    p = np.asarray(p, float)
    p = np.hstack([1 - p, p]) if p.shape[1] == 1 else p / p.sum(1, keepdims=True)
    ece = 0
    for low in np.arange(15) / 15:
        inside = (p.max(1) >= low) & (p.max(1) < low + 1 / 15)
        ece += abs(weight[inside] @ ((p.argmax(1) == y) - p.max(1))[inside]) / weight.sum()
    nll = sklearn.metrics.log_loss(y, p, sample_weight=weight)
    squares = sklearn.metrics.mean_squared_error(np.eye(p.shape[1])[y], p, sample_weight=weight)
    return [nll, squares * (1 if p.shape[1] == 2 else p.shape[1]), ece]


@pytest.mark.parametrize(("name", "classes"), [("classifier", 3), ("binary", 2)])
@pytest.mark.ci_cases("classifier-3")
def test_classifiers_plain_and_wrapped(name, classes):
    trained = getattr(problems, name)()
    (x, y), weight = problems.class_data(200, classes, seed=1), np.arange(200) % 4 * 1.0
    plain = keras.Model(trained.model.inputs[0], trained.model.outputs[0])
    logits = keras.Model(trained.reader.input, trained.reader.output)
    plain.compile(loss=trained.model.loss, weighted_metrics=class_metrics(), jit_compile=True)
    logits.compile(loss=trained.model.loss, weighted_metrics=class_metrics(from_logits=True))
    bayes = problems.fit(ctk.ConnectivityLaplace(trained.model), trained.x, trained.y)
    bayes.compile(weighted_metrics=class_metrics())
    for scored, predictor in ((plain, plain), (logits, plain), (bayes, bayes)):
        found = scored.evaluate(x, y, batch_size=64, sample_weight=weight, verbose=0)[1:]
        assert found == pytest.approx(
            expected(predictor.predict(x, verbose=0), y, weight), rel=1e-4
        )
    bayes.compile(metrics=class_metrics())
    found = bayes.evaluate(x, y, sample_weight=weight, verbose=0)[1:]
    assert found == pytest.approx(expected(bayes.predict(x, verbose=0), y, np.ones(200)), rel=1e-4)


@pytest.mark.parametrize("name", ["masked_tokens", "unet_per_pixel"])
def test_only_labelled_positions_count(name):
    case = zoo.get(name)
    plain = keras.Model(case.model.input, case.model.output)
    plain.compile(loss=case.loss, metrics=class_metrics(ignore_class=case.ignored))
    bayes = problems.fit(ctk.ConnectivityLaplace(case.model), case.x, case.y)
    bayes.compile(metrics=class_metrics())
    _, dense, weight = case.labels[0]
    for scored in (plain, bayes):
        p = scored.predict(case.x, verbose=0).reshape(-1, 3)
        want = expected(p, dense.argmax(-1).ravel(), weight.ravel())
        assert scored.evaluate(case.x, case.y, verbose=0)[1:] == pytest.approx(want, rel=1e-4)


def test_regression():
    trained = problems.regression()
    x, y = problems.regression_data(40, seed=1)
    bayes = problems.fit(ctk.ConnectivityLaplace(trained.model), trained.x, trained.y)
    bayes.compile(
        metrics=[metrics.NegativeLogLikelihood(), metrics.IntervalCoverage(0.6), metrics.CRPS()]
    )
    mean, stddev = bayes(x).mean().numpy()[:, 0], bayes(x).stddev().numpy()[:, 0]
    normal, t = scipy.stats.norm(mean, stddev), np.linspace(-9, 9, 200_001)[:, None]
    want = {
        "loss": -normal.logpdf(y).mean(),
        "nll": -normal.logpdf(y).mean(),
        "coverage": np.mean(np.abs(normal.cdf(y) - 0.5) < 0.3),
        "crps": scipy.integrate.trapezoid((normal.cdf(t) - (t >= y)) ** 2, t, axis=0).mean(),
    }
    assert bayes.evaluate(x, y, 16, 0, return_dict=True) == pytest.approx(want, rel=1e-3)
    bayes.compile(metrics=[metrics.BrierScore()])
    with pytest.raises(ValueError, match="metric for a classifier"):
        bayes.evaluate(x, y, verbose=0)
    with pytest.raises(ValueError, match="wrapper for regression"):
        metrics.CRPS()(y, mean)


@pytest.mark.parametrize(
    ("y", "p"), [([0], [[2.0, -1.0]]), ([2], [[0.5, 0.5]]), ([[1, 1]], [[0.9, 0.9]])]
)
def test_what_is_not_a_probability_or_a_label_is_not_scored(y, p):
    y, p, metric = tf.constant(y), tf.constant(p), metrics.BrierScore()
    with pytest.raises(tf.errors.InvalidArgumentError, match="from_logits"):
        metric(y, p)
    tf.function(metric.update_state, jit_compile=True)(y, p)
    assert np.isnan(metric.result())


def test_multi_label():
    found = metrics.BrierScore(multi_label=True)([[1, 1]], [[0.9, 0.7]])
    assert float(found) == pytest.approx((0.01 + 0.09) / 2)


def test_a_plain_model_saves_them_and_callbacks_know_their_direction(tmp_path):
    x, y = problems.class_data(30)
    model = problems.mlp(3, layers.Dense(3, "softmax"))
    model.compile("sgd", zoo.SPARSE, metrics=[metrics.ExpectedCalibrationError(4)])
    stopper = keras.callbacks.EarlyStopping("ece")
    history = model.fit(x, y, epochs=3, verbose=0, callbacks=[stopper]).history
    assert stopper.best == min(history["ece"])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(x, y, verbose=0) == model.evaluate(x, y, verbose=0)


def test_unfamiliar_auroc():
    trained = problems.classifier()
    near, far = trained.x_test, np.vstack([5 * trained.x[:20], trained.x_test[:2]])
    bayes = problems.fit(ctk.ConnectivityLaplace(trained.model), trained.x, trained.y)
    for model, score, function in (
        (trained.model, "entropy", lambda x: scipy.stats.entropy(trained.model(x), axis=1)),
        (bayes, "entropy", lambda x: scipy.stats.entropy(bayes.predict(x, verbose=0), axis=1)),
        (bayes, "mutual_information", lambda x: bayes.uncertainty(x).epistemic),
        (bayes, "variance", lambda x: problems.variance(bayes, x).sum(1)),
    ):
        want = sklearn.metrics.roc_auc_score([0] * 13 + [1] * 22, function(np.vstack([near, far])))
        # Rounding may break the two ties either way.
        assert metrics.unfamiliar_auroc(model, near, far, score=score) == pytest.approx(
            want, abs=1.1 / 286
        )
    with pytest.raises(ValueError, match="needs a posterior"):
        metrics.unfamiliar_auroc(trained.model, near, far, score="variance")


@pytest.mark.parametrize("metric", [ctk.metrics.SetCoverage, ctk.metrics.IntervalCoverage])
def test_early_stopping_asks_for_the_mode_of_a_coverage(metric):
    stopping, made = keras.callbacks.EarlyStopping(f"val_{metric().name}"), metric()
    stopping.set_model(types.SimpleNamespace(metrics=[made]))
    with pytest.raises(ValueError, match="mode='max'"):
        stopping.on_epoch_end(0, {f"val_{made.name}": 0.9})


@pytest.mark.parametrize(("units", "activation"), [(2, "softmax"), (1, "sigmoid")])
def test_the_nll_of_a_plain_model_has_no_floor(units, activation):
    model = problems.mlp(1, keras.layers.Dense(units, activation, use_bias=False), loss=None)
    model.set_weights([np.array([[0.0, 40.0][-units:]])])
    loss = "sparse_categorical_crossentropy" if units > 1 else "binary_crossentropy"
    model.compile(loss=loss, metrics=[ctk.metrics.NegativeLogLikelihood()])
    found = model.evaluate(np.ones((2, 1)), np.array([0, 1]), verbose=0, return_dict=True)
    assert found["nll"] == pytest.approx(20.0)
