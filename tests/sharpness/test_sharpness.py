import random

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._data.batch import Batch
from keras_ctk._data.examples import in_memory
from keras_ctk._sharpness.connectivity import Options
from keras_ctk._sharpness.rounds import Rounds

SAMPLED = ["per_example", "forward", "reverse"]


def by_example(trained):
    return (trained.train[1] ** 2).sum((1, 2, 3))


@pytest.mark.parametrize("estimator", SAMPLED)
@pytest.mark.parametrize("copies", [1, 100], ids=["every example", "subsampled"])
@pytest.mark.ci_cases("every example-per_example", "subsampled-per_example")
def test_unbiased_with_an_honest_error(estimator, copies):
    trained = problems.classifier()
    # Sorted by the answer, which would bias an estimator that reads from the start.
    x = np.repeat(trained.x[np.argsort(by_example(trained))], copies, axis=0)
    exact = by_example(trained).mean()
    options = Options(estimator, 0.1, None, "auto", "connectivity", None, 0, "auto", 2**30)
    linear, measure = options.prepare(trained.model, trained.x[:32])
    examples = in_memory([Batch(x)])
    tallies = [Rounds(measure, examples, rtol=0.08, seed=seed)(linear.point) for seed in range(200)]
    values = np.array([tally.value for tally in tallies])
    errors = np.sqrt([tally.variance for tally in tallies])
    assert abs(values.mean() - exact) < 3.5 * values.std() / np.sqrt(200)
    assert np.mean(np.abs(values - exact) <= 2 * errors) >= 0.9
    assert errors.mean() < 1.25 * values.std()


@pytest.mark.parametrize("estimator", SAMPLED)
def test_reaches_rtol_and_splits_by_layer(estimator):
    trained = problems.classifier()
    found = ctk.connectivity_sharpness(trained.model, trained.x, estimator=estimator, rtol=0.02)
    assert 0 < found.stderr <= 0.02 * found.value
    assert abs(found.value - by_example(trained).mean()) < 4 * found.stderr
    assert sum(found.by_layer.values()) == pytest.approx(found.value)
    first = (trained.train[1][..., :32] ** 2).sum() / 70
    assert abs(found.by_layer[trained.model.layers[0].name] - first) < 4 * found.stderr


def test_result():
    trained = problems.classifier()
    found = ctk.connectivity_sharpness(trained.model, trained.x, estimator="exact")
    assert isinstance(found, ctk.Estimate)
    assert (found.stderr, found.num_examples, float(found)) == (0, 70, found.value)
    assert found.total == pytest.approx(by_example(trained).sum(), rel=1e-5)


def test_seed_repeats_and_global_state_is_untouched(request):
    request.addfinalizer(lambda: tf.random.set_seed(0))
    trained = problems.classifier()
    keras.utils.set_random_seed(3)
    expected = random.random(), np.random.rand(), float(tf.random.normal([]))  # noqa: NPY002
    keras.utils.set_random_seed(3)
    a, b, c = (ctk.connectivity_sharpness(trained.model, trained.x, seed=s) for s in (1, 1, 2))
    bayes = ctk.ConnectivityLaplace(trained.model, method="rto", num_samples=4)
    first, second = (
        problems.fit(bayes, trained.x, trained.y).predict(trained.x_test, verbose=0) for _ in "ab"
    )
    assert (random.random(), np.random.rand(), float(tf.random.normal([]))) == expected  # noqa: NPY002
    assert a == b
    assert a.value != c.value
    np.testing.assert_array_equal(first, second)


def test_raw_outputs():
    trained = problems.classifier()
    [(_, jacobian)] = oracle.linearise(trained.model, trained.x)
    found = ctk.connectivity_sharpness(trained.model, trained.x, estimator="exact", outputs="raw")
    assert found.total == pytest.approx((jacobian**2).sum(), rel=1e-4)


@pytest.mark.parametrize("estimator", SAMPLED)
def test_masks_and_several_outputs_in_sampled_estimators(estimator):
    for case in map(zoo.get, ("masked_tokens", "outputs_as_dict")):
        found = ctk.connectivity_sharpness(case.model, case.x, estimator=estimator, rtol=0.03)
        assert abs(found.value - case.sharpness()) < 4 * found.stderr


