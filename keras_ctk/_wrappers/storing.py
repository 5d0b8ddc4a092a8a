"""A wrapper's side of Keras's saving protocol.

The user's model is kept out of Keras's walk over attributes. Its architecture goes into the config,
and the weights that `fit` saw go into the wrapper's own store.
"""

import math
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._jacobian.linearisation import Space
from keras_ctk._likelihoods.choice import argument_as_text, argument_from_text
from keras_ctk._network import copying
from keras_ctk._network.call import PureModel
from keras_ctk._network.model_structure import plain_outputs, same_outputs
from keras_ctk._network.subset import listed_variables
from keras_ctk._posterior.fitting import Posterior
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._saving import file_format, stored_posterior
from keras_ctk._saving.safe_saving import SafeSaving
from keras_ctk._saving.stored_loss import restore_loss, stored_loss

_MOST_INPUT_NUMBERS = 2**28
_KINDS = {"connectivity": "ConnectivityLaplace", "weights": "LinearizedLaplace"}


class Untracked:
    """Keeps the user's model out of Keras's tracking, which would save, freeze or overwrite it.

    Attributes:
        own: Whether the model was built by loading, so that no user holds it.
    """

    def __init__(self, model: keras.Model, options: PosteriorOptions) -> None:
        self.model, self.options, self.own = model, options, False
        self.fitted: Posterior | None = None
        self.needs: set[str] = set()


class StoredWrapper(SafeSaving):
    _space: ClassVar[Space]
    _untracked: Untracked

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Write a `.keras` file for `keras.saving.load_model`. A failure leaves the old one."""
        super().save(filepath, overwrite, zipped, **kwargs)
        self._warn_if_not_loadable()

    def _warn_if_not_loadable(self) -> None:
        if reason := self._cannot_be_rebuilt():
            warn(
                f"The file was written, and may not load: {reason} Check that it does, or use "
                "`save_weights`, and `load_weights` on a wrapper of the same model."
            )

    def get_config(self) -> dict[str, Any]:
        model, options, fitted = (
            self._untracked.model,
            self._untracked.options,
            self._untracked.fitted,
        )
        places = {id(weight): n for n, weight in enumerate(model.weights)}
        arguments = {key: value for key, value in vars(options).items() if key != "subset"}
        arguments = tf.nest.map_structure(_plain, arguments)
        if arguments["prior_mean"] is None:
            del arguments["prior_mean"]
        subset: Any = options.subset
        trainable = list(map(id, model.trainable_weights))
        if fitted is not None:
            trainable = list(fitted.predictor.linear.structure.trainable)
        if subset is not None and not isinstance(subset, str):
            chosen = (
                fitted.predictor.linear.network.variables
                if fitted
                else listed_variables(model, subset)
            )
            subset = [places[id(variable)] for variable in chosen]
        return {
            **file_format.STAMP,
            "name": self.name,
            "model": copying.config_of(model),
            "loss": stored_loss(model),
            "trainable": sorted(places[each] for each in trainable),
            "subset": subset,
            "arguments": keras.saving.serialize_keras_object(arguments),
            "inputs": fitted and _specs(fitted.predictor.linear.probe),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = file_format.unstamped(config)
        model = copying.from_config(config["model"], custom_objects=custom_objects)
        if config["inputs"] and not (model.built and len(model.weights) > max(config["trainable"])):
            model(_blank(config["inputs"]))
        trainable = [model.weights[n] for n in config["trainable"]]
        if list(map(id, trainable)) != list(map(id, model.trainable_weights)):
            model.trainable = True  # As it was at `fit`, whatever was frozen later.
            for n, weight in enumerate(model.weights):
                weight.trainable = n in config["trainable"]
        restore_loss(model, config["loss"])
        subset = config["subset"]
        if isinstance(subset, list):
            subset = [model.weights[n] for n in subset]
        arguments = keras.saving.deserialize_keras_object(config["arguments"])
        arguments["likelihood"] = tf.nest.map_structure(argument_from_text, arguments["likelihood"])
        wrapper = cls(model, subset=subset, name=config["name"], **arguments)
        wrapper._untracked.own = True
        return wrapper

    def save_own_variables(self, store: Any) -> None:
        fitted = self._untracked.fitted
        facts, groups = stored_posterior.to_arrays(fitted) if fitted else ({}, {})
        groups["weights"] = {str(n): weight for n, weight in enumerate(self._weights_at_fit())}
        groups["adapted"] = copying.adapted_state(self._untracked.model)
        file_format.write(store, _KINDS[self._space], facts, **groups)

    def load_own_variables(self, store: Any) -> None:
        untracked = self._untracked
        facts, groups = file_format.read(store, _KINDS[self._space])
        if untracked.own and untracked.fitted is None:
            untracked.model.set_weights(file_format.numbered(groups["weights"]))
            copying.restore_adapted(untracked.model, groups["adapted"])
        elif facts:
            copying.check_adapted(untracked.model, groups["adapted"])
        elif untracked.fitted is not None:
            raise ValueError(
                "The file was saved before `fit` and holds no posterior, so loading it would drop "
                "the present one. Load it into a new wrapper."
            )
        if facts:
            untracked.fitted = stored_posterior.from_arrays(
                facts, groups, untracked.model, untracked.options, self._space
            )

    def _fitted(self) -> Posterior:
        if self._untracked.fitted is None:
            raise NotFitted(
                f"This {type(self).__name__} is not fitted. Call `fit(x, y)` first, with the data "
                "that the model was trained on."
            )
        return self._untracked.fitted

    def _weights_at_fit(self) -> list[Array]:
        if self._untracked.fitted is None:
            return self._untracked.model.get_weights()
        return stored_posterior.snapshot_weights(self._untracked.fitted.predictor.linear)

    def _cannot_be_rebuilt(self) -> str:
        if self._untracked.fitted is None:
            return ""
        x, outputs = stored_posterior.reference_inputs(self._untracked.fitted.predictor.linear)
        try:
            copy = copying.copy_of(self._untracked.model, self._weights_at_fit(), x)
            pure = PureModel(copy)
            same = same_outputs(outputs, plain_outputs(pure, pure.snapshot(), x), 1e-2)
        except ValueError as error:
            return str(error)
        return "" if same else "Rebuilt from its config, the model is another function."


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else argument_as_text(value)


def _specs(x: Any) -> Any:
    """Each input as a string of its type and the lengths of its axes."""
    specs = tf.nest.map_structure(lambda leaf: " ".join(map(str, (leaf.dtype, *leaf.shape[1:]))), x)
    return keras.saving.serialize_keras_object(specs)


def _blank(specs: Any) -> Any:
    def blank(spec: str) -> Any:
        dtype, *shape = spec.split()
        if math.prod(map(int, shape)) > _MOST_INPUT_NUMBERS:
            raise ValueError(
                f"The file declares inputs of shape {shape}, over the limit of "
                f"{_MOST_INPUT_NUMBERS:,} numbers. It is damaged: load another copy of it."
            )
        return tf.zeros([1, *map(int, shape)], "string" if dtype == "object" else dtype)

    return tf.nest.map_structure(blank, keras.saving.deserialize_keras_object(specs))


class NotFitted(RuntimeError, AttributeError):
    """Also an `AttributeError`, so that tools which read every property pass over `report`."""
