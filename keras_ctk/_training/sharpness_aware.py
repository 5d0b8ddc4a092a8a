"""Sharpness-aware training as a Keras model."""

from typing import Any, Literal

import keras
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._jacobian.linearisation import Space
from keras_ctk._network import copying
from keras_ctk._saving.file_format import serializable
from keras_ctk._sharpness.ascent import ascent_step
from keras_ctk._training.wrapper import TrainingWrapper


@serializable
class SharpnessAware(TrainingWrapper):
    """Trains a model towards a flat minimum, which usually lowers its test error.

    Each step first finds the nearby weights at which the batch's loss is highest. The optimizer
    then gets the gradient at those weights. A step therefore costs about two plain steps. `fit`
    trains `model` itself, and `compile` takes any optimizer, loss and metrics.

    The logged loss and metrics, and the statistics of batch normalisation, come from the model's
    own weights. Both passes use the same dropout. The nearby weights are never assigned to the
    model, so an interrupt cannot leave them there.

    Args:
        model: A built Keras model.
        radius: ρ, the distance to the nearby weights. 0 is plain training. In connectivity space,
            `"auto"` is the largest radius up to 2 that changes no weight by more than a tenth of
            its size. In weight space it is 0.05.
        space: `"connectivity"` measures each weight's change relative to its size, so rescaling
            the network changes nothing. This is adaptive SAM (Kwon et al., 2021). `"weights"`
            measures all changes alike, which is SAM (Foret et al., 2021).
        name: The name of this Keras model.

    Attributes:
        model: The model that is trained.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If `model` is not built, or an argument is out of range. Also from `compile`,
            if the model has its own `train_step` or `compute_loss`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> flat = ctk.SharpnessAware(model, radius=0.5)
        >>> flat.compile(keras.optimizers.SGD(0.25), "mse")
        >>> history = flat.fit(np.ones((4, 1)), np.zeros((4, 1)), verbose=0)
        >>> model.get_weights()[0].item()  # The gradient was taken at a weight of 3.
        0.5
    """

    _instead_of_own_step = (
        "Pass a model without them, and give its extra terms to `compile` or to `add_loss`."
    )

    def __init__(
        self,
        model: keras.Model,
        *,
        radius: float | Literal["auto"] = "auto",
        space: Space = "connectivity",
        name: str | None = None,
    ) -> None:
        if radius != "auto":
            radius = 0.0 if radius == 0 else arguments.positive("radius", radius)
        arguments.one_of("space", space, ("connectivity", "weights"))
        super().__init__(model, {"radius": radius, "space": space}, name)
        self.built = True

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        return self.model(inputs, training=training)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        self._name_outputs()
        super().compile(*args, **kwargs)
        if not self.model.compiled:  # A posterior reads its likelihood from the model's loss.
            self.model.loss = self.loss

    def train_step(self, data: Nest) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        variables, replicas = self.trainable_weights, self.distribute_strategy.num_replicas_in_sync
        # These include the random seeds, from which the second pass draws the same dropout.
        state = [(each, tf.identity(each.value)) for each in self.non_trainable_variables]
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(x, y, y_pred, sample_weight)
            # Weight decay would make the direction depend on the weights' scale.
            decay = [each.regularizer(each) for each in variables if each.regularizer is not None]
            rising = loss - sum(tf.cast(term, loss.dtype) for term in decay) / replicas
            rising = self.optimizer.scale_loss(rising)
        weights = [tf.identity(each.value) for each in variables]
        steps = ascent_step(weights, tape.gradient(rising, variables), **self._settings)
        nearby = list(map(tf.add, weights, steps))

        # The scope also discards what this pass would assign, such as moving statistics.
        scope = keras.StatelessScope([*zip(variables, nearby, strict=True), *state], True)
        with scope, tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(nearby)
            worst = self.compute_loss(x, y, self(x, training=True), sample_weight)
            worst = self.optimizer.scale_loss(worst)
        self.optimizer.apply_gradients(zip(tape.gradient(worst, nearby), variables, strict=True))

        first = next(leaf for leaf in keras.tree.flatten(x) if leaf is not None)
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(loss * replicas, sample_weight=tf.shape(first)[0])
        return self.compute_metrics(x, y, y_pred, sample_weight)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        with copying.without_optimizers(self.model):  # The file has only this one's optimizer.
            super().load_weights(filepath, skip_mismatch, **kwargs)
