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
from keras import layers
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import keras_ctk as ctk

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
QUICK = {"fit_kwargs": {"epochs": 12}, "posterior_kwargs": {"jit_compile": False}}
REGRESSOR = ctk.sklearn.LaplaceRegressor(Linear(), **QUICK, random_state=0)
CLASSIFIER = ctk.sklearn.LaplaceClassifier(Linear(), model_kwargs=SOFTMAX, **QUICK, random_state=0)


@pytest.mark.exhaustive
@parametrize_with_checks(
    [REGRESSOR, CLASSIFIER],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "Repeated rows make other mini-batches."
    },
)
def test_estimator_checks(estimator, check):
    check(estimator)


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
    assert pipeline[-1].posterior_.report.stored_features == 0.15 * 300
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
        ({"validation_fraction": 20}, "between 0 and 1"),
        ({"build_model": lambda x, y, **_: keras.Sequential()}, "not compiled"),
        ({"build_model": keras.Sequential()}, "must be a function"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            clone(CLASSIFIER).set_params(**changes).fit(x, y)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="needs scikit-learn"):
        importlib.reload(ctk._estimators)
