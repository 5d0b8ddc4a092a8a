"""Once a self-check has failed: find the first layer that fails it, and word the error."""

from collections.abc import Iterable

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._jacobian.differences import matches_differences
from keras_ctk._network.call import PureModel, describe
from keras_ctk._network.model_structure import same_outputs
from keras_ctk._network.network import ALTERED, Network


def not_finite(pure: PureModel, values: list[Tensor], x: Nest) -> ValueError:
    failing = _first(layer for layer, out in pure.by_layer(values, x) if not np.isfinite(out).all())
    return ValueError(
        f"The model's outputs hold NaN or infinity, first in {failing}. Check that layer's "
        f"statistics, and that the inputs are scaled as they were in training. {ALTERED}"
    )


def not_repeatable(
    pure: PureModel, values: list[Tensor], updated: list[Tensor], x: Nest
) -> ValueError:
    pairs = zip(pure.by_layer(values, x), pure.by_layer(updated, x), strict=False)
    failing = _first(layer for (layer, a), (_, b) in pairs if _differ(a, b))
    return ValueError(
        f"The model is random or stateful at inference: {failing} gives other outputs when called "
        "again on the same inputs. Build the model so that this layer is not called with "
        "`training=True` and keeps no state, and copy the weights with `set_weights`."
    )


def other_function(pure: PureModel, values: list[Tensor], x: Nest) -> ValueError:
    # The plain loop calls a recurrent cell where cuDNN does not, so outputs are matched by layer.
    ours, own = (dict(pure.by_layer(values, x, unaltered)) for unaltered in (False, True))
    failing = _first(layer for layer in own if layer in ours and _differ(own[layer], ours[layer]))
    return ValueError(
        f"On this device, {failing} gives other outputs in `model(x)` than with the operations "
        "that keras-ctk differentiates. If it is recurrent, build it with `use_cudnn=False`, copy "
        "the weights with `set_weights`, and check its accuracy. Otherwise please report this."
    )


def mixes_rows(
    pure: PureModel, values: list[Tensor], x: Nest, shuffled: Nest, order: Array
) -> ValueError:
    pairs = zip(pure.by_layer(values, x), pure.by_layer(values, shuffled), strict=False)
    failing = _first(
        layer
        for (layer, a), (_, b) in pairs
        if a.shape[:1] == [len(order)] and _differ(tf.gather(a, order), b)
    )
    return ValueError(
        f"The model mixes rows at inference: what {failing} gives for an example depends on the "
        "rest of the batch or on its place in it. Batch normalisation called with `training=True` "
        "does this. Build the model so that it treats each example alone."
    )


def no_derivative(network: Network, values: list[Tensor], x: Nest, reason: str) -> ValueError:
    return ValueError(
        f"TensorFlow's derivative through {_first(_wrong_derivatives(network, values, x))} is "
        f"wrong or missing ({reason:.300}). `stop_gradient`, rounding and custom gradients do "
        "this. Take it out of the layer, or choose a `subset` of the variables that follow it."
    )


def _wrong_derivatives(network: Network, values: list[Tensor], x: Nest) -> Iterable[keras.Layer]:
    """Check both modes of differentiation at each layer's outputs, without tracing."""
    pure, rng = network.structure.pure, np.random.default_rng(0)
    weights = network.chosen(values)
    tangents = [w * rng.choice([-1.0, 1.0], w.shape) for w in weights]

    def layers_at(step: Tensor) -> list[tuple[keras.Layer, Tensor]]:
        moved = [w + tf.cast(step, w.dtype) * t for w, t in zip(weights, tangents, strict=True)]
        return pure.by_layer(network.replace(values, moved), x)

    nearby: dict[float, list[Array]] = {}

    def outputs_at(step: float) -> list[Array]:
        if step not in nearby:
            nearby[step] = [np.asarray(out, np.float64) for _, out in layers_at(step)]
        return nearby[step]

    zero = tf.constant(0.0)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(zero)
        seen = layers_at(zero)
    for n, (layer, output) in enumerate(seen):
        cotangent = tf.zeros_like(output)
        try:
            with tf.GradientTape() as outer:
                outer.watch(cotangent)
                slope = tape.gradient(output, zero, cotangent, unconnected_gradients="zero")
            derivative = outer.gradient(slope, cotangent, unconnected_gradients="zero").numpy()
        except (LookupError, NotImplementedError, tf.errors.OpError):
            yield layer
            continue
        rounding = float(np.finfo(np.float32).eps * np.linalg.norm(output))
        if not matches_differences(lambda h, n=n: outputs_at(h)[n], derivative, rounding):  # type: ignore[misc]
            yield layer


def _differ(a: Tensor, b: Tensor) -> bool:
    return not same_outputs([np.asarray(a, np.float64)], [np.asarray(b, np.float64)], 1e-3)


def _first(layers: Iterable[keras.Layer]) -> str:
    return next((f"the {describe(layer)}" for layer in layers), "one of its layers")
