"""Matrices L ⊗ R / tr L over the entries of an (m, n) array, and scalings of its two axes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_ctk._base.types import Array

_ROUNDS = 50
_MOST_NUMBERS = 2**23


class Factors(NamedTuple):
    """L and R, which have the same trace. Each is a matrix, read from its lower triangle, or a
    diagonal."""

    left: Array
    right: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)


class KroneckerSpectrum:
    """The eigenpairs of a block-diagonal matrix, with one block for each of the factors."""

    def __init__(self, blocks: Sequence[Factors]) -> None:
        self._blocks = [tuple(map(_eigenpairs, factors)) for factors in blocks]

    def eigenvalues(self) -> Iterator[Array]:
        """Each block's, as (m, n)."""
        for (a, _), (b, _) in self._blocks:
            yield np.outer(a / (a.sum() or 1), b)

    def apply_in_place(self, vectors: Array, function: Callable[[Array], Array]) -> Array:
        """Multiply each row by a function of the matrix. The eigenvectors' signs do not matter."""
        start = 0
        for ((_, u), (_, v)), values in zip(self._blocks, self.eigenvalues(), strict=True):
            span, gains = slice(start, start := start + values.size), function(values)
            dtype = np.result_type(vectors, *(each for each in (u, v) if each is not None))
            gains, count = gains.astype(dtype), max(1, _MOST_NUMBERS // values.size)
            for first in range(0, len(vectors), count):
                part = vectors[first : first + count, span]
                rotated = _rotate(part.reshape(-1, *values.shape), u, v, back=False)
                part[:] = _rotate(rotated * gains, u, v, back=True).reshape(part.shape)
        return vectors


def separable(squares: Array) -> tuple[Array, Array]:
    """r and c such that `squares`/(rᵢcⱼ) has the mean 1 in every row and column.

    N(0, rᵢcⱼ) is then the nearest Gaussian of that form to N(0, `squares`), in KL. Scaling the rows
    and columns of `squares` scales rᵢcⱼ alike. Zeros count only towards the overall mean.
    """
    present = squares > 0
    if not present.any():
        return np.zeros(len(squares)), np.ones(squares.shape[1])
    in_rows, in_columns = (np.maximum(present.sum(axis), 1) for axis in (1, 0))
    # The geometric mean follows a scaling already, so that any number of rounds does.
    columns = np.exp(np.log(squares, where=present, out=np.zeros_like(squares)).sum(0) / in_columns)
    for _ in range(_ROUNDS):
        rows = squares @ _reciprocal(columns) / in_rows
        before, columns = columns, _reciprocal(rows) @ squares / in_columns
        if np.allclose(columns, before, rtol=1e-9, atol=0):
            break
    return rows * present[rows > 0][:, columns > 0].mean(), columns


def _reciprocal(values: Array) -> Array:
    return np.divide(1, values, where=values > 0, out=np.zeros_like(values))


def _eigenpairs(factor: Array) -> tuple[Array, Array | None]:
    if factor.ndim == 1:
        return factor.astype(np.float64), None
    # SciPy has a BLAS of its own, whose waiting threads would slow the products that follow.
    values, vectors = np.linalg.eigh(np.asarray_chkfinite(factor, np.float64))
    return values.clip(0), vectors.astype(factor.dtype)


def _rotate(arrays: Array, u: Array | None, v: Array | None, back: bool) -> Array:
    if u is not None:
        arrays = (u if back else u.T) @ arrays
    if v is not None:
        arrays = (arrays.reshape(-1, len(v)) @ (v.T if back else v)).reshape(arrays.shape)
    return arrays
