"""A wrapper's model and options, and its side of Keras's saving protocol.

The user's model is kept out of Keras's walk over attributes. Its architecture goes into the config,
and the weights that `fit` saw go into the wrapper's own store.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._likelihoods.choice import argument_as_text, argument_from_text
from keras_ctk._likelihoods.families.custom import Custom, function_name
from keras_ctk._network import copying
from keras_ctk._network.call import PureModel
from keras_ctk._network.model_structure import plain_outputs, same_outputs
from keras_ctk._network.preprocessor import drop_preprocessor
from keras_ctk._network.subset import listed_variables
from keras_ctk._network.suitability import check_model
from keras_ctk._posterior.covariance import Groups
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._posterior.noise.model import WithNoise
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._saving import file_format
from keras_ctk._saving.stored_loss import restore_loss, stored_loss
from keras_ctk._saving.stored_state import reference_inputs, snapshot_weights
from keras_ctk._wrappers.deciding import Deciding

_MOST_INPUT_NUMBERS = 2**28


@dataclass(frozen=True)
class Setup:
    """Keeps the user's model out of Keras's tracking, which would save, freeze or overwrite it.

    Attributes:
        is_loaded: Whether the model was built by loading, so that no user holds it.
    """

    model: keras.Model
    options: PosteriorOptions
    is_loaded: bool = False


class StoredWrapper(Deciding):
    """Adds a model and its file. `_kind` is the name that its files record."""

    _kind: ClassVar[str]

    def __init__(self, model: keras.Model, options: PosteriorOptions, name: str | None) -> None:
        check_model(model)
        super().__init__(name, options.seed)
        self._setup = Setup(model, options)
        if hasattr(model, "output_names") and not _keys_name_the_outputs(model):
            self.output_names = list(model.output_names)
        self.built = True

    @property
    def model(self) -> keras.Model:
        """The network: the one that you wrapped, or after `load_model` the one in the file.

        Returns:
            The `keras.Model` itself, and not a copy. Training it does not change the posterior.

        Example:
            >>> bayes.model is model
            True
        """
        return self._setup.model

    def __dir__(self) -> list[str]:
        """Keras saves, and overwrites on loading, every layer that it finds through `dir`."""
        return [name for name in super().__dir__() if name != "model"]

    @classmethod
    def _around(cls, model: keras.Model, name: str | None, **options: Any) -> Self:
        return cast(Self, cast(Any, cls)(model, name=name, **options))

    def _to_arrays(self, fitted: Fitted) -> tuple[dict[str, Any], Groups]:
        raise NotImplementedError

    def _from_arrays(self, facts: dict[str, Any], groups: Groups) -> Fitted:
        raise NotImplementedError

    def _frozen(self) -> Self:
        frozen = self.__new__(type(self))
        StoredWrapper.__init__(frozen, self._setup.model, self._setup.options, self.name)
        frozen._setup, frozen._state.fitted = self._setup, self._fitted()
        return frozen

    def save(
        self,
        filepath: Any,
        overwrite: bool = True,
        zipped: Any = None,
        *,
        include_examples: bool = False,
        **kwargs: Any,
    ) -> None:
        """Writes the network and the posterior to a file for `keras.saving.load_model`.

        By default the file holds no example's input, features, output or hash. If saving fails,
        any earlier file of that name stays as it was.

        Args:
            filepath: A path that ends in `.keras`.
            overwrite: Whether to replace a file that exists.
            zipped: As for `keras.Model.save`.
            include_examples: Whether the file may hold training inputs. A `"low_rank"` posterior
                needs them for an `update` after loading.
            **kwargs: As for `keras.Model.save`.

        Raises:
            FileExistsError: If the file exists and `overwrite` is False.
            ValueError: If the path asks for the legacy HDF5 format, if Keras could not load the
                file even with its `custom_objects`, or if the model accepts no made-up input and
                `include_examples` is False.

        Example:
            >>> bayes.save("bayes.keras")
            >>> keras.saving.load_model("bayes.keras").report == bayes.report
            True
        """
        super().save(filepath, overwrite, zipped, include_examples=include_examples, **kwargs)

    def get_config(self) -> dict[str, Any]:
        model, options, fitted = self._setup.model, self._setup.options, self._state.fitted
        places = {id(weight): n for n, weight in enumerate(model.weights)}
        arguments = {key: value for key, value in vars(options).items() if key != "subset"}
        arguments = tf.nest.map_structure(_plain, arguments)
        subset: Any = options.subset
        trainable = list(map(id, model.trainable_weights))
        if fitted is not None:
            trainable = list(fitted.ensemble.signature.structure.trainable)
        if subset is not None and not isinstance(subset, str):
            chosen = (
                cast(WithNoise, fitted.ensemble.members[0]).network.variables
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
            "inputs": fitted and _specs(fitted.ensemble.signature.probe),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        stamped, config = config, file_format.unstamped(config)
        model = copying.from_config(config["model"], custom_objects=custom_objects)
        if file_format.ignores_preprocessor(stamped):
            drop_preprocessor(model)
        if config["inputs"] and not (model.built and len(model.weights) > max(config["trainable"])):
            model(_blank(config["inputs"]))
            copying.restore_lora(model, config["model"])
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
        wrapper = cls._around(model, config["name"], subset=subset, **arguments)
        wrapper._setup = replace(wrapper._setup, is_loaded=True)
        return wrapper

    def save_own_variables(self, store: Any) -> None:
        model, fitted = self._setup.model, self._state.fitted
        facts, groups = self._to_arrays(fitted) if fitted else ({}, {})
        weights = snapshot_weights(fitted.ensemble.signature) if fitted else model.get_weights()
        groups["weights"] = {str(n): weight for n, weight in enumerate(weights)}
        groups["adapted"] = copying.adapted_state(model)
        file_format.write(store, self._kind, facts, **groups)

    def load_own_variables(self, store: Any) -> None:
        model, (facts, groups) = self._setup.model, file_format.read(store, self._kind)
        with self._state.changing():
            if self._setup.is_loaded and self._state.fitted is None:
                model.set_weights(file_format.numbered(groups["weights"]))
                copying.restore_adapted(model, groups["adapted"])
            elif facts:
                copying.check_adapted(model, groups["adapted"])
            elif self._state.fitted is not None:
                raise ValueError(
                    "The file was saved before `fit` and holds no posterior, so loading it would "
                    "drop the present one. Load it into a new wrapper."
                )
            if facts:
                self._state.fitted = self._from_arrays(facts, groups).following(self._state.fitted)

    def _unserialised_objects(self) -> dict[str, Any]:
        given = tf.nest.flatten(self._setup.options.likelihood)
        return {function_name(e): e.make_distribution for e in given if isinstance(e, Custom)}

    def _check_rebuilt(self, rebuilt: Self) -> None:
        model, copy, fitted = self._setup.model, rebuilt._setup.model, self._state.fitted
        signature = fitted.ensemble.signature if fitted else None
        copy.set_weights(snapshot_weights(signature) if signature else model.get_weights())
        copying.restore_adapted(copy, copying.adapted_state(model))
        if signature:
            x, outputs = reference_inputs(signature, may_be_real=True)
            pure = PureModel(copy, signature.structure.pure.zeroed)
            if not same_outputs(outputs, plain_outputs(pure, pure.snapshot(), x), 1e-2):
                raise ValueError("rebuilt from its config, the model is another function")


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


def _keys_name_the_outputs(model: keras.Model) -> bool:
    """Given the layers' names instead, an older Keras would find no output for a metric."""
    outputs = getattr(model, "output", None)
    flat = isinstance(outputs, Mapping) and not any(map(keras.tree.is_nested, outputs.values()))
    return flat and set(outputs or ()) != set(model.output_names)
