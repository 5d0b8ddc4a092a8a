"""Finding the examples that add next to nothing to G, such as those a classifier is sure of.

An example is judged by tr wH, the curvature of the loss in its outputs, which a forward pass gives.
A histogram says how much of tr G lies under each level of that curvature.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.ggn import Curvature, Term
from keras_ctk._data.batch import Batch
from keras_ctk._data.run import Feed, each
from keras_ctk._jacobian.routes import Point

_LEVELS = 2.0 ** np.arange(-64, 64, 0.5)
_LEAST_SAVING = 0.2
"""A smaller share of the examples is not worth the forward pass that finds them."""


@dataclass(frozen=True)
class Histogram:
    """The examples whose output curvature is under each level, and not under the one before.

    Attributes:
        sums: The number of those examples, and their part of tr G.
    """

    sums: Array = field(default_factory=lambda: np.zeros((2, len(_LEVELS) + 1)))

    def add(self, output_curvatures: Array, traces: Array) -> None:
        bins = np.searchsorted(_LEVELS, output_curvatures, side="right")
        np.add.at(self.sums.T, bins, np.stack([np.ones(len(bins)), traces], 1))

    def level(self, trace: float) -> float:
        """Returns the highest level with at most this much of tr G under it, or 0 if few are."""
        counts, traces = self.sums.cumsum(1)
        # Some curvature always stays, however much may be left out.
        allowed = np.flatnonzero(traces[:-1] <= min(trace, traces[-1] / 2))
        is_worthwhile = len(allowed) and counts[allowed[-1]] >= _LEAST_SAVING * counts[-1]
        return float(_LEVELS[allowed[-1]]) if is_worthwhile else 0.0


def output_curvature(terms: list[Term]) -> Tensor:
    """Inside a step: tr wH for each example."""
    return sum(tf.reduce_sum(t.precision * t.likelihood.diagonal(t.f), [1, 2]) for t in terms)


def examples_from(
    level: float, curvature: Curvature, noise: Array, own: Iterable[Batch]
) -> Iterator[Batch]:
    """Yields those of this worker's examples whose output curvature is at least `level`."""

    def step(feed: Feed, point: Point, noise: Tensor) -> Tensor:
        return output_curvature(curvature.terms(feed, point, noise))

    compiled = curvature.examples.local(curvature.plain_step(step, "output curvature"))
    for batch, found in each(compiled, own, curvature.batch_size, curvature.linear.point, noise):
        if np.any(kept := found >= 0.999 * level):  # The histogram's step may round otherwise.
            yield batch.take(kept)
