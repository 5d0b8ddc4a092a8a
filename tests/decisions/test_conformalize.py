"""`conformalize` and all that follows it, through the wrappers."""

import pickle
from functools import partial

import keras
import matplotlib.pyplot as plt
import numpy as np
import problems
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._likelihoods.families.bernoulli import Bernoulli
from keras_ctk._likelihoods.predictive import Prediction

pytestmark = [
    pytest.mark.xdist_group("decisions"),
    pytest.mark.filterwarnings("ignore:.*far less confident"),
]
GRAPH = {"jit_compile": False}


def held(name, count, seed):
    if name == "regression":
        return problems.regression_data(count, seed)
    return problems.class_data(count, 3 if name == "classifier" else 2, seed)


def conformalized(name, count=499, **options):
    case = getattr(problems, name)()
    bayes = problems.fit(ctk.ConnectivityLaplace(case.model, **GRAPH | options), case.x, case.y)
    if count:
        bayes.conformalize(*held(name, count, 1), verbose=0)
    return bayes


@pytest.mark.parametrize("method", ["exact", "kronecker", "rto", "low_rank", "diagonal"])
@pytest.mark.ci_cases("exact", "kronecker")
def test_an_interval_is_the_posteriors_at_the_conformal_width(method):
    bayes = conformalized("regression", method=method, noise_scale=0.05, num_samples=4)
    (x, y), (new, _) = held("regression", 499, 1), held("regression", 9, 2)
    scores = np.abs(y - bayes.predict(x, verbose=0)[:, 0]) / bayes(x).stddev().numpy()[:, 0]
    reach = np.sort(scores)[449] * bayes(new).stddev().numpy()
    want = bayes.predict(new, verbose=0) + np.array([-reach, reach])
    np.testing.assert_allclose(bayes.predict_interval(new, 0.9), want, atol=1e-4)
    assert bayes.report.num_conformal == 499


