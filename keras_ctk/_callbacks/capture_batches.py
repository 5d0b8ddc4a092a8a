"""Seeing the batches that `fit` feeds a model, which Keras does not show a callback."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest


def on_next_train_step(model: keras.Model, listener: Callable[[Nest, Nest, Nest], None]) -> None:
    """Hand `listener` the coming training step's `x`, `y` and weights, and leave it as it is.

    Call it from `on_train_batch_begin`. The model's `train_function` is replaced for one call. The
    listener runs before the step, unless that step is the one that builds the model.
    """
    original = model.train_function

    def train_function(iterator: Any) -> Any:
        model.train_function = original
        batches = list(itertools.islice(_elements(iterator), model.steps_per_execution))
        if not batches:
            return original(iterator)  # Keras signals the end of the data in its own way.

        def listen() -> None:
            for batch in batches:
                for local in model.distribute_strategy.experimental_local_results(batch):
                    x, y, weight = keras.utils.unpack_x_y_sample_weight(local)
                    if tf.nest.flatten(x)[0].shape[0]:
                        listener(x, y, weight)

        built = model.built
        if built:
            listen()
        logs = original(iter(batches))
        if not built:
            listen()
        return logs

    model.train_function = train_function


def _elements(iterator: Any) -> Iterator[Any]:
    if not hasattr(iterator, "get_next_as_optional"):
        yield from iterator  # Another listener has been here first.
        return
    while (optional := iterator.get_next_as_optional()).has_value():
        yield optional.get_value()
