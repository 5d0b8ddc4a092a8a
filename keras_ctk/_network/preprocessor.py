"""Finding the preprocessor of a KerasHub task, without importing KerasHub."""

from typing import Any

import keras

from keras_ctk._data.preprocessing import Preprocessing
from keras_ctk._network import internals


def preprocessing_of(model: keras.Layer, labelled: bool = True) -> Preprocessing | None:
    """Returns what the model's `fit` would apply now. It looks through a training wrapper."""
    task = _task(model)
    if task is None:
        return None
    reads_text = any(
        is_tokenizer(each) or isinstance(each, keras.layers.TextVectorization)
        for each in preprocessor_layers(model)
    )
    return Preprocessing(task.preprocess_samples, reads_text, labelled)


def preprocessor_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the preprocessor and all layers in it. The model's `call` uses none of them."""
    preprocessor = preprocessor_of(model)
    return internals.all_layers(preprocessor) if isinstance(preprocessor, keras.Layer) else []


def drop_preprocessor(model: keras.Layer) -> None:
    if (task := _task(model)) is not None:
        task.preprocessor = None


def preprocessor_of(model: keras.Layer) -> Any:
    return getattr(_task(model), "preprocessor", None)


def is_tokenizer(layer: keras.Layer) -> bool:
    return hasattr(layer, "tokenize")


def _task(model: keras.Layer) -> Any:
    while hasattr(model, "_trained_model"):
        model = model._trained_model()
    has_one = getattr(model, "preprocessor", None) is not None
    return model if has_one and hasattr(model, "preprocess_samples") else None
