"""Nests of arrays as one string of bytes for each example, so that any can be kept or dropped."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Nest


def layout_of(nest: Nest) -> str:
    """Returns each array's type and its shape for one example."""
    leaves = tf.nest.flatten(nest)
    return ";".join(" ".join(map(str, (leaf.dtype.str, *leaf.shape[1:]))) for leaf in leaves)


def packed(nest: Nest) -> list[bytes]:
    leaves = (np.ascontiguousarray(each) for each in tf.nest.flatten(nest))
    rows = np.hstack([leaf.reshape(len(leaf), -1).view(np.uint8) for leaf in leaves])
    return list(rows.view(f"V{rows.shape[1]}").ravel().tolist())


def unpacked(records: Sequence[bytes], layout: str, like: Nest) -> Nest:
    """Returns a nest with the structure of `like`."""
    rows, leaves, start = (
        np.frombuffer(b"".join(records), np.uint8).reshape(len(records), -1),
        [],
        0,
    )
    for dtype, *lengths in map(str.split, layout.split(";")):
        shape = list(map(int, lengths))
        stop = start + math.prod(shape) * np.dtype(dtype).itemsize
        leaves.append(rows[:, start:stop].copy().view(dtype).reshape(len(rows), *shape))
        start = stop
    return tf.nest.pack_sequence_as(like, leaves)
