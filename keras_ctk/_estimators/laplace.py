"""The regressor and the classifier."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._likelihoods.choice import loss_name
from keras_ctk._wrappers.laplace import ConnectivityLaplace

_FEWEST_HELD_OUT = 10
_READING: dict[str, Any] = {"allow_nd": True, "dtype": np.float32}


class _Estimator(BaseEstimator):
    def __init__(
        self,
        build_model: Callable[..., keras.Model],
        *,
        model_kwargs: dict[str, Any] | None = None,
        fit_kwargs: dict[str, Any] | None = None,
        posterior_kwargs: dict[str, Any] | None = None,
        validation_fraction: float = 0.15,
        random_state: Any = None,
    ) -> None:
        self.build_model = build_model
        self.model_kwargs = model_kwargs
        self.fit_kwargs = fit_kwargs
        self.posterior_kwargs = posterior_kwargs
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def _labels_for(self, model: keras.Model, x: Array, y: Array) -> Array:
        """In the form that the model's loss takes."""
        raise NotImplementedError

    def _fit(self, x: Array, y: Array, sample_weight: Any, strata: Array) -> Self:
        weight = _weights(sample_weight, len(x))
        rng, options = check_random_state(self.random_state), copy.deepcopy(self.fit_kwargs or {})
        if given := {"validation_split", "validation_data", "sample_weight"} & set(options):
            raise ValueError(
                f"`fit_kwargs` cannot hold {given.pop()!r}. Set `validation_fraction`, whose "
                "examples the callbacks also get, and pass `sample_weight` to `fit`."
            )
        held, seed = _held_out(strata, self.validation_fraction, rng), int(rng.randint(2**31))
        with _seeded(seed):
            model = self._built(x[~held], y[~held])
            data = x, self._labels_for(model, x, y), *weight
            train, validation = (tuple(part[rows] for part in data) for rows in (~held, held))
            batches, size = tf.data.Dataset.from_tensor_slices(train), options.pop("batch_size", 32)
            if options.pop("shuffle", True):
                batches = batches.shuffle(len(x), seed)
            if held.any() and options.get("callbacks"):
                options["validation_data"] = validation
            model.fit(batches.batch(size), **{"verbose": 0, "shuffle": False} | options)
        chosen: dict[str, Any] = {"seed": seed, **(self.posterior_kwargs or {})}
        posterior = ConnectivityLaplace(model, **chosen)
        posterior.fit(
            *train[:2],
            sample_weight=train[2] if weight else None,
            class_weight=options.get("class_weight"),
            validation_data=validation if held.any() else None,
            verbose=options.get("verbose", 0),
        )
        self.model_, self.posterior_ = model, posterior
        return self

    def _built(self, x: Array, y: Array) -> keras.Model:
        if isinstance(self.build_model, keras.Model) or not callable(self.build_model):
            raise TypeError(
                "`build_model` must be a function of `(x, y)` that returns a new, compiled model; "
                f"got a {type(self.build_model).__name__}. For a model that is already trained, "
                "use `ConnectivityLaplace` itself."
            )
        model = self.build_model(x, y, **self.model_kwargs or {})
        arguments.keras_model(model)
        if not model.compiled:
            raise ValueError("`build_model` returned a model that is not compiled. Call `compile`.")
        return model

    def _inputs(self, x: Any) -> Array:
        check_is_fitted(self, "posterior_")
        return validate_data(self, x, reset=False, **_READING)


