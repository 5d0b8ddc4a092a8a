"""Noticing that examples which are meant to be held out are being trained on."""

from collections import Counter

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Nest
from keras_ctk._base.warnings import warn
from keras_ctk._data.examples import Examples
from keras_ctk._data.fingerprint import hashes

_MAX_COMPARED = 4096
_TOLERATED_SHARE = 0.01


class TrainingOverlap:
    """Compares the first training inputs of one `fit` with the held-out inputs."""

    def __init__(self, held_out: Examples) -> None:
        self._counts = Counter(each for batch in held_out for each in _row_hashes(batch.x))
        self._compared = self._matches = 0
        self.wants_more = True

    def compare(self, x: Nest, y: Nest, weight: Nest) -> None:
        if not all(isinstance(leaf, tf.Tensor | np.ndarray) for leaf in tf.nest.flatten(x)):
            self.wants_more = False
            return
        found = _row_hashes(x)
        self._matches += sum(self._counts[each] for each in found)
        self._compared += len(found)
        self.wants_more = self._compared < _MAX_COMPARED

    def finish(self) -> None:
        """Warns if more inputs were the same than chance explains, and stops comparing."""
        # Inputs with few possible values also match by chance, as often as two held-out ones do.
        held = self._counts.total()
        equal_pairs = sum(count * (count - 1) / 2 for count in self._counts.values())
        by_chance = 2 * (equal_pairs + 3) * self._compared / held
        if self._matches > max(2 * by_chance, _TOLERATED_SHARE * min(held, self._compared)):
            warn(
                "`fit` is training on inputs that `BoundCallback` was given as held out, so what "
                "it logs is no bound. Give it examples that are not in the training data."
            )
        self._matches, self.wants_more = 0, False


def _row_hashes(x: Nest) -> list[int]:
    leaves = [np.atleast_1d(leaf) for leaf in tf.nest.flatten(x)]
    return hashes([leaf.reshape(len(leaf), -1) for leaf in leaves]).tolist()
