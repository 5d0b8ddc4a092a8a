"""G as a dense float64 root, and its eigenpairs."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.ggn import Curvature, Term, check_finite
from keras_ctk._data.run import Feed, each
from keras_ctk._data.workers import ALONE
from keras_ctk._jacobian.linearisation import unit_cotangents
from keras_ctk._jacobian.routes import Point
from keras_ctk._linalg.factor import GrowingRoot, eigenpairs

# Up to this α²·tr G, forming G moves α²λ by about 10⁻⁷.
_MOST_FORMED = 1e9


def curvature_roots(curvature: Curvature, prior_scale: float | None = None) -> list[GrowingRoot]:
    """For each head, R with RᵀR = G at σ = 1.

    Pass `prior_scale` if nothing will raise it or lower σ later, so that less precision may do.
    """
    linear, heads = curvature.linear, len(curvature.likelihoods)

    def step(feed: Feed, point: Point) -> tuple[Tensor, Tensor]:
        terms = curvature.terms(feed, point, tf.ones(heads, tf.float64))
        units = unit_cotangents(feed.extra, [term.f for term in terms])
        counts = [
            tf.reduce_any(u * t.precision > 0, [1, 2]) for u, t in zip(units, terms, strict=True)
        ]
        return linear.rows(point, feed.x, list(map(Term.root, terms, units))), tf.stack(counts, 1)

    given, totals = curvature.settings.noise, curvature.totals
    # The least that σ² can turn out to be. A float64 model asks for all the precision there is.
    least = np.where(np.isnan(given), 2 * np.abs(totals.loss) / totals.labels, given**2)
    least *= prior_scale is not None and linear.dtype == tf.float32
    small = _MOST_FORMED * least / (prior_scale or 1.0) ** 2
    examples, compiled = curvature.examples, curvature.step(step, "rows", key="root")
    curvature.monitor.begin_phase("Computing the Jacobian")
    size = curvature.lengthened(curvature.sizer.for_gradients("rows"), rows=True)

    def grown(parts: Iterable[Sequence[Array]]) -> list[GrowingRoot]:
        roots = [GrowingRoot(linear.size, each) for each in small]
        for part in parts:
            for growing, rows in zip(roots, part, strict=True):
                growing.add(rows)
        return roots

    def own_rows() -> Iterator[list[Array]]:
        outputs = linear.signature.each_output(
            curvature.own_batches(max(size, curvature.batch_size))
        )
        for _, (rows, belongs) in each(examples.local(compiled), outputs, size, linear.point):
            check_finite(rows)
            yield [rows if column.all() else rows[column] for column in belongs.T]

    def own_roots() -> Iterator[list[Array]]:
        yield [growing.matrix() for growing in grown(own_rows())]

    parts = own_rows() if examples.workers is ALONE else examples.workers.merged(own_roots())
    if not curvature.backup.is_kept:
        return grown(parts)

    def triangles() -> list[Array]:
        """A short root is the examples' own rows, from which their inputs could be read."""
        return [np.asarray(np.linalg.qr(growing.matrix(), "r")) for growing in grown(parts)]

    return grown([curvature.backup.kept("roots", triangles)])


class DenseSpectrum:
    """G's eigenpairs at any σ. With one head a single decomposition serves them all."""

    def __init__(self, roots: list[GrowingRoot]) -> None:
        self._only = roots if len(roots) == 1 else []
        self._roots = [] if self._only else [each.matrix() for each in roots]
        self._ratios: Array | None = None

    def at(self, noise: Array) -> tuple[Array, Array, Array]:
        """The eigenvalues, the eigenvectors as rows, and each head's share of each eigenvalue."""
        ratios = noise / noise[0]
        if self._ratios is None or not np.array_equal(ratios, self._ratios):
            self._ratios = ratios
            if len(ratios) == 1:
                self._values, self._vectors = self._only.pop().eigenpairs()
                self._shares = self._values[None]
            else:
                scaled = list(map(np.divide, self._roots, ratios))
                self._values, self._vectors = eigenpairs(np.concatenate(scaled))
                self._shares = np.stack([np.sum((r @ self._vectors.T) ** 2, 0) for r in scaled])
        return self._values / noise[0] ** 2, self._vectors, self._shares / noise[0] ** 2
