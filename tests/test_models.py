"""Every model of the table against the dense oracle."""

import contextlib

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
import zoo

import keras_ctk as ctk
from keras_ctk._posterior.methods.rto import Sampler

ALPHA, SIGMA = 0.7, 0.3


def marks(name):
    """The LSTM stands for all recurrent models in `make test`."""
    slow = name in ("bidirectional_gru", "tagger")
    return [pytest.mark.xdist_group(name), *[pytest.mark.exhaustive] * slow]


@pytest.fixture(scope="module", params=[pytest.param(n, marks=marks(n)) for n in zoo.BUILDERS])
def case(request):
    yield zoo.get(request.param)
    zoo.get.cache_clear()  # TensorFlow slows down with every function that is kept.


def fitted(case, validation=None, **options):
    noise = SIGMA if "gaussian" in case.likelihoods else "auto"
    bayes = ctk.ConnectivityLaplace(case.model, prior_scale=ALPHA, noise_scale=noise, **options)
    bayes.fit(case.x, case.y, validation_data=validation, verbose=0)
    return bayes


def test_exact_sharpness(case):
    found = ctk.connectivity_sharpness(case.model, case.x, estimator="exact")
    assert found.value == pytest.approx(case.sharpness(), rel=1e-4)


def test_exact_posterior(case):
    bayes = fitted(case, method="exact")
    assert tuple(tf.nest.flatten(bayes.report.likelihood)) == case.likelihoods
    covariance = oracle.covariance(case.curvature(SIGMA), ALPHA)
    gaussians = tf.nest.flatten(bayes.function_distribution(case.x_test, "outputs"))
    for gaussian, (f, jacobian) in zip(gaussians, case.test, strict=True):
        assert oracle.relative_error(gaussian.mean(), f) < 1e-5
        want = oracle.output_covariance(jacobian, covariance)
        assert oracle.relative_error(gaussian.covariance(), want) < 1e-3


@pytest.mark.filterwarnings("ignore::keras_ctk.ReliabilityWarning")  # Of tuning on so few labels.
@pytest.mark.ci_cases("frozen_backbone", "outputs_as_dict")
def test_familiarity_and_selection(case):
    """The validation data's own p-values are at least their ranks, and so are mostly large."""
    bayes = fitted(case, method="kronecker", jit_compile=False, validation=(case.x, case.y))
    p = bayes.familiarity(case.x)
    assert p.shape == (len(tf.nest.flatten(case.x)[0]),)
    assert np.median(p) > 0.5
    assert len(set(bayes.select(case.x, 4))) == 4


@pytest.mark.ci_cases("sequential_regression", "convolution", "masked_tokens")
def test_rto_matches_a_dense_solve(case, monkeypatch, request):
    asked = []
    original = Sampler.right_hand_side
    monkeypatch.setattr(
        Sampler, "right_hand_side", lambda *args: asked.append(original(*args)) or asked[-1]
    )
    # So low a rank leaves the work to the solver.
    # Finding XLA's routes takes a minute for each recurrent model, so the LSTM stands for both.
    jit_compile = False if "bidirectional" in request.node.name else "auto"
    bayes = fitted(case, method="rto", num_samples=4, rank=6, rtol=1e-3, jit_compile=jit_compile)
    samples = asked[-1].numpy() @ oracle.covariance(case.curvature(SIGMA), ALPHA)
    gaussians = tf.nest.flatten(bayes.function_distribution(case.x_test, "joint"))
    for gaussian, (_, jacobian) in zip(gaussians, case.test, strict=True):
        want = jacobian @ samples.T / np.sqrt(4)
        assert oracle.relative_error(gaussian.parameters["root"], want) < 3e-3


