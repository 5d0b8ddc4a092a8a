"""Measuring in rounds until the standard error is small enough.

A round either draws examples at random, so that its spread covers examples and probes together,
or, once that would cost more, visits every example with several probes, whose spread is all the
error that is left.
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

# The values are skewed, so a standard error from fewer than this is too often too small.
_FEWEST_EXAMPLES = 256
_FEWEST_SHARED_PROBES = 64


class _Round(NamedTuple):
    draws: int = 0
    sweeps: int = 0


class Rounds:
    """A plan of rounds, which grows as `rtol` requires and is replayed on each call.

    Args:
        estimator: The measurement.
        examples: The data; or, with `sample`, a random sample of it.
        sample: The sample's batches in random order. Each example is then used at most once, so
            that the standard error covers the choice of the sample too.
        most: Stop after this many visits to examples, whatever the error.
    """

    def __init__(
        self,
        estimator: Estimator | SharedProbe,
        examples: Examples,
        *,
        rtol: float,
        seed: int,
        sample: list[Batch] | None = None,
        most: float = math.inf,
    ) -> None:
        self._estimator, self._examples, self._sample = estimator, examples, sample
        self._rtol, self._seed, self._most = rtol, seed, most
        self._fewest = _FEWEST_EXAMPLES
        if estimator.unit > 1:
            self._fewest = _FEWEST_SHARED_PROBES * estimator.unit
        if estimator.name == "exact" and sample is None:
            self._plan = [_Round(sweeps=1)]
        else:
            self._plan = []
            self._extend(self._fewest)

    def __call__(self, point: Point) -> SumEstimate:
        """The mean over the examples of the measurement, term by term."""
        done: list[SumEstimate] = []
        while True:
            done += [self._run(n, point) for n in range(len(done), len(self._plan))]
            estimate = pooled(done)
            allowed = (self._rtol * estimate.value) ** 2
            if not estimate.variance > allowed or estimate.effort >= self._most:
                return estimate
            swept = self._plan[0].sweeps
            wanted = estimate.effort * min(1.1 * estimate.variance / (allowed or 1e-300) - 1, 16)
            wanted = min(wanted, self._most - estimate.effort)
            if not self._extend(math.ceil(max(wanted, self._fewest))):
                return estimate
            if self._plan[0].sweeps and not swept:
                done = []

    def _extend(self, effort: int) -> bool:
        """Plan about `effort` more visits to examples, if there are any left to make."""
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
            self._plan = [_Round(sweeps=1 + math.ceil(self._fewest / unit / units))]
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
