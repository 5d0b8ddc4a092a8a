"""Nests of inputs as named arrays, and made-up inputs to store in place of real ones."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest
from keras_ctk._saving.file_format import as_bytes, from_bytes

_COUNT = 4


def encode(nest: Nest, name: str, arrays: dict[str, Array]) -> Any:
    """Put the leaves into `arrays`, and return the structure as JSON."""
    if isinstance(nest, Mapping):
        parts = enumerate(nest.items())
        return {"dict": [[key, encode(part, f"{name}.{n}", arrays)] for n, (key, part) in parts]}
    if isinstance(nest, list | tuple):
        kind = "list" if isinstance(nest, list) else "tuple"
        return {kind: [encode(part, f"{name}.{n}", arrays) for n, part in enumerate(nest)]}
    if nest.dtype.kind != "O":
        arrays[name] = nest
        return {"array": name}
    arrays[name] = as_bytes([tf.compat.as_bytes(each).decode("latin-1") for each in nest.flat])
    return {"strings": [name, nest.shape]}


def decode(structure: Any, arrays: Mapping[str, Array]) -> Nest:
    [(kind, content)] = structure.items()
    if kind == "dict":
        return {key: decode(part, arrays) for key, part in content}
    if kind in ("list", "tuple"):
        parts = [decode(part, arrays) for part in content]
        return parts if kind == "list" else tuple(parts)
    if kind == "array":
        return arrays[content]
    strings = [each.encode("latin-1") for each in from_bytes(arrays[content[0]])]
    return np.array(strings, object).reshape(content[1])


def made_up(x: Nest, by_feature: bool, known: Collection[Any] = ()) -> Nest:
    """Random inputs like `x`, within its range: of each whole array, or of each feature.

    A feature that has a value among the `known` tokens takes the least such one.
    """
    rng = np.random.default_rng(0)

    def like(leaf: Array) -> Array:
        shape = (_COUNT, *leaf.shape[1:])
        if leaf.dtype.kind == "O":
            return np.full(shape, b"the", object)
        axis = 0 if by_feature else None
        drawn = rng.uniform(leaf.min(axis), leaf.max(axis), shape)
        return (drawn.round() if np.all(leaf % 1 == 0) else drawn).astype(leaf.dtype)

    def with_tokens(leaf: Array) -> Array:
        made = like(leaf)
        for place in np.ndindex(*leaf.shape[1:]) if known else ():
            values = leaf[:, *place].tolist()
            texts = (tf.compat.as_bytes(v).decode(errors="replace") for v in values)
            tokens = [v for v in (texts if leaf.dtype.kind == "O" else values) if v in known]
            if tokens:
                made[:, *place] = min(tokens)
        return made

    return tf.nest.map_structure(with_tokens, x)
