"""Dense factorisations in float64.

They work on a root R of the matrix RᵀR. Forming that product is twice as fast, but doubles the
exponent of the condition number, which for a well-fitted regression model is already near 10⁷.
"""

import numpy as np
import scipy.linalg

from keras_ctk._base.types import Array

_CHUNK = 2**23


class GrowingRoot:
    """A matrix R of at most P rows with RᵀR = Σ rowsᵀ·rows, over all the rows added.

    Args:
        small: While the sum's trace is under this it is formed as it is, which leaves an error of
            about 10⁻¹⁶ times the trace in each eigenvalue. After that it is updated by QR.
    """

    def __init__(self, width: int, small: float = 0.0) -> None:
        self._width, self._small = width, small
        self._square: Array | None = None
        self._triangle: Array | None = None
        self._waiting: list[Array] = [np.zeros((0, width))]

    def add(self, rows: Array) -> None:
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= max(self._width, _CHUNK // self._width):
            self._absorb()

    def matrix(self) -> Array:
        untouched = self._triangle is None and self._square is None
        if untouched and sum(map(len, self._waiting)) <= self._width:
            return np.concatenate(self._waiting, dtype=np.float64)
        self._absorb()
        return self._root_of_square() if self._triangle is None else self._triangle

    def eigenpairs(self) -> tuple[Array, Array]:
        """As `eigenpairs` of the matrix. A sum that has been formed gains nothing from a root."""
        if self._square is not None or sum(map(len, self._waiting)) > self._width:
            self._absorb()
        if self._square is None:
            return eigenpairs(self.matrix())
        values, vectors = scipy.linalg.eigh(self._square, lower=False, driver="evd")
        return values[::-1].clip(0), vectors.T[::-1].copy()

    def _absorb(self) -> None:
        rows = np.concatenate([np.zeros((0, self._width)), *self._waiting], dtype=np.float64)
        self._waiting = []
        if not len(rows):
            return
        if self._triangle is None:
            # NumPy's BLAS has threads of its own, which would then compete with SciPy's.
            self._small -= scipy.linalg.blas.ddot(rows.ravel(), rows.ravel())
            if self._small > 0:
                self._square = scipy.linalg.blas.dsyrk(
                    1.0, rows.T, float(self._square is not None), self._square, overwrite_c=True
                )
                return
            if self._square is not None:
                rows = np.concatenate([self._root_of_square(), rows])
            self._square, self._triangle = None, np.zeros((self._width, self._width), order="F")
        self._triangle, *_ = scipy.linalg.lapack.dtpqrt(
            0, min(64, self._width), self._triangle, rows, overwrite_a=True
        )

    def _root_of_square(self) -> Array:
        assert self._square is not None
        least = 1e-17 * self._square.diagonal().max()
        factor, order, rank, _ = scipy.linalg.lapack.dpstrf(self._square, tol=least)
        factor[rank:] = 0
        return np.triu(factor)[:, np.argsort(order)]


def eigenpairs(root: Array) -> tuple[Array, Array]:
    """The eigenvalues of RᵀR, largest first, and its eigenvectors as rows."""
    # LAPACK is faster on a tall matrix, and the transpose needs no copy.
    vectors, singular, _ = scipy.linalg.svd(root.T, full_matrices=False, check_finite=False)
    return singular**2, vectors.T