def test_auto_is_forward_mode_where_the_model_cannot_be_vectorised():
    case, trained = zoo.get("strings"), problems.classifier()
    found = ctk.connectivity_sharpness(case.model, case.x, rtol=0.05)
    assert found.estimator == "forward"
    assert abs(found.value - case.sharpness()) < 4 * found.stderr
    assert ctk.connectivity_sharpness(trained.model, trained.x).estimator == "per_example"


def test_subsets():
    case = zoo.get("subclassed")  # Its head is the first layer that it lists.
    model, last = case.model, case.reader.last.weights
    [(_, jacobian)] = oracle.linearise(case.reader, case.x, last)
    wanted = set(map(id, model.last.weights))
    for subset in ("last_layer", [model.last], model.last.weights * 2, lambda v: id(v) in wanted):
        found = ctk.connectivity_sharpness(model, case.x, estimator="exact", subset=subset)
        assert found.total == pytest.approx((jacobian**2).sum(), rel=1e-4)
        assert list(found.by_layer) == [model.last.name]


def test_last_layer_with_several_heads_and_skip_connections():
    start = keras.Input((4,))
    body = layers.Dense(4, name="body")(start)
    outputs = [body + layers.Dense(4, name="a")(body), layers.Dense(1, name="b")(body)]
    found = ctk.connectivity_sharpness(
        keras.Model(start, outputs), zoo.normal(4), subset="last_layer"
    )
    assert set(found.by_layer) == {"a", "b"}


@pytest.mark.parametrize("kind", ["relu", "batch normalisation"])
def test_rescaling_moves_the_weight_space_answers_only(kind):
    """Propositions 2.4 and 3.1."""

    def build(s):
        middle = layers.ReLU() if kind == "relu" else layers.BatchNormalization(epsilon=1e-3 * s**2)
        model = problems.mlp(3, layers.Dense(6), middle, layers.Activation("relu"), layers.Dense(1))
        zoo.shake(model)
        first, last = model.layers[0], model.layers[-1]
        factors = [(first.kernel, s), (first.bias, s)]
        if kind == "relu":
            factors.append((last.kernel, 1 / s))
        else:
            factors += [(middle.moving_mean, s), (middle.moving_variance, s**2)]
        for variable, factor in factors:
            variable.assign(variable * factor)
        return model

    x, y = problems.regression_data(20)
    far = 3 * problems.regression_data(10, seed=1)[0]

    def answers(model):
        found = [model(far).numpy()]
        for space, wrapper in (
            ("connectivity", ctk.ConnectivityLaplace),
            ("weights", ctk.LinearizedLaplace),
        ):
            found.append(ctk.connectivity_sharpness(model, x, estimator="exact", space=space).value)
            found.append(
                problems.variance(
                    problems.fit(wrapper(model, prior_scale=1.0, noise_scale=0.3), x, y), far
                )
            )
        return found

    outputs, cs, connectivity, ntk, linearized = map(
        oracle.relative_error, answers(build(0.125)), answers(build(1.0))
    )
    assert max(outputs, cs, connectivity) < 1e-4
    assert min(ntk, linearized) > 1


@pytest.mark.parametrize("kind", ["whole rows", "one small feature"])
def test_the_standard_error_covers_rare_large_rows(kind):
    x = np.random.default_rng(1).normal(size=(50_000, 3)).astype("float32")
    x[7::10_000, : 3 if kind == "whole rows" else 1] *= 300
    units = np.float32([1, 1, 1] if kind == "whole rows" else [1e-3, 1, 100])
    model = problems.mlp(3, layers.Rescaling(list(1 / units)), layers.Dense(1, use_bias=False))
    truth = np.mean(x.astype(float) ** 2 @ model.get_weights()[0] ** 2)
    options = {"rtol": 0.02, "jit_compile": False}
    found = [ctk.connectivity_sharpness(model, x * units, seed=n, **options) for n in range(20)]
    assert sum(abs(cs.value - truth) <= 3 * cs.stderr for cs in found) >= 19
    trace = ctk.sharpness.hessian_trace(model, x * units, x[:, 0], rtol=0.1, jit_compile=False)
    assert abs(trace.value - np.mean(np.sum(x.astype(float) ** 2, 1))) < 4 * trace.stderr
