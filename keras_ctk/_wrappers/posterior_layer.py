"""A fitted posterior as a Keras layer."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._decisions.rules import Decisions
from keras_ctk._network import internals
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._saving import file_format
from keras_ctk._saving.export import Served, as_served, example_fields, on_any_batch
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers.inputs import Inputs


@serializable
class PosteriorLayer(internals.HidingLayer):
    """What `as_layer` returns. It holds a wrapper of its own, which is never fitted again."""

    def __init__(self, wrapper: Any, shapes: Any = None, served: Any = None, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.wrapper, self._served = wrapper, Served(**served or {})
        # A functional model is rebuilt before its posterior is loaded, and needs them then.
        self._shapes = shapes or _output_shapes(wrapper._fitted().decisions, self._served)
        self.supports_jit, self.built = False, True

    def call(self, inputs: Nest) -> dict[str, Tensor]:
        if format := internals.format_that_keras_exports():
            raise ValueError(
                f"Keras's own export to {format=} cannot hold the layer {self.name!r}, which comes "
                "from `as_layer`. Call the `export` of a distilled model, or write a SavedModel."
            )
        fitted = self.wrapper._fitted()
        fields = self._served.fields(fitted.decisions)
        named = on_any_batch(fields, lambda summary, x: Inputs(fitted, x).results(summary), inputs)
        return {
            n: tf.ensure_shape(as_served(n, named[n], dtype), shape)
            for n, shape, dtype in self._shapes
        }

    def compute_output_spec(self, inputs: Nest) -> dict[str, Any]:
        return {name: keras.KerasTensor(shape, dtype) for name, shape, dtype in self._shapes}

    def _hidden(self) -> list[keras.Layer]:
        return [each.signature.model for each in self.wrapper._fitted().ensemble.members]

    def get_config(self) -> dict[str, Any]:
        wrapper = keras.saving.serialize_keras_object(self.wrapper)
        shapes = [[name, list(shape), dtype] for name, shape, dtype in self._shapes]
        own = {"wrapper": wrapper, "shapes": shapes, "served": dataclasses.asdict(self._served)}
        return {**super().get_config(), **file_format.STAMP, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PosteriorLayer":
        config = file_format.unstamped(config)
        return cls(keras.saving.deserialize_keras_object(config.pop("wrapper")), **config)


def _output_shapes(decisions: Decisions, served: Served) -> list[tuple[str, list[int | None], str]]:
    ensemble, signature = decisions.ensemble, decisions.ensemble.signature
    declared = expected_inputs(signature.model)
    fixed = declared.names and all(None not in shape[1:] for shape in declared.shapes or ())
    found = []
    for name, tensor in example_fields(ensemble, served.fields(decisions)).items():
        shape = [None, *tensor.shape[1:]]
        if not fixed:
            units = name.endswith(
                ("probabilities", "mean", "stddev", "scale", "freedom", "lower", "upper", "set")
            ) and any(not head.positions_last for head in signature.heads)
            shape = [None] * (len(shape) - units) + shape[len(shape) - units :]
        found.append((name, shape, tensor.dtype.name))
    return found
