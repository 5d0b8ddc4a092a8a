"""Choosing a method, planning, progress, and the short cuts of prediction."""

import re

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._data.step import Step
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._wrappers import progress

pytestmark = [
    pytest.mark.xdist_group("cost"),
    pytest.mark.filterwarnings("ignore:.*far less confident"),
]


def test_auto_keeps_to_a_solver_where_kronecker_cannot_tell_the_noise_and_on_a_gpu(monkeypatch):
    model = problems.mlp(3, layers.Dense(300, "relu"), layers.Dense(300, "relu"), layers.Dense(1))
    x, y = problems.regression_data(20_000)
    bayes = ctk.ConnectivityLaplace(model)
    assert bayes.plan(x, y).method == "rto"
    assert bayes.plan(x, y, validation_split=0.1).method == "kronecker"
    assert ctk.ConnectivityLaplace(model, noise_scale=0.2).plan(x, y).method == "kronecker"
    assert bayes.plan(np.tile(x, (10, 1)), np.tile(y, 10)).method == "kronecker"
    monkeypatch.setattr("keras_ctk._posterior.methods.has_gpu", lambda: True)
    assert bayes.plan(x, y, validation_split=0.1).method == "rto"


def test_auto_takes_no_method_that_needs_examples_however_long_a_solver_takes(monkeypatch):
    monkeypatch.setattr("keras_ctk._posterior.cost.Cost.seconds", lambda *_: 1e6)
    case = problems.regression()
    assert ctk.ConnectivityLaplace(case.model).plan(case.x[:20], case.y[:20]).method != "low_rank"


def test_a_plan_is_what_fit_does_and_changes_nothing():
    case = problems.classifier()
    bayes = ctk.ConnectivityLaplace(case.model)
    plan = bayes.plan(case.x, case.y, verbose=0, class_weight=None)
    with pytest.raises(RuntimeError, match="not fitted"):
        bayes.predict(case.x)
    report = problems.fit(bayes, case.x, case.y).report
    assert (plan.method, plan.passes) == (report.method, report.passes)
    other = problems.fit(ctk.ConnectivityLaplace(case.model, method="kronecker"), case.x, case.y)
    assert plan.others["kronecker"].passes == other.report.passes
    assert plan.others["rto"].seconds > plan.seconds > plan.seconds_per_prediction > 0
    assert re.search(r"\* exact .*kronecker.*rto.*low_rank.*diagonal", str(plan), re.DOTALL)
    with pytest.raises(TypeError, match="epoch"):
        bayes.plan(case.x, case.y, epoch=3)


@pytest.mark.parametrize("noise_scale", ["auto", 0.3])
def test_a_plan_counts_the_pass_for_the_residuals(noise_scale):
    case = problems.regression()
    bayes = ctk.ConnectivityLaplace(case.model, method="exact", noise_scale=noise_scale)
    planned = bayes.plan(case.x, case.y).passes
    assert (
        planned == problems.fit(bayes, case.x, case.y).report.passes == 2 + (noise_scale == "auto")
    )


def test_a_tiny_model_takes_longer_batches_unless_their_size_is_given(monkeypatch):
    case, (x, y), sizes = problems.regression(), problems.regression_data(3000), []
    call = Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda s, f, *a: sizes.append(len(f.x)) or call(s, f, *a))
    variances = []
    for batch_size in (None, 512):
        sizes.clear()
        bayes = ctk.ConnectivityLaplace(case.model, method="exact", noise_scale=0.3)
        problems.fit(bayes, x, y, batch_size=batch_size)
        assert (max(sizes) > 512) == (batch_size is None)
        variances.append(problems.variance(bayes, x[:20]))
    np.testing.assert_allclose(*variances, rtol=1e-4)


def test_every_long_phase_shows_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    case, held = problems.classifier(), problems.class_data(60, seed=1)

    def run(verbose):
        for method in ("kronecker", "rto"):
            bayes = ctk.ConnectivityLaplace(case.model, method=method, rank=5, jit_compile=False)
            bayes.fit(case.x, case.y, validation_data=held, verbose=verbose)
        bayes.uncertainty(tf.data.Dataset.from_tensor_slices(case.x).batch(7), verbose=verbose)
        ctk.pac_bayes_bound(case.model, *held, max_iterations=4, jit_compile=False, verbose=verbose)
        return capsys.readouterr().out

    printed = run(1)
    phases = "Checking the model", "Kronecker factors", "Solving for the samples", "Tuning"
    for phase in (*phases, "validation data", "Predicting", "Tightening", "error of draws"):
        assert re.search(rf"{phase}[\w ]*\n[^A-Z]*?\d+/100.*?\d+s", printed), phase
    assert run(0) == ""


@pytest.mark.parametrize("method", ["exact", "kronecker"])
def test_tuning_reads_the_validation_data_once(method, monkeypatch):
    asked, original = [], Ensemble.stream
    monkeypatch.setattr(Ensemble, "stream", lambda *a, **k: asked.append(1) or original(*a, **k))
    case = problems.regression()
    bayes = ctk.ConnectivityLaplace(case.model, method=method)
    problems.fit(bayes, case.x, case.y, validation_data=(case.x_test, case.y_test))
    assert asked == [1]


def test_sequences_of_many_lengths_compile_once():
    step = Step(lambda x: 2 * x, "auto")
    chosen = [step.choose(np.ones(shape, "float32")) for shape in ((2, 3), (2, 4), (2, 5), (4, 3))]
    assert [each is step._compiled for each in chosen] == [True, False, False, True]


