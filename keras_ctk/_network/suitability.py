"""Refusing a model that has no derivatives to take."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor
from keras_ctk._network import internals
from keras_ctk._network.adapters import has_lora
from keras_ctk._network.call import PureModel, describe


def check_model(model: keras.Model) -> None:
    """Refuse a model that has no derivatives to take, whatever the data."""
    arguments.keras_model(model)
    # Keras never marks a model as built whose `train_step` calls only its parts.
    waiting = (
        type(e).build is not keras.Layer.build and not e.built
        for e in internals.all_layers(model)[1:]
    )
    if not model.built and (not model.weights or any(waiting)):
        raise ValueError(
            f"The model {model.name!r} is not built, so it has no weights yet. Train it or load "
            "its weights first."
        )
    for layer in internals.all_layers(model):
        if layer.quantization_mode is not None:
            raise ValueError(
                f"The {describe(layer)} is quantised ({layer.quantization_mode}), and integer "
                "weights have no derivatives. Use the model as it was before `quantize`."
            )
        if getattr(layer, "stateful", False):
            raise ValueError(
                f"The model is stateful: what the {describe(layer)} gives depends on earlier "
                "batches. Build it with `stateful=False`, and copy the weights with `set_weights`."
            )
    for variable in model.trainable_weights:
        if variable.dtype not in ("float32", "float64"):
            raise ValueError(
                f"The variable {variable.path!r} is stored as {variable.dtype}, which is too "
                'coarse for derivatives. Build the model under "float32" or a "mixed_" policy, '
                "and copy the weights with `set_weights`."
            )
    if not model.trainable_weights:
        raise ValueError(
            f"The model {model.name!r} has no trainable weights: it is wholly frozen. Set "
            "`trainable = True` on the layers that should count."
        )


def check_adapters(model: keras.Model, chosen: Sequence[keras.Variable]) -> None:
    """Refuse chosen LoRA adapters that Keras has reset, since they would add nothing to J."""
    ids = set(map(id, chosen))
    for layer in filter(has_lora, internals.all_layers(model)):
        adapters = [weight for weight in layer.weights if weight.name.startswith("lora_")]
        if ids.intersection(map(id, adapters)) and not any(np.any(e.numpy()) for e in adapters):
            raise ValueError(
                f"Both LoRA adapters of the {describe(layer)} are all zeros, so they would add "
                "nothing to the sharpness or the uncertainty. Keras merges adapters into the "
                "kernel when it saves a model, and loads them as zeros. Use the model as it was "
                "before saving: `get_weights` and `set_weights` keep the adapters, and so does a "
                "saved posterior. Or pass a `subset` without them."
            )


def weights_are_finite(model: keras.Model) -> bool:
    return all(np.isfinite(weight.numpy()).all() for weight in model.trainable_weights)


def check_finite_weights(pure: PureModel, values: list[Tensor]) -> None:
    for variable, value in zip(pure.variables, values, strict=True):
        if variable.trainable and not np.isfinite(value).all():
            raise ValueError(
                f"The weights {variable.path!r} hold NaN or infinity: training has diverged. "
                "Restore a checkpoint, or train again with a lower learning rate."
            )
