"""Monte Carlo means with their standard errors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from keras_ctk._base.results import Result
from keras_ctk._base.types import Array


@dataclass(frozen=True)
class Estimate(Result):
    """A number and its standard error. `float(estimate)` is the number.

    Attributes:
        value: The estimated number.
        stderr: The standard error of `value`. It is 0 if the value is exact.

    Example:
        >>> import keras_ctk as ctk
        >>> estimate = ctk.Estimate(2.5, 0.01)
        >>> print(estimate)
        2.5 ± 0.01
        >>> float(estimate)
        2.5
    """

    value: float
    stderr: float

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.5g} ± {self.stderr:.2g}"


@dataclass(frozen=True)
class SumEstimate:
    """An unbiased estimate of a sum.

    Attributes:
        terms: The estimate of each term of the sum.
        variance: The variance of the estimate of the whole sum.
        effort: How much work went into the estimate, such as the number of examples measured.
    """

    terms: Array
    variance: float
    effort: float

    @property
    def value(self) -> float:
        return float(self.terms.sum())


def mean_of(sums: Array, weights: Array, effort: float) -> SumEstimate:
    """Estimates a weighted mean from n independent groups of random draws.

    `sums` holds each group's weighted sums with shape (n, terms), and `weights` holds each group's
    total weight with shape (n,).
    """
    count, total = len(weights), float(weights.sum())
    terms = sums.sum(0) / total
    deviations = sums.sum(1) - weights * terms.sum()
    variance = count / (count - 1) * (deviations**2).sum() / total**2 if count > 1 else np.inf
    return SumEstimate(terms, float(variance), effort)


def sum_of(parts: Iterable[Array], effort: float) -> SumEstimate:
    """Estimates the sum of fixed quantities, each of which was measured several times.

    A part holds independent measurements of n quantities, with shape (repeats, n, terms). A
    quantity that was measured only once is taken to be exact.
    """
    terms, variance = np.zeros(1), 0.0
    for repeats in parts:
        terms = terms + repeats.mean(0).sum(0)
        if len(repeats) > 1:
            variance += repeats.sum(2).var(0, ddof=1).sum() / len(repeats)
    return SumEstimate(terms, float(variance), effort)


def pooled(estimates: Sequence[SumEstimate]) -> SumEstimate:
    """Combine independent estimates of one quantity.

    They are weighted by effort. Weighting by their estimated variances would bias the result,
    since skewed values that come out low also look precise.
    """
    effort = np.array([estimate.effort for estimate in estimates])
    share = effort / effort.sum()
    terms = share @ np.stack([estimate.terms for estimate in estimates])
    variance = share**2 @ np.array([estimate.variance for estimate in estimates])
    return SumEstimate(terms, float(variance), float(effort.sum()))