def test_sets_acceptance_and_their_metrics():
    (x, y), (new, truth) = held("classifier", 499, 1), held("classifier", 300, 2)
    bayes = conformalized("classifier", 0)
    p = bayes.predict(new, verbose=0)
    likelier = (p[:, None, :] * (p[:, None, :] > p[:, :, None])).sum(-1)
    np.testing.assert_array_equal(bayes.predict_set(new, 0.9), likelier < 0.9)
    assert float(ctk.metrics.SetSize(0.9)(truth, p)) == pytest.approx(
        (likelier < 0.9).sum(1).mean()
    )

    bayes.conformalize(tf.data.Dataset.from_tensor_slices((x, np.eye(3)[y])).batch(50), verbose=0)
    own = bayes.predict(x, verbose=0)[range(499), y]
    sets, accepted = bayes.predict_set(new, 0.9), bayes.accept(new, 0.25)
    np.testing.assert_array_equal(sets, p >= np.sort(own)[49])
    least = [np.sort(own[y == k])[(np.sum(y == k) + 1) // 10 - 1] for k in range(3)]
    np.testing.assert_array_equal(bayes.predict_set(new, 0.9, by_class=True), p >= least)
    assert p.max(1)[accepted].min() > p.max(1)[~accepted].max()

    wrong, metrics = p.argmax(1) != truth, ctk.metrics
    bayes.compile(
        metrics=[
            metrics.SetCoverage(0.9),
            metrics.SetSize(0.9),
            metrics.SelectiveRisk(0.25),
            metrics.AURC(),
        ]
    )
    aurc = np.mean(np.cumsum(wrong[np.argsort(-p.max(1))]) / np.arange(1, 301))
    want = [sets[range(300), truth].mean(), sets.sum(1).mean(), wrong[accepted].mean(), aurc]
    assert bayes.evaluate(new, truth, 64, verbose=0)[1:] == pytest.approx(want, rel=2e-3)
    assert float(metrics.AURC()(truth, p)) == pytest.approx(aurc, rel=2e-3)

    curve = ctk.plots.risk_coverage(p, truth).lines[0].get_ydata()
    assert (np.mean(curve), curve[-1]) == pytest.approx((aurc, wrong.mean()))
    line = ctk.plots.coverage(bayes, new, truth, levels=[0.5, 0.9]).lines[-1]
    assert line.get_ydata()[1] == pytest.approx(want[0])
    plt.close("all")


def test_a_sigmoids_set_holds_the_labels_that_may_be_present():
    bayes, (x, y) = conformalized("binary", 0), held("binary", 499, 1)
    p = bayes.predict(x, verbose=0)
    np.testing.assert_array_equal(bayes.predict_set(x, 0.9), p > 0.1)
    bayes.conformalize(x, y, verbose=0)
    assert np.sum(bayes.predict_set(x, 0.9)[:, 0] >= y) == 450
    found = Bernoulli().likely_region(
        Prediction((), logits=scipy.special.logit([[0.06, 0.5, 0.05]])), np.float64(0.9), 3
    )
    assert found["set"].numpy().tolist() == [[True, True, False]]


def test_several_outputs_positions_and_masks():
    tokens = keras.Input((5,), dtype="int32")
    hidden = layers.Embedding(50, 3, mask_zero=True)(tokens)
    outputs = {"tag": layers.Dense(3, "softmax")(hidden), "size": layers.Dense(2)(hidden)}
    model, rng = keras.Model(tokens, outputs), np.random.default_rng(0)

    def data(count):
        x = rng.integers(1, 50, (count, 5)) * (np.arange(5) < rng.integers(3, 6, (count, 1)))
        sizes = np.where(x[..., None], rng.standard_t(3, (count, 5, 2)), np.nan)
        return x, {"tag": np.where(x, rng.integers(3, size=x.shape), -100), "size": sizes}

    likelihood = {"tag": "categorical", "size": "gaussian"}
    bayes = ctk.ConnectivityLaplace(model, likelihood=likelihood, method="exact", **GRAPH)
    problems.fit(bayes, *data(30))
    x, y = data(199)
    (lower, upper), normal = bayes.predict_interval(x, 0.8, joint=True), bayes(x)["size"]
    share = 2 * scipy.stats.norm.cdf((upper["size"] - normal.mean()) / normal.stddev()) - 1
    np.testing.assert_allclose(np.prod(np.where(x[..., None], share, 1), (1, 2)), 0.8, rtol=1e-3)

    bayes.conformalize(x, y, verbose=0)
    lower, upper = bayes.predict_interval(x, 0.8, joint=True)
    outside = (y["size"] < lower["size"]) | (y["size"] > upper["size"])
    assert (np.sum(~outside.any((1, 2))), lower["tag"], bayes.predict_set(x)["size"]) == (
        160,
        None,
        None,
    )
    sized = [
        ctk.metrics.IntervalCoverage(0.8, joint=True, name="all"),
        ctk.metrics.IntervalCoverage(0.8),
        ctk.metrics.IntervalWidth(0.8, joint=True),
    ]
    bayes.compile(metrics={"tag": [ctk.metrics.SetCoverage(0.8)], "size": sized})
    logs = bayes.evaluate(x, y, verbose=0, return_dict=True)
    assert logs["size_all"] == pytest.approx(160 / 199)
    assert logs["size_width"] == pytest.approx((upper["size"] - lower["size"])[x > 0].mean())
    assert (logs["size_coverage"], logs["tag_set_coverage"]) == pytest.approx((0.8, 0.8), abs=0.03)
    with pytest.warns(ctk.ReliabilityWarning, match="Nothing is accepted: the model is wrong"):
        assert bayes.accept(x, 0.5).tolist() == [False] * 199


def test_saved_exported_and_layer_answers_agree(tmp_path):
    x, inputs = held("classifier", 200, 2)[0], keras.Input((3,))
    for name, options in (("classifier", {"risk": 0.25, "by_class": True}), ("regression", {})):
        bayes = conformalized(name)
        if options:
            want = {
                "set": bayes.predict_set(x, 0.9, by_class=True),
                "accept": bayes.accept(x, 0.25),
            }
            assert 0 < want["accept"].mean() < 1
        else:
            want = dict(zip(("lower", "upper"), bayes.predict_interval(x, 0.9), strict=True))
        keras.Model(inputs, bayes.as_layer(coverage=0.9, **options)(inputs)).save(
            tmp_path / "a.keras"
        )
        loaded = pickle.loads(pickle.dumps(bayes))
        loaded.export(tmp_path / name, verbose=False, coverage=0.9, **options)
        served = tf.saved_model.load(tmp_path / name)
        for found in (served.serve(x), keras.saving.load_model(tmp_path / "a.keras")(x)):
            for field, value in want.items():
                np.testing.assert_allclose(1.0 * np.asarray(found[field]), 1.0 * value, atol=1e-5)
        with pytest.raises(ValueError, match="fitted or tuned on"):
            loaded.conformalize(*(each[:70] for each in held(name, 83, 0)), verbose=0)


def test_too_few_examples_give_no_finite_guess():
    x = held("classifier", 5, 2)[0]
    with pytest.warns(ctk.ReliabilityWarning, match="infinite.*at least 19 examples.*had 18"):
        lower, upper = conformalized("regression", 18).predict_interval(x, 0.95)
    assert (lower.max(), upper.min()) == (-np.inf, np.inf)
    bayes = conformalized("classifier", 18)
    with pytest.warns(ctk.ReliabilityWarning, match="sets are full.*at least 19"):
        assert bayes.predict_set(x, 0.95).all()
    with pytest.warns(ctk.ReliabilityWarning, match="in every set.*at least 9 examples of each"):
        assert bayes.predict_set(x, 0.9, by_class=True).all(0).any()
    with pytest.warns(ctk.ReliabilityWarning, match="Nothing is accepted.*at least 597"):
        assert not bayes.accept(x, 0.01).any()


def test_a_refusal_keeps_the_earlier_scores_and_a_new_posterior_drops_them():
    case, (x, y) = problems.classifier(), held("classifier", 6000, 3)
    bayes = ctk.ConnectivityLaplace(case.model, **GRAPH)
    problems.fit(bayes, x[:5000], y[:5000], validation_data=(x[5000:5100], y[5000:5100]))
    for call in (partial(bayes.accept, x, 0.1), partial(bayes.predict_set, x, by_class=True)):
        with pytest.raises(RuntimeError, match=r"Call `conformalize"):
            call()
    bayes.conformalize(x[5100:], y[5100:], sample_weight=np.arange(900) % 2, verbose=0)
    before = bayes.predict_set(x[:50])
    for given, options, message in [
        ((x[:300], y[:300]), {}, "100% of these inputs.*fitted or tuned"),
        ((x[5050:5600].astype(float), y[5050:5600]), {}, "9% of these inputs"),
        ((x[5100:], y[5100:]), {"sample_weight": np.full(900, 2)}, "other than 0 and 1"),
        ((x[5100:], y[5100:]), {"sample_weight": np.zeros(900)}, "No label counts"),
        ((x[5100:],), {}, "no labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            bayes.conformalize(*given, verbose=0, **options)
    np.testing.assert_array_equal(bayes.predict_set(x[:50]), before)
    assert bayes.report.num_conformal == 450
    bayes.update(x[5900:], y[5900:], verbose=0)
    assert bayes.report.num_conformal == 0
    with pytest.raises(ValueError, match="fitted or tuned"):
        bayes.conformalize(x[5800:], y[5800:], verbose=0)


def test_rows_of_weight_zero_are_held_out_and_tiled_rows_are_not():
    x, y = held("classifier", 600, 3)
    bayes = ctk.ConnectivityLaplace(problems.classifier().model, **GRAPH)
    rows = np.r_[np.tile(np.arange(300), 3), 300:600]
    problems.fit(bayes, x[rows], y[rows], sample_weight=rows < 300)
    with pytest.raises(ValueError, match="100% of these inputs"):
        bayes.conformalize(x[:100], np.eye(3)[y[:100]], verbose=0)
    bayes.conformalize(x[300:], y[300:], verbose=0)
