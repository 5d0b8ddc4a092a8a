"""A threshold on conformal scores whose share of misses approaches α on any stream.

The threshold is an estimate of the present quantile plus a correction. The estimate averages the
conformal threshold and the quantiles of several recent windows, weighted by their recent pinball
loss. The correction is proportional to the misses in excess of α so far, with a factor that never
falls under a positive least. If the scores are bounded, a large enough excess therefore lifts the
threshold over all of them, so the excess is bounded too. This is the integral control of
Angelopoulos, Candès and Tibshirani (2023).
"""

import math
from typing import NamedTuple

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._decisions.thresholds import examples_for

# These four count misses. One miss is expected in 1/α labels.
_WINDOWS = np.array([2, 4, 8, 16, 48, 200])
_MEMORY = 20
"""For how long a window's loss counts."""
_REPAYMENT = 60
"""For how long the correction takes to make up an excess, unless labels come later than that."""
_MOST_CREDIT = 100
"""How many misses a stream with too few of them may save up."""
_LONGEST_WINDOW, _SELECTIVITY, _LEAST_SCALE = 20_000, 4.0, 0.01
Limits = tuple[float, float]


class Tracker(NamedTuple):
    """The immutable state of one column.

    Attributes:
        issued: The threshold, and then each estimate that went into it. The first of those is the
            conformal threshold.
        scores: The latest scores, in order of arrival.
        regrets: Each estimate's recent pinball loss, less the threshold's own.
        squares: The recent sum of the squared range of those losses, which gives their scale.
        excess: The number of misses, less α times the number of labels.
        seen: The number of labels.
        scale: That of the upper tail of the conformal scores.
    """

    issued: Array
    scores: Array
    regrets: Array
    squares: float
    excess: float
    seen: int
    scale: float

    @classmethod
    def start(cls, threshold: float, scores: Array, coverage: float) -> "Tracker":
        scale = _tail_scale(np.sort(scores), 1 - coverage) or abs(threshold) or 1.0
        estimates = 1 + len(_WINDOWS)
        issued = np.full(1 + estimates, threshold)
        return cls(issued, np.zeros(0), np.zeros(estimates), 0.0, 0.0, 0, scale)

    def after(
        self, scores: Array, issued: Array, counts: Array, coverage: float, limits: Limits
    ) -> "Tracker":
        """Returns the state after new labels.

        Args:
            scores: Their scores, (n,).
            issued: For each, the field of that name when its prediction was made.
            counts: For each, the field `seen` at that time.
            coverage: 1 − α.
            limits: The least and the greatest threshold to issue.
        """
        alpha, count = 1 - coverage, self.seen + len(scores)
        excess = max(
            self.excess + np.sum(scores > issued[:, 0]) - alpha * len(scores), -_MOST_CREDIT
        )
        # Clipping a score changes all its losses alike, and keeps an outlier from rounding them.
        clipped = np.clip(scores, issued.min(1), issued.max(1))[:, None]
        losses = alpha * issued + np.maximum(clipped - issued, 0)
        delay = count - counts.mean()
        kept = math.exp(-len(scores) / max(_MEMORY / alpha, 2 * delay))
        regrets = kept * self.regrets + np.sum(losses[:, 1:] - losses[:, :1], 0)
        squares = kept * self.squares + np.sum(np.ptp(losses, axis=1) ** 2)

        lengths = np.minimum(np.ceil(_WINDOWS / alpha), _LONGEST_WINDOW).astype(int)
        recent = np.r_[self.scores, scores][-lengths[-1] :]
        estimates, scales = np.full(len(regrets), self.issued[1]), np.full(len(regrets), self.scale)
        for n, length in enumerate(lengths if len(recent) >= examples_for(coverage) else (), 1):
            ordered = np.sort(recent[-length:])
            estimates[n], scales[n] = _quantile(ordered, coverage), _tail_scale(ordered, alpha)
        weights = np.exp(-_SELECTIVITY * (regrets - regrets.min()) / (math.sqrt(squares) or 1))
        weights /= weights.sum()
        # A rise by one scale of an exponential tail lowers the rate of misses by about α. If a
        # large excess builds up all the same, the recent scale is too small.
        rise = excess / max(_REPAYMENT, 10 * alpha * delay)
        scale = max(weights @ scales, self.scale * max(_LEAST_SCALE, min(rise / 2, 1) ** 3))
        now = np.r_[np.clip(weights @ estimates + scale * rise, *limits), estimates]
        return Tracker(now, recent, regrets, squares, excess, count, self.scale)


def _quantile(ordered: Array, level: float) -> float:
    """A new score is under it with a probability of about `level`."""
    place = min(max(level * (len(ordered) + 1) - 1, 0), len(ordered) - 1)
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    return float(low + place % 1 * (high - low))


def _tail_scale(ordered: Array, alpha: float) -> float:
    return (_quantile(ordered, 1 - alpha / 2) - _quantile(ordered, 1 - 2 * alpha)) / math.log(4)
