"""The estimators inside the real scikit-learn."""

import dataclasses
import importlib
import pickle
import random

import keras
import numpy as np
import pandas as pd
import problems
import pytest
import scipy.sparse
from keras import layers
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import estimator_checks_generator

import keras_ctk as ctk
from keras_ctk._estimators.data import with_class_weight

# The checks' data sets are tiny, and their labels often random.
pytestmark = pytest.mark.filterwarnings("ignore::keras_ctk.ReliabilityWarning")


@dataclasses.dataclass(frozen=True)
class Linear:
    """A function would put its address into the tests' names, which must match between workers."""

    def __call__(self, x, y, activation=None, loss="mse", units=None):
        head = layers.Dense(units or y.shape[1], activation)
        model = keras.Sequential([keras.Input(x.shape[1:]), head])
        model.compile(keras.optimizers.Adam(0.05), loss)
        return model


SOFTMAX = {"activation": "softmax", "loss": "categorical_crossentropy"}
SIGMOID = {"activation": "sigmoid", "loss": "binary_crossentropy"}
QUICK = {"fit_kwargs": {"epochs": 12}, "posterior_kwargs": {"jit_compile": False}}
REGRESSOR = ctk.sklearn.LaplaceRegressor(Linear(), **QUICK, random_state=0)
CLASSIFIER = ctk.sklearn.LaplaceClassifier(Linear(), model_kwargs=SOFTMAX, **QUICK, random_state=0)


@dataclasses.dataclass(frozen=True)
class AnyLabels:
    """Softmax units for one-hot labels, and sigmoid units for a multi-label task."""

    def __call__(self, x, y):
        return Linear()(x, y, **(SOFTMAX if (y.sum(1) == 1).all() else SIGMOID))


UNEQUAL_BATCHES = dict.fromkeys(
    (f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")),
    "Repeated rows make other mini-batches.",
)
USUAL_CHECKS = (
    "-check_estimators_unfitted",
    "-check_no_attributes_set_in_init",
    "-check_parameters_default_constructible",
    "Regressor-check_estimator_sparse_tag",
    "Classifier-check_classifiers_multilabel_output_format_predict_proba",
)


def estimator_checks():
    classifier = clone(CLASSIFIER).set_params(build_model=AnyLabels(), model_kwargs=None)
    for estimator in (REGRESSOR, classifier):
        for each, check in estimator_checks_generator(estimator):
            name = check.func.__name__
            case = f"{type(each).__name__}-{name}"
            marks = [] if case.endswith(USUAL_CHECKS) else [pytest.mark.exhaustive]
            if name in UNEQUAL_BATCHES:
                marks.append(pytest.mark.xfail(reason=UNEQUAL_BATCHES[name]))
            yield pytest.param(each, check, marks=marks, id=case)


@pytest.mark.parametrize(("estimator", "check"), list(estimator_checks()))
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("labels", "class_weight"),
    [
        ([1, 2], {1: 20.0}),
        ([-1, 1], {-1: 3.0, 1: 0.5}),
        (["b", "a", "c"], {"a": 2.0}),
        (["b", "a"], {"a": 2.0, "b": 3.0, "not in this fold": 4.0}),
        ([True, False], {True: 4.0}),
        (["b", "a", "c"], "balanced"),
        ([[0, 1], [1, 1], [0, 0]], "balanced"),
        ([[0, 1], [1, 1], [0, 0]], [{1: 2.0}, {0: 3.0}]),
    ],
    ids=str,
)
def test_class_weights_are_those_of_scikit_learn(labels, class_weight):
    y = np.array(labels)[np.arange(20) ** 2 % 7 % len(labels)]
    want = compute_sample_weight(class_weight, y)
    np.testing.assert_allclose(with_class_weight(None, class_weight, y), want, 1e-6)
    # An example of weight 2 counts as two, also when the classes are balanced.
    counts = 1 + np.arange(20) % 3
    repeated = compute_sample_weight(class_weight, y.repeat(counts, 0))
    want = np.bincount(np.arange(20).repeat(counts), repeated)
    np.testing.assert_allclose(with_class_weight(counts, class_weight, y), want, 1e-6)


def test_a_weighted_label_is_favoured_also_after_tuning_and_from_sparse_inputs():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(2000, 1))
    y = np.where(rng.random(2000) < np.where(x[:, 0], 0.2, 0.5), 1, 2)
    options = {"epochs": 8, "batch_size": 250, "class_weight": {1: 9.0}}
    options["callbacks"] = [keras.callbacks.EarlyStopping(patience=9)]
    classifier = clone(CLASSIFIER).set_params(fit_kwargs=options)
    pipeline = make_pipeline(OneHotEncoder(), classifier).fit(x, y)
    # The weight multiplies the odds of label 1, which are 1 and 1/4, by 9.
    np.testing.assert_allclose(pipeline.predict_proba([[0], [1]])[:, 0], [0.9, 9 / 13], atol=0.06)
    assert pipeline.predict([[0], [1]]).tolist() == [1, 1]