@pytest.mark.parametrize("offset", [0.0, 3e3])
def test_forward_differences_are_used_only_where_they_are_accurate(offset, tmp_path):
    body = layers.Conv1D(24, 5, activation="relu"), layers.Conv1D(48, 5, activation="tanh")
    head = layers.GlobalAveragePooling1D(), layers.Dense(2), layers.Rescaling(1, offset)
    model, x = keras.Sequential([keras.Input((32, 2)), *body, *head]), zoo.normal(32, 2)
    options = {"likelihood": "gaussian", "noise_scale": 0.1, "num_samples": 4}
    bayes = ctk.LinearizedLaplace(model, method="kronecker", prior_scale=0.1, **options)
    predictor = problems.fit(bayes, x, model(x))._fitted().predictor
    assert bool(predictor.difference_step) == (not offset)
    [(_, jacobian)] = oracle.linearise(model, 2 * x, connectivity=False)
    want = jacobian @ predictor.covariance.samples.numpy().T / 2
    for inputs, tolerance in ((2 * x, 0.05), (tf.constant(2 * x), 1e-4)):
        root = bayes.function_distribution(inputs, "joint").parameters["root"]
        assert oracle.relative_error(root, want) < tolerance
    bayes.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_array_equal(problems.variance(loaded, x), problems.variance(bayes, x))


@pytest.mark.parametrize(("units", "activation"), [(10, "softmax"), (40, "sigmoid")])
def test_fewer_draws_for_many_outputs_stay_near_the_true_average(units, activation):
    model, x = problems.mlp(3, layers.Dense(units, activation), loss=None), zoo.normal(3)
    labels = np.arange(13) % 10 if activation == "softmax" else np.zeros((13, units))
    bayes = problems.fit(ctk.ConnectivityLaplace(model, prior_scale=2.0), x, labels)
    assert bayes._fitted().predictor.likelihoods[0].draws < 512
    logits = bayes.function_distribution(x, "outputs").sample(50_000, seed=0)
    want = np.mean(keras.activations.get(activation)(logits), 0)
    np.testing.assert_allclose(bayes.predict(x, verbose=0), want, atol=0.015)


def test_a_probability_that_underflows_keeps_a_finite_logarithm():
    model = problems.mlp(1, layers.Dense(2, use_bias=False), loss=None)
    model.set_weights([np.array([[100.0, -100.0]])])
    bayes = ctk.ConnectivityLaplace(model, likelihood="categorical", prior_scale=1e-6)
    problems.fit(bayes, np.full((4, 1), 0.01), np.zeros(4))
    assert float(bayes(np.ones((1, 1))).log_prob([1])[0]) == pytest.approx(-200, rel=1e-4)


def test_auto_estimates_kronecker_factors_from_a_sample_of_large_data(monkeypatch):
    monkeypatch.setattr("keras_ctk._posterior.subsampling._CHEAP_SECONDS", 0)
    model = problems.mlp(3, layers.Dense(300, "relu"), layers.Dense(300, "relu"), layers.Dense(1))
    x, y = problems.regression_data(100_000)
    order = np.argsort(x[:, 0])  # The first examples alone would give other factors.
    x, y, options = x[order], y[order], {"noise_scale": 0.2, "prior_scale": 1.0}
    sampled = ctk.ConnectivityLaplace(model, **options)
    planned = sampled.plan(x, y).num_examples
    assert planned == problems.fit(sampled, x, y).report.num_examples < 10_000
    assert sampled.plan(x[::2], y[::2]).num_examples == planned
    weights = np.where(np.arange(len(x)) % 1000, 1e-3, 1.0)
    assert sampled.plan(x, y, sample_weight=weights).num_examples == len(x)
    # Every 10th example with a weight of 10 has the same factors, as the data is sorted.
    whole = ctk.ConnectivityLaplace(model, method="kronecker", **options)
    problems.fit(whole, x[::10], y[::10], sample_weight=np.full(10_000, 10.0))
    assert whole.report.num_examples == 10_000
    variances = [problems.variance(each, x[::1000]).mean() for each in (sampled, whole)]
    assert variances[0] == pytest.approx(variances[1], rel=0.15)
    with pytest.raises(ValueError, match="fit"):
        sampled.conformalize(x[::100], y[::100], verbose=0)


def test_auto_gives_a_classifier_no_file_that_dwarfs_its_model(tmp_path):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = problems.mlp(3, layers.Dense(200, "tanh"), layers.Dense(3), loss=loss)
    x, y = problems.class_data(500)
    bayes = ctk.ConnectivityLaplace(model)
    plan = bayes.plan(x, y)
    assert (plan.method, plan.others["exact"].file_size > 2**23) == ("kronecker", True)
    problems.fit(bayes, x, y).save(tmp_path / "a.keras")
    assert (tmp_path / "a.keras").stat().st_size == pytest.approx(plan.file_size, rel=0.4)
    assert list(bayes.report.variables) == [each.path for each in model.weights]


def test_few_outputs_are_predicted_by_reverse_mode_with_the_same_result():
    body = layers.Conv1D(24, 5, activation="relu"), layers.Conv1D(48, 5, activation="tanh")
    head = layers.GlobalAveragePooling1D(), layers.Dense(1)
    model, x = keras.Sequential([keras.Input((32, 2)), *body, *head]), zoo.normal(32, 2)
    options = {"likelihood": "gaussian", "noise_scale": 0.1, "num_samples": 64}
    bayes = ctk.LinearizedLaplace(model, method="kronecker", prior_scale=0.1, **options)
    predictor = problems.fit(bayes, x, model(x))._fitted().predictor
    assert predictor.by_rows
    [(_, jacobian)] = oracle.linearise(model, 2 * x, connectivity=False)
    want = jacobian @ predictor.covariance.samples.numpy().T / 8
    root = bayes.function_distribution(2 * x, "joint").parameters["root"]
    assert oracle.relative_error(root, want) < 1e-4
