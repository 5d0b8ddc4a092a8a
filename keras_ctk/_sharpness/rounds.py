"""Repeating a random measurement in rounds until its standard error is small enough.

At first, each round draws examples at random, so its variance covers both the choice of examples
and the probes. Once that would cost more than reading all the data, each round sweeps over every
example several times instead. The only variance left is then that of the probes.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_ctk._base import seeds
from keras_ctk._data.batch import Batch
from keras_ctk._data.examples import Examples
from keras_ctk._jacobian.routes import Point
from keras_ctk._linalg.estimate import SumEstimate, mean_of, pooled, sum_of
from keras_ctk._sharpness.estimators import Estimator, SharedProbe

# The values are skewed, so a standard error from fewer units than this is often too small.
_MIN_EXAMPLES = 256
_MIN_SHARED_PROBES = 64


class _Round(NamedTuple):
    """One round: either a number of examples to draw, or a number of sweeps over all of them."""

    draws: int = 0
    sweeps: int = 0


class Rounds:
    """A list of rounds, which grows until `rtol` is met and is replayed on each later call.

    Args:
        estimator: What measures a batch.
        examples: The data, or a random sample of the data if `sample` is given.
        rtol: The relative standard error at which to stop.
        seed: Seeds the probes and the choice of examples.
        sample: The sample's batches in random order. Each example is then used at most once, so
            that the standard error also covers the choice of the sample.
        max_visits: Stop after measuring this many examples, even if `rtol` is not met.
    """

    def __init__(
        self,
        estimator: Estimator | SharedProbe,
        examples: Examples,
        *,
        rtol: float,
        seed: int,
        sample: list[Batch] | None = None,
        max_visits: float = math.inf,
    ) -> None:
        self._estimator, self._examples, self._sample = estimator, examples, sample
        self._rtol, self._seed, self._max_visits = rtol, seed, max_visits
        self._min_visits = _MIN_EXAMPLES
        if estimator.unit > 1:
            self._min_visits = _MIN_SHARED_PROBES * estimator.unit
        if estimator.name == "exact" and sample is None:
            self._plan = [_Round(sweeps=1)]
        else:
            self._plan = []
            self._extend(self._min_visits)

    def __call__(self, point: Point) -> SumEstimate:
        """Estimates the mean of the measurement over the examples, for each of its terms."""
        done: list[SumEstimate] = []
        while True:
            done += [self._run(n, point) for n in range(len(done), len(self._plan))]
            estimate = pooled(done)
            allowed = (self._rtol * estimate.value) ** 2
            if not estimate.variance > allowed or estimate.effort >= self._max_visits:
                return estimate
            swept = self._plan[0].sweeps
            wanted = estimate.effort * min(1.1 * estimate.variance / (allowed or 1e-300) - 1, 16)
            wanted = min(wanted, self._max_visits - estimate.effort)
            if not self._extend(math.ceil(max(wanted, self._min_visits))):
                return estimate
            if self._plan[0].sweeps and not swept:
                done = []

    def _extend(self, effort: int) -> bool:
        """Plans a round that measures about `effort` more examples.

        Returns False if the sample has too few unused examples left for another round.
        """
        count, unit = self._examples.count, self._estimator.unit
        effort = unit * math.ceil(effort / unit)
        drawn = sum(step.draws for step in self._plan)
        if self._sample is not None:
            effort = min(effort, count - drawn)
            if effort < 2 * unit and self._plan:
                return False
            self._plan.append(_Round(draws=effort))
        elif self._plan and self._plan[0].sweeps:
            self._plan.append(_Round(sweeps=max(2, math.ceil(effort / count))))
        elif drawn + effort >= 2 * count:
            units = math.ceil(count / unit)
            self._plan = [_Round(sweeps=1 + math.ceil(self._min_visits / unit / units))]
        else:
            self._plan.append(_Round(draws=effort))
        return True

    def _run(self, index: int, point: Point) -> SumEstimate:
        sweeps = self._plan[index].sweeps
        rng = seeds.generator(self._seed, "sharpness", index, sweeps)
        if sweeps:
            measured = self._estimator.measure(point, self._examples, sweeps, rng)
            total = self._examples.total_weight
            return sum_of((units / total for units, _ in measured), sweeps * self._examples.count)
        measured = self._estimator.measure(point, self._draw(index, rng), 1, rng)
        sums, weights = zip(*((units[0], weight) for units, weight in measured), strict=True)
        return mean_of(np.concatenate(sums), np.concatenate(weights), self._plan[index].draws)

    def _draw(self, index: int, rng: np.random.Generator) -> Iterable[Batch]:
        draws = self._plan[index].draws
        if self._sample is None:
            yield from self._examples.draw(draws, rng)
            return
        start = sum(step.draws for step in self._plan[:index])
        for batch in self._sample:
            piece = batch.take(slice(max(start, 0), max(start + draws, 0)))
            start -= batch.size
            if piece.size:
                yield piece
