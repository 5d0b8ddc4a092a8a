"""Sequential Bayes."""

import pickle

import numpy as np
import oracle
import problems
import pytest
from keras import layers

import keras_ctk as ctk

pytestmark = pytest.mark.filterwarnings("ignore:.*far less confident")
ALPHA, SIGMA = 0.7, 0.3
SCALES = {"prior_scale": ALPHA, "noise_scale": SIGMA, "jit_compile": False}


def moments(bayes, x):
    gaussian = bayes.function_distribution(x)
    return gaussian.mean().numpy(), gaussian.variance().numpy()


@pytest.mark.parametrize("method", ["exact", "low_rank"])
def test_fit_then_update_equals_one_fit(method):
    p = problems.regression()
    options = {"method": method, "shift_mean": True, "rtol": 1e-4, **SCALES}
    bayes = problems.fit(ctk.ConnectivityLaplace(p.model, **options), p.x[:20], p.y[:20])
    bayes.update(p.x[20:50], p.y[20:50], verbose=0)
    bayes.update(p.x[50:], p.y[50:], verbose=0)
    mean, variance = moments(bayes, p.x_test)
    mode = oracle.mode("gaussian", *p.train, p.y[:, None, None], ALPHA, SIGMA)
    assert oracle.relative_error(mean - p.test[0][:, 0], p.test[1] @ mode) < 2e-3
    whole = problems.fit(ctk.ConnectivityLaplace(p.model, **options), p.x, p.y)
    np.testing.assert_allclose(variance, moments(whole, p.x_test)[1], rtol=2e-3)
    assert bayes.report.stored_inputs == (70 if method == "low_rank" else 0)


@pytest.mark.parametrize("method", ["exact", "diagonal", "low_rank"])
def test_one_precise_observation_moves_the_prediction_to_it(method):
    p, x = problems.regression(), np.full((1, 3), 2.5, "float32")
    bayes = ctk.LinearizedLaplace(p.model, method=method, rank=50, **SCALES)
    mean, variance = moments(problems.fit(bayes, p.x, p.y), x)
    bayes.update(x, mean + 1, sample_weight=[1e3], verbose=0)
    moved, narrowed = moments(bayes, x)
    assert moved.item() == pytest.approx(mean.item() + 1, abs=0.01)
    assert narrowed < 0.05 * variance
    assert bayes.report.stored_inputs <= 50


def test_a_classifiers_update_takes_the_diagonal_posterior_as_its_prior():
    p = problems.classifier()
    options = {"prior_scale": ALPHA, "method": "diagonal", "rtol": 1e-3, "jit_compile": False}
    bayes = problems.fit(ctk.ConnectivityLaplace(p.model, **options), p.x, p.y)
    bayes.update(p.x_test, p.y_test, verbose=0)
    deviations = (ALPHA**-2 + np.diag(oracle.curvature("categorical", *p.train))) ** -0.5
    f, white = p.test[0], p.test[1] * deviations
    mode = oracle.mode("categorical", f, white, np.eye(3)[p.y_test][:, None], 1.0)
    assert oracle.relative_error(moments(bayes, p.x_test)[0] - f[:, 0], white @ mode) < 5e-3


def test_an_update_after_tuning_is_bayess_rule_for_the_tuned_predictions():
    x, y = problems.regression_data(60)
    y = np.c_[y, 3 * y]
    model = problems.mlp(3, layers.Dense(3, "tanh"), layers.Dense(2))
    bayes = ctk.ConnectivityLaplace(model, shift_mean=True, jit_compile=False)
    problems.fit(bayes, x[:8], y[:8], validation_data=(x[8:59], y[8:59]))
    before = bayes.function_distribution(x[59:], "outputs")
    mean, covariance = before.mean().numpy()[0], before.covariance().numpy()[0]
    noise, spread = bayes.report.noise_scale, bayes.report.spread
    bayes.update(x[59:], y[59:], verbose=0)
    gain = covariance @ np.linalg.inv(covariance + np.diag(noise**2))
    after = bayes.function_distribution(x[59:], "outputs")
    np.testing.assert_allclose(after.covariance()[0], covariance - gain @ covariance, atol=1e-4)
    want = mean + gain @ ((y[59] - mean) * spread) / spread
    np.testing.assert_allclose(after.mean()[0], want, atol=1e-3)


