"""The correlation of the noise between the outputs of one example.

The sample correlation is shrunk as by Schäfer and Strimmer (2005), towards the matrix whose
correlations all equal their mean. Shrinking towards no correlation would understate the variance
of the outputs' total, which this target keeps.
"""

import math

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._data.batch import Batch, Reservoir, join
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.symmetric import Symmetric
from keras_ctk._prediction.distributions import CORRELATION_SHARE

_MOST_NUMBERS = 2**21


class ResidualVectors:
    """A random sample of examples' residuals for one head, while they are all of one length."""

    def __init__(self, likelihood: Likelihood, budget: float) -> None:
        self._likelihood, self._rng = likelihood, np.random.default_rng(0)
        self._max_length = math.isqrt(int(budget / CORRELATION_SHARE / 8))
        self._lengths: set[int] = set()
        self._kept: Reservoir | None = None

    def add(self, f: Array, y: Array, weight: Array) -> None:
        """Adds outputs and labels of shape (B, T, K), with weights of shape (B, T, 1)."""
        if not isinstance(self._likelihood, Symmetric):
            return
        self._lengths.add(length := y[0].size)
        if len(self._lengths) > 1 or not 1 < length <= self._max_length:
            self._kept = None
            return
        counted = np.broadcast_to(weight > 0, y.shape).reshape(len(y), -1)
        residuals = self._likelihood.standardised(f.astype(float), y).reshape(len(y), -1)
        largest = weight.max((1, 2))
        self._kept = self._kept or Reservoir(_MOST_NUMBERS // length)
        batch = Batch(np.where(counted, residuals, 0), counted, largest)
        self._kept.offer(batch, (1 - self._rng.random(len(y))) * (largest > 0))

    def correlation(self, fewest: int = 1) -> Array | None:
        """None if there are fewer examples, or the outputs have no one length that is small."""
        batches = self._kept.batches() if self._kept else []
        if sum(batch.size for batch in batches) < fewest:
            return None
        return shrunk_correlation(*join(batches)[:3]).astype(np.float32)


def shrunk_correlation(residuals: Array, counted: Array, weight: Array) -> Array:
    """From (n, M), 0 where not `counted`. They are not centred: a shared bias is an error too."""
    size, weight = residuals.shape[1], weight[:, None] / weight.max()
    present = counted * weight
    z = residuals / np.sqrt((present * residuals**2).sum(0) / (present.sum(0) + 1e-300) + 1e-300)
    pairs, products = present.T @ counted + 1e-300, (weight * z).T @ z
    norms = np.sqrt((weight * z**2).T @ counted)
    sample = products / (norms * norms.T + 1e-300)
    variances = (((weight * z**2).T @ z**2) / pairs - (products / pairs) ** 2) / np.maximum(
        pairs - 1, 1
    )
    others, count = ~np.eye(size, dtype=bool), min(weight.sum(), 1e4) + 1
    mean = np.clip(sample[others].mean(), (1 / count - 1) / (size - 1), 1 - 1 / count)
    if not counted.all():  # Pairs from different examples need not make a covariance.
        values, vectors = np.linalg.eigh(np.where(others, sample, 1))
        sample = (vectors * values.clip(0)) @ vectors.T
        sample /= np.sqrt(np.outer(sample.diagonal(), sample.diagonal()))
    distance = np.sum((sample[others] - mean) ** 2) + 1e-300
    share = np.clip(variances[others].sum() / distance, max(1 / count, 0.01), 1)
    return np.where(others, (1 - share) * sample + share * mean, 1)
