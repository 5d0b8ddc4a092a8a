"""A wrapper's state is read once, replaced whole, and holds no data and no earlier posterior."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf

import keras_ctk as ctk

pytestmark = pytest.mark.xdist_group("state")
X, Y = problems.regression_data(64, seed=1)


def fitted(x=X, y=Y, method="exact", **arguments):
    options = {"method": method, "prior_scale": 1.0, "noise_scale": 0.3, "num_samples": 4}
    bayes = ctk.ConnectivityLaplace(problems.regression().model, **options, jit_compile=False)
    return problems.fit(bayes, x, y, **arguments)


@pytest.mark.ci_cases("kronecker")
@pytest.mark.parametrize("method", ["exact", "kronecker", "diagonal", "low_rank"])
def test_the_data_and_earlier_posteriors_die_while_the_wrapper_lives(method):
    references = []

    def data(seed):
        """Arrays or a dataset, in turn. A view of an array would keep the array alive."""
        arrays = problems.regression_data(64, seed)
        given = (tf.data.Dataset.from_tensor_slices(arrays).batch(16),) if seed % 2 else arrays
        references.extend(map(weakref.ref, given))
        return given

    bayes = fitted(*data(100), method, validation_data=data(101)[0])
    for seed in range(20):
        bayes.predict(data(200 + seed)[0], verbose=0)
        predictor = bayes._fitted().predictor
        references += map(weakref.ref, (bayes._fitted(), predictor, predictor.covariance))
        bayes.update(*data(300 + seed), verbose=0)
    del predictor
    gc.collect()
    assert [each() for each in references if each() is not None] == []
    assert np.isfinite(bayes.predict(X, verbose=0)).all()


def test_a_call_that_spans_a_refit_answers_from_one_posterior():
    bayes = fitted()
    bayes.conformalize(*problems.regression_data(64, seed=2), verbose=0)
    before = bayes.predict_interval(X, 0.9)

    def batches():
        yield X[:32]
        problems.fit(bayes, X[:8], Y[:8])
        yield X[32:]

    np.testing.assert_allclose(bayes.predict_interval(batches(), 0.9, batch_size=32), before, 1e-5)
    assert bayes.report.num_conformal == 0


@pytest.mark.parametrize("first", ["conformalize", "update"])
def test_an_update_in_another_thread_is_not_undone(first):
    bayes, in_turn, started = fitted(), fitted(), threading.Event()
    slow, other = problems.regression_data(64, seed=2), problems.regression_data(64, seed=3)
    getattr(in_turn, first)(*slow, verbose=0)
    in_turn.update(*other, verbose=0)

    def update():
        started.set()
        bayes.update(*other, verbose=0)

    def batches():
        """Lets the other thread go as far as it can, in the middle of the first call."""
        futures.append(pool.submit(update))
        started.wait()
        with pytest.raises(TimeoutError):
            futures[0].result(1)
        yield slow

    with ThreadPoolExecutor(1) as pool:
        futures = []
        getattr(bayes, first)(batches(), steps=1, verbose=0)
        futures[0].result()
    np.testing.assert_allclose(problems.variance(bayes, X), problems.variance(in_turn, X), 1e-4)


def test_a_change_from_a_callback_is_refused_and_not_lost():
    bayes = fitted()
    inner = keras.callbacks.LambdaCallback(on_train_end=lambda _: bayes.conformalize(2 * X, Y))
    with pytest.raises(RuntimeError, match=r"middle of a `fit`.*afterwards"):
        problems.fit(bayes, X, Y, callbacks=[inner])
    bayes.conformalize(2 * X, Y, verbose=0)
    assert bayes.report.num_conformal == len(X)
