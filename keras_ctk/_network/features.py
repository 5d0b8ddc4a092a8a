"""Running the frozen prefix of a model once, where only its end is uncertain.

The features are what goes into the layers that hold the chosen variables. Given them in place of
`x`, the model is traced on zeros with those layers' inputs replaced, so the prefix is dead code.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._data.traced import Traced
from keras_ctk._network import internals
from keras_ctk._network.call import call_of, replaced_call
from keras_ctk._network.data_flow import Flow, ancestors, read_flow
from keras_ctk._network.model_structure import ModelStructure

_PREFIX = "features of weight "
# A cheaper model is run again in less time than the extra traces would take.
_FEWEST_MULTIPLICATIONS = 5e4
_MOST_FEATURES = 2**16


@dataclass(frozen=True)
class Cut:
    """The names of the features, and the flow of what follows them."""

    names: frozenset[str]
    flow: Flow


def are_features(x: Nest) -> bool:
    return isinstance(x, Mapping) and all(str(name).startswith(_PREFIX) for name in x)


def find_cut(structure: ModelStructure, indices: Sequence[int], values: list[Tensor]) -> Cut | None:
    """None unless the outputs depend on `x` only through features, which save most of the work."""
    pure, whole = structure.pure, structure.flow
    fixed = [v for i, v in enumerate(pure.variables) if i not in indices and len(v.shape) > 1]
    if not fixed or whole.multiplications < _FEWEST_MULTIPLICATIONS:
        return None
    found: list[Cut] = []

    def trace(values: list[Tensor], x: Nest) -> list[Tensor]:
        inputs, chosen = tf.nest.flatten(x), {values[i].op for i in indices}
        features: dict[str, Tensor] = {}

        def mark(name: str, tensor: Tensor) -> Tensor:
            if tensor.graph is not inputs[0].graph or tensor.shape[:1] != inputs[0].shape[:1]:
                return tensor
            # A mask travels on its tensor, and stored features would lose it.
            if chosen & ancestors([tensor]) or internals.mask_of(tensor) is not None:
                return tensor
            features[name] = tf.identity(tensor)
            return features[name]

        with _visiting(structure, indices, mark):
            outputs = structure.masked_outputs(values, x)
        masks = [mask for mask in map(internals.mask_of, outputs) if mask is not None]
        rest = ancestors([*outputs, *masks], until=features.values())
        size = sum(
            tensor.shape[1:].num_elements() or _MOST_FEATURES for tensor in features.values()
        )
        if features and size < _MOST_FEATURES and not rest & {tensor.op for tensor in inputs}:
            trainable = {i: values[i] for i in indices}
            flow = read_flow(inputs[0].graph, trainable, list(features.values()), outputs)
            found.append(Cut(frozenset(features), flow))
        return outputs

    Traced(trace).concrete(values, structure.example)
    return found[0] if found and 4 * found[0].flow.multiplications < whole.multiplications else None


def features_of(
    structure: ModelStructure, indices: Sequence[int], cut: Cut, values: Sequence[Tensor], x: Nest
) -> dict[str, Tensor]:
    features: dict[str, Tensor] = {}
    with _visiting(structure, indices, features.setdefault):
        structure.pure(values, x)
    return {name: features[name] for name in sorted(cut.names)}


def outputs_from(
    structure: ModelStructure,
    indices: Sequence[int],
    values: Sequence[Tensor],
    features: dict[str, Tensor],
) -> Nest:
    first = next(iter(features.values()))
    count = first.shape[0] or tf.shape(first)[0]
    zeros = tf.nest.map_structure(
        lambda leaf: tf.zeros([count, *leaf.shape[1:]], tf.as_dtype(leaf.dtype)), structure.example
    )
    with _visiting(structure, indices, features.get):
        return structure.pure(values, zeros).outputs


@contextlib.contextmanager
def _visiting(
    structure: ModelStructure, indices: Sequence[int], visit: Callable[[str, Tensor], Tensor]
) -> Iterator[None]:
    """Pass each floating-point input of the chosen variables' layers through `visit`.

    Its name, which saved files hold, is made of the place in `model.weights` of the layer's first
    chosen variable, the number of the call, and the number of the argument.
    """
    pure, owners = structure.pure, structure.pure.owners()
    places = {id(weight): n for n, weight in enumerate(pure.model.weights)}
    layers = {owners[i]: places[id(pure.variables[i])] for i in reversed(indices)}
    calls: collections.Counter[int] = collections.Counter()

    def visiting(place: int, call: Callable[..., Nest]) -> Callable[..., Nest]:
        def visited(*args: Any, **kwargs: Any) -> Nest:
            leaves = [
                visit(f"{_PREFIX}{place}.{calls[place]}.{n}", leaf)
                if tf.is_tensor(leaf) and leaf.dtype.is_floating
                else leaf
                for n, leaf in enumerate(keras.tree.flatten(args))
            ]
            calls[place] += 1
            return call(*keras.tree.pack_sequence_as(args, leaves), **kwargs)

        return visited

    with contextlib.ExitStack() as stack:
        for layer, place in layers.items():
            stack.enter_context(replaced_call(layer, visiting(place, call_of(layer))))
        yield
