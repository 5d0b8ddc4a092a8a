"""Traced functions, cached for each model, so that a second call does not trace again."""

import weakref
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest
from keras_ctk._jacobian.products import Traces
from keras_ctk._network.model_structure import ModelStructure
from keras_ctk._network.suitability import check_model

_known: "weakref.WeakKeyDictionary[keras.Model, tuple[Any, ModelStructure]]" = (
    weakref.WeakKeyDictionary()
)
_traces: "weakref.WeakKeyDictionary[keras.Model, dict[Any, Traces]]" = weakref.WeakKeyDictionary()


def structure_of(model: keras.Model, x: Nest) -> ModelStructure:
    """The structure for inputs like `x`: the one on record, unless the model has changed."""
    check_model(model)
    kind = repr(tf.nest.map_structure(lambda leaf: (leaf.dtype.str, leaf.shape[1:]), x))
    if model in _known:
        known_kind, structure = _known[model]
        if known_kind == kind and structure.describes(model):
            return structure
    structure = ModelStructure(model, x)
    _known[model], _traces[model] = (kind, structure), {}
    return structure


def traces_of(model: keras.Model) -> dict[Any, Traces]:
    """What has been traced so far for the structure on record."""
    return _traces[model]
