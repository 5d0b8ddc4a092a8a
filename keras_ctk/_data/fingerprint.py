"""Checksums of data."""

import zlib

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest


def checksum(nest: Nest) -> int:
    """The sum of the examples' hashes. Added up over a pass, it ignores order and batching."""
    return int(hashes(nest).sum(dtype=np.uint64))


def digest(nest: Nest, start: int = 0) -> int:
    """A checksum of arrays or tensors exactly as they are, continuing from `start`."""
    for leaf in map(np.asarray, tf.nest.flatten(nest)):
        content = repr(leaf.tolist()).encode() if leaf.dtype.kind == "O" else leaf.tobytes()
        start = zlib.crc32(content, start)
    return start


def hashes(nest: Nest) -> Array:
    """One for each example."""
    found: Array = np.zeros(1, np.uint64)
    for leaf in tf.nest.flatten(nest):
        found = _scramble(found + _hash_rows(leaf))
    return found


def _hash_rows(leaf: Array) -> Array:
    words: Array
    if leaf.dtype.kind == "O":
        codes = [zlib.crc32(item.encode() if isinstance(item, str) else item) for item in leaf.flat]
        words = np.array(codes, np.uint64).reshape(leaf.shape)
    else:
        words = np.ascontiguousarray(leaf, np.float32).view(np.uint32)
    # A word's multiplier is the product of one odd number for its place on each axis.
    multipliers = np.ones(1, np.uint64)
    for axis, length in enumerate(words.shape[1:], 2):
        places = np.arange(1, length + 1, dtype=np.uint64) + np.uint64(axis << 32)
        multipliers = np.outer(multipliers, _scramble(places) | np.uint64(1)).ravel()
    return np.asarray(np.einsum("ij,j", words.reshape(len(words), len(multipliers)), multipliers))


def _scramble(words: Array) -> Array:
    words = (words ^ (words >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))