@pytest.mark.ci_cases("two_inputs", "shared_and_tied", "masked_attention", "multi_label")
def test_kronecker_posterior(case):
    """It is its dense oracle to within its two sampling errors, and near the exact posterior."""
    bayes = fitted(case, method="kronecker", num_samples=512, jit_compile=False)
    variables = list({id(v): v for v in case.reader.trainable_weights}.values())
    theta = np.concatenate([np.ravel(variable) for variable in variables])
    g = case.curvature(SIGMA)
    deviations, _, approximate = oracle.kronecker(g / theta / theta[:, None], variables)
    gaussians = tf.nest.flatten(bayes.function_distribution(case.x_test, "joint"))
    for gaussian, (_, jacobian) in zip(gaussians, case.test, strict=True):
        want, exact = (
            np.einsum("ntkk->", oracle.output_covariance(j, oracle.covariance(matrix, ALPHA)))
            for j, matrix in ((jacobian * deviations / theta, approximate), (jacobian, g))
        )
        assert np.sum(gaussian.variance()) == pytest.approx(want, rel=0.2)
        assert 0.2 < np.sum(gaussian.variance()) / exact < 5


@pytest.mark.filterwarnings("ignore:The distilled model follows")  # Of so few inputs.
@pytest.mark.ci_cases("masked_attention")
def test_distillation_and_its_exports(case, tmp_path, request):
    """Each export compares itself with Python before it succeeds."""
    bayes = fitted(case, method="exact", jit_compile=False)
    fast = bayes.distill(
        tf.nest.map_structure(lambda x: np.concatenate([x] * 3), case.x), verbose=0
    )
    loaded, model = fast, request.node.callspec.id
    if model not in ("subclassed", "shared_and_tied"):  # Keras cannot rebuild those.
        fast.save(tmp_path / "fast.keras")
        loaded = keras.saving.load_model(tmp_path / "fast.keras", safe_mode=False)
    covariance = oracle.covariance(case.curvature(SIGMA), ALPHA)
    gaussians = tf.nest.flatten(loaded.function_distribution(case.x))
    for name, gaussian, (f, jacobian) in zip(case.likelihoods, gaussians, case.train, strict=True):
        assert oracle.relative_error(gaussian.mean(), f) < 1e-5
        jacobian = jacobian - (name == "categorical") * jacobian.mean(2, keepdims=True)
        want = np.einsum("ntkk->nt", oracle.output_covariance(jacobian, covariance))
        got = np.reshape(gaussian.variance(), f.shape).sum(-1)
        counted = np.broadcast_to(case.mask, want.shape) > 0
        assert np.median(got[counted] / want[counted]) == pytest.approx(1, abs=0.2)
    pytest.importorskip("tf2onnx")
    if model == "large_targets":  # Whether its last bit differs, and is refused, varies by CPU.
        return
    for format in ("litert", "onnx"):
        refused = pytest.raises(ValueError, match="no built-in")
        with refused if model in ("strings", "integer_lookup") else contextlib.nullcontext():
            fast.export(tmp_path / format, format, verbose=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["tagger", "max_pooling", "lora_inside_attention"])
def test_a_guarantee_holds_for_the_labels_that_count_and_survives_saving(name, tmp_path):
    """Conformal sets cover at least their level of the labels that they were calibrated on."""
    case, half = zoo.get(name), zoo.N // 2
    counted = np.broadcast_to(case.mask, case.y.shape)[half:] > 0
    y = np.where(case.mask, case.y, -100)  # No label under the mask may be read.
    bayes = ctk.ConnectivityLaplace(case.model, method="exact", prior_scale=ALPHA)
    bayes.fit(case.x[:half], y[:half], verbose=0)
    bayes.conformalize(case.x[half:], y[half:], verbose=0)
    bayes.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    sets, again = (each.predict_set(case.x[half:], 0.6, verbose=0) for each in (bayes, loaded))
    np.testing.assert_array_equal(again, sets)
    inside = np.take_along_axis(sets, case.y[half:, ..., None], -1)[..., 0]
    shares = [np.mean(row[mask]) for row, mask in zip(inside, counted, strict=True)]
    assert np.mean(shares) >= 0.6
    assert not sets.all()
