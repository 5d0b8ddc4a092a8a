"""A model's compiled loss as JSON, so that a loaded model still tells its likelihood."""

from typing import Any

import keras

from keras_ctk._likelihoods.choice import loss_name
from keras_ctk._network import internals

_WEIGHTED = "loss and weight"


def stored_loss(model: keras.Model) -> Any:
    """The compiled loss as JSON. One of the user's own tells nothing, and might not load."""
    loss = vars(model).get("loss")
    known = all(
        not each or isinstance(each, str) or loss_name(each) for each in keras.tree.flatten(loss)
    )
    stored = keras.saving.serialize_keras_object(loss if known else None)
    weight = internals.loss_weight(model)
    return stored if stored is None or weight == 1 else {_WEIGHTED: [stored, weight]}


def restore_loss(model: keras.Model, stored: Any) -> None:
    """Enough to read the likelihood from, without the optimizer that `compile` would make."""
    if isinstance(stored, dict) and _WEIGHTED in stored:
        stored, model.loss_weights = stored[_WEIGHTED]
    if stored is not None:
        model.loss = keras.saving.deserialize_keras_object(stored)
