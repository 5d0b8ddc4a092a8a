"""Giving a wrapper that trains a KerasHub task the raw inputs that the task itself takes."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_ctk._data.arrays import as_batch
from keras_ctk._data.for_keras import as_parts, preprocessed_data
from keras_ctk._data.holdout import split_arrays
from keras_ctk._data.sources import is_stream
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._saving.safe_saving import SafeSaving

_DATA = ("x", "y", "sample_weight")


class TakesRawInputs(SafeSaving):
    """Applies the preprocessor of `model`, if it has one, wherever `model` itself would."""

    model: keras.Model

    def _trained_model(self) -> keras.Model:
        return self.model

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        return self._on_data(super().fit, args, kwargs, is_training=True)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("_use_cached_eval_dataset"):  # `fit` has preprocessed its validation data.
            return super().evaluate(*args, **kwargs)
        return self._on_data(super().evaluate, args, kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_data(super().predict, args, kwargs)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return super().train_on_batch(*self._batch(x, y, sample_weight), *args, **kwargs)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return super().test_on_batch(*self._batch(x, y, sample_weight), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self._batch(x, None, None)[0])

    def _batch(self, x: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
        expected = expected_inputs(self.model)
        if expected.preprocessing is None:
            return x, y, weight
        return as_parts(expected.preprocessing(as_batch(x, y, weight, expected.count_in(x))))

    def _on_data(
        self, method: Callable[..., Any], args: Any, kwargs: Any, is_training: bool = False
    ) -> Any:
        """Calls a method of `keras.Model` with datasets in place of its raw data."""
        expected = expected_inputs(self.model)
        if expected.preprocessing is None:
            return method(*args, **kwargs)
        given = dict(zip(inspect.signature(method).parameters, args, strict=False), **kwargs)
        data = given.get("x"), given.get("y"), given.get("sample_weight")
        held_out = given.get("validation_data")
        if given.get("validation_split") and held_out is None:
            if is_stream(data[0], expected, labelled=data[1] is not None):
                raise ValueError("`validation_split` is for arrays. Pass `validation_data`.")
            arrays = as_batch(*data, expected.count_in(data[0]))
            data, held_out = map(as_parts, split_arrays(arrays, given["validation_split"]))
            given.update(zip(_DATA, data, strict=True))
        size, shuffle = given.get("batch_size"), is_training and given.get("shuffle", True)
        if (ready := preprocessed_data(data, expected, size, shuffle)) is not None:
            given = {name: each for name, each in given.items() if name not in _DATA} | {"x": ready}
            if is_training:
                given["shuffle"] = False  # Keras warns that it cannot shuffle a dataset.
        if held_out is not None:
            parts = keras.utils.unpack_x_y_sample_weight(held_out)
            size = given.get("validation_batch_size") or size
            found = preprocessed_data(parts, expected, size, shuffle=False)
            given["validation_data"] = held_out if found is None else found
        return method(**given)
