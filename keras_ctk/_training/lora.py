"""Saving LoRA layers as they are, so that their training can go on.

Keras saves the kernel with the adapters merged into it, and loads the adapters as zeros.
"""

from collections.abc import Callable
from typing import Any

import keras

from keras_ctk._base.warnings import warn
from keras_ctk._network import adapters, internals
from keras_ctk._saving import file_format


def lora_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in internals.all_layers(model) if adapters.has_lora(layer)]


class UnmergedLora(keras.Layer):
    """Saves the weights of a model's LoRA layers. Loaded after the model, it puts them back.

    Attributes:
        was_merged: Whether the last file that was loaded had only Keras's merged kernels.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="unmerged_lora")
        # Keras would track and save a plain attribute.
        self._get_model: Callable[[], keras.Model] = lambda: model
        self.built, self.was_merged = True, False

    def save_own_variables(self, store: Any) -> None:
        if weights := self._lora_weights():
            values = {name: weight.numpy() for name, weight in weights.items()}
            file_format.write(store, "LoRA", {}, weights=values)

    def load_own_variables(self, store: Any) -> None:
        weights = self._lora_weights()
        self.was_merged = bool(weights) and not len(store.keys())
        if self.was_merged:
            warn(
                "An earlier release saved this `EWC`, and merged its LoRA adapters into the "
                "kernels. The predictions are as they were, but the adapters are now zero and "
                "their penalty is wrong. To train on, copy the kernels into a model with new "
                "adapters, and `consolidate` a new `EWC` on the earlier tasks' data."
            )
        elif weights:
            values = file_format.read(store, "LoRA")[1]["weights"]
            for name, weight in weights.items():
                weight.assign(values[name])

    def _lora_weights(self) -> dict[str, keras.Variable]:
        """Returns the LoRA layers' weights, each under its position in `model.weights`."""
        model = self._get_model()
        wanted = {id(weight) for layer in lora_layers(model) for weight in layer.weights}
        return {str(n): weight for n, weight in enumerate(model.weights) if id(weight) in wanted}
