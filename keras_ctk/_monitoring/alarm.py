"""Evidence that a stream of scores is not exchangeable, which may be looked at after every score.

Each score is ranked among all the earlier ones, with ties broken at random. For an exchangeable
stream those p-values are independent and uniform (Vovk, Gammerman and Shafer, 2005). Scores are
first put into fixed bins, which keeps that exact and bounds the memory. The evidence is the wealth
of fair bets on the p-values, mixed over several kinds of change and over the time at which it
starts. By Ville's inequality it ever reaches 1/δ with a probability of at most δ.

Neighbours in a time series are alike, and would count as evidence many times over. So the logarithm
of each bet is divided by the number of windows that overlap, or by a multiple of the earlier
scores' autocorrelation time if that is larger. By Jensen's inequality such a bet stays fair.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.signal
import scipy.special
import scipy.stats

from keras_ctk._base.types import Array

_POSITIVE = np.geomspace(1e-12, 1e12, 1024)
_EDGES = np.r_[-_POSITIVE[::-1], _POSITIVE]
_SHIFTS = np.array([-1.3, -0.6, -0.25, -0.08, 0.08, 0.25, 0.6, 1.3])
"""Of the p-value's normal score."""
_POWERS = np.array([0.35, 0.7])
"""Of the bets κp^(κ − 1), which gain from a few very large scores."""
_FIRST_BET, _STEP, _REMEMBERED, _SAFETY = 32, 128, 2048, 3.0
_IS_EARLIER = np.tri(_STEP, k=-1, dtype=bool)


class Alarm(NamedTuple):
    """The immutable state for one stream.

    Attributes:
        counts: How many scores each bin has had.
        latest: The latest scores' bins.
        wealth: The logarithm of each bet's wealth, summed over the starting times so far.
        damping: What the logarithm of each bet is divided by.
        seen: The number of scores in the stream.
        peak: The logarithm of the largest evidence so far.
    """

    counts: Array
    latest: Array
    wealth: Array
    damping: float
    seen: int
    peak: float

    @classmethod
    def start(cls, earlier: Array) -> "Alarm":
        """`earlier` are any scores that the stream is to be exchangeable with."""
        counts = np.bincount(np.searchsorted(_EDGES, earlier), minlength=len(_EDGES) + 1)
        wealth = np.full(len(_SHIFTS) + len(_POWERS), -np.inf)
        return cls(counts, np.zeros(0, int), wealth, math.inf, 0, 0.0)

    def after(self, scores: Array, rng: np.random.Generator, overlap: float) -> "Alarm":
        """`overlap` is the number of successive scores that are known to share their data."""
        state, bins = self, np.searchsorted(_EDGES, scores)
        while len(bins):
            # The autocorrelation is measured again at each power of two, and then regularly.
            period = min(max(1 << state.seen.bit_length(), _FIRST_BET), _REMEMBERED)
            size = min(period - state.seen % period, _STEP)
            state, bins = state._bet_on(bins[:size], rng, overlap), bins[size:]
            if state.seen % period == 0:
                state = state._replace(damping=_damping(state.latest))
        return state

    def _bet_on(self, bins: Array, rng: np.random.Generator, overlap: float) -> "Alarm":
        steps, earlier = np.arange(len(bins)), _IS_EARLIER[: len(bins), : len(bins)]
        at_most = np.cumsum(self.counts)
        larger = at_most[-1] - at_most[bins] + np.sum(earlier & (bins > bins[:, None]), 1)
        tied = self.counts[bins] + np.sum(earlier & (bins == bins[:, None]), 1) + 1
        p = (larger + rng.uniform(1e-9, 1, len(bins)) * tied) / (at_most[-1] + steps + 1)
        shifted = -scipy.special.ndtri(p)[:, None] * _SHIFTS - _SHIFTS**2 / 2
        gains = np.hstack([shifted, np.log(_POWERS) + np.log(p)[:, None] * (_POWERS - 1)])
        gains /= max(self.damping, overlap)
        # The wealth that is not yet staked. It falls slowly, so that a late change is found soon.
        spare = 1 / (1 + np.log1p((self.seen + np.arange(len(bins) + 1)) / 200))
        total = np.cumsum(gains, 0)
        staked = np.log(-np.diff(spare))[:, None] - (total - gains)
        wealth = total + np.logaddexp.accumulate(np.vstack([self.wealth, staked]))[1:]
        most = max(wealth.max(), 0)
        evidence = np.exp(wealth - most).mean(1) + spare[1:] * math.exp(-most)
        return Alarm(
            self.counts + np.bincount(bins, minlength=len(self.counts)),
            np.r_[self.latest, bins][-_REMEMBERED:],
            wealth[-1],
            self.damping,
            self.seen + len(bins),
            max(self.peak, most + math.log(evidence.max())),
        )


def _damping(bins: Array) -> float:
    """Returns 1 unless neighbours are correlated. A short stream needs less proof of that."""
    ranks = scipy.stats.rankdata(bins) - (len(bins) + 1) / 2
    if not ranks.any():
        return 1.0
    correlations = scipy.signal.correlate(ranks, ranks)[len(bins) :] / (ranks @ ranks)
    if correlations[0] < (2.5 if len(bins) > _STEP else 1.5) / math.sqrt(len(bins)):
        return 1.0
    return _SAFETY * float(1 + 2 * correlations[: np.argmax(correlations <= 0)].sum())
