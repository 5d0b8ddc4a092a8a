"""The inverse square root of I + α²RᵀR, given products with a wide matrix R."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import tensorflow as tf

from keras_ctk._base import buffers
from keras_ctk._base.types import Array, Tensor
from keras_ctk._linalg.cg import Operator
from keras_ctk._linalg.sampling import allocate, round_shares

_COLUMNS_FOR_A_ROW = 4
_MILD_CONDITION = 1e4


@dataclass(frozen=True)
class LowRank:
    """RᵀR for a matrix R of shape (m, P), with RRᵀ = V·diag(λ)·Vᵀ.

    Attributes:
        apply: (S, P) ↦ (S, m), the product with R.
        transpose: (S, m) ↦ (S, P), the product with Rᵀ.
        eigenvalues: λ, largest first.
        eigenvectors: V, of shape (m, len(λ)), or None if the rows of R are orthogonal.
        xla: Whether to compile what is done between the two products.
    """

    apply: Operator
    transpose: Operator
    eigenvalues: Array
    eigenvectors: Array | None = None
    xla: bool = False

    def root(self, variance: float) -> Operator:
        """v ↦ (I/variance + RᵀR)^(−1/2) v.

        Applied to standard normal vectors it samples a Gaussian. Applied twice it is the inverse,
        and unlike the Woodbury formula it then stays positive definite under rounding.
        """
        shrink = np.sqrt(1 + variance * self.eigenvalues)
        gains = variance / (shrink * (1 + shrink))  # (1 − 1/shrink)/λ
        return self._shrinking(gains, variance**0.5)

    def _shrinking(self, gains: Array, factor: float) -> Operator:
        """v ↦ factor·(v − RᵀV·diag(gains)·VᵀR v)."""
        basis = None if self.eigenvectors is None else tf.constant(self.eigenvectors)
        weigh, subtract = (_XLA[each] if self.xla else each for each in (_weigh, _subtract))
        gain, scale = tf.constant(gains), tf.constant(factor, tf.float64)

        def shrunk(vectors: Tensor) -> Tensor:
            weights = weigh(self.apply(vectors), gain, basis)
            return subtract(vectors, self.transpose(weights), scale)

        return shrunk

    def inverse(self, variance: float) -> Operator:
        """v ↦ (I/variance + RᵀR)⁻¹ v. The Woodbury formula halves the work where it is safe."""
        if variance * self.eigenvalues.max(initial=0) < _MILD_CONDITION:
            return self._shrinking(variance / (1 + variance * self.eigenvalues), variance)
        root = self.root(variance)
        return lambda vectors: root(root(vectors))


def from_gram(apply: Operator, transpose: Operator, gram: Array, xla: bool = False) -> LowRank:
    """The matrix with these products and RRᵀ = `gram`, of which the lower triangle is read."""
    values, vectors = scipy.linalg.eigh(gram.astype(np.float64), driver="evd")
    return LowRank(apply, transpose, values[::-1].clip(0), vectors[:, ::-1], xla)


def leading_part(rows: Array, rank: int, rng: np.random.Generator, xla: bool = False) -> LowRank:
    """Returns WᵀR, where W approximates the leading left singular vectors of the matrix R.

    W comes from a sample of R's columns, which spares the product of all the rows with each other.
    """
    count, squares = len(rows), np.einsum("ip,ip->p", rows, rows).astype(float)
    chances = allocate(squares + 1e-300, np.ones(len(squares)), _COLUMNS_FOR_A_ROW * count)
    columns = np.flatnonzero(round_shares(chances, rng))
    sample = rows.take(columns, 1) * (chances[columns] ** -0.5).astype(rows.dtype)
    _, vectors = scipy.linalg.eigh(sample @ sample.T, subset_by_index=(count - rank, count - 1))
    part = buffers.empty_aligned((rank, rows.shape[1]), rows.dtype.name)
    np.matmul(vectors.T, rows, out=part)
    return from_gram(*products([buffers.as_tensor(part)], xla), part @ part.T, xla)


def products(blocks: list[Tensor], xla: bool = False) -> tuple[Operator, Operator]:
    """The products with R and with Rᵀ, for a matrix held as blocks of rows."""
    apply, transpose = (_XLA[each] if xla else each for each in (_apply, _transpose))
    return partial(apply, blocks), partial(transpose, blocks)


def from_eigenpairs(values: Array, vectors: Tensor, xla: bool = False) -> LowRank:
    """The matrix with these eigenvalues, and these eigenvectors as rows."""
    apply, transpose = products([vectors], xla)
    lengths = tf.constant(np.sqrt(values), vectors.dtype)
    return LowRank(lambda v: apply(v) * lengths, lambda w: transpose(w * lengths), values, xla=xla)


def _apply(blocks: list[Tensor], vectors: Tensor) -> Tensor:
    vectors = tf.cast(vectors, blocks[0].dtype)
    return tf.concat([tf.matmul(vectors, block, transpose_b=True) for block in blocks], 1)


def _transpose(blocks: list[Tensor], weights: Tensor) -> Tensor:
    parts = tf.split(tf.cast(weights, blocks[0].dtype), [b.shape[0] for b in blocks], axis=1)
    return sum(part @ block for part, block in zip(parts, blocks, strict=True))


def _weigh(weights: Tensor, gain: Tensor, basis: Tensor | None) -> Tensor:
    weights = tf.cast(weights, tf.float64)
    if basis is None:
        return weights * gain
    return tf.matmul(weights @ basis * gain, basis, transpose_b=True)


def _subtract(vectors: Tensor, part: Tensor, factor: Tensor) -> Tensor:
    return tf.cast(factor, vectors.dtype) * (vectors - tf.cast(part, vectors.dtype))


_XLA: dict[Any, Any] = {
    function: tf.function(function, jit_compile=True, autograph=False)
    for function in (_apply, _transpose, _weigh, _subtract)
}
