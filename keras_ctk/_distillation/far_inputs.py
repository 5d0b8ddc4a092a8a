"""Inputs that are unlike the data, made from a batch of it.

A head that sees only the data learns nearly a constant, since the posterior is narrow on all of it.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest

_LARGEST_JITTER = 1.5
"""In standard deviations of each entry."""


def far_inputs(x: Nest, rng: np.random.Generator, only_swaps: bool = False) -> Nest:
    """Returns an altered copy of each example. Each is altered in one of three ways.

    It takes a random share of its entries from other examples, or it moves along the line through
    another example, or it gets normal noise. Arrays of whole numbers may be tokens or codes, so
    their entries are only ever swapped. So are the words of a text.
    """
    count = len(tf.nest.flatten(x)[0])
    kind, strength = rng.integers(3, size=count), rng.random(count)
    first, second = rng.integers(count, size=(2, count))
    # Arrays of one shape, such as tokens and their mask, swap the same entries.
    chances: dict[tuple[int, ...], Array] = {}

    def altered(leaf: Array) -> Array:
        if leaf.dtype.kind == "O" and leaf.size == count:
            texts = zip(leaf.flat, leaf[first].flat, strength, strict=True)
            return np.array([_with_words(*each, rng) for each in texts], object).reshape(leaf.shape)
        how, amount = (each.reshape(-1, *[1] * (leaf.ndim - 1)) for each in (kind, strength))
        chance = chances.setdefault(leaf.shape, rng.random(leaf.shape, np.float32))
        swapped = np.where(chance < amount / 2, leaf[first], leaf)
        swapped = np.where(chance > 1 - amount / 4, leaf[second], swapped)
        if only_swaps or leaf.dtype.kind != "f" or np.all(leaf % 1 == 0):
            return swapped
        moved = leaf + (1.5 * amount - 0.75) * (leaf[first] - leaf)
        noise = _LARGEST_JITTER * amount * leaf.std(0) * rng.standard_normal(leaf.shape, np.float32)
        return np.select([how == 0, how == 1], [moved, leaf + noise], swapped).astype(leaf.dtype)

    return tf.nest.map_structure(altered, x)


def _with_words(text: Any, other: Any, share: float, rng: np.random.Generator) -> bytes:
    """Replaces this share of a text's words by words of another."""
    words, others = (tf.compat.as_bytes(each).split() or [b""] for each in (text, other))
    return b" ".join(
        others[rng.integers(len(others))] if rng.random() < share else w for w in words
    )
