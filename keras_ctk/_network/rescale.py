"""Rescaling a model's weights so that its function stays the same."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments, seeds
from keras_ctk._base.types import Array
from keras_ctk._data.examples import open_examples
from keras_ctk._network import internals
from keras_ctk._network.call import PureModel
from keras_ctk._network.channels import Channels
from keras_ctk._network.copying import copy_of
from keras_ctk._network.model_structure import expected_inputs, plain_outputs, same_outputs
from keras_ctk._network.suitability import check_model


def units(
    model: keras.Model,
    factor: float | tuple[float, float] = (0.25, 4.0),
    *,
    seed: int = 0,
    x: Any = None,
) -> keras.Model:
    """Copies a model, and rescales its hidden units without changing its function.

    Each unit's incoming weights are multiplied by a factor, and its outgoing weights are divided by
    the same factor. This works only for units with a ReLU, a leaky ReLU or no activation. Channels
    that are added together, as in a residual block, share one factor.

    Args:
        model: A built `Sequential` or functional model of dense or convolutional layers.
        factor: One positive factor for all units, or a range `(low, high)` from which each unit's
            factor is drawn log-uniformly.
        seed: Seeds the draws of the factors.
        x: Inputs on which to check that the copy computes the same function. By default, random
            inputs are used.

    Returns:
        A new `keras.Model` with the same outputs. `model` is left unchanged.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If `factor` is not positive, the model is subclassed or has nothing to rescale,
            or the copy's outputs differ from the model's.

    Example:
        >>> import keras, keras_ctk as ctk
        >>> hidden = keras.layers.Dense(1, "relu", kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), hidden, keras.layers.Dense(1)])
        >>> ctk.rescale.units(model, 2.0).get_weights()[0].tolist()
        [[2.0]]
    """
    ends = factor if isinstance(factor, tuple | list) else (factor, factor)
    low, high = np.log([arguments.positive("factor", end) for end in ends])
    rng = seeds.generator(arguments.whole("seed", seed, minimum=0), "units")
    copy = _copy(model)
    channels = Channels(copy, absorb=False)
    groups = channels.groups
    if np.all(groups == groups[0]):
        raise ValueError(
            "No unit of this model can be rescaled. That takes a dense, convolutional or batch "
            "normalisation layer whose output reaches only dense or convolutional layers, through "
            "ReLU, leaky ReLU or no activation. Before batch normalisation, use "
            "`before_normalization`."
        )
    _multiply(channels, np.exp(low + (high - low) * rng.random(groups.max() + 1)))
    return _checked(model, copy, x)


def before_normalization(model: keras.Model, factor: float, *, x: Any = None) -> keras.Model:
    """Copies a model, and multiplies the weights that feed batch normalisation by `factor`.

    Weight decay shrinks these weights in the same way during training. The moving mean, the moving
    variance and `epsilon` are rescaled to match, so the copy computes the same function both at
    inference and in training.

    Args:
        model: A built `Sequential` or functional model in which dense or convolutional layers feed
            a `BatchNormalization` over the last axis.
        factor: The positive number by which to multiply the weights.
        x: Inputs on which to check that the copy computes the same function. By default, random
            inputs are used.

    Returns:
        A new `keras.Model` with the same outputs. `model` is left unchanged.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If `factor` is not positive, the model is subclassed or has nothing to rescale,
            or the copy's outputs differ from the model's.

    Example:
        >>> import keras, keras_ctk as ctk
        >>> dense = keras.layers.Dense(1, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), dense, keras.layers.BatchNormalization()])
        >>> ctk.rescale.before_normalization(model, 0.5).get_weights()[0].tolist()
        [[0.5]]
    """
    arguments.positive("factor", factor)
    copy = _copy(model)
    channels = Channels(copy, absorb=True)
    groups = channels.groups
    absorbing = [(layer, groups[i]) for layer, i in channels.normalised if groups[i] != groups[0]]
    if not absorbing:
        raise ValueError(
            "No weights of this model can be rescaled before batch normalisation. That takes a "
            "`BatchNormalization` over the last axis, fed by dense or convolutional layers through "
            "ReLU, leaky ReLU or no activation. Without one, use `units`."
        )
    factors = np.ones(groups.max() + 1)
    for layer, group in absorbing:
        layer.epsilon, factors[group] = layer.epsilon * factor**2, factor
    _multiply(channels, factors)
    return _checked(model, copy, x)


def _copy(model: keras.Model) -> keras.Model:
    check_model(model)
    if internals.calls(model) is None:
        raise ValueError(
            f"The model {model.name!r} is subclassed, so which layer feeds which cannot be read. "
            "Build it with `keras.Sequential` or the functional API, and copy the weights."
        )
    copy = copy_of(model)
    if vars(model).get("loss") is not None:
        # The likelihood and the prior of `"weight_decay"` are read from these.
        weight = internals.loss_weight(model)
        copy.compile(loss=model.loss, loss_weights=None if weight == 1 else weight)
    return copy


def _multiply(channels: Channels, factors: Array) -> None:
    """Rescales the variables in place, given one factor for each group of channels."""
    factors[channels.groups[0]] = 1.0
    for variable, axis, ids, power in channels.uses:
        moved = np.moveaxis(variable.numpy(), axis, -1) * factors[channels.groups[ids]] ** power
        variable.assign(np.moveaxis(moved, -1, axis))


def _checked(model: keras.Model, copy: keras.Model, x: Any) -> keras.Model:
    """Returns `copy`, after checking that it gives the same outputs as `model`."""
    if x is None:
        rng = np.random.default_rng(0)
        made = [_random_input(tensor, rng) for tensor in model.inputs]
        single = isinstance(model, keras.Sequential)
        x = made[0] if single else tf.nest.pack_sequence_as(model.input, made)
    else:
        x = open_examples((x,), expected_inputs(model), steps=1).probe.x
    before, after = (plain_outputs(p, p.snapshot(), x) for p in map(PureModel, (model, copy)))
    if not same_outputs(before, after, 1e-3):
        raise ValueError(
            "The rescaled copy is not the same function. A custom layer that reads another layer's "
            "weights does this, and so does a factor too extreme for the weights' precision."
        )
    return copy


def _random_input(tensor: Any, rng: np.random.Generator) -> Array:
    shape = [8, *(length or 32 for length in tensor.shape[1:])]
    if tensor.dtype == "string":
        return np.full(shape, "a", object)
    return (2 * rng.random(shape)).astype(tensor.dtype)
