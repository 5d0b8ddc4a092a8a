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
from keras_ctk._saving import file_format
from keras_ctk._saving.file_format import serializable
from keras_ctk._training.wrapper import TrainingWrapper


@serializable
class EWC(TrainingWrapper):
    """Trains a model on a new task without forgetting the earlier ones.

    This is Elastic Weight Consolidation (Kirkpatrick et al., 2017), by default in its online form
    (Schwarz et al., 2018). Once `consolidate` has ended a task, the training loss gets the penalty
    (strength/2)·Σ Fᵢ(θᵢ − θ*ᵢ)², where F is the Fisher diagonal and θ* are the weights at that
    time. `fit` trains `model` itself, and logs `"ewc_penalty"`. Its `"loss"` includes that
    penalty, and its `"val_loss"` does not.

    Args:
        model: A built Keras model.
        strength: The penalty's factor. The number of examples in a task is the Bayesian value;
            choose it on validation data.
        decay: A number from 0 to 1 gives online EWC: one penalty around the latest weights, whose
            F is multiplied by `decay` before each new task's is added. None keeps a penalty for
            each task, around that task's weights. After one task the two are the same.
        damping: α, to add the scale-free prior 1/(N(αθ*ᵢ)²) to F, once over all tasks.
        freeze_statistics: Whether batch normalisation that a task has been consolidated on stays
            in inference mode. Its moving statistics would otherwise forget, whatever the penalty.
        name: The name of this Keras model.

    Attributes:
        model: The model that is trained.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If `model` is not built, or an argument is out of range.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.zeros((1, 1))])
        >>> ewc, x = ctk.EWC(model, strength=2.0), np.ones((4, 1))
        >>> ewc.compile(keras.optimizers.SGD(0.25), "mse")
        >>> ewc.consolidate(x, jit_compile=False)  # The first task wanted a weight of 0.
        >>> history = ewc.fit(x, x, epochs=2, verbose=0)  # The second wants 1.
        >>> model.get_weights()[0].item(), float(ewc.penalty())
        (0.5, 0.25)
    """

    _instead_of_own_step = (
        "Add `ewc.penalty()` to the loss there, and compile and fit the model itself."
    )

    def __init__(
        self,
        model: keras.Model,
        *,
        strength: float,
        decay: float | None = 0.9,
        damping: float | None = None,
        freeze_statistics: bool = True,
        name: str | None = None,
    ) -> None:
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
        super().__init__(model, settings, name)
        self._memory = Memory(model, damping is not None)
        self.built = True

    @property
    def num_tasks(self) -> int:
        """The number of tasks that have been consolidated."""
        return self._memory.tasks

    def penalty(self) -> Tensor:
        """Computes the penalty at the present weights.

        A model with its own `train_step`, or a training loop of your own, adds this to its loss.

        Returns:
            A scalar tensor that is differentiable in the weights. It is 0 before the first task.

        Raises:
            ValueError: If LoRA was enabled on a layer after its last `consolidate`.

        Example:
            Continuing the example of the class:

            >>> import tensorflow as tf
            >>> with tf.GradientTape() as tape:
            ...     loss = tf.reduce_mean(tf.square(model(x) - 1)) + ewc.penalty()
            >>> tape.gradient(loss, model.trainable_weights)[0].shape
            TensorShape([1, 1])
        """
        self._memory.check_adapters(self.model)
        terms = [each.anchor(each.variable.value) for each in self._memory.penalised()]
        total = sum(tf.cast(term, keras.config.floatx()) for term in terms)
        return self._settings["strength"] / 2 * total

    def consolidate(self, x: Any, y: Any = None, **options: Any) -> None:
        """Ends a task, and adds it to the penalty. If this fails, the penalty stays as it was.

        Args:
            x: The task's training inputs, in any form that `fit` takes. A few thousand examples
                are usually enough.
            y: Their labels. Only `kind="empirical"` needs them.
            **options: The keyword arguments of `fisher_diagonal`, apart from `space`. By default
                the likelihood is read from the compiled loss.

        Raises:
            TypeError: If `space` is given.
            ValueError: If the data is empty or holds NaN, or labels are needed and missing.

        Example:
            Continuing the example of the class:

            >>> ewc = ctk.EWC(model, strength=2.0)
            >>> ewc.consolidate(x, likelihood="gaussian", jit_compile=False)
            >>> ewc.num_tasks, float(ewc.penalty())
            (1, 0.0)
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
        """Carries the penalty over to a model with the same body and other heads.

        Variables that the two models share keep their penalty. So do those of the body that have
        the same name, as after rebuilding it, and those of a head that have the same name and
        values. A new head has none.

        Args:
            model: The new, built model.

        Returns:
            A new `EWC` with the same settings, which still has to be compiled.

        Raises:
            ValueError: If a variable of the body has changed its shape, or none is left.

        Example:
            Continuing the example of the class:

            >>> larger = keras.Sequential([keras.Input((1,)), *model.layers, keras.layers.Dense(3)])
            >>> float(ewc.transfer(larger).penalty())
            0.25
        """
        new = type(self)(model, **self._settings)
        new._memory = self._memory.moved_to(model)
        return new

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        """Calls the model.

        Args:
            inputs: The model's inputs.
            training: Whether to run in training mode.

        Returns:
            The model's outputs.
        """
        frozen = training and self._settings["freeze_statistics"]
        with in_inference(self._memory.normalisers(self.model) if frozen else ()):
            return self.model(inputs, training=training)

    def compile(self, *args: Any, **kwargs: Any) -> None:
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

    def save_own_variables(self, store: Any) -> None:
        self._follow_model()
        facts, arrays = self._memory.stored(self.model)
        facts["weights_crc"] = digest(self.model.get_weights())  # Keras itself stores those.
        file_format.write(store, "EWC", facts, anchor=arrays)

    def load_own_variables(self, store: Any) -> None:
        facts, arrays = file_format.read(store, "EWC")
        self._memory.load(self.model, facts, arrays["anchor"])
        self._memory.weights_crc = facts.get("weights_crc")
        if self._memory.has_several_centres():
            self._settings["decay"] = None
        self._retrace()

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """Loads the model's weights and the penalty. On an error, both stay as they were.

        If the file holds a separate penalty for each of several tasks, `decay` becomes None.

        Args:
            filepath: A `.weights.h5` or `.keras` file that was saved from an `EWC`.
            skip_mismatch: Must be False, since the penalty belongs to all of the weights.
            **kwargs: Further arguments of `keras.Model.load_weights`.

        Raises:
            ValueError: If the file is damaged, or is from a model of other shapes or from an
                `EWC` with another `damping`.
        """
        self._follow_model()
        variables = (
            [*self.model.variables, *getattr(self.optimizer, "variables", ())]
            if self.compiled
            else self.model.variables
        )
        before, memory = [each.numpy() for each in variables], self._memory.stored(self.model)
        decay = self._settings["decay"]
        try:
            with copying.without_optimizers(self.model):  # The file has only this one's optimizer.
                super().load_weights(filepath, skip_mismatch, **kwargs)
            intact = self._memory.weights_crc in (None, digest(self.model.get_weights()))
            if not intact and not self.unmerged_lora.was_merged:
                raise ValueError(
                    f"The model's weights in {filepath} are damaged. Load another copy."
                )
        except BaseException:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)
            self._memory.load(self.model, *memory)
            self._settings["decay"] = decay
            raise

    def _follow_model(self) -> None:
        """Updates the memory if a `Sequential` model's head has been replaced in place."""
        if not set(self._memory.entries) <= set(map(id, self.model.weights)):
            self._memory = self._memory.moved_to(self.model)
            self._name_outputs()

    def _retrace(self) -> None:
        """Discards the traced training steps. A callback may do that in the middle of `fit`."""
        for model in (self, self.model):
            if model.train_function is not None:
                model.make_train_function(force=True)
