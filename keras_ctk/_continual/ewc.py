"""Learning one task after another."""

from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._continual.memory import Memory
from keras_ctk._curvature.fisher import fisher_with_context
from keras_ctk._data.fingerprint import digest
from keras_ctk._network import copying
from keras_ctk._network.call import in_inference
from keras_ctk._network.suitability import check_model
from keras_ctk._saving import file_format
from keras_ctk._saving.file_format import serializable
from keras_ctk._saving.safe_saving import SafeSaving
from keras_ctk._saving.stored_loss import restore_loss, stored_loss


@serializable
class EWC(SafeSaving):
    """Trains a model with the Laplace posterior of earlier tasks as its prior.

    This is Elastic Weight Consolidation (Kirkpatrick et al., 2017). Each task that `consolidate`
    has ended adds (strength/2)·Σ Fᵢ(θᵢ − θ*ᵢ)² to the training loss, where F is the Fisher
    diagonal and θ* the weights at that time. `fit` trains `model` itself, and logs "ewc_penalty".

    Args:
        model: A built Keras model.
        strength: The penalty's factor. The number of examples in a task is the Bayesian value;
            choose it on validation data.
        decay: For online EWC: one penalty around the latest weights, whose F is multiplied by this
            before each new task's is added. From 0 to 1.
        damping: α, to add the scale-free prior 1/(N(αθ*ᵢ)²) to F, once over all tasks.
        freeze_statistics: Whether batch normalisation that a task has been consolidated on stays
            in inference mode. Its moving statistics would otherwise forget, whatever the penalty.

    >>> import keras, numpy as np, keras_ctk as ctk
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> ewc = ctk.EWC(model, strength=10.0)
    >>> ewc.consolidate(np.ones((4, 1)), likelihood="gaussian")
    >>> model.set_weights([model.get_weights()[0] + 2])
    >>> round(float(ewc.penalty()), 3)
    20.0
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        strength: float,
        decay: float | None = None,
        damping: float | None = None,
        freeze_statistics: bool = True,
        name: str | None = None,
    ) -> None:
        check_model(model)
        if decay is not None and not (isinstance(decay, int | float) and 0 <= decay <= 1):
            raise ValueError(f"`decay` must be None or a number from 0 to 1; got {decay!r}.")
        settings = {
            "strength": 0.0 if strength == 0 else arguments.positive("strength", strength),
            "decay": decay,
            "damping": None if damping is None else arguments.positive("damping", damping),
            "freeze_statistics": arguments.one_of(
                "freeze_statistics", freeze_statistics, (True, False)
            ),
        }
        super().__init__(name=name, autocast=False)
        self.model, self._settings = model, settings
        self._memory = Memory(model, damping is not None)
        self._name_outputs()
        self.built = True

    @property
    def num_tasks(self) -> int:
        """How many have been consolidated."""
        return self._memory.tasks

    def penalty(self) -> Tensor:
        """The penalty at the present weights, differentiable in them.

        A model with its own `train_step`, or a loop of your own, adds this to its loss.
        """
        terms = [each.anchor(each.variable.value) for each in self._memory.penalised()]
        total = sum(tf.cast(term, keras.config.floatx()) for term in terms)
        return self._settings["strength"] / 2 * total

    def consolidate(self, x: Any, y: Any = None, **options: Any) -> None:
        """End a task, whose training data this is. A few thousand examples usually do.

        It takes the arguments of `fisher_diagonal`, and reads the likelihood from the compiled
        loss. If it fails, the penalty stays as it was.
        """
        if "space" in options:
            raise TypeError("`consolidate` takes no `space`: the penalty is over the weights.")
        self._follow_model()
        memory, settings = self._memory, self._settings
        compiled = self if self.compiled else self.model
        fisher, linear, count = fisher_with_context(self.model, compiled, x, y, **options)
        damping = settings["damping"] and 1 / (count * settings["damping"] ** 2)
        structure = linear.structure
        heads = structure.last_layers()
        for index, diagonal in zip(linear.network.indices, fisher, strict=True):
            entry = memory.entry(structure.pure.variables[index])
            entry.role = "head" if index in heads else "body"
            entry.anchor.add_task(entry.variable.numpy(), diagonal, settings["decay"], damping)
        memory.tasks += 1
        self._retrace()
        moved = memory.note_statistics(self.model)
        training = any(layer.trainable for layer in memory.normalisers(self.model))
        if settings["freeze_statistics"] and (moved or (training and self._trains_itself())):
            warn(
                "Batch normalisation's moving statistics drift when the model is trained other "
                "than by this `EWC`, and earlier tasks are then forgotten whatever the penalty. "
                "Call `ewc(x, training=True)` in place of the model, or set `trainable = False` on "
                "those layers; `freeze_statistics=False` accepts the drift."
            )

    def transfer(self, model: keras.Model) -> "EWC":
        """A new `EWC`, to be compiled, for a model with the same body and other heads.

        Variables that the two models share keep their penalty. So do those of the body that have
        the same name, as after rebuilding it, and those of a head that have the same name and
        values. A new head has none.
        """
        new = type(self)(model, **self._settings)
        new._memory = self._memory.moved_to(model)
        return new

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        frozen = training and self._settings["freeze_statistics"]
        with in_inference(self._memory.normalisers(self.model) if frozen else ()):
            return self.model(inputs, training=training)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        if self._trains_itself():
            raise ValueError(
                "The model has its own `train_step` or `compute_loss`, which a wrapper would skip. "
                "Add `ewc.penalty()` to the loss there, and compile and fit the model itself."
            )
        self._follow_model()
        super().compile(*args, **kwargs)

    def compute_loss(
        self,
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Nest = None,
        training: bool = True,
    ) -> Tensor:
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        if not training:
            return loss
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        return loss + tf.cast(self.penalty(), loss.dtype) / replicas

    def train_step(self, data: Nest) -> dict[str, Tensor]:
        return {**super().train_step(data), "ewc_penalty": self.penalty()}

    def get_config(self) -> dict[str, Any]:
        model = {"model": copying.config_of(self.model), "loss": stored_loss(self.model)}
        return {**file_format.STAMP, **model, "name": self.name, **self._settings}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "EWC":
        config = file_format.unstamped(config)
        model = copying.from_config(config.pop("model"))
        restore_loss(model, config.pop("loss"))
        return cls(model, **config)

    def export(self, *args: Any, **kwargs: Any) -> None:
        """Export the model itself."""
        self.model.export(*args, **kwargs)

    def get_build_config(self) -> None:
        """There is nothing to build."""

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def save_own_variables(self, store: Any) -> None:
        self._follow_model()
        facts, arrays = self._memory.stored(self.model)
        facts["weights_crc"] = digest(self.model.get_weights())  # Keras itself stores those.
        file_format.write(store, "EWC", facts, anchor=arrays)

    def load_own_variables(self, store: Any) -> None:
        facts, arrays = file_format.read(store, "EWC")
        self._memory.load(self.model, facts, arrays["anchor"])
        self._memory.weights_crc = facts.get("weights_crc")
        self._retrace()

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """Take the model's weights and the penalty from a file, or on an error keep both."""
        self._follow_model()
        variables = (
            [*self.model.variables, *getattr(self.optimizer, "variables", ())]
            if self.compiled
            else self.model.variables
        )
        before, memory = [each.numpy() for each in variables], self._memory.stored(self.model)
        try:
            super().load_weights(filepath, skip_mismatch, **kwargs)
            if self._memory.weights_crc not in (None, digest(self.model.get_weights())):
                raise ValueError(
                    f"The model's weights in {filepath} are damaged. Load another copy."
                )
        except BaseException:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)
            self._memory.load(self.model, *memory)
            raise

    def _while_saving(self) -> Any:
        return copying.without_optimizers(self.model)

    def _trains_itself(self) -> bool:
        names = ("train_step", "compute_loss")
        return any(getattr(type(self.model), n) is not getattr(keras.Model, n) for n in names)

    def _follow_model(self) -> None:
        """A `Sequential` model's head may have been replaced in place."""
        if not set(self._memory.entries) <= set(map(id, self.model.weights)):
            self._memory = self._memory.moved_to(self.model)
            self._name_outputs()

    def _name_outputs(self) -> None:
        if hasattr(self.model, "output_names"):
            self.output_names = list(self.model.output_names)

    def _retrace(self) -> None:
        self.train_function = self.model.train_function = None
