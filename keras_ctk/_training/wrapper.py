"""What the models that train another model share: compiling, saving and exporting."""

from typing import Any, ClassVar

import keras

from keras_ctk._network import copying
from keras_ctk._network.preprocessor import drop_preprocessor
from keras_ctk._network.suitability import check_model
from keras_ctk._saving import file_format
from keras_ctk._saving.stored_loss import restore_loss, stored_loss
from keras_ctk._training.lora import UnmergedLora
from keras_ctk._training.raw_inputs import TakesRawInputs


class TrainingWrapper(TakesRawInputs):
    """`fit` trains `model` itself. `settings` are the subclass's other arguments."""

    _instead_of_own_step: ClassVar[str]
    """The advice for a model that has its own `train_step` or `compute_loss`."""

    def __init__(self, model: keras.Model, settings: dict[str, Any], name: str | None) -> None:
        check_model(model)
        super().__init__(name=name, autocast=False)
        self.model, self._settings = model, settings
        # Keras's saver visits attributes in alphabetical order, so this is loaded after `model`.
        # It is set in this way so that it does not become a sublayer.
        object.__setattr__(self, "unmerged_lora", UnmergedLora(model))
        self._name_outputs()

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Configures training, as `keras.Model.compile` does.

        Args:
            *args: The arguments of `keras.Model.compile`.
            **kwargs: Its keyword arguments.

        Raises:
            ValueError: If the model has its own `train_step` or `compute_loss`.
        """
        if self._trains_itself():
            raise ValueError(
                "The model has its own `train_step` or `compute_loss`, which a wrapper would skip. "
                + self._instead_of_own_step
            )
        super().compile(*args, **kwargs)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Trains the model.

        Args:
            *args: The arguments of `keras.Model.fit`.
            **kwargs: Its keyword arguments.

        Returns:
            The `History`.
        """
        try:
            return super().fit(*args, **kwargs)
        finally:
            # Keras would start every later `fit` at the epoch where `BackupAndRestore` resumed.
            self._initial_epoch = None

    def export(self, *args: Any, **kwargs: Any) -> None:
        """Exports the model itself. KerasHub leaves a task's preprocessor out of such a file.

        Args:
            *args: The arguments of `keras.Model.export`.
            **kwargs: Its keyword arguments.
        """
        self.model.export(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        model = {"model": copying.config_of(self.model), "loss": stored_loss(self.model)}
        return {**file_format.STAMP, **model, "name": self.name, **self._settings}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        stamped, config = config, file_format.unstamped(config)
        model = copying.from_config(config.pop("model"))
        if file_format.ignores_preprocessor(stamped):
            drop_preprocessor(model)
        restore_loss(model, config.pop("loss"))
        return cls(model, **config)

    def get_build_config(self) -> None:
        """There is nothing to build."""

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def _while_saving(self) -> Any:
        return copying.without_optimizers(self.model)

    def _trains_itself(self) -> bool:
        names = ("train_step", "compute_loss")
        return any(getattr(type(self.model), n) is not getattr(keras.Model, n) for n in names)

    def _name_outputs(self) -> None:
        if hasattr(self.model, "output_names"):
            self.output_names = list(self.model.output_names)
