"""Recognising examples that a fit has seen, from a sample of their hashes of fixed size."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.stats

from keras_ctk._base.types import Array
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.fingerprint import hashes

_KEPT = 2048


class Seen(NamedTuple):
    """The least of a data set's distinct hashes, in order, and how often each occurred."""

    hashes: Array
    counts: Array

    @classmethod
    def of(cls, batches: Iterable[Batch], earlier: "Seen | None" = None) -> "Seen":
        kept = earlier or cls(np.zeros(0, np.uint64), np.zeros(0, np.uint32))
        for batch in rebatch(batches, 1024):
            new = hashes(batch.x)
            distinct, places = np.unique(np.concatenate([kept.hashes, new]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([kept.counts, np.ones(len(new))]))
            kept = cls(distinct[:_KEPT], counts[:_KEPT].astype(np.uint32))
        return kept

    def overlap(self, others: Array) -> float:
        """The share of these hashes that were seen; 0 unless that is more than chance explains.

        Inputs of few possible values repeat by chance, about as often as they did within the data.
        """
        full = len(self.hashes) == _KEPT
        sample = others[others <= self.hashes[-1]] if full else others
        hits, singles = int(np.isin(sample, self.hashes).sum()), int(np.sum(self.counts == 1))
        total = int(self.counts.sum())
        chance = min((total - singles + 3 * math.sqrt(total - singles)) / total + 0.01, 1.0)
        unlikely = scipy.stats.binom.sf(hits - 1, len(sample), chance) < 1e-6
        return hits / len(sample) if unlikely else 0.0
