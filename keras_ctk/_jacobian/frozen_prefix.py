"""The frozen prefix of a network, if running it only once is worth while and has been checked."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._data.traced import Traced
from keras_ctk._jacobian.checks import move, typical_size
from keras_ctk._network.data_flow import Flow
from keras_ctk._network.features import features_of, find_cut
from keras_ctk._network.model_structure import same_outputs
from keras_ctk._network.network import Network


@dataclass(frozen=True)
class FrozenPrefix:
    """`features(values, x)` is what every product takes in place of `x`, and `flow` the rest."""

    features: Traced
    flow: Flow


def find_prefix(network: Network, forward: Traced, values: list[Tensor]) -> FrozenPrefix | None:
    """None unless its features, in another order, give the outputs in that order."""
    structure, x = network.structure, network.structure.example
    cut = find_cut(structure, network.indices, values)
    if cut is None:
        return None
    features = Traced(partial(features_of, structure, network.indices, cut), (0, 1))
    rows = np.append(np.arange(len(tf.nest.flatten(x)[0]))[::-1], 0)
    # A head that is still zero would agree with any features.
    size = typical_size(network, values)
    values = move(network, values, 0.1 * size * np.random.default_rng(0).random(len(size), "f"))
    wanted = [each.numpy()[rows] for each in forward(values, x).outputs]
    try:
        found = {name: each.numpy()[rows] for name, each in features(values, x).items()}
        got = [each.numpy() for each in forward(values, found).outputs]
    except (ValueError, TypeError, tf.errors.InvalidArgumentError):
        return None
    return FrozenPrefix(features, cut.flow) if same_outputs(wanted, got, 1e-3) else None
