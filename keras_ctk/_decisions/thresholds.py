"""From held-out scores to thresholds that carry a guarantee."""

import math
from fractions import Fraction

import numpy as np
import scipy.stats

from keras_ctk._base.types import Array

_COUNTS = 20
# The same example can round differently in another batch, and a tie must still count as one.
_ROUNDING = 1e-5


def conformal_threshold(scores: Array, coverage: float) -> Array:
    """For scores of shape (n, m, ...), the ⌈(n + 1)·m·coverage⌉-th least over the first two axes.

    With m = 1 that is split conformal prediction. Otherwise it is conformal risk control
    (Angelopoulos et al., 2024) of an example's share of misses. It is infinite if n is too small.
    """
    count, each, *rest = scores.shape
    rank = math.ceil((count + 1) * each * Fraction(str(coverage)))
    if rank > count * each:
        return np.full(rest, np.inf)
    found = np.partition(scores.reshape(-1, *rest), rank - 1, 0)[rank - 1].astype(np.float64)
    return np.asarray(found * (1 + _ROUNDING * np.sign(found)))


def examples_for(coverage: float) -> int:
    """The fewest that give a finite threshold."""
    level = Fraction(str(coverage))
    return math.ceil(level / (1 - level))


def examples_for_risk(risk: float, delta: float) -> int:
    """The fewest that can show an error rate to be under `risk`."""
    return math.ceil(math.log(delta / _COUNTS) / math.log1p(-risk))


def acceptance_threshold(confidence: Array, wrong: Array, risk: float, delta: float) -> float:
    """With probability 1 − δ, at most `risk` of the examples that are more confident are wrong.

    Each of a few counts, fixed before the scores are seen, gets a Clopper-Pearson limit and an
    equal part of δ. Examples that tie with the threshold are not accepted, and so do not count.
    """
    thresholds, risks = provable_risks(confidence, wrong, risk, delta)
    found = float(thresholds[risks <= risk].min(initial=np.inf))
    return found * (1 + math.copysign(_ROUNDING, found))


def provable_risks(
    confidence: Array, wrong: Array, risk: float, delta: float
) -> tuple[Array, Array]:
    """Returns the thresholds that are tried for this risk, and the error rate that each proves."""
    fewest = examples_for_risk(risk, delta)
    if len(confidence) < fewest:
        return np.zeros(0), np.zeros(0)
    order = np.argsort(-confidence)
    falling, errors = np.append(confidence[order], -np.inf), np.cumsum(np.append(0, wrong[order]))
    thresholds = falling[np.linspace(fewest, len(order), _COUNTS).astype(int)]
    counts = np.searchsorted(-falling, -thresholds, side="left")
    limits = scipy.stats.beta.isf(delta / _COUNTS, errors[counts] + 1, counts - errors[counts])
    return thresholds, np.nan_to_num(limits, nan=1.0)
