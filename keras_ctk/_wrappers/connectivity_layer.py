"""A layer that trains the connectivity of another."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import copying, internals
from keras_ctk._network.call import in_inference, normalisers
from keras_ctk._network.identity import attributes
from keras_ctk._network.perturbed import perturbed_call
from keras_ctk._saving import file_format
from keras_ctk._saving.file_format import serializable


class _Untracked:
    """Keeps the user's layer out of Keras's tracking, which would train, freeze or overwrite it."""

    def __init__(self, layer: keras.Layer) -> None:
        self.layer, self.own = layer, False
        self.attributes: list[Any] = []
        self.chosen: list[int] | None = None
        self.calls: dict[tuple[bool, bool], Any] = {}


@serializable
class Connectivity(internals.HidingLayer):
    """Holds a layer's weights θ fixed, and trains their relative changes c with ordinary `fit`.

    It works on a copy of the layer's variables, so the layer itself is never changed. Masks and
    `training` are passed on, and the outputs have the layer's shapes. A final softmax or sigmoid is
    applied after the linearisation.

    Args:
        layer: A layer or a whole model. Each of its trainable weights gets a c, which starts at 0.
        linearize: True computes f + ∂f/∂θ·diag(θ)·c, the paper's equation 3. False computes the
            layer itself at the weights θ + θ⊙c.
        prior_scale: α, the standard deviation of a Gaussian prior on c. It adds ‖c‖²/(2α²N) to the
            loss, which is that prior's term if the loss is the mean negative log-likelihood.
        num_examples: N, the number of training examples. Pass it together with `prior_scale`.
        **kwargs: The arguments of `keras.Layer`, such as `name` and `dtype`.

    Raises:
        TypeError: If `layer` is not a Keras 3 layer or model.
        ValueError: If only one of `prior_scale` and `num_examples` is given, or either is not
            positive. When it is built, if `layer` has no trainable weights.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), ctk.layers.Connectivity(dense)])
        >>> model.compile(keras.optimizers.SGD(0.5), "mse")
        >>> _ = model.fit(np.ones((1, 1)), np.full(1, 3.0), verbose=0)
        >>> model(np.ones((1, 1))).numpy().item(), dense(np.ones((1, 1))).numpy().item()
        (3.0, 1.0)
    """

    def __init__(
        self,
        layer: keras.Layer,
        linearize: bool = True,
        prior_scale: float | None = None,
        num_examples: float | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(f"Expected a Keras 3 layer or model; got a {type(layer).__name__}.")
        if (prior_scale is None) != (num_examples is None):
            raise ValueError(
                "The prior's penalty is ‖c‖²/(2α²N), so pass both `prior_scale` and "
                "`num_examples`, or neither."
            )
        super().__init__(**{"autocast": False, **kwargs})
        self.linearize = arguments.one_of("linearize", linearize, (True, False))
        self.prior_scale = prior_scale and arguments.positive("prior_scale", prior_scale)
        self.num_examples = num_examples and arguments.positive("num_examples", num_examples)
        if prior_scale == 0 or num_examples == 0:
            raise ValueError("`prior_scale` and `num_examples` must be positive; got 0.")
        self._untracked = _Untracked(layer)
        self.supports_masking = True
        self.supports_jit = all(each.supports_jit for each in internals.all_layers(layer))

    def build(self, input_shape: Any) -> None:
        untracked = self._untracked
        if not untracked.layer.built:
            untracked.layer.build(input_shape)
        variables = _variables(untracked.layer)
        if untracked.chosen is None:
            trainable = set(map(id, untracked.layer.trainable_weights))
            untracked.chosen = [i for i, each in enumerate(variables) if id(each) in trainable]
        if not untracked.chosen:
            raise ValueError(
                f"The layer {untracked.layer.name!r} has no trainable weights, so it has no "
                "connectivity. Train it first, and leave it `trainable`: it will not be changed."
            )
        penalty = None
        if self.prior_scale and self.num_examples:
            penalty = keras.regularizers.L2(1 / (2 * self.prior_scale**2 * self.num_examples))
        self.snapshot = [self._like(each, trainable=False) for each in variables]
        for copy, variable in zip(self.snapshot, variables, strict=True):
            copy.assign(variable.value)
        self.connectivity = [
            self._like(variables[i], regularizer=penalty) for i in untracked.chosen
        ]

    def call(self, inputs: Nest, training: bool | None = None, mask: Nest = None) -> Nest:
        untracked, training = self._untracked, bool(training)
        mode = training, self.trainable
        if tf.executing_eagerly() and untracked.attributes != (now := attributes(untracked.layer)):
            untracked.calls, untracked.attributes = {}, now
        if mode not in untracked.calls:
            options = (
                untracked.layer,
                _variables(untracked.layer),
                untracked.chosen or [],
                self.linearize,
                training,
            )
            call = functools.partial(perturbed_call, *options)
            untracked.calls[mode] = tf.function(call, autograph=False, reduce_retracing=True)
        values, changes = (
            [tf.convert_to_tensor(each.value) for each in variables]
            for variables in (self.snapshot, self.connectivity)
        )
        # Differentiating a nested function makes XLA compile again at every step.
        function = untracked.calls[mode]
        function = function if tf.executing_eagerly() else function.python_function
        with in_inference(() if self.trainable else normalisers(untracked.layer)):
            outputs, masks, updates = function(values, changes, inputs, mask)
        for index, value in updates.items():  # Moving statistics, and the seeds of dropout.
            self.snapshot[index].assign(value)
        for output, each in zip(tf.nest.flatten(outputs), masks, strict=True):
            if each is not None:
                internals.attach_mask(output, each)
        return outputs

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        return self._untracked.layer.compute_mask(inputs, mask)

    def compute_output_spec(self, inputs: Nest, training: Any = None, mask: Nest = None) -> Nest:
        return self._untracked.layer.compute_output_spec(inputs)

    def merge(self) -> keras.Layer:
        """Makes an ordinary copy of the wrapped layer, with the weights θ + θ⊙c.

        With `linearize=False`, the copy computes the same function as this layer. With
        `linearize=True`, they agree to first order in c.

        Returns:
            A new layer or model of the same class as the wrapped one.

        Raises:
            ValueError: If this layer has not been built yet.

        Example:
            >>> import keras, keras_ctk as ctk
            >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
            >>> layer = ctk.layers.Connectivity(dense)
            >>> layer.build((None, 1))
            >>> _ = layer.trainable_weights[0].assign([[0.5]])
            >>> layer.merge().get_weights()[0].tolist()
            [[1.5]]
        """
        layer, chosen = self._untracked.layer, self._untracked.chosen
        if chosen is None or not self.built:
            raise ValueError("This layer has not been called yet, so there is nothing to merge.")
        weights = [each.numpy() for each in self.snapshot[: len(layer.weights)]]
        for index, change in zip(chosen, self.connectivity, strict=True):
            weights[index] = weights[index] * (1 + change.numpy())
        return copying.copy_of(layer, weights)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **file_format.STAMP,
            "layer": copying.config_of(self._untracked.layer),
            "chosen": self._untracked.chosen,
            "linearize": self.linearize,
            "prior_scale": self.prior_scale,
            "num_examples": self.num_examples,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Connectivity":
        config = file_format.unstamped(config)
        layer, chosen = copying.from_config(config.pop("layer")), config.pop("chosen")
        made = cls(layer, **config)
        made._untracked.own, made._untracked.chosen = True, chosen
        return made

    def save_own_variables(self, store: Any) -> None:
        variables = {str(n): each.numpy() for n, each in enumerate(self.weights)}
        adapted = copying.adapted_state(self._untracked.layer)
        file_format.write(store, "Connectivity", {}, variable=variables, adapted=adapted)

    def load_own_variables(self, store: Any) -> None:
        _, arrays = file_format.read(store, "Connectivity")
        if not self._untracked.own:
            copying.check_adapted(self._untracked.layer, arrays["adapted"])
        self.set_weights(file_format.numbered(arrays["variable"]))
        if self._untracked.own:
            copying.restore_adapted(self._untracked.layer, arrays["adapted"])
            self._untracked.calls.clear()

    def _hidden(self) -> list[keras.Layer]:
        return [self._untracked.layer]

    def _like(self, variable: keras.Variable, **options: Any) -> Tensor:
        return self.add_weight(variable.shape, "zeros", variable.dtype, autocast=False, **options)


def _variables(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's weights, followed by its other variables, such as dropout's seeds."""
    return list({id(each): each for each in (*layer.weights, *layer.variables)}.values())
