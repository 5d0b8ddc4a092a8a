"""The regressor and the classifier."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._estimators import data
from keras_ctk._likelihoods.choice import loss_name
from keras_ctk._wrappers.laplace import ConnectivityLaplace

_X_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "allow_nd": True, "dtype": np.float32}
_FIT_CHECKS = {**_X_CHECKS, "multi_output": True, "ensure_min_samples": 2}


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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.sparse = True
        return tags

    def _fit(
        self,
        x: Any,
        y: Array,
        weight: Array | None,
        strata: Array,
        labels_for_loss: Callable[[keras.Model, Array, Array], Array],
        **posterior_defaults: Any,
    ) -> None:
        """`labels_for_loss(model, one_input, y)` returns `y` as the model's loss takes it."""
        rng, options = check_random_state(self.random_state), copy.deepcopy(self.fit_kwargs or {})
        if given := {"validation_split", "validation_data", "sample_weight"} & set(options):
            raise ValueError(
                f"`fit_kwargs` cannot hold {given.pop()!r}. Set `validation_fraction`, whose "
                "examples the callbacks also get, and pass `sample_weight` to `fit`."
            )
        options.pop("class_weight", None)  # It is part of `weight`.
        held = data.held_out_mask(strata, self.validation_fraction, rng)
        seed, is_sparse = int(rng.randint(2**31)), scipy.sparse.issparse(x)
        with _seeded(seed):
            model = self._built(x[~held], y[~held])
            labels = labels_for_loss(model, data.to_dense(x[:1]), y)
            parts = (x, labels) if weight is None else (x, labels, weight)
            train = tuple(part[~held] for part in parts)
            validation: Any = None
            if held.any():
                validation = tuple(part[held] for part in parts)
                validation = data.dense_batches(validation) if is_sparse else validation
                if options.get("callbacks"):
                    options["validation_data"] = validation
            shuffle_seed = seed if options.pop("shuffle", True) else None
            batches = data.batches(train, options.pop("batch_size", 32), shuffle_seed)
            model.fit(batches, **{"verbose": 0, "shuffle": False} | options)
        chosen: dict[str, Any] = {"seed": seed, **posterior_defaults}
        posterior = ConnectivityLaplace(model, **chosen | (self.posterior_kwargs or {}))
        examples = (data.dense_batches(train),) if is_sparse else train
        named: dict[str, Any] = dict(zip(("x", "y", "sample_weight"), examples, strict=False))
        posterior.fit(**named, validation_data=validation, verbose=options.get("verbose", 0))
        self.model_, self.posterior_ = model, posterior

    def _built(self, x: Any, y: Array) -> keras.Model:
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

    def _inputs(self, x: Any) -> Any:
        """Returns `x`, checked, in a form that the posterior takes."""
        check_is_fitted(self, "posterior_")
        x = validate_data(self, x, reset=False, **_X_CHECKS)
        return data.dense_batches((x,)) if scipy.sparse.issparse(x) else x

    def _class_weight(self) -> Any:
        return (self.fit_kwargs or {}).get("class_weight")


class LaplaceRegressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor that trains a Keras model and predicts with its posterior.

    The posterior is that of `ConnectivityLaplace`. Neither inputs nor targets are scaled.

    Args:
        build_model: A function of the training arrays `(x, y)` that returns a new, compiled model
            with one output. `y` has shape `(examples, targets)`. `x` is sparse if `X` is, though
            the model always gets dense batches.
        model_kwargs: Further keyword arguments of `build_model`.
        fit_kwargs: Keyword arguments of the model's `fit`, such as `epochs`, `batch_size` and
            `callbacks`.
        posterior_kwargs: Keyword arguments of `ConnectivityLaplace`.
        validation_fraction: The share of the examples, drawn at random, that is kept from training
            to tune the posterior and for callbacks. If that is under ten examples, none are kept.
        random_state: Seeds that draw, the initial weights, the order of training and the posterior.

    Attributes:
        model_: The trained model.
        posterior_: Its fitted wrapper, for intervals, `conformalize`, `familiarity` and `export`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> def build(x, y):
        ...     model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(1)])
        ...     model.compile(keras.optimizers.SGD(0.3), "mse")
        ...     return model
        >>> x = np.linspace(-1, 1, 32)[:, None]
        >>> regressor = ctk.sklearn.LaplaceRegressor(
        ...     build, fit_kwargs={"batch_size": 2}, posterior_kwargs={"noise_scale": 0.5}
        ... )
        >>> mean, stddev = regressor.fit(x, 2 * x[:, 0]).predict(x[:3], return_std=True)
        >>> mean.shape, stddev.shape
        ((3,), (3,))
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains a new model, and fits its posterior.

        Args:
            X: The inputs, of shape `(examples, ...)`: an array, a data frame or a sparse matrix.
            y: The targets, of shape `(examples,)` or `(examples, targets)`.
            sample_weight: How many times each example counts, of shape `(examples,)`.

        Returns:
            The estimator itself.

        Raises:
            TypeError: If `build_model` is not a function that returns a Keras model.
            ValueError: If the data holds NaN or its lengths differ, if the model is not compiled,
                or if `fit_kwargs` holds validation data or weights.

        Example:
            Continuing the example of the class:

            >>> regressor.fit(x, 2 * x[:, 0]).posterior_.report.likelihood
            'gaussian'
        """
        x, y = validate_data(self, X, y, y_numeric=True, **_FIT_CHECKS)
        if self._class_weight() is not None:
            raise ValueError("A regressor takes no `class_weight`. Pass `sample_weight` to `fit`.")
        y = data.to_dense(y)
        targets, weight = y.reshape(len(y), -1), data.checked_sample_weight(sample_weight, len(y))
        self._fit(x, targets.astype("f"), weight, np.zeros(len(y)), lambda model, x, y: y)
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predicts the targets.

        Args:
            X: The inputs, in any form that `fit` takes.
            return_std: Whether to also return the standard deviation, which includes the noise.

        Returns:
            The predictive mean, or with `return_std` the pair `(mean, stddev)`. Each has shape
            `(examples,)` or `(examples, targets)`, as `y` had in `fit`.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `X` has other features than in `fit`.

        Example:
            Continuing the example of the class:

            >>> regressor.predict(x[:3]).shape
            (3,)
        """
        x = self._inputs(X)
        found = self.posterior_.predict_distribution(x, verbose=0)
        mean, stddev = (
            np.array(each, float).reshape(-1, *self._target_shape)
            for each in (found.mean(), found.stddev())
        )
        return (mean, stddev) if return_std else mean

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class LaplaceClassifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier that trains a Keras model and predicts with its posterior.

    The posterior is that of `ConnectivityLaplace`. Labels may be of any type, and a matrix of
    zeros and ones is a multi-label task.

    Args:
        build_model: A function of the training arrays `(x, y)` that returns a new, compiled model.
            `y` is one-hot, so `y.shape[1]` is the number of classes. The model has that many
            units, or one for two classes, and its cross-entropy may be sparse or not. For a
            multi-label task it has a unit for each label, and a binary cross-entropy. `x` is
            sparse if `X` is, though the model always gets dense batches.
        model_kwargs: Further keyword arguments of `build_model`.
        fit_kwargs: Keyword arguments of the model's `fit`, such as `epochs`, `batch_size` and
            `callbacks`. Its `"class_weight"` is scikit-learn's: `"balanced"`, a dict by label, or
            for a multi-label task a list with a dict for each column. It multiplies
            `sample_weight`, also on the held-out examples.
        posterior_kwargs: Keyword arguments of `ConnectivityLaplace`.
        validation_fraction: The share of each class, drawn at random, that is kept from training
            to tune the posterior and for callbacks. If that is under ten examples, none are kept.
        random_state: Seeds that draw, the initial weights, the order of training and the posterior.

    Attributes:
        classes_: The labels, in the order of the probabilities' columns. For a multi-label task,
            the numbers of the columns.
        model_: The trained model.
        posterior_: Its fitted wrapper, for sets, `conformalize`, `familiarity` and `export`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> def build(x, y):
        ...     head = keras.layers.Dense(y.shape[1], "softmax")
        ...     model = keras.Sequential([keras.Input(x.shape[1:]), head])
        ...     model.compile(keras.optimizers.SGD(1.0), "categorical_crossentropy")
        ...     return model
        >>> x = np.linspace(-1, 1, 32)[:, None]
        >>> classifier = ctk.sklearn.LaplaceClassifier(build, fit_kwargs={"batch_size": 2})
        >>> classifier.fit(x, np.where(x[:, 0] > 0, "up", "down")).predict([[-1], [1]]).tolist()
        ['down', 'up']
    """

    _indicator_dtype: Any = None
    """The dtype of `y` after a multi-label `fit`, and otherwise None."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains a new model, and fits its posterior.

        Args:
            X: The inputs, of shape `(examples, ...)`: an array, a data frame or a sparse matrix.
            y: The labels, of shape `(examples,)`, or zeros and ones of shape `(examples, labels)`.
            sample_weight: How many times each example counts, of shape `(examples,)`.

        Returns:
            The estimator itself.

        Raises:
            TypeError: If `build_model` is not a function that returns a Keras model.
            ValueError: If the data holds NaN or only one class, if the model is not compiled or
                does not suit the labels, or if a key of `class_weight` is not a label.

        Example:
            Continuing the example of the class:

            >>> classifier.fit(x, np.where(x[:, 0] > 0, "up", "down")).classes_.tolist()
            ['down', 'up']
        """
        x, y = validate_data(self, X, y, **_FIT_CHECKS)
        y = data.to_dense(y)
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        check_classification_targets(y)
        if y.ndim > 1 and not np.isin(y, (0, 1)).all():
            raise ValueError(
                "A `y` with several columns must hold only 0 and 1. For several targets with "
                "other labels, use scikit-learn's `MultiOutputClassifier`."
            )
        weight = data.checked_sample_weight(sample_weight, len(y))
        weight = data.with_class_weight(weight, self._class_weight(), y)
        if y.ndim > 1:
            strata = np.zeros(len(y))
            self._fit(x, y.astype("f"), weight, strata, _indicators, likelihood="bernoulli")
            self.classes_, self._indicator_dtype = np.arange(y.shape[1]), y.dtype
            return self
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("`y` has only one class. Pass examples of at least two.")
        self._fit(x, keras.utils.to_categorical(indices).astype("f"), weight, indices, _classes)
        self.classes_, self._indicator_dtype = classes, None
        return self

    def predict_proba(self, X: Any) -> Array:
        """Predicts the probability of each class.

        Args:
            X: The inputs, in any form that `fit` takes.

        Returns:
            An array of shape `(examples, classes)`, in the order of `classes_`. For a multi-label
            task, each entry is the probability that its label is 1.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `X` has other features than in `fit`.

        Example:
            Continuing the example of the class:

            >>> classifier.predict_proba([[-1], [0], [1]]).shape
            (3, 2)
        """
        x = self._inputs(X)
        p = self.posterior_.predict(x, verbose=0)
        p = p.reshape(len(p), -1)
        if self._indicator_dtype is not None:
            return np.asarray(p)
        p = np.hstack([1 - p, p]) if p.shape[1] == 1 else p
        return np.asarray(p / p.sum(1, keepdims=True))

    def predict(self, X: Any) -> Array:
        """Predicts the most probable label.

        Args:
            X: The inputs, in any form that `fit` takes.

        Returns:
            Labels of shape `(examples,)`, or for a multi-label task zeros and ones of shape
            `(examples, labels)`.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `X` has other features than in `fit`.

        Example:
            Continuing the example of the class:

            >>> classifier.predict([[1]]).tolist()
            ['up']
        """
        p = self.predict_proba(X)
        if self._indicator_dtype is not None:
            return (p > 0.5).astype(self._indicator_dtype)
        return np.asarray(self.classes_[p.argmax(1)])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _classes(model: keras.Model, x: Array, y: Array) -> Array:
    """Returns the one-hot `y` in the form that the model's loss takes."""
    units, classes = _num_units(model, x), y.shape[1]
    if (units, classes) == (1, 2):
        return y[:, 1:]
    if units != classes:
        raise ValueError(
            f"The model has {units} output units, and there are {classes} classes. In "
            "`build_model`, `y` is one-hot: end the model with `Dense(y.shape[1])`."
        )
    return y.argmax(1) if "sparse" in _loss_name(model) else y


def _indicators(model: keras.Model, x: Array, y: Array) -> Array:
    """Returns the multi-label `y` as it is, if the model suits it."""
    loss = _loss_name(model)
    if _num_units(model, x) != y.shape[1] or (loss and not loss.startswith("binary")):
        raise ValueError(
            f"`y` has {y.shape[1]} labels for each example. End the model with "
            '`Dense(y.shape[1], "sigmoid")`, and compile it with "binary_crossentropy".'
        )
    return y


def _loss_name(model: keras.Model) -> str:
    """Returns the name of a loss of Keras, and "" for the user's own."""
    [loss, *_] = tf.nest.flatten(model.loss)
    return loss_name(keras.losses.get(loss))


def _num_units(model: keras.Model, x: Array) -> int:
    output = model(x)
    if not tf.is_tensor(output):
        raise ValueError("`build_model` must return a model with a single output.")
    return int(output.shape[1:].num_elements())


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds Python's generator, from which Keras draws the seeds of initialisers and of dropout."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
