"""Choosing a batch of examples to label: uncertainty herding (Bae et al., 2025).

Each pick is the candidate that most raises Σ u·max k, a sum over the candidates, where u is an
example's uncertainty and k its similarity to a pick in the last hidden features. So a pick stands
for many uncertain examples, and a near-duplicate of an earlier one gains next to nothing.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from keras_ctk._base import seeds
from keras_ctk._base.types import Array
from keras_ctk._data.batch import Batch, join, rebatch
from keras_ctk._likelihoods.predictive import Prediction, Predictive
from keras_ctk._network.last_hidden import mean_over_positions

MOST_PICKS = 20_000
_WIDTH, _DUPLICATE = 0.3, 0.02
"""Squared distances, as shares of the mean one."""
_BLOCK = 256


def described(families: Sequence[Predictive], predictions: list[Prediction]) -> Batch:
    """Returns each example's features and uncertainty, from predictions that have features."""
    features, values = predictions[0].features.last, []
    for family, found in zip(families, predictions, strict=True):
        shape = len(features), found.mask[0].size, -1
        mean, aleatoric, epistemic = (np.reshape(each, shape) for each in found[:3])
        value = family.label_value(Prediction(mean, aleatoric, epistemic))
        values.append(np.mean(mean_over_positions(value, found.mask), -1))
    return Batch((features, np.mean(values, 0)))


def choose(pool: Iterable[Batch], count: int, seed: int) -> Array:
    """The places in the pool of `count` examples, best first. `pool` is as `described` gives it."""
    capacity = int(np.clip(10 * count, 1000, max(4096, 2 * count)))
    features, values, places = _candidates(pool, capacity, seed)
    if len(places) < count:
        raise ValueError(f"`n` is {count:,}, and `x` has only {len(places):,} examples. Lower `n`.")
    points = (features - features.mean(0)).astype(np.float32)
    points /= np.sqrt(2 * _WIDTH * points.var(0).sum()) + 1e-30
    squares, covered = np.sum(points**2, 1), np.zeros(len(points), np.float32)

    def similarity(rows: slice | int) -> Array:
        return np.asarray(np.exp(2 * points[rows] @ points.T - squares - squares[rows, None]))

    # A gain only falls as picks are made, so an old one is an upper bound.
    first = np.concatenate([similarity(rows) @ values for rows in _blocks(len(points))])
    heap, picks = sorted(zip(-first, range(len(points)), strict=True)), list[int]()
    while len(picks) < count:
        _, best = heapq.heappop(heap)
        near = similarity(best)
        gain = np.maximum(near - covered, 0) @ values
        if heap and gain < -heap[0][0]:
            heapq.heappush(heap, (-gain, best))
        else:
            picks.append(best)
            covered = np.maximum(covered, near)
    return np.asarray(places[picks])


def _candidates(pool: Iterable[Batch], capacity: int, seed: int) -> tuple[Array, Array, Array]:
    """The most uncertain examples, with each feature over its greatest size to undo any rescaling.

    Near-duplicates of a more uncertain one come last and in random order, or the copies of a
    single example could fill all the places.
    """
    rng, kept, seen = seeds.generator(seed, "select"), list[Batch](), 0
    largest = sums = squares = np.zeros(1)
    for batch in rebatch(pool, capacity):
        new = batch.x[0].astype(float)
        largest = np.maximum(largest, np.abs(new).max(0) + 1e-30)
        sums, squares = sums + new.sum(0), squares + np.sum(new**2, 0)
        places, seen = np.arange(seen, seen + batch.size), seen + batch.size
        both = join([*kept, Batch((*batch.x, places, rng.random(batch.size)))])
        both = both.take(np.argsort(-both.x[1], kind="stable"))
        features, values, _, chance = both.x
        typical = 2 * np.sum((squares / seen - (sums / seen) ** 2) / largest**2)
        repeated = _follows_a_neighbour((features - sums / seen) / largest, _DUPLICATE * typical)
        order = np.lexsort([-values * np.where(repeated, chance, 1), repeated])
        kept = [both.take(order[:capacity])]
    features, values, places, _ = kept[0].x
    return features / largest, values.astype(np.float32) + 1e-20, places


def _follows_a_neighbour(points: Array, squared_distance: float) -> Array:
    points = points.astype(np.float32)
    squares, found = np.sum(points**2, 1), []
    for rows in _blocks(len(points)):
        earlier = slice(rows.stop)
        apart = squares[rows, None] + squares[earlier] - 2 * points[rows] @ points[earlier].T
        found.append(np.tril(apart <= squared_distance, rows.start - 1).any(1))
    return np.concatenate(found)


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))