def test_what_update_refuses():
    p = problems.regression()
    bayes = ctk.ConnectivityLaplace(p.model, method="rto", **SCALES)
    with pytest.raises(RuntimeError, match="not fitted"):
        bayes.update(p.x, p.y)
    with pytest.raises(ValueError, match=r"exact.*diagonal.*low_rank"):
        problems.fit(bayes, p.x, p.y).update(p.x_test, p.y_test)


def test_data_that_the_posterior_has_is_refused_and_data_that_it_was_tuned_on_is_not():
    p, validation = problems.regression(), problems.regression_data(60, seed=1)
    bayes = ctk.ConnectivityLaplace(p.model, method="exact", **SCALES)
    before = moments(problems.fit(bayes, p.x, p.y, validation_data=validation), p.x_test)
    for wrapper in (bayes, pickle.loads(pickle.dumps(bayes))):
        with pytest.raises(ValueError, match=r"100% of these examples are already.*`fit`"):
            wrapper.update(p.x[::-1], p.y[::-1], verbose=0)
    with pytest.raises(ValueError, match="of `validation_data` is in the posterior"):
        bayes.update(*validation, validation_data=validation, verbose=0)
    np.testing.assert_array_equal(moments(bayes, p.x_test), before)
    bayes.update(*validation, verbose=0)
    assert np.all(moments(bayes, p.x_test)[1] < before[1])
    with pytest.raises(ValueError, match="already in the posterior"):
        bayes.update(*validation, verbose=0)


def test_validation_data_tunes_the_noise_again_and_familiarity_outlives_an_update():
    def noisy(count, seed):
        x, y = problems.regression_data(count, seed)
        return x, y + np.random.default_rng(seed + 50).normal(size=count)

    p, (x, y), validation = problems.regression(), noisy(2000, 9), noisy(400, 3)
    bayes = ctk.ConnectivityLaplace(p.model, method="exact", noise_scale="constant")
    problems.fit(bayes, p.x, p.y, validation_data=problems.regression_data(400, seed=1))
    for seed, given in ((2, None), (4, validation), (5, validation)):
        bayes.update(*noisy(500, seed), validation_data=given, verbose=0)
        if given is None:
            bayes = pickle.loads(pickle.dumps(bayes))
        assert np.mean(bayes.familiarity(x) < 0.1) == pytest.approx(0.1, abs=0.05)
        assert np.mean(bayes.familiarity(x + 8) < 0.1) > 0.8
        lower, upper = (end[:, 0] for end in bayes.predict_interval(x, 0.9))
        assert (np.mean((lower <= y) & (y <= upper)) > 0.86) == (given is not None)
    more = noisy(400, 6)
    overlapping = tuple(np.concatenate(pair)[300:] for pair in zip(validation, more, strict=True))
    bayes.update(*noisy(50, 7), validation_data=overlapping, verbose=0)
    for used in (validation, more):
        with pytest.raises(ValueError, match="fitted or tuned on"):
            bayes.conformalize(*used, verbose=0)
    bayes.update(*noisy(50, 8), validation_data=noisy(1, 10), verbose=0)
    assert np.mean(bayes.familiarity(x + 8) < 0.1) > 0.8


def test_a_tuned_low_rank_posterior_can_be_updated():
    p, validation = problems.regression(), problems.regression_data(60, seed=1)
    bayes = ctk.ConnectivityLaplace(p.model, method="low_rank", **SCALES)
    before = moments(problems.fit(bayes, p.x, p.y, validation_data=validation), p.x_test)[1]
    bayes.update(p.x_test, p.y_test, verbose=0)
    assert moments(bayes, p.x_test)[1].sum() < before.sum()
