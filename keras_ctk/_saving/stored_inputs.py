"""Nests of inputs as named arrays, and made-up inputs to store in place of real ones."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest
from keras_ctk._saving.file_format import as_bytes, from_bytes

_COUNT = 4


def encode(nest: Nest, name: str, arrays: dict[str, Array]) -> Any:
    """Puts the leaves into `arrays`, and returns the structure as JSON."""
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


def made_up(x: Nest, vocabularies: Sequence[Sequence[Any]]) -> Iterator[Nest]:
    """Yields random inputs like `x`, in ever more of the ways that a model may insist on.

    They are within the range of each whole array, then within that of each feature, then also
    tokens of the `vocabularies`, and last of all ones.
    """
    for by_feature in (False, True):
        made = tf.nest.map_structure(functools.partial(_within_range, by_feature), x)
        yield made
    yield tf.nest.map_structure(functools.partial(_with_tokens, vocabularies), made, x)
    yield tf.nest.map_structure(lambda e: np.full_like(e, b"1" if e.dtype == object else 1), made)


def _within_range(by_feature: bool, leaf: Array) -> Array:
    """Draws between the means of the lower and upper halves, since an extreme is one example's."""
    shape = (_COUNT, *leaf.shape[1:])
    if leaf.dtype.kind == "O":
        return np.full(shape, b"the", object)
    ordered = np.sort(leaf.astype(float), 0 if by_feature and len(leaf) >= _COUNT else None)
    half = max(len(ordered) // 2, 2)
    drawn = np.random.default_rng(0).uniform(ordered[:half].mean(0), ordered[-half:].mean(0), shape)
    return (drawn.round() if np.all(leaf % 1 == 0) else drawn).astype(leaf.dtype)


def _with_tokens(vocabularies: Sequence[Sequence[Any]], made: Array, leaf: Array) -> Array:
    """Gives each feature a token that is in every vocabulary which has all of its values."""
    made, sets = made.copy(), list(map(set, vocabularies))
    for place in np.ndindex(*leaf.shape[1:]) if sets else ():
        values = set(leaf[:, *place].tolist())
        if leaf.dtype.kind == "O":
            values = {tf.compat.as_bytes(each).decode(errors="replace") for each in values}
        if fitting := [each for each in sets if values <= each]:
            made[:, *place] = max(set.intersection(*fitting))
    return made
