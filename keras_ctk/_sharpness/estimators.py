"""Four unbiased estimators of Σ wᵢ‖Jᵢ‖² over a batch, with one term for each variable.

Standard errors are computed from independent units. A unit is one example if each example has its
own random probe, and a whole batch if the examples share a probe.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.examples import row_weights
from keras_ctk._data.run import Feed, each, run
from keras_ctk._data.step import Step
from keras_ctk._jacobian.batch_sizer import BatchSizer
from keras_ctk._jacobian.linearisation import Linearisation, unit_cotangents
from keras_ctk._jacobian.routes import Point
from keras_ctk._jacobian.steps import product_step

EstimatorName = Literal["auto", "per_example", "forward", "reverse", "exact"]
NAMES = ("auto", "per_example", "forward", "reverse", "exact")

# A shared probe is about as noisy whatever the batch size, so a large batch is wasted.
_SHARED_BATCH = 16
# No more than the smallest round, so that a later round compiles no new shape.
_BATCH = 256
# Enough to keep several replicas busy. One replica uses the same number, so the probes match.
_BATCHES_AT_ONCE = 16


class Estimator:
    """One of the four estimators, compiled for a linearised model.

    Attributes:
        name: The estimator's name, after "auto" has been resolved.
        unit: The number of examples in one independent unit.
    """

    def __init__(
        self,
        linear: Linearisation,
        name: str,
        batch_size: int | None,
        memory_budget: float,
        input_size: int = 0,
    ) -> None:
        if name == "auto":
            # A recurrent layer has no forward mode, and its substitute is far slower than the loop.
            looped = (
                linear.products.route("norms").name == "loop" and not linear.structure.flow.loops
            )
            name = "forward" if looped and linear.products.has("jvp") else "per_example"
        self.name = name
        self._linear = linear
        function, uses = _STEPS[name]
        self._step = product_step(linear, partial(function, linear), *uses, key=name)
        if name in ("forward", "reverse"):
            self._size = BatchSizer(
                linear, memory_budget, batch_size or _SHARED_BATCH, input_size
            ).for_products(1)
            self.unit = self._size
        else:
            self._size = BatchSizer(
                linear, memory_budget, batch_size or _BATCH, input_size
            ).for_gradients("norms")
            self.unit = 1

    def measure(
        self, point: Point, batches: Iterable[Batch], repeats: int, rng: np.random.Generator
    ) -> Iterator[tuple[Array, Array]]:
        """Measures every example `repeats` times, with new probes each time.

        For each batch, it yields the units' weighted sums with shape (repeats, units, variables),
        and the units' total weights with shape (units,).
        """
        weighted = (Batch(batch.x, weight=row_weights(batch)) for batch in batches)
        for batch in rebatch(weighted, _BATCHES_AT_ONCE * self._size):
            units = np.stack([self._once(point, batch, rng) for _ in range(repeats)])
            starts = np.arange(0, batch.size, self.unit)
            yield units.astype(np.float64), np.add.reduceat(batch.weight, starts)

    def _once(self, point: Point, batch: Batch, rng: np.random.Generator) -> Array:
        """Measures a batch once, and returns the sums with shape (units, variables)."""
        if self.unit > 1:
            shared = run(self._step, [batch], self._size, point, rng=rng)
            return np.stack([terms.numpy() for _, terms in shared])
        exact = self.name == "exact"
        pieces = self._linear.signature.each_output([batch]) if exact else [batch]
        results = each(self._step, pieces, self._size, point, rng=rng)
        norms = (piece.weight[:, None] * terms for piece, terms in results)
        if not exact:
            return np.concatenate(list(norms))
        rows, count = (
            itertools.chain.from_iterable(norms),
            self._linear.signature.output_size(batch.x),
        )
        return np.stack([sum(itertools.islice(rows, count)) for _ in range(batch.size)])


class SharedProbe:
    """Gives the interface of `Estimator` to a step that uses one probe for a labelled batch."""

    name = "shared probe"

    def __init__(self, step: Step, size: int, label: Callable[[Batch], Batch]) -> None:
        self._step, self.unit, self._label = step, size, label

    def measure(
        self, point: Point, batches: Iterable[Batch], repeats: int, rng: np.random.Generator
    ) -> Iterator[tuple[Array, Array]]:
        for batch in rebatch(batches, _BATCHES_AT_ONCE * self.unit):
            labelled = self._label(batch)
            runs = (run(self._step, [labelled], self.unit, point, rng=rng) for _ in range(repeats))
            units = np.array([[result.numpy() for _, result in one] for one in runs], np.float64)
            yield units, np.add.reduceat(row_weights(batch), np.arange(0, batch.size, self.unit))


def _masked_signs(linear: Linearisation, feed: Feed, point: Point) -> list[Tensor]:
    """Draws random signs shaped like the outputs, with zeros at masked positions."""
    forward = linear.forward(point, feed.x)
    heads = list(zip(forward.outputs, forward.masks, strict=True))
    # Where the outputs' shape is known, the graph does not compute them here.
    shapes = [[tf.shape(mask)[0], *keras.ops.shape(output)[1:]] for output, mask in heads]
    signs = seeds.signs_like(shapes, feed.seed, linear.dtype)
    return [
        tf.ensure_shape(sign, output.shape) * mask
        for sign, (output, mask) in zip(signs, heads, strict=True)
    ]


def _weights(linear: Linearisation, feed: Feed) -> Tensor:
    return (tf.cast(feed.weight, linear.dtype) * tf.cast(feed.real, linear.dtype))[:, None, None]


def _by_variable(linear: Linearisation, vector: Tensor) -> Tensor:
    parts = linear.network.split(vector)
    return tf.stack([tf.cast(tf.reduce_sum(part), tf.float64) for part in parts])


def _per_example(linear: Linearisation, feed: Feed, point: Point) -> Tensor:
    """Computes ‖Jᵢᵀuᵢ‖², with a Rademacher probe uᵢ for each example."""
    return linear.norms(point, feed.x, _masked_signs(linear, feed, point))


def _exact(linear: Linearisation, feed: Feed, point: Point) -> Tensor:
    """Computes the squared norm of one row of each Jᵢ. `feed.extra` holds the rows' indices."""
    forward = linear.forward(point, feed.x)
    units = unit_cotangents(feed.extra, forward.outputs)
    return linear.norms(point, feed.x, list(map(tf.multiply, units, forward.masks)))


