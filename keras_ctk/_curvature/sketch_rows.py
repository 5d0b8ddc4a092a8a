"""Choosing a few rows r = Jᵢᵀuᵢ such that Σ rrᵀ is G on average.

In a trained classifier few examples carry the curvature, so they are sampled in proportion to
their share of tr G, and the largest get several rows. Small data is taken whole, and then exactly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.ggn import Curvature, Term, check_finite, sign_probes
from keras_ctk._curvature.negligible import Histogram, output_curvature
from keras_ctk._data.batch import Batch, Reservoir, rebatch, repeat_rows
from keras_ctk._data.run import Feed, each, run, total
from keras_ctk._jacobian.linearisation import unit_cotangents
from keras_ctk._jacobian.routes import Point
from keras_ctk._jacobian.steps import product_step
from keras_ctk._linalg.cg import Operator
from keras_ctk._linalg.sampling import allocate, round_shares


class Rows(NamedTuple):
    batches: list[Batch]
    """Inputs, with their cotangents in `extra`."""
    trace: float
    """An estimate of tr G."""
    complete: bool
    """Whether Σ rrᵀ is G exactly."""
    histogram: Histogram
    """Of all the examples that the rows were sampled from."""


def choose_rows(curvature: Curvature, noise: Array, count: int) -> Rows:
    rng = seeds.generator(curvature.settings.seed, "sketch")
    curvature.monitor.begin_phase("Sampling the curvature")
    kept, threshold, histogram = _sample_examples(curvature, noise, count, rng)
    if not kept:
        raise ValueError(
            "The data gives the weights no curvature at all: the Jacobian is zero on every "
            "example, or every probability is exactly 0 or 1. Check the inputs' scale and `subset`."
        )
    scores = np.concatenate([batch.extra for batch in kept])
    outputs = np.concatenate([[curvature.linear.signature.output_size(b.x)] * b.size for b in kept])
    # Priority sampling: an example was kept with probability min(1, score/threshold).
    stands_for = np.maximum(1, threshold / scores)
    shares = allocate(scores * stands_for, outputs, count)
    whole = shares == outputs
    gains = np.sqrt(stands_for / np.where(whole, 1, shares))
    copies = round_shares(shares, rng)
    pieces, start = [], 0
    for batch in kept:
        part = slice(start, start := start + batch.size)
        marked = batch._replace(extra=(gains[part], whole[part]))
        for piece, numbers in repeat_rows(marked, copies[part], curvature.batch_size):
            pieces.append(piece._replace(extra=(*piece.extra, numbers)))

    def step(feed: Feed, point: Point, noise: Tensor) -> list[Tensor]:
        gain, is_whole, number = feed.extra
        terms = curvature.terms(feed, point, noise)
        units = unit_cotangents(number, [term.f for term in terms])
        pairs = zip(units, sign_probes(terms, feed), strict=True)
        probes = [tf.where(is_whole[:, None, None], unit, signs) for unit, signs in pairs]
        gain = tf.cast(gain, curvature.linear.dtype)[:, None, None]
        return [gain * cotangent for cotangent in map(Term.root, terms, probes)]

    found = each(
        curvature.plain_step(step, "cotangents"),
        pieces,
        curvature.batch_size,
        curvature.linear.point,
        noise,
        rng=rng,
    )
    batches = [Batch(batch.x, extra=cotangents) for batch, cotangents in found]
    complete = threshold == 0 and bool(whole.all())
    return Rows(batches, float(scores @ stands_for), complete, histogram)


def merge_rows(curvature: Curvature, rows: Rows, earlier: Sequence[Batch], count: int) -> Rows:
    """Both sets together, thinned to `count` in proportion to their squared norms."""
    linear, batches = curvature.linear, [*earlier, *rows.batches]
    step = product_step(
        linear,
        lambda f, p: tf.reduce_sum(linear.norms(p, f.x, f.extra), 1),
        "norms",
        key="row norms",
    )
    measured = list(each(step, batches, curvature.sizer.for_gradients("rows"), linear.point))
    norms = np.concatenate([found for _, found in measured], dtype=np.float64) + 1e-30
    chances = allocate(norms, np.ones(len(norms)), count)
    rng = seeds.generator(curvature.settings.seed, "thinning", float(norms.sum()).hex())
    kept, merged, start = round_shares(chances, rng) > 0, [], 0
    for batch, _ in measured:
        part = slice(start, start := start + batch.size)
        gains = chances[part, None, None] ** -0.5
        cotangents = [(gains * u).astype(u.dtype) for u in batch.extra]
        merged.append(Batch(batch.x, extra=cotangents).take(kept[part]))
    return Rows([batch for batch in merged if batch.size], float(norms.sum()), True, Histogram())


def scaled_rows(batches: Sequence[Batch], gain: float) -> tuple[Batch, ...]:
    gain = float(gain)  # A NumPy float64 would change the rows' dtype.
    return tuple(batch._replace(extra=[gain * u for u in batch.extra]) for batch in batches)


def row_products(curvature: Curvature, batches: Sequence[Batch]) -> tuple[Operator, Operator]:
    """The products with R and with Rᵀ, through the network and without forming the rows."""
    linear, size = curvature.linear, curvature.batch_size
    starts = np.cumsum([0, *(batch.size for batch in batches)])
    numbered = [
        batch._replace(y=np.arange(start, start + batch.size))
        for batch, start in zip(batches, starts, strict=False)
    ]

    def forward(feed: Feed, point: Point, vectors: Tensor) -> Tensor:
        pairs = zip(linear.jvp(point, feed.x, vectors), feed.extra, strict=True)
        return sum(tf.reduce_sum(image * u, [2, 3]) for image, u in pairs)

    def backward(feed: Feed, point: Point, weights: Tensor) -> Tensor:
        here = tf.gather(weights, feed.y, axis=1) * tf.cast(feed.real, weights.dtype)
        here = tf.cast(here, linear.dtype)[..., None, None]
        return linear.vjp(point, feed.x, [here * u for u in feed.extra])

    forward_step = product_step(linear, forward, "jvp", key="rows times")
    backward_step = product_step(linear, backward, "vjp", key="times rows")

    def apply(vectors: Tensor) -> Tensor:
        results = run(forward_step, numbered, size, linear.point, vectors)
        return tf.concat([result[:, : batch.size] for batch, result in results], 1)

    return apply, lambda weights: total(backward_step, numbered, size, linear.point, weights)


def _sample_examples(
    curvature: Curvature, noise: Array, count: int, rng: np.random.Generator
) -> tuple[list[Batch], float, Histogram]:
    """Up to `count` examples with scores in `extra`, the sampling threshold, and a histogram."""
    linear = curvature.linear

    def step(feed: Feed, point: Point, noise: Tensor) -> Tensor:
        terms = curvature.terms(feed, point, noise)
        cotangents = list(map(Term.root, terms, sign_probes(terms, feed)))
        length = sum(tf.reduce_sum(tf.square(u), [1, 2]) for u in cotangents)
        trace = output_curvature(terms)
        norms = tf.reduce_sum(linear.norms(point, feed.x, cotangents), 1)
        # ‖JᵀBz‖² alone is near zero whenever z happens to miss H's few large directions.
        return tf.stack([trace, trace * tf.math.divide_no_nan(norms, length)], 1)

    workers, size = curvature.examples.workers, curvature.sizer.for_gradients("norms")
    compiled = curvature.examples.local(curvature.step(step, "norms", key="scores"))
    rng = workers.own_generator(rng)
    # Replicas draw the batches' seeds ahead of the loop, so those have a generator of their own.
    [probes], histogram = rng.spawn(1), Histogram()

    def own_sample() -> Reservoir:
        reservoir, mean_gain, batches = Reservoir(count), 0.0, curvature.own_batches()
        for batch, found in each(compiled, batches, size, linear.point, noise, rng=probes):
            check_finite(found)
            trace, scores = found.astype(np.float64).T
            mean_gain = scores.sum() / trace.sum() if scores.any() else mean_gain
            # Signs can cancel exactly, and an example that has curvature must have a chance.
            scores = np.where(scores > 0, scores, trace * mean_gain)
            histogram.add(trace, scores)
            reservoir.offer(batch._replace(extra=scores), scores / (1 - rng.random(batch.size)))
        return reservoir

    reservoir = workers.on_each(own_sample).merged(workers)
    kept = sorted(reservoir.batches(), key=lambda batch: batch.layout)
    of_all = Histogram(np.sum(workers.gathered(lambda: histogram.sums), 0))
    return list(rebatch(kept, count)), reservoir.threshold, of_all
