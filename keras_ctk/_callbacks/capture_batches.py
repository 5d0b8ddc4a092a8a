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
    original, epochs = model.train_function, _epoch_list(model)

    def train_function(iterator: Any) -> Any:
        model.train_function = original
        if _epoch_list(model) is not epochs:
            return original(iterator)  # The `fit` that asked was interrupted before this step.
        batches = list(itertools.islice(_elements(iterator), model.steps_per_execution))
        if not batches:
            return original(iterator)  # Keras signals the end of the data in its own way.

        def listen() -> None:
            for batch in batches:
                for local in model.distribute_strategy.experimental_local_results(batch):
                    # A custom `train_step` may take further parts.
                    parts = local[:3] if isinstance(local, tuple) else local
                    x, y, weight = keras.utils.unpack_x_y_sample_weight(parts)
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


def _epoch_list(model: keras.Model) -> list[int] | None:
    """`History` makes a new list in each `fit`, so its identity tells the calls apart."""
    return getattr(getattr(model, "history", None), "epoch", None)


def _elements(iterator: Any) -> Iterator[Any]:
    if not hasattr(iterator, "get_next_as_optional"):
        yield from iterator  # Another listener has been here first.
        return
    while (optional := iterator.get_next_as_optional()).has_value():
        yield optional.get_value()
