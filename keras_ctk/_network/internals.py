"""The private parts of Keras that the package relies on. `tests/test_platform.py` pins each."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from keras_ctk._base.types import Tensor

MODEL_LOCK = threading.RLock()
"""Held while a model's layers are set up for one of our calls. Other threads see no change."""


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer inside it, also those held by custom layers."""
    return list(model._flatten_layers())


def calls(model: keras.Model) -> list[tuple[Any, list[Any], list[Any]]] | None:
    """Each operation in a model's graph with its input and output tensors, in a valid order.

    None for a subclassed model, which has no graph.
    """
    graph = model._functional if isinstance(model, keras.Sequential) else model
    by_depth = getattr(graph, "_nodes_by_depth", None)
    if by_depth is None:
        return None
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    return [(node.operation, node.input_tensors, node.outputs) for node in nodes]


@contextlib.contextmanager
def own_serialization() -> Iterator[None]:
    """Serialise or rebuild as if no other call were under way.

    Inside another, Keras would put off building, and share layers with the rest of the file.
    """
    fresh: dict[str, Any] = {
        "serialization_deferred_build_state": None,
        "shared_objects/id_to_obj_map": {},
        "shared_objects/id_to_config_map": {},
    }
    with contextlib.ExitStack() as stack:
        for name, value in fresh.items():
            outer = global_state.get_global_attribute(name)
            stack.callback(global_state.set_global_attribute, name, outer)
            global_state.set_global_attribute(name, value)
        yield


def lookup_tables(*layers: keras.Layer) -> list[Any]:
    kind = tf.saved_model.experimental.TrackableResource
    found = (each for layer in layers for each in tf.train.TrackableView(layer).descendants())
    return [each for each in found if isinstance(each, kind)]


class HidingLayer(keras.Layer):
    """Calls layers that Keras does not track, whose lookup tables a SavedModel must know of."""

    def _hidden(self) -> list[keras.Layer]:
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        tables = {f"table_{n}": each for n, each in enumerate(lookup_tables(*self._hidden()))}
        return {**super()._trackable_children(save_type, **kwargs), **tables}


def mask_of(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def logits_of(tensor: Tensor) -> Tensor | None:
    """Returns the input of the softmax or sigmoid that gave this tensor, if Keras kept it."""
    return getattr(tensor, "_keras_logits", None)


def attach_mask(tensor: Tensor, mask: Tensor) -> None:
    tensor._keras_mask = mask