@pytest.mark.exhaustive
def test_sparse_and_dense_inputs_give_the_same_answers():
    x, y = problems.regression_data(200)
    x, weight = np.maximum(x, 0), 1 + np.arange(200) % 2
    dense, sparse = (
        clone(REGRESSOR).fit(form(x), y, weight).predict(form(x), return_std=True)
        for form in (np.asarray, scipy.sparse.csc_array)
    )
    np.testing.assert_allclose(sparse, dense, 1e-2, 1e-4)


@pytest.mark.exhaustive
def test_several_labels_for_each_example():
    x, _ = problems.class_data(400)
    classifier = clone(CLASSIFIER).set_params(model_kwargs=SIGMOID)
    found = classifier.fit(x[:300], scipy.sparse.csr_array(x[:300] > 0)).predict(x[300:])
    assert found.dtype == bool
    assert np.mean(found == (x[300:] > 0)) > 0.9
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).predict(x[300:]), found)


def test_a_regressor_in_a_pipeline_with_a_frame_and_after_pickling():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(50, 10, (600, 2)), columns=["a", "b"])
    y = (frame.a - frame.b) / 10 + rng.normal(0, 0.5, 600)
    state = random.getstate()
    pipeline = make_pipeline(StandardScaler(), clone(REGRESSOR)).fit(frame[:300], y[:300])
    assert random.getstate() == state
    mean, stddev = pipeline.predict(frame[300:], return_std=True)
    assert mean.shape == stddev.shape == (300,)
    assert np.std((y[300:] - mean) / stddev) == pytest.approx(1, abs=0.3)
    assert pipeline[-1].posterior_._fitted().familiarity.count == 0.15 * 300
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(pipeline)).predict(frame[300:]), mean)
    random.seed(5)
    again = clone(pipeline).fit(frame[:300], y[:300])
    np.testing.assert_array_equal(again.predict(frame[300:]), mean)
    assert cross_val_score(clone(pipeline), frame, y, cv=2).min() > 0.8


@pytest.mark.exhaustive
def test_a_grid_search_over_classifiers_with_string_labels():
    x, y = problems.class_data(300, classes=2)
    frame, names = pd.DataFrame(x, columns=list("abc")), pd.Series(np.array(["yes", "no"])[y])
    forms = [
        SOFTMAX | {"loss": "sparse_categorical_crossentropy"},
        {"activation": "sigmoid", "loss": "binary_crossentropy", "units": 1},
    ]
    stop = {"epochs": 12, "callbacks": [keras.callbacks.EarlyStopping(patience=9)]}
    grid, split = {"model_kwargs": forms}, [(np.arange(200), np.arange(200, 300))]
    search = GridSearchCV(
        clone(CLASSIFIER).set_params(fit_kwargs=stop), grid, cv=split, error_score="raise"
    )
    best = search.fit(frame, names, sample_weight=1 + y).best_estimator_
    assert search.cv_results_["mean_test_score"].min() > 0.7
    assert best.classes_.tolist() == ["no", "yes"]
    np.testing.assert_array_equal(
        best.predict(frame) == "yes", best.predict_proba(frame)[:, 1] > 0.5
    )
    with pytest.raises(ValueError, match="feature names"):
        best.predict(frame[list("cba")])


def test_mistakes_are_named(monkeypatch):
    x, y = problems.class_data(30)
    for changes, message in (
        ({"model_kwargs": SOFTMAX | {"units": 2}}, "2 output units.*3 classes"),
        ({"fit_kwargs": {"validation_split": 0.1}}, "validation_fraction"),
        ({"fit_kwargs": {"class_weight": {3: 2.0}}}, r"keys \[3\].*labels in `y` are \[0, 1, 2\]"),
        ({"fit_kwargs": {"class_weight": "even"}}, 'must be "balanced" or a dict'),
        ({"validation_fraction": 20}, "between 0 and 1"),
        ({"build_model": lambda x, y, **_: keras.Sequential()}, "not compiled"),
        ({"build_model": keras.Sequential()}, "must be a function"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            clone(CLASSIFIER).set_params(**changes).fit(x, y)
    with pytest.raises(ValueError, match="binary_crossentropy"):
        clone(CLASSIFIER).fit(x, x > 0)
    with pytest.raises(ValueError, match="MultiOutputClassifier"):
        clone(CLASSIFIER).fit(x, np.stack([y, y], 1))
    with pytest.raises(ValueError, match="takes no `class_weight`"):
        clone(REGRESSOR).set_params(fit_kwargs={"class_weight": {1: 2.0}}).fit(x, y)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="needs scikit-learn"):
        importlib.reload(ctk._estimators)
