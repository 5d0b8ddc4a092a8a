"""A low-rank approximation of G: RTO's preconditioner, and the whole of `method="low_rank"`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.ggn import Curvature, Selection
from keras_ctk._curvature.negligible import examples_from
from keras_ctk._curvature.sketch_rows import choose_rows, merge_rows, row_products, scaled_rows
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.run import run
from keras_ctk._jacobian.steps import product_step
from keras_ctk._linalg.cg import Operator
from keras_ctk._linalg.factor import GrowingRoot, eigenpairs
from keras_ctk._linalg.low_rank import LowRank, from_eigenpairs, from_gram, leading_part, products

# Past this α²·tr G, float32 loses the eigenvalues near the prior's.
_FLOAT32_LIMIT = 3e5
_LEADING = 5
"""One in so many of a sampled sketch's eigenvalues is trusted."""
_REUSED_BYTES = 30 * 2**20
"""The allocator takes fresh pages for every larger tensor."""
_FEWEST_ROWS, _WIDE = 500, 16
"""A sketch with fewer rows, or with fewer weights for each row, is quick to decompose whole."""


class Sketch:
    """RᵀR ≈ G at one σ. R is stored if it fits, and otherwise applied by Jacobian products.

    Args:
        prior_scale: α.
        earlier: Rows from earlier data, whose curvature is added to this data's.
        enough: How many rows will do if more cannot be stored, and so cost quadratic time.
        only_preconditions: Whether nothing but `preconditioner` will be used. A large sketch then
            keeps only its leading directions, which are quicker to find and to apply.

    Attributes:
        complete: Whether RᵀR is G exactly.
        dtype: The precision that vectors need in a solve with this curvature.
    """

    def __init__(
        self,
        curvature: Curvature,
        noise: Array,
        prior_scale: float,
        earlier: Sequence[Batch] = (),
        enough: float = np.inf,
        only_preconditions: bool = False,
    ) -> None:
        self._curvature, self._noise, self._prior_scale = curvature, noise, prior_scale
        linear, settings = curvature.linear, curvature.settings
        probe = curvature.examples.probe
        per_row = sum(leaf[:1].nbytes for leaf in tf.nest.flatten(probe.x))
        per_row += 2 * linear.dtype.size * linear.signature.output_size(probe.x)
        most = min(settings.memory_budget / 8 / per_row, (settings.memory_budget / 64) ** 0.5)
        count = max(1, int(min(settings.rank, most, max(self._room(linear.dtype.name), enough))))
        rows = choose_rows(curvature, noise, count)
        if earlier:
            rows = merge_rows(curvature, rows, earlier, count)
        self.complete, self._batches, self._histogram = rows.complete, rows.batches, rows.histogram
        precise = prior_scale**2 * rows.trace > _FLOAT32_LIMIT
        self.dtype = "float64" if precise else linear.dtype.name
        self._rows_step = product_step(
            linear, lambda f, p: linear.rows(p, f.x, f.extra), "rows", key="rows"
        )
        count = sum(batch.size for batch in self._batches)
        is_large = _FEWEST_ROWS <= count <= min(self._room(self.dtype), linear.size / _WIDE)
        if only_preconditions and is_large and not self.complete:
            self._matrix = self._leading(count)
            self._floor = self._matrix.eigenvalues[-1]
        else:
            self._matrix = self._decompose()
            values = self._matrix.eigenvalues
            is_sampled = not self.complete and len(values) < linear.size
            self._floor = values[len(values) // _LEADING] if is_sampled else 0.0

    def at(self, noise: Array) -> "Sketch":
        """A sketch that serves this σ: the same one, unless the heads' proportions change."""
        same = np.allclose(noise / self._noise, noise[0] / self._noise[0], rtol=1e-12)
        return self if same else Sketch(self._curvature, noise, self._prior_scale)

    def root(self, noise: Array) -> Operator:
        """v ↦ (I/α² + RᵀR)^(−1/2) v."""
        ratio = float(noise[0] / self._noise[0])
        root = self._matrix.root((self._prior_scale / ratio) ** 2)
        return lambda vectors: ratio * root(vectors)

    def preconditioner(self, noise: Array) -> Operator:
        """An approximation of v ↦ A⁻¹v.

        The lower eigenvalues of a sample overstate those of G. So, as in Nyström preconditioning
        (Frangella, Tropp and Udell, 2023), all but the top fifth are treated alike.
        """
        variance = self._prior_scale**2
        ratio = float(np.exp(np.log(noise / self._noise).mean()))
        damped = 1 / (ratio**2 / variance + self._floor)
        inverse = self._matrix.inverse(damped)
        return lambda vectors: (variance / damped) * inverse(vectors)

    def without_negligible(self, noise: Array, tolerance: float) -> Selection:
        """Returns what leaves out examples whose α²·tr G adds up to at most `tolerance` × dof.

        The sketch understates dof, which errs on the side of keeping examples.
        """
        if not self._curvature.examples.uniform:  # Padding would fill the batches up again.
            return iter
        gain = (self._prior_scale * float(np.max(self._noise / noise))) ** 2
        dof = np.sum(1 - 1 / (1 + gain * self._matrix.eigenvalues))
        level = self._histogram.level(tolerance * dof / gain)
        return partial(examples_from, level, self._curvature, self._noise) if level else iter

    def relative_to_prior(self, noise: Array) -> tuple[Array, tuple[Batch, ...]]:
        """The eigenvalues and the rows of α²RᵀR."""
        gain = self._prior_scale * float(self._noise[0] / noise[0])
        return gain**2 * self._matrix.eigenvalues, scaled_rows(self._batches, gain)

    def top(self, count: int) -> tuple[Array, Array]:
        """At most `count` of the largest eigenvalues, and their eigenvectors as float64 rows."""
        values, vectors = self._matrix.eigenvalues, self._matrix.eigenvectors
        kept = values[:count][values[:count] > 1e-6 * values[0]]
        vectors = np.eye(len(values), len(kept)) if vectors is None else vectors[:, : len(kept)]
        weights, step = (vectors / np.sqrt(kept)).T, self._curvature.settings.num_samples
        parts = [self._matrix.transpose(weights[i : i + step]) for i in range(0, len(kept), step)]
        return kept, np.concatenate(parts, dtype=np.float64)

    def _room(self, dtype: str) -> int:
        """How many rows can be stored."""
        row_bytes = self._curvature.linear.size * np.dtype(dtype).itemsize
        return max(1, int(self._curvature.settings.memory_budget / 2 // row_bytes))

    def _leading(self, count: int) -> LowRank:
        # NumPy gets large pages from the system, which fill several times faster than a tensor's.
        rows, start = np.empty((count, self._curvature.linear.size), self.dtype), 0
        for block in self._rows(self._batches, max(8, _REUSED_BYTES // rows[0].nbytes)):
            rows[start : (start := start + len(block))] = block
        rng = seeds.generator(self._curvature.settings.seed, "columns")
        xla = self._curvature.linear.products.xla_for_vectors
        return leading_part(rows, count // _LEADING, rng, xla)

    def _decompose(self) -> LowRank:
        size = self._curvature.linear.size
        count = sum(batch.size for batch in self._batches)
        xla = self._curvature.linear.products.xla_for_vectors
        if size <= count:
            root = GrowingRoot(size)
            for block in self._rows(self._batches):
                root.add(block.numpy())
            values, vectors = eigenpairs(root.matrix())
            return from_eigenpairs(values, tf.constant(vectors), xla)
        # Rows that cannot all be stored are held a part at a time, and the others stream past.
        room = self._room(self.dtype)
        stored, gram = count <= room, np.zeros((count, count))
        groups = list(rebatch(self._batches, min(256, max(1, room // 8))))
        edges = itertools.pairwise(np.cumsum([0, *(group.size for group in groups)]))
        spans = [slice(*edge) for edge in edges]
        held: dict[int, Tensor] = {}
        start, monitor = 0, self._curvature.monitor
        monitor.begin_phase("Factorising the sketch", math.ceil(count / room))
        while start < len(groups):
            held.clear()
            for i in range(start, len(groups)):
                block = self._block(groups[i])
                if spans[i].stop - spans[start].start <= room:
                    held[i] = block
                for j, other in held.items():
                    gram[spans[i], spans[j]] = tf.matmul(block, other, transpose_b=True)
                monitor.on_progress(((i + 1 - start) / (len(groups) - start)) ** 2)
            start += len(held)
        blocks = list(held.values())
        operators = (
            products(blocks, xla) if stored else row_products(self._curvature, self._batches)
        )
        return from_gram(*operators, gram, xla)

    def _rows(self, batches: list[Batch], longest: float = np.inf) -> Iterator[Tensor]:
        size = int(min(self._curvature.sizer.for_gradients("rows"), longest))
        point = self._curvature.linear.point
        for batch, rows in run(self._rows_step, batches, size, point):
            yield tf.cast(rows[: batch.size], self.dtype)

    def _block(self, group: Batch) -> Tensor:
        return tf.concat(list(self._rows([group])), 0)
