"""Recognising that successive inputs are overlapping windows of one series.

If each window starts s steps after the last, the place of its largest rise usually moves back by s.
Between exchangeable inputs, that place moves forward by s just as often. This holds however each
window is standardised, and needs no input to be kept.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest

_LONGEST_STEP = 64


class Overlap(NamedTuple):
    """The immutable state of the search.

    Attributes:
        moves: How often the place has moved back by each of −64 to 64 steps.
        place: The place in the last input, or −1.
        length: The longest window so far.
    """

    moves: Array
    place: int = -1
    length: int = 0

    @classmethod
    def start(cls) -> "Overlap":
        return cls(np.zeros(2 * _LONGEST_STEP + 1, int))

    def after(self, places: Array, length: int) -> "Overlap":
        """Takes the result of `largest_rises`."""
        moves = -np.diff(np.r_[self.place, places][int(self.place < 0) :])
        counted = moves[np.abs(moves) <= _LONGEST_STEP] + _LONGEST_STEP
        counts = self.moves + np.bincount(counted, minlength=len(self.moves))
        return Overlap(counts, int(places[-1]), max(length, self.length))

    def windows_over(self, steps: int) -> float:
        """Returns how many successive windows start within so many steps, or 1 without overlap."""
        back, forward = self.moves[_LONGEST_STEP + 1 :], self.moves[_LONGEST_STEP - 1 :: -1]
        step = int(np.argmax(back - forward))
        is_clear = back[step] - forward[step] > 4 * np.sqrt(back[step] + forward[step])
        return max(steps / (step + 1), 1.0) if is_clear else 1.0


def largest_rises(x: Nest) -> tuple[Array, int]:
    """Returns each example's place and the length of the longest input that could be a series."""
    leaves = tf.nest.flatten(x)
    series = [e for e in leaves if e.dtype.kind in "fiu" and e.ndim > 1 and e.shape[1] > 2]
    if not series:
        return np.zeros(len(leaves[0]), int), 0
    longest = max(series, key=lambda each: each.shape[1])
    flat = longest.reshape(*longest.shape[:2], -1)
    values = flat[..., :: max(flat.shape[-1] // 4, 1)].sum(-1, dtype=float)
    return np.diff(values).argmax(1), longest.shape[1]
