"""`tf.distribute`: the work is shared, and the results are those of one device."""

import functools

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf

import keras_ctk as ctk
from keras_ctk._data.batch import Batch
from keras_ctk._data.replicas import Replicas, replicas_for
from keras_ctk._data.run import each, run, total
from keras_ctk._data.step import Step
from keras_ctk._data.traced import Traced

pytestmark = pytest.mark.xdist_group("distributed")


@functools.cache
def mirrored():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])
    case = problems.classifier()
    with strategy.scope():
        model = keras.models.clone_model(case.model)
    model.set_weights(case.model.get_weights())
    return strategy, model, case


@pytest.fixture
def shares(monkeypatch):
    """How many batches each round dealt out."""
    sizes, original = [], Replicas._rounds

    def rounds(*args):
        for group, results in original(*args):
            sizes.append(len(group))
            yield group, results

    monkeypatch.setattr(Replicas, "_rounds", rounds)
    return sizes


def test_each_batch_goes_to_one_replica_and_comes_back_in_order():
    _, model, _ = mirrored()
    batches = [Batch(np.arange(42.0).reshape(21, 2)), Batch(np.ones((3, 5)))]

    def summed(feed, gain):
        return gain * tf.reduce_sum(feed.x * tf.cast(feed.real, "float64")[:, None])

    replicas, gain = replicas_for(model), np.float64(2)
    assert float(total(Step(summed, "auto", None, replicas), batches, 2, gain)) == 2 * (861 + 15)
    step = Step(lambda feed: feed.x[:, 0] + 1, False, None, replicas)
    found = np.concatenate([result for _, result in each(step, batches, 2)])
    assert found.tolist() == [*range(1, 42, 2), 2, 2, 2]

    devices = [result.backing_device[-5:] for _, result in run(step, batches[:1], 7)]
    assert devices == ["CPU:0", "CPU:1", "CPU:2"]


def test_a_route_that_fails_leaves_strategies_usable():
    tf.compat.v1.get_variable_scope()  # As anything that has used one does.
    with pytest.raises(ZeroDivisionError):
        Traced(lambda x: tf.map_fn(lambda _: 1 / 0, x))(np.ones(2))
    assert tf.compat.v1.get_variable_scope().caching_device is None


@pytest.mark.parametrize("estimator", ["per_example", "forward"])
def test_sharpness(estimator, shares):
    _, model, case = mirrored()
    options = {"estimator": estimator, "batch_size": 16, "rtol": 0.1}
    alone = ctk.connectivity_sharpness(case.model, case.x, **options)
    assert not shares
    found = ctk.connectivity_sharpness(model, case.x, **options)
    assert 3 in shares
    assert (found.value, found.stderr) == pytest.approx((alone.value, alone.stderr), rel=1e-5)


@pytest.mark.parametrize("method", ["rto", "exact", "low_rank", "kronecker"])
@pytest.mark.ci_cases("exact", "kronecker")
def test_fit_predict_and_evaluate_inside_the_scope(method, shares):
    strategy, model, case = mirrored()

    def results(model):
        bayes = ctk.ConnectivityLaplace(model, method=method, prior_scale=0.5, rank=20, rtol=1e-3)
        bayes.compile(metrics=["accuracy", ctk.metrics.BrierScore()])
        bayes.fit(case.x, case.y, batch_size=16, verbose=0)
        fitting = len(shares)
        found = bayes.function_distribution(case.x, batch_size=16).stddev()
        return found, bayes.evaluate(case.x, case.y, batch_size=16, verbose=0), fitting

    alone, scores, _ = results(case.model)
    with strategy.scope():
        found, own_scores, fitting = results(model)
    assert 3 in shares[:fitting]
    assert 3 in shares[fitting:]
    assert oracle.relative_error(found, alone) < 1e-3
    assert own_scores == pytest.approx(scores, rel=1e-3)


def test_a_wrapper_built_in_the_scope_shares_the_work_for_a_model_from_outside(shares):
    strategy, _, case = mirrored()
    with strategy.scope():
        bayes = ctk.ConnectivityLaplace(case.model, method="exact", prior_scale=0.5)
        bayes.compile(metrics=["accuracy"])
    bayes.fit(case.x, case.y, batch_size=16, verbose=0)
    assert 3 in shares
    accuracy = np.mean(bayes.predict(case.x, verbose=0).argmax(1) == case.y)
    for _ in range(2):
        assert bayes.evaluate(case.x, case.y, 16, verbose=0)[1] == pytest.approx(accuracy)


@pytest.mark.exhaustive
def test_the_bound(shares):
    _, model, case = mirrored()
    options = {"prior_scale": 0.1, "batch_size": 16, "verbose": 0}
    x, y = problems.class_data(100, seed=1)
    alone, found = (ctk.pac_bayes_bound(m, x, y, **options) for m in (case.model, model))
    assert 3 in shares
    assert (found.bound, found.kl) == pytest.approx((alone.bound, alone.kl), rel=1e-4)
