"""A model's compiled loss as JSON, so that a loaded model still tells its likelihood."""

from typing import Any

import keras

from keras_ctk._likelihoods.choice import loss_name


def stored_loss(model: keras.Model) -> Any:
    """The compiled loss as JSON. One of the user's own tells nothing, and might not load."""
    loss = vars(model).get("loss")
    known = all(
        not each or isinstance(each, str) or loss_name(each) for each in keras.tree.flatten(loss)
    )
    return keras.saving.serialize_keras_object(loss if known else None)


def restore_loss(model: keras.Model, stored: Any) -> None:
    """Enough to read the likelihood from, without the optimizer that `compile` would make."""
    if stored is not None:
        model.loss = keras.saving.deserialize_keras_object(stored)
