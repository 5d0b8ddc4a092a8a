"""What the head reads: features that the network has computed on its way to the outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._network.last_hidden import Hidden, at_every_position, with_layer_inputs
from keras_ctk._network.network import Forward, Network

_MAX_LAYERS = 6
_MAX_UNITS = 64
"""An earlier layer's input is read unit by unit if it is a vector of at most this many."""
_LARGEST_LOGITS, _MAX_SWITCHES = 8, 512


class Features(NamedTuple):
    """The features for one of the model's outputs.

    Attributes:
        values: (B, T, D): the last hidden features, the inputs of small earlier layers, and a
            classifier's largest logits in order. A regression also gets a 1 for each feature that
            is exactly zero, since its variance jumps where a ReLU switches.
        squares: For a few earlier layers, the squares of the input's channels as (B, T or 1, C).
            The variance that a layer's weights add grows with them.
    """

    values: Tensor
    squares: list[Tensor]


def with_features(
    network: Network, likelihoods: Sequence[Likelihood], values: Sequence[Tensor], x: Nest
) -> tuple[Forward, Hidden, list[Features]]:
    """Returns a forward pass, and each head's last hidden features and `Features`."""
    pairs = zip(network.indices, network.variables, strict=True)
    kernels = [index for index, variable in pairs if len(variable.shape) > 1]
    forward, hidden, earlier = with_layer_inputs(network, values, x, kernels)
    places = np.linspace(0, len(earlier) - 1, min(len(earlier), _MAX_LAYERS)).round().astype(int)
    earlier = [earlier[place] for place in places]
    small = [e for e in earlier if e.tensor.shape.rank == 2 and e.tensor.shape[1] <= _MAX_UNITS]
    found = []
    heads = zip(network.structure.heads, likelihoods, forward.outputs, hidden.heads, strict=True)
    for head, likelihood, f, last in heads:
        parts = [last, *(at_every_position(each.at_positions(f), f) for each in small)]
        if likelihood.classifies:
            parts.append(_confidence(f, likelihood.binary, has_positions=len(head.shape) > 1))
        else:
            narrow = [part for part in parts if part.shape[-1] <= _MAX_SWITCHES]
            parts += [tf.cast(tf.equal(part, 0), part.dtype) for part in narrow]
        squares = [each.at_positions(f, square=True) for each in earlier]
        found.append(Features(tf.concat(parts, -1), squares))
    return forward, hidden, found


def _confidence(logits: Tensor, binary: bool, has_positions: bool) -> Tensor:
    logits = tf.abs(logits) if binary else logits - tf.reduce_mean(logits, -1, keepdims=True)
    if has_positions or logits.shape[-1] == 1:  # Sorting at each pixel would be slow.
        return tf.reduce_max(logits, -1, keepdims=True)
    return tf.math.top_k(logits, min(logits.shape[-1], _LARGEST_LOGITS)).values
