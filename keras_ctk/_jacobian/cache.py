"""The cache of all that has been traced or compiled for a model. It lives as long as the model.

Traced functions take the weights and the data as arguments, so the cache holds no posterior.
"""

import weakref
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest
from keras_ctk._data.batch import example_shapes
from keras_ctk._jacobian.products import Traces
from keras_ctk._network.model_structure import MaskHandling, ModelStructure
from keras_ctk._network.network import Network, Reading
from keras_ctk._network.suitability import check_model


class _Entry(NamedTuple):
    structure: ModelStructure
    traces: dict[Any, Traces]


_CACHE: "weakref.WeakKeyDictionary[keras.Model, dict[str, _Entry]]" = weakref.WeakKeyDictionary()
"""For each model and each type of its inputs, the entry for the latest shape of those inputs."""


def structure_of(model: keras.Model, x: Nest, stored: MaskHandling | None = None) -> ModelStructure:
    """Returns the structure for inputs like `x`: the cached one, unless the model has changed."""
    check_model(model)
    entries = _CACHE.setdefault(model, {})
    types = repr(tf.nest.map_structure(lambda leaf: leaf.dtype.str, x))
    known = entries.get(types)
    if known and example_shapes(known.structure.example) == example_shapes(x):
        if known.structure.describes(model, stored):
            return known.structure
        entries.clear()
    entries[types] = entry = _Entry(ModelStructure(model, x, stored), {})
    return entry.structure


def traces_of(
    structure: ModelStructure, indices: tuple[int, ...], readings: tuple[Reading, ...]
) -> Traces:
    """Returns the traced functions for these variables of the model and readings of its heads."""
    entries = list(_CACHE[structure.pure.model].values())
    known = next((each.traces for each in entries if each.structure is structure), {})
    if (indices, readings) not in known:
        known[indices, readings] = Traces(Network(structure, indices, readings))
    return known[indices, readings]
