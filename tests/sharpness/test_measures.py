"""The paper's other measures, and the statistics that compare them."""

import math

import keras
import numpy as np
import oracle
import pandas as pd
import problems
import pytest
import scipy.optimize
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk import sharpness

GRAPH = {"jit_compile": False}


def dense_hessian(reader, x, y, weight):
    """By TensorFlow's Jacobian of the gradient, on the live variables."""
    variables = [each.value for each in reader.trainable_weights]
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            losses = keras.losses.sparse_categorical_crossentropy(y, reader(x), from_logits=True)
            loss = tf.reduce_sum(weight * losses) / weight.sum()
        gradient = tf.concat([tf.reshape(g, [-1]) for g in inner.gradient(loss, variables)], 0)
    blocks = outer.jacobian(gradient, variables)
    return np.hstack([np.reshape(block, (len(gradient), -1)) for block in blocks])


def test_traces_and_the_eigenvalue_match_the_oracle():
    p, weight = problems.classifier(), np.tile([2.0, 0.0, 1.0, 0.5, 1.0], 14).astype("float32")
    data, weights = (p.model, p.x, p.y), p.model.get_weights()
    hessian = dense_hessian(p.reader, p.x, p.y, weight)
    trace = sharpness.hessian_trace(*data, sample_weight=weight, rtol=0.03)
    assert abs(trace.value - np.trace(hessian)) < 3 * trace.stderr <= 0.09 * trace.value
    top = sharpness.hessian_top_eigenvalue(*data, sample_weight=weight, **GRAPH)
    assert abs(top.value - np.linalg.eigvalsh(hessian)[-1]) < top.stderr + 1e-5 < 0.02 * top.value

    f, jacobian = oracle.linearise(p.reader, p.x, connectivity=False)[0]
    scores = oracle.score("categorical", f, np.eye(3)[p.y][:, None], 1.0)
    gradients = np.einsum("ntk,ntkp->np", scores, jacobian)
    fisher = gradients.T * weight @ gradients / weight.sum()
    theta, options = (
        np.concatenate([w.ravel() for w in weights]),
        {"sample_weight": weight, **GRAPH},
    )
    assert sharpness.fisher_trace(*data, **options).value == pytest.approx(np.trace(fisher), 1e-4)
    assert sharpness.fisher_rao(*data, **options).value == pytest.approx(
        theta @ fisher @ theta, 1e-3
    )
    ntk = sharpness.ntk_trace(*data, estimator="exact", **GRAPH)
    assert ntk.value == pytest.approx(np.sum(jacobian**2) / 70, 1e-4)
    np.testing.assert_equal(p.model.get_weights(), weights)


def linear(weights, activation=None):
    dense = layers.Dense(1, activation, use_bias=False)
    model = keras.Sequential([keras.Input((len(weights),)), dense])
    model.set_weights([np.array(weights, "float32")[:, None]])
    return model


def test_adaptive_sharpness_of_a_quadratic_at_its_minimum():
    theta, x = np.array([2.0, -0.5, 1.0]), problems.regression_data(32)[0]
    found = sharpness.adaptive_sharpness(linear(theta), x, x @ theta, likelihood="gaussian")
    top = np.linalg.eigvalsh((x * theta).T @ (x * theta) / 32)[-1]
    assert found.value == pytest.approx(0.5**2 * top / 2, rel=1e-3)


def test_the_searches_on_a_linear_classifier():
    """Example i is e_i with label 1, so it is wrong once its own weight has moved past zero."""
    theta = np.linspace(0.5, 3, 64)
    data = linear(theta, "sigmoid"), np.eye(64), np.ones(64)

    def crossing(scales):
        return scipy.optimize.brentq(
            lambda s: scipy.stats.norm.cdf(-theta / scales(s)).mean() - 0.1, 0.01, 10
        )

    seventh = theta[6]  # Six of 64 may be wrong.
    for measure, want in {
        sharpness.pac_bayes_orig: theta @ theta / (4 * crossing(lambda s: s) ** 2),
        sharpness.pac_bayes_mag: crossing(lambda s: np.sqrt((s * theta) ** 2 + 1e-6)) ** -2,
        sharpness.sharpness_orig: theta @ theta * math.log(128) / (4 * seventh**2),
        sharpness.sharpness_mag: 1.0,
    }.items():
        draws = {"num_draws": 100} if "pac" in measure.__name__ else {}
        found = measure(*data, **draws, **GRAPH)
        assert abs(found.value - want) < 3 * found.stderr < 0.2 * want, measure.__name__


def test_a_search_that_cannot_start_or_end_says_so():
    model, x = linear([1.0, 1.0], "sigmoid"), np.eye(2)
    with pytest.raises(ValueError, match=r"cannot start.*50.0% already"):
        sharpness.pac_bayes_orig(model, x, [0, 1], **GRAPH)
    with pytest.raises(ValueError, match="stays under the threshold"):
        sharpness.pac_bayes_orig(model, x, [1, 1], threshold=0.9, **GRAPH)
    with pytest.raises(ValueError, match="regression model has none"):
        sharpness.sharpness_mag(linear([1.0, 1.0]), x, [0.5, 0.5], **GRAPH)
    with pytest.raises(ValueError, match="needs labels"):
        sharpness.fisher_trace(model, x)


