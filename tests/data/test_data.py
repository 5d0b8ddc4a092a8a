"""The same examples give the same result in whatever form they come."""

import collections
import functools
import itertools
import pickle
import sys

import keras
import local_tfds
import numpy as np
import oracle
import pandas as pd
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk

Dataset = tf.data.Dataset


class Sequence(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return self.x[32 * i : 32 * i + 32], self.y[32 * i : 32 * i + 32]


def pairs(x, y):
    return Dataset.from_tensor_slices((x, y))


class Loader:
    """As PyTorch's is: its batches are lists, and it may not know its length."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ([self.x[i : i + 16], self.y[i : i + 16]] for i in range(0, len(self.x), 16))

    def __len__(self):
        raise TypeError("It has no length.")


def distributed(x, y):
    """The last batch leaves one replica with nothing."""
    strategy = tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"])
    return strategy.experimental_distribute_dataset(pairs(x, y).batch(23))


FORMS = {
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "lists of arrays": lambda x, y: (list(x), list(np.eye(3)[y])),
    "tensors": lambda x, y: (tf.constant(x), tf.constant(y)),
    "pandas": lambda x, y: (pd.DataFrame(x, index=range(70, 0, -1)), pd.Series(y)),
    "pandas of mixed types": lambda x, y: (pd.DataFrame(x).astype({0: "Float64"}), pd.DataFrame(y)),
    "float64, column labels": lambda x, y: (x.astype("float64"), y[:, None]),
    "one input in a list, whole floats": lambda x, y: ([x], y.astype("float32")),
    "one-hot booleans": lambda x, y: (x, np.eye(3, dtype=bool)[y]),
    "tf.data": lambda x, y: (pairs(x, y).batch(32), None),
    "shuffled": lambda x, y: (pairs(x, y).shuffle(70, seed=0).batch(9), None),
    "unknown length": lambda x, y: (pairs(x, y).batch(9).filter(lambda x, y: True), None),
    "unbatched": lambda x, y: (pairs(x, y), None),
    "PyDataset": lambda x, y: (Sequence(x, y), None),
    "any iterable": lambda x, y: (Loader(x, y), None),
    "a list of batches": lambda x, y: (list(map(tuple, Loader(x, y))), None),
    "a deque of rows": lambda x, y: (collections.deque(x), y),
    "distributed": lambda x, y: (distributed(x, y), None),
}


def answers(model, x, y, x_test, **options):
    cs = ctk.connectivity_sharpness(model, x, estimator="exact", **options).total
    options = {"steps_per_epoch" if name == "steps" else name: v for name, v in options.items()}
    return cs, problems.variance(
        problems.fit(ctk.ConnectivityLaplace(model, prior_scale=1.0), x, y, **options), x_test
    )


def dense_answers(trained, likelihood, weight):
    f, jacobian = trained.train
    covariance = oracle.covariance(oracle.curvature(likelihood, f, jacobian, 1, weight[:, None]), 1)
    variance = np.einsum("ntkk->nk", oracle.output_covariance(trained.test[1], covariance))
    return weight @ (jacobian**2).sum((1, 2, 3)), variance


def assert_same(got, want):
    assert max(map(oracle.relative_error, got, want)) < 1e-4


@functools.cache
def fitted():
    trained = problems.classifier()
    return problems.fit(ctk.ConnectivityLaplace(trained.model), trained.x, trained.y)


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    wide = form in ("lists", "pandas of mixed types", "float64, column labels")
    trained = problems.classifier("float64") if wide else problems.classifier()
    x, y = FORMS[form](trained.x, trained.y)
    want = dense_answers(trained, "categorical", np.ones(70))
    assert_same(answers(trained.model, x, y, trained.x_test), want)
    loss = fitted().evaluate(trained.x, trained.y, verbose=0)
    assert fitted().evaluate(x, y, verbose=0) == pytest.approx(loss, rel=1e-5)
    if form != "shuffled":
        probs = fitted().predict(trained.x, verbose=0)
        np.testing.assert_allclose(
            fitted().predict_distribution(x).probs_parameter(), probs, atol=1e-5
        )


@pytest.mark.parametrize(
    "labels", [lambda y: y == 1, lambda y: y[:, None] * 1.0, lambda y: np.eye(2)[y]]
)
@pytest.mark.ci_cases("<lambda>1")
def test_binary_labels(labels):
    trained = problems.binary()
    bayes = ctk.ConnectivityLaplace(trained.model, shift_mean=True)
    mean = (
        problems.fit(bayes, trained.x, labels(trained.y))
        .function_distribution(trained.x_test)
        .mean()
    )
    f, jacobian = trained.test
    mode = oracle.mode("bernoulli", *trained.train, trained.y[:, None, None], 1.0)
    assert oracle.relative_error(mean, f + jacobian @ mode) < 1e-4


def test_several_inputs_as_tuples_lists_and_dicts():
    start = [keras.Input((2,), name="b"), keras.Input((1,), name="a")]
    model = keras.Model(start, layers.Dense(3, "softmax")(layers.concatenate(start)))
    x, y = problems.class_data(30)
    parts = x[:, :2], x[:, 2:]
    want = answers(model, list(parts), y, list(parts))
    named = {"b": parts[0], "a": pd.Series(x[:, 2])}
    for form, labels in ((parts, y), (named, y), (pairs(parts, y).batch(7), None)):
        assert_same(answers(model, form, labels, form), want)


def test_validation_data_may_be_a_list_of_parts_or_of_batches():
    trained, (x, y) = problems.classifier(), problems.class_data(32, seed=1)
    bayes = ctk.ConnectivityLaplace(trained.model, prior_scale=1.0)
    first, *others = (
        problems.fit(bayes, trained.x, trained.y, validation_data=form).report.temperature
        for form in ((x, y), [x, y], Loader(x, y), list(Loader(x, y)))
    )
    assert others == pytest.approx([first] * 3)


def test_columns_that_have_moved_are_refused_also_after_loading():
    trained = problems.classifier()
    frame = pd.DataFrame(trained.x, columns=list("abc"))
    bayes, moved = ctk.ConnectivityLaplace(trained.model), frame[list("cba")]
    loaded = pickle.loads(pickle.dumps(problems.fit(bayes, frame, trained.y)))
    for call in (
        lambda: bayes.predict(moved),
        lambda: loaded.conformalize([moved], trained.y),
        lambda: bayes.update(moved, trained.y),
        lambda: bayes.fit(frame, trained.y, validation_data=(moved, trained.y)),
    ):
        with pytest.raises(ValueError, match=r"another order.*\['a', 'b', 'c'\]"):
            call()
    np.testing.assert_array_equal(bayes.predict(frame), bayes.predict(trained.x))


def test_weights_count_examples():
    trained, weight = problems.classifier(), np.arange(70) % 3
    want = dense_answers(trained, "categorical", weight)
    run = functools.partial(answers, trained.model, x_test=trained.x_test)
    assert_same(run(trained.x, trained.y, sample_weight=weight), want)
    assert_same(run(np.repeat(trained.x, weight, 0), np.repeat(trained.y, weight)), want)
    assert_same(
        run(Dataset.from_tensor_slices((trained.x, trained.y, weight)).batch(8), None), want
    )
    bayes = ctk.ConnectivityLaplace(trained.model, prior_scale=1.0)
    problems.fit(bayes, trained.x, trained.y, class_weight={0: 2, 2: 0}, sample_weight=weight)
    want = dense_answers(trained, "categorical", weight * np.array([2, 1, 0])[trained.y])[1]
    assert oracle.relative_error(problems.variance(bayes, trained.x_test), want) < 1e-4


@pytest.mark.parametrize("estimator", ["per_example", "forward", "reverse"])
@pytest.mark.parametrize("copies", [1, 200])
def test_sampled_sharpness_of_weighted_and_shuffled_data(estimator, copies):
    trained = problems.classifier()
    each = (trained.train[1] ** 2).sum((1, 2, 3))
    weight = 3.0 * (each > np.median(each))
    data = Dataset.from_tensor_slices((trained.x, trained.y, weight)).repeat(copies)
    found = ctk.connectivity_sharpness(
        trained.model, data.shuffle(100, seed=0).batch(500), estimator=estimator, rtol=0.03
    )
    assert abs(found.value - np.average(each, weights=weight)) < 4 * found.stderr
    assert found.num_examples == copies * weight.sum()


def test_weights_for_each_position():
    case = zoo.get("time_distributed")
    weight = np.arange(20).reshape(10, 2) % 3
    bayes = problems.fit(
        ctk.ConnectivityLaplace(case.model, prior_scale=1.0), case.x, case.y, sample_weight=weight
    )
    covariance = oracle.covariance(oracle.curvature("categorical", *case.train[0], 1, weight), 1)
    got = bayes.function_distribution(case.x_test, "outputs").covariance()
    assert oracle.relative_error(got, oracle.output_covariance(case.test[0][1], covariance)) < 1e-3


def test_sequences_of_varying_length():
    problems.reseed()
    stack = layers.Embedding(7, 4, mask_zero=True), layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    zoo.shake(model)
    x, y = zoo.tokens(), zoo.tokens() % 3
    ragged = pairs(x, y).map(lambda x, y: (x[x > 0], y[x > 0]))
    data = ragged.shuffle(13, seed=0).padded_batch(2)
    want = answers(model, x, y, x)
    assert_same(answers(model, data, None, x), want)
    bayes = problems.fit(
        ctk.ConnectivityLaplace(model, method="rto", prior_scale=1.0, num_samples=500, rank=9), data
    )
    assert oracle.relative_error(problems.variance(bayes, x), want[1]) < 0.15
    with pytest.raises(ValueError, match="padded_batch"):
        ctk.connectivity_sharpness(model, ragged)


def test_one_fixed_pass_of_a_training_pipeline():
    trained, seen = problems.classifier(), []

    def augment(x):
        seen.append(x.numpy() + np.random.default_rng(len(seen)).normal(size=x.shape).astype("f"))
        return seen[-1]

    data = pairs(trained.x, trained.y).shuffle(70, seed=0).batch(35).repeat()
    data = data.map(
        lambda x, y: (tf.ensure_shape(tf.py_function(augment, [x], "float32"), x.shape), y)
    )
    bayes = ctk.ConnectivityLaplace(trained.model)
    got = problems.variance(problems.fit(bayes, data, steps_per_epoch=2), trained.x_test)
    want = problems.variance(
        problems.fit(bayes, np.concatenate(seen[:2]), trained.y), trained.x_test
    )
    assert oracle.relative_error(got, want) < 1e-4
    with pytest.raises(ValueError, match=r"changed between two passes.*steps_per_epoch.*cache"):
        problems.fit(bayes, data.take(2))


def test_data_that_changes_or_can_be_read_only_once():
    trained = problems.classifier()
    x, y, bayes = trained.x, trained.y, ctk.ConnectivityLaplace(trained.model, prior_scale=1.0)

    def generator():
        return (Sequence(x, y)[i] for i in range(3))

    once = generator()
    spec = tf.TensorSpec((None, 3)), tf.TensorSpec((None,), "int64")
    for data, message in (
        (pairs(x, y).shuffle(70, seed=0).batch(32, drop_remainder=True), "changed between"),
        (Dataset.from_generator(lambda: once, output_signature=spec), "has not been used up"),
        (generator(), "only once.*steps_per_epoch"),
        (itertools.cycle(generator()), "never end.*steps_per_epoch"),
        (pairs(x, y).batch(8).repeat(), "never ends.*steps_per_epoch"),
        (pairs(x, y).repeat().filter(lambda x, y: y > 0).batch(8), "never ends"),
        ({"train": pairs(x, y)}, "single split"),
        (type("Endless", (Loader,), {"__len__": lambda _: sys.maxsize})(x, y), "never ends"),
        (
            tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"]).experimental_distribute_dataset(
                pairs(x, y).batch(8).repeat()
            ),
            "never ends",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            problems.fit(bayes, data)
    got = problems.variance(problems.fit(bayes, generator(), steps_per_epoch=3), trained.x_test)
    assert oracle.relative_error(got, dense_answers(trained, "categorical", np.ones(70))[1]) < 1e-4
    assert bayes.predict(generator(), verbose=0).shape == (70, 3)


@pytest.mark.filterwarnings("ignore:.*far less confident")  # The model is not trained.
def test_what_tfds_load_returns(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    images = np.random.default_rng(0).integers(256, size=(40, 4, 4, 1), dtype=np.uint8)
    local_tfds.write(tmp_path, "shapes", {"train": (images, np.arange(40) % 2)})
    local_tfds.stay_offline(monkeypatch)
    load = functools.partial(tfds.load, "shapes", split="train", data_dir=tmp_path)
    x, y = next(load(as_supervised=True).batch(999).as_numpy_iterator())
    stack = layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(2, "softmax")
    model = keras.Sequential([keras.Input((4, 4, 1)), *stack])
    want = answers(model, x, y, x)
    for data in (load(), load(as_supervised=True), load(batch_size=7)):
        assert_same(answers(model, data, None, x), want)


def test_padding_that_changes_between_passes_is_held_fixed():
    stack = layers.Embedding(7, 4), layers.GlobalAveragePooling1D(), layers.Dense(1)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    zoo.shake(model)
    data = pairs(zoo.tokens(), zoo.normal()).map(lambda x, y: (x[x > 0], y))
    options = {"likelihood": "gaussian", "noise_scale": 0.1, "rtol": 1e-3, "jit_compile": False}
    bayes = ctk.ConnectivityLaplace(model, method="rto", rank=2, **options)
    assert problems.fit(bayes, data.shuffle(13, seed=0).padded_batch(2)).report.converged