def _reverse(linear: Linearisation, feed: Feed, point: Point) -> Tensor:
    """Computes ‖Jᵀu‖², as in the paper's Algorithm 2.

    It follows the paper's text, where the probes have unit variance and the terms are summed.
    """
    root = tf.sqrt(_weights(linear, feed))
    probes = [(root * sign)[None] for sign in _masked_signs(linear, feed, point)]
    return _by_variable(linear, tf.square(linear.vjp(point, feed.x, probes)[0]))


def _forward(linear: Linearisation, feed: Feed, point: Point) -> Tensor:
    """Computes ‖Jv‖² as vᵀ(JᵀJv), because that inner product can be split by variable."""
    [probe] = seeds.signs_like([[1, linear.size]], feed.seed, linear.dtype)
    masks, weights = linear.forward(point, feed.x).masks, _weights(linear, feed)
    images = zip(linear.jvp(point, feed.x, probe), masks, strict=True)
    back = linear.vjp(point, feed.x, [image * mask * weights for image, mask in images])
    return _by_variable(linear, (probe * back)[0])


_STEPS = {
    "per_example": (_per_example, ["norms"]),
    "exact": (_exact, ["norms"]),
    "reverse": (_reverse, ["vjp"]),
    "forward": (_forward, ["jvp", "vjp"]),
}