class LaplaceRegressor(RegressorMixin, _Estimator):
    """Trains a Keras model, and predicts with its `ConnectivityLaplace` posterior.

    Args:
        build_model: Takes the training arrays `(x, y)`, and returns a new, compiled model with one
            output. `y` is (examples, targets).
        model_kwargs: Further arguments of `build_model`.
        fit_kwargs: For the model's `fit`, such as `epochs`, `batch_size` and `callbacks`.
        posterior_kwargs: For `ConnectivityLaplace`.
        validation_fraction: The share of the examples, drawn at random, that is kept from training
            to tune the posterior and for callbacks. If that is under ten, none are.
        random_state: For that draw, the initial weights, the order of training and the posterior.

    Attributes:
        model_: The trained model.
        posterior_: Its fitted wrapper, for intervals, `conformalize`, `familiarity` and `export`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model, and fit its posterior."""
        checks = {"multi_output": True, "y_numeric": True, "ensure_min_samples": 2}
        x, y = validate_data(self, X, y, **checks, **_READING)
        self._target_shape = y.shape[1:]
        return self._fit(x, y.reshape(len(y), -1).astype("f"), sample_weight, np.zeros(len(y)))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, and if asked for the standard deviation, with the noise included."""
        x = self._inputs(X)
        found = self.posterior_.predict_distribution(x, verbose=0)
        mean, stddev = (
            np.array(each, float).reshape(len(x), *self._target_shape)
            for each in (found.mean(), found.stddev())
        )
        return (mean, stddev) if return_std else mean

    def _labels_for(self, model: keras.Model, x: Array, y: Array) -> Array:
        return y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.input_tags.three_d_array = True
        return tags


class LaplaceClassifier(ClassifierMixin, _Estimator):
    """The same for a classifier, with labels of any type. It takes `LaplaceRegressor`'s arguments.

    `build_model` gets one-hot labels, so `y.shape[1]` is the number of classes. The model has that
    many units, or one for two classes, and its cross-entropy may be sparse or not.

    Attributes:
        classes_: The labels, in the order of the probabilities' columns.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model, and fit its posterior."""
        x, y = validate_data(self, X, y, ensure_min_samples=2, **_READING)
        check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("`y` has only one class. Pass examples of at least two.")
        self._fit(x, keras.utils.to_categorical(numbers).astype("f"), sample_weight, numbers)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Array:
        """(examples, classes)."""
        x = self._inputs(X)
        p = self.posterior_.predict(x, verbose=0).reshape(len(x), -1)
        p = np.hstack([1 - p, p]) if p.shape[1] == 1 else p
        return np.asarray(p / p.sum(1, keepdims=True))

    def predict(self, X: Any) -> Array:
        """The likeliest label."""
        chosen = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[chosen])

    def _labels_for(self, model: keras.Model, x: Array, y: Array) -> Array:
        units, classes = _units(model, x), y.shape[1]
        if (units, classes) == (1, 2):
            return y[:, 1:]
        if units != classes:
            raise ValueError(
                f"The model has {units} output units, and there are {classes} classes. In "
                "`build_model`, `y` is one-hot: end the model with `Dense(y.shape[1])`."
            )
        [loss, *_] = tf.nest.flatten(model.loss)
        return y.argmax(1) if "sparse" in loss_name(keras.losses.get(loss)) else y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def _units(model: keras.Model, x: Array) -> int:
    output = model(x[:1])
    if not tf.is_tensor(output):
        raise ValueError("`build_model` must return a model with a single output.")
    return int(output.shape[1:].num_elements())


def _weights(given: Any, count: int) -> tuple[Array, ...]:
    """None, or one array."""
    if given is None:
        return ()
    weight = check_array(given, ensure_2d=False, dtype=np.float32, input_name="sample_weight")
    if weight.shape != (count,):
        raise ValueError(f"`sample_weight` has shape {weight.shape}. Pass {count}, one an example.")
    if weight.min() < 0 or not weight.any():
        raise ValueError("No sample weight may be negative, and at least one must be non-zero.")
    return (weight,)


def _held_out(strata: Array, fraction: float, rng: np.random.RandomState) -> Array:
    """A mask of that share of each stratum, which never takes its first example."""
    held = np.zeros(len(strata), bool)
    if (
        fraction
        and arguments.fraction("validation_fraction", fraction) * len(held) >= _FEWEST_HELD_OUT
    ):
        order = np.lexsort([rng.random(len(held)), strata])
        held[order] = np.diff(np.floor(fraction * np.arange(len(held) + 1))) > 0
        held[order[np.unique(strata[order], return_index=True)[1]]] = False
    return held


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras draws the seeds of initialisers and of dropout from Python's generator."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
