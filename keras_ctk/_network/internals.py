"""The private parts of Keras and TensorFlow that the package relies on. Tests pin each."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.rnn import cudnn_ok
from keras.src.saving import object_registration
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import gen_nn_ops

from keras_ctk._base.types import Tensor

MODEL_LOCK = threading.RLock()
"""Held while a model's layers are set up for one of our calls. Other threads see no change."""

MAX_POOLS = (
    (gen_nn_ops, "max_pool"),
    (gen_nn_ops, "max_pool3d"),
    (tf.raw_ops, "MaxPool"),
    (tf.raw_ops, "MaxPool3D"),
    (tf.raw_ops, "MaxPoolV2"),
)
"""The functions that every max-pooling layer and operation ends in, as (module, name)."""


@contextlib.contextmanager
def replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of a module, or a method of an object, for calls from this thread."""
    attributes, thread = vars(owner), threading.get_ident()
    with MODEL_LOCK, contextlib.ExitStack() as stack:
        original = getattr(owner, name)

        def chosen(*args: Any, **kwargs: Any) -> Any:
            return (function if threading.get_ident() == thread else original)(*args, **kwargs)

        if name in attributes:
            stack.callback(attributes.update, {name: attributes[name]})
        else:
            stack.callback(attributes.pop, name)
        attributes[name] = chosen
        yield


def runs_on_cudnn(layer: keras.Layer) -> bool:
    """Whether Keras hands this layer to cuDNN on this machine, or refuses to run it without."""
    if not isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
        return False
    if layer.use_cudnn != "auto":
        return bool(layer.use_cudnn)
    cell = layer.cell
    settings = cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias
    supported = cudnn_ok(*settings, getattr(cell, "reset_after", None))
    return bool(supported and not cell.recurrent_dropout)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer inside it, also those held by custom layers."""
    return list(model._flatten_layers())


def called_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns `all_layers`, and also those that a `HidingLayer` among them calls."""
    found = all_layers(model)
    hidden = [inner for each in found if isinstance(each, HidingLayer) for inner in each._hidden()]
    return list(dict.fromkeys([*found, *(e for inner in hidden for e in called_layers(inner))]))


def loss_weight(model: keras.Model) -> float:
    """Returns the `loss_weights` that a model with one loss was compiled with, or else 1.

    The public `get_compile_config` would serialise the metrics too, which can fail. A model that
    was loaded with a posterior is not compiled, and has the weight as an attribute.
    """
    attributes = vars(model)
    given = attributes.get("loss_weights")
    if attributes.get("_compile_loss") is not None:
        given = attributes["_compile_loss"]._user_loss_weights
    weights = keras.tree.flatten(given)
    return float(weights[0]) if len(weights) == 1 and weights[0] is not None else 1.0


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


@contextlib.contextmanager
def custom_objects_serialised() -> Iterator[dict[str, Any]]:
    """Collects the `custom_objects` that are needed to load what this thread serialises."""
    found: dict[str, Any] = {}

    def note(thing: Any) -> Any:
        name = keras.saving.get_registered_name(thing)
        if not str(getattr(thing, "__module__", "")).startswith("keras."):
            found[name] = thing
        return name

    with replaced(object_registration, "get_registered_name", note):
        yield found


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


def op_definition(kind: str) -> Any:
    """Returns the `OpDef` of a type of operation, with its inputs, outputs and attributes."""
    return op_def_registry.get(kind)


def format_that_keras_exports() -> str | None:
    """Returns "litert" or "onnx" if this thread is inside Keras's own export to that format."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    return next(
        (each for each in ("litert", "onnx") if f"keras.src.export.{each}" in modules), None
    )


def mask_of(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def logits_of(tensor: Tensor) -> Tensor | None:
    """Returns the input of the softmax or sigmoid that gave this tensor, if Keras kept it."""
    return getattr(tensor, "_keras_logits", None)


def attach_mask(tensor: Tensor, mask: Tensor) -> None:
    tensor._keras_mask = mask
