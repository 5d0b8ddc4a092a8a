"""Kronecker factors of each variable's block of G, from gradients alone.

A variable is read as a matrix: all axes but the last, by the last. g is a batch's gradient of
Σ f·Bz, with a random sign z for each output, so that E[ggᵀ] is that batch's share of G. The factors
are L = Σ g·gᵀ and R = Σ gᵀ·g, with g as that matrix.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.ggn import Curvature, Term, check_finite, sign_probes
from keras_ctk._data.fingerprint import digest
from keras_ctk._data.run import Feed
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._jacobian.routes import Point, gradients_of
from keras_ctk._linalg.kronecker import Factors
from keras_ctk._network.network import Forward

_LONGEST_SIDE = 1200
"""A longer side keeps only its diagonal."""
_FEWEST_GRADIENTS, _CHEAP_GRADIENTS, _MOST_GRADIENTS = 128, 256, 1024
_SMALLEST_BATCH, _SMALLEST_COSTLY_BATCH = 8, 2
COSTLY = 2**26
"""Multiplications for one example, past which fewer passes are worth slightly noisier factors."""
_CHEAP = 2**21
"""Multiplications that take less time than starting a step."""


class Block(NamedTuple):
    """A variable as a matrix."""

    rows: int
    columns: int

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of L and of R."""
        return [(side, side) if 1 < side <= _LONGEST_SIDE else (side,) for side in self]

    @property
    def multiplications(self) -> int:
        """To add one gradient to the factors."""
        return self.rows * self.columns * sum(math.prod(shape[1:]) for shape in self.shapes)


def blocks_of(linear: Linearisation) -> list[Block]:
    shapes = [(1, *variable.shape) for variable in linear.network.variables]
    return [Block(math.prod(shape[:-1]), shape[-1]) for shape in shapes]


def schedule(curvature: Curvature) -> tuple[int, int]:
    """The batch size and the number of passes that give enough gradients.

    A gradient adds about as many directions to L as it has columns, so a thin kernel needs more.
    """
    blocks, linear, count = blocks_of(curvature.linear), curvature.linear, curvature.examples.count
    thin = [2 * max(b) / min(*b, 16) for b in blocks if b.rows > 1 and max(b) <= _LONGEST_SIDE]
    work = (
        sum(b.multiplications for b in blocks) + 3 * _SMALLEST_BATCH * linear.flow.multiplications
    )
    wanted = _CHEAP_GRADIENTS if work < 8 * _CHEAP and not linear.flow.loops else _FEWEST_GRADIENTS
    wanted = min(max([wanted, *map(int, thin)]), _MOST_GRADIENTS)
    smallest = _SMALLEST_COSTLY_BATCH if linear.flow.multiplications > COSTLY else _SMALLEST_BATCH
    size = min(max(math.ceil(count / wanted), smallest), curvature.sizer.for_products())
    return size, max(1, round(wanted / math.ceil(count / size)))


def kronecker_factors(curvature: Curvature, noise: Array) -> list[Factors]:
    """For each variable, in the linearisation's coordinates."""
    linear, blocks = curvature.linear, blocks_of(curvature.linear)
    # A well-fitted regression has more orders of magnitude in G than float32 resolves.
    precise = linear.dtype == tf.float64 or any(each.has_noise for each in curvature.likelihoods)
    dtypes = ["float64" if precise or b.multiplications < _CHEAP else "float32" for b in blocks]

    def step(feed: Feed, point: Point, noise: Tensor, scales: list[Tensor]) -> dict[str, Tensor]:
        def cotangents(forward: Forward) -> list[Tensor]:
            terms = curvature.terms_of(forward, feed, noise)
            return list(map(Term.root, terms, sign_probes(terms, feed)))

        gradients = gradients_of(linear.network, point, feed.x, cotangents)
        parts: dict[str, list[Tensor]] = {dtype: [] for dtype in dtypes}
        for gradient, scale, block, dtype in zip(gradients, scales, blocks, dtypes, strict=True):
            matrix = tf.cast(tf.reshape(gradient * scale, block), dtype)
            for axis, shape in zip((1, 0), block.shapes, strict=True):
                if len(shape) == 1:
                    parts[dtype].append(tf.reduce_sum(tf.square(matrix), axis))
                else:
                    gram = tf.matmul(matrix, matrix, transpose_a=not axis, transpose_b=bool(axis))
                    parts[dtype].append(tf.reshape(gram, [-1]))
        # As one vector, they are added up by one operation.
        return {dtype: tf.concat(tensors, 0) for dtype, tensors in parts.items()}

    size, passes = schedule(curvature)
    curvature.monitor.begin_phase("Computing the Kronecker factors", passes)
    given = tf.constant(noise), linear.network.split(linear.point.scale)
    compiled = curvature.step(step, key="kronecker")
    share, name = float(passes / curvature.scale), f"factors {digest(noise)} {passes}"
    done, *kept = curvature.backup.load(name) or (0, 0, 0)
    sums: dict[str, Any] = dict(zip(dict.fromkeys(dtypes), kept, strict=False))
    for number in range(int(done), passes):
        rng = seeds.generator(curvature.settings.seed, "kronecker", number)
        found = curvature.total(compiled, curvature.own_batches(size), size, *given, rng=rng)
        sums = {dtype: sums[dtype] + found[dtype].numpy() / share for dtype in sums}
        curvature.backup.save(name, [number + 1.0, *sums.values()])

    def take(dtype: str, shape: tuple[int, ...]) -> Array:
        part, sums[dtype] = np.split(sums[dtype], [math.prod(shape)])
        check_finite(part)
        return part.reshape(shape)

    pairs = zip(blocks, dtypes, strict=True)
    return [Factors(*(take(dtype, shape) for shape in block.shapes)) for block, dtype in pairs]
