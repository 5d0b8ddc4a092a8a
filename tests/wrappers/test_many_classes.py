"""Outputs over a vocabulary, against a network and its derivative that are written in NumPy."""

import functools

import keras
import numpy as np
import problems
import pytest
import scipy.optimize
from keras import layers
from scipy.special import entr, log_softmax, softmax

import keras_ctk as ctk

pytestmark = [
    pytest.mark.xdist_group("many_classes"),
    pytest.mark.filterwarnings("ignore:.*far less confident"),
]
CLASSES, TOKENS, LENGTH, TEMPERATURE = 2500, 30, 4, 1.6


def language_model(classes=CLASSES, length=LENGTH):
    stack = layers.Embedding(TOKENS, 4, mask_zero=True), layers.Dense(classes)
    model = keras.Sequential([keras.Input((length,), dtype="int32"), *stack])
    rng = np.random.default_rng(0)
    model.set_weights([1.5 * rng.normal(size=each.shape) for each in model.weights])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


model = functools.cache(language_model)


def logits(x):
    table, kernel, bias = (each.astype(float) for each in model().get_weights())
    return table[x] @ kernel + bias


def data(count, seed):
    """The labels are less certain than the model says. Padding has a label that is always wrong."""
    rng = np.random.default_rng(seed)
    x = rng.integers(1, TOKENS, (count, LENGTH), "int32")
    x[::3, -1] = 0
    f = logits(x)
    return x, np.where(x, (f / TEMPERATURE + rng.gumbel(size=f.shape)).argmax(-1), f.argmin(-1))


@functools.cache
def tuned():
    bayes = ctk.LinearizedLaplace(model(), method="kronecker", num_samples=4)
    problems.fit(bayes, *data(40, 0), validation_data=data(150, 1))
    bayes.conformalize(*data(60, 2), verbose=0)
    return bayes


def draws(bayes, x):
    """The probabilities under each sample and under its negative, as (8, N, T, K)."""
    table, kernel, _ = model().get_weights()
    samples, changes = bayes._fitted().predictor.covariance.samples.numpy().astype(float), []
    for sample in samples:
        parts = np.split(sample, np.cumsum([table.size, kernel.size]))
        moved = parts[0].reshape(table.shape)[x] @ kernel + table[x] @ parts[1].reshape(4, -1)
        changes += [moved + parts[2], -moved - parts[2]]
    [calibration] = bayes._fitted().predictor.calibrations
    spread, temperature = calibration.spread.numpy(), calibration.temperature.numpy()
    return softmax((logits(x) + spread * np.array(changes)) / temperature, -1)


def test_probabilities_and_entropies_are_those_of_the_samples():
    bayes = ctk.LinearizedLaplace(model(), method="kronecker", num_samples=4, prior_scale=0.3)
    x = data(5, 3)[0][[1, 2, 4]]
    each = draws(problems.fit(bayes, *data(40, 0)), x)
    np.testing.assert_allclose(bayes.predict(x, verbose=0), each.mean(0), rtol=2e-3, atol=1e-9)
    found, aleatoric = bayes.uncertainty(x, verbose=0), entr(each).sum(-1).mean(0)
    epistemic = entr(each.mean(0)).sum(-1) - aleatoric
    assert epistemic.min() > 0.01
    np.testing.assert_allclose(found.aleatoric, aleatoric, rtol=1e-3)
    np.testing.assert_allclose(found.epistemic, epistemic, atol=1e-4)


def test_tuning_on_a_few_classes_is_as_good_as_the_best_temperature_on_all():
    x, y = data(150, 1)

    def loss(logs):
        return -np.take_along_axis(logs, y[..., None], -1)[x > 0].mean()

    best = scipy.optimize.minimize_scalar(
        lambda t: loss(log_softmax(logits(x) / t, -1)), bounds=(0.5, 5)
    )
    assert loss(log_softmax(logits(x), -1)) > best.fun + 0.3
    assert loss(np.log(tuned().predict(x, verbose=0))) == pytest.approx(best.fun, abs=0.01)


def test_the_top_classes_and_set_sizes_are_those_of_all_the_probabilities():
    bayes, (x, y) = tuned(), data(200, 4)
    top, probabilities = bayes.predict_top_k(x, 3, coverage=0.8, batch_size=64), draws(bayes, x)
    real, probabilities = x > 0, probabilities.mean(0)
    wanted = np.argsort(-probabilities, -1)[..., :3]
    np.testing.assert_array_equal(top.classes[real], wanted[real])
    chances = np.take_along_axis(probabilities, wanted, -1)
    np.testing.assert_allclose(top.probabilities[real], chances[real], rtol=2e-3)
    sets = bayes.predict_set(x, 0.8)
    np.testing.assert_array_equal(top.set_size, sets.sum(-1))
    covered = np.take_along_axis(sets, y[..., None], -1)[real].mean()
    assert covered == pytest.approx(0.8, abs=3 * np.sqrt(0.16 / 220 + 0.16 / 730))


def test_all_probabilities_of_many_inputs_are_refused_at_once():
    x = np.ones((10**6, LENGTH), "int32")
    for method in (tuned().predict, tuned().predict_set):
        with pytest.raises(MemoryError, match=r"every class of 1,000,000 inputs.*predict_top_k"):
            method(x)


def test_a_posterior_that_could_not_predict_is_refused_before_its_fit():
    x = np.ones((2, 4000), "int32")
    bayes = ctk.ConnectivityLaplace(language_model(length=4000), memory_budget=2**28)
    for method in (bayes.plan, bayes.fit):
        with pytest.raises(MemoryError, match=r"10,000,000 outputs.*shorter"):
            method(x, x)


def test_a_file_predicts_alike(tmp_path):
    x = data(3, 5)[0]
    tuned().save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_allclose(*(each.predict(x, verbose=0) for each in (loaded, tuned())), 1e-5)


def test_top_classes_of_an_ordinary_classifier_and_of_a_regression():
    case = problems.classifier()
    bayes = problems.fit(ctk.ConnectivityLaplace(case.model), case.x, case.y)
    top, probabilities = bayes.predict_top_k(case.x_test), bayes.predict(case.x_test, verbose=0)
    np.testing.assert_array_equal(top.classes, np.argsort(-probabilities))
    np.testing.assert_allclose(top.probabilities, -np.sort(-probabilities), rtol=1e-5)
    case = problems.regression()
    bayes = problems.fit(ctk.ConnectivityLaplace(case.model), case.x, case.y)
    with pytest.raises(ValueError, match=r"one class among several.*`predict`"):
        bayes.predict_top_k(case.x)