def test_which_measures_survive_rescaling():
    x = problems.class_data(64)[0]
    stack = layers.Dense(6, "relu"), layers.Dense(3, "softmax")
    model = problems.mlp(3, *stack, loss="sparse_categorical_crossentropy")
    y, copy = model(x).numpy().argmax(1), ctk.rescale.units(model, 4.0)
    change = {}
    for name in sorted(set(sharpness.__all__) - {"Callback", "Correlations", "correlate"}):
        options = {"rtol": 0.1} if name.endswith("n_trace") else {}
        a, b = (getattr(sharpness, name)(m, x, y, **options, **GRAPH).value for m in (model, copy))
        change[name] = abs(math.log(a / b))
    invariant = {"adaptive_sharpness", "fisher_rao"}
    nearly = {"pac_bayes_mag", "sharpness_mag"}  # But for the floor under their noise.
    assert max(change[name] for name in invariant) < 1e-3
    assert max(change[name] for name in nearly) < 0.5
    assert min(change[name] for name in set(change) - invariant - nearly) > 1


def test_the_callback_logs_a_measure_and_nan_while_a_search_cannot_start():
    (x, y), loss = problems.class_data(32), "sparse_categorical_crossentropy"
    model = problems.mlp(3, layers.Dense(3, "softmax"), loss=loss)
    callbacks = [
        sharpness.Callback(sharpness.fisher_trace, **GRAPH),
        sharpness.Callback(sharpness.pac_bayes_mag, (x, y), name="pm", threshold=0.01, **GRAPH),
    ]
    logs = model.fit(x, y, batch_size=8, epochs=2, callbacks=callbacks, verbose=0).history
    want = sharpness.fisher_trace(model, x, y, **GRAPH).value
    assert logs["fisher_trace"][1] == pytest.approx(want, 1e-5) != logs["fisher_trace"][0]
    assert logs["fisher_trace_stderr"] == [0, 0]
    assert np.isnan(logs["pm"]).all()


def entropy(*counts):
    return scipy.stats.entropy(counts)


def test_the_statistics_on_a_table_worked_out_by_hand():
    runs = {"a": [0, 0, 1, 1], "b": ["x", "y", "x", "y"], "gap": [1, 2, 3, 4], "m": [2, 1, 3, 4]}
    runs |= {"perfect": [1, 5, 6, 9], "constant": [1] * 4, "tied": [1, 1, 2, 2]}
    found = sharpness.correlate(pd.DataFrame(runs), ["a", "b"]).values
    # Of six pairs only the first is discordant. It differs in b, and the other such pair agrees.
    want = {"tau": 4 / 6, "a": 1, "b": 0, "psi": 0.5, "cmi": 1 - entropy(1, 5) / entropy(1, 1)}
    assert found["m"] == pytest.approx(want)
    assert found["perfect"] == pytest.approx(dict.fromkeys(want, 1))
    assert found["constant"] == pytest.approx(dict.fromkeys(want, 0))
    # Among runs that share a, it says nothing.
    assert found["tied"] == pytest.approx({**want, "cmi": 0})


def test_the_statistics_with_holes_missing_values_and_a_constant_hyperparameter():
    rng = np.random.default_rng(0)
    runs = [{"a": a, "b": b, "c": None, "gap": rng.random()} for a in range(4) for b in range(5)][
        3:
    ]
    for run in runs[1:]:
        run["m"] = ctk.Estimate(run["gap"] + rng.normal(0, 0.3), 0.1)
    found = sharpness.correlate(runs, ["a", "b", "c"], num_resamples=50)
    table = pd.DataFrame(runs[1:]).assign(m=lambda t: t.m.map(float))

    def tau(part):
        return scipy.stats.kendalltau(part.m, part.gap).statistic

    by = {v: np.mean([tau(g) for _, g in table.groupby(o) if len(g) > 1]) for v, o in ("ab", "ba")}
    got = found.values["m"]
    assert [got[key] for key in ("tau", "a", "b", "psi")] == pytest.approx(
        [tau(table), by["a"], by["b"], (by["a"] + by["b"]) / 2]
    )
    assert np.isnan(got["c"])
    assert found.num_runs == {"m": 16}
    low, high = found.intervals["m"]["tau"]
    assert low < got["tau"] < high
    assert f"{got['tau']:.3f}" in str(found)
    with pytest.raises(ValueError, match="no column 'd'"):
        sharpness.correlate(runs, ["d"])
    with pytest.raises(ValueError, match="nothing to rank"):
        sharpness.correlate({"a": [0, 1], "m": [0, 1], "gap": [1, 1]}, ["a"])
