"""The exact posterior, from a float64 eigendecomposition of G.

Its cost follows the smaller of the number of weights and the number of outputs in the data.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._curvature.dense import DenseSpectrum, curvature_roots
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import Batch
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._jacobian.routes import Point
from keras_ctk._likelihoods.classes import narrow_root
from keras_ctk._linalg.cg import Operator
from keras_ctk._linalg.factor import eigenpairs
from keras_ctk._linalg.low_rank import from_eigenpairs
from keras_ctk._posterior.cost import ELEMENTWISE, PER_EXAMPLE_GRADIENT, Cost
from keras_ctk._posterior.covariance import Groups, Solution
from keras_ctk._posterior.noise.scales import Scales, settle_scales
from keras_ctk._posterior.prior import Prior

# About as far as float32 Jacobians allow.
_MEAN_RTOL = 1e-5


@dataclass(frozen=True, eq=False)
class Exact:
    """A `Covariance` whose G has the rows of `basis` for eigenvectors, at σ = `noise`."""

    name: ClassVar[str] = "exact"
    is_worth_compiling: ClassVar[bool] = False
    num_samples: ClassVar[int] = 0
    rows: ClassVar[Sequence[Batch]] = ()
    prior_scale: float
    basis: Tensor
    eigenvalues: Array
    noise: Array

    @classmethod
    def cost(cls, curvature: Curvature, solves_scales: bool) -> Cost:
        size, outputs = (
            curvature.linear.size,
            curvature.num_outputs,
        )
        rows = curvature.examples.count * outputs
        short, long = sorted((rows, size))
        return Cost(
            passes=1,
            forwards=PER_EXAMPLE_GRADIENT * rows,
            operations=3 * long * short**2 + 20 * short**3 + 8 * ELEMENTWISE * rows * size,
            steps=rows / 256,
            traces=8,
            memory=max(8 * (4 * short * size + 5 * short**2), 256 * outputs * size),
            file=8 * short * size,
            prediction_forwards=PER_EXAMPLE_GRADIENT * outputs,
            prediction_operations=outputs * size * (4 * short + 8 * ELEMENTWISE),
        )

    @staticmethod
    def memory(curvature: Curvature) -> float:
        size = curvature.linear.size
        short = sum(min(float(rows), size) for rows in curvature.totals.rows)
        return 8 * (4 * short * size + 5 * min(short, size) ** 2)

    @classmethod
    def check_memory(cls, curvature: Curvature) -> None:
        arguments.within_budget(
            f"The exact posterior over {curvature.linear.size:,} weights",
            cls.memory(curvature),
            curvature.settings.memory_budget,
            'Use `method="kronecker"` or `"rto"`, or a smaller `subset`',
        )

    @classmethod
    def fit(cls, curvature: Curvature, prior: Prior) -> Solution:
        final = prior.rule in ("fixed", "tuned") and not prior.will_be_tuned
        spectrum = DenseSpectrum(curvature_roots(curvature, prior.scale if final else None))

        def counts_at(noise: Array) -> tuple[Array, Array]:
            values, _, shares = spectrum.at(noise)
            dof = shares @ (1 / (1 / prior.scale**2 + values))
            return curvature.totals.labels - dof, dof

        scales = settle_scales(curvature, prior, counts_at, 1e-6)
        return cls.solution(prior.scale, *spectrum.at(scales.noise)[:2], scales)

    @classmethod
    def solution(cls, scale: float, values: Array, vectors: Array, scales: Scales) -> Solution:
        covariance = cls(scale, tf.constant(vectors, tf.float64), values, scales.noise)
        inverse = from_eigenpairs(values, covariance.basis).inverse(scale**2)
        return Solution(covariance, scales, inverse, mean_rtol=_MEAN_RTOL)

    def updated(self, curvature: Curvature) -> tuple[Solution, Operator]:
        noise, basis, values = curvature.settings.noise, self.basis, self.eigenvalues
        arguments.within_budget(
            "The updated exact posterior",
            self.memory(curvature) + 32 * len(basis) * curvature.linear.size,
            curvature.settings.memory_budget,
            'Fit with `method="low_rank"` or a smaller `subset`',
        )
        new = map(np.divide, (each.matrix() for each in curvature_roots(curvature)), noise)
        spectrum = eigenpairs(np.concatenate([np.sqrt(values)[:, None] * basis.numpy(), *new]))
        solution = self.solution(self.prior_scale, *spectrum, Scales.given(noise))
        return solution, lambda v: (tf.matmul(v, basis, transpose_b=True) * values) @ basis

    def rescaled(self, prior: float, noise: float) -> Self:
        values = self.eigenvalues * noise**-2
        return type(self)(self.prior_scale * prior, self.basis, values, self.noise * noise)

    def redrawn(self, count: int, rng: np.random.Generator) -> Iterator[Self]:
        return itertools.repeat(self)

    def tensors(self) -> dict[str, Tensor]:
        return {name: tf.convert_to_tensor(each, tf.float64) for name, each in vars(self).items()}

    @staticmethod
    def output_root(linear: Linearisation, point: Point, state: Nest, x: Nest) -> list[Tensor]:
        """JΣ^½. Variances are then sums of squares, and rounding cannot make them negative."""
        basis, scale = state["basis"], state["prior_scale"]
        shrink = tf.math.rsqrt(1 + scale**2 * state["eigenvalues"])
        pairs = [_project(jacobian, basis) for jacobian in linear.dense(point, x)]
        if basis.shape[0] == linear.size:
            return [scale * along * shrink for _, along in pairs]
        return [scale * (rows - _times(along * (1 - shrink), basis)) for rows, along in pairs]

    @staticmethod
    def tuning_root(linear: Linearisation, point: Point, state: Nest, x: Nest) -> list[Tensor]:
        """J along each eigenvector, and then a root of what lies outside them all."""
        basis = state["basis"]
        pairs = [_project(jacobian, basis) for jacobian in linear.dense(point, x)]
        if basis.shape[0] == linear.size:
            return [along for _, along in pairs]
        return [tf.concat([a, narrow_root(rows - _times(a, basis))], -1) for rows, a in pairs]

    def linearisation(self, linear: Linearisation) -> Linearisation:
        return linear

    def root_scales(self, width: int) -> Array:
        relative = np.pad(self.relative_eigenvalues(), (0, width - len(self.eigenvalues)))
        return self.prior_scale / np.sqrt(1 + relative)

    def relative_eigenvalues(self) -> Array:
        return self.prior_scale**2 * self.eigenvalues

    def log_evidence(self, curvature: Curvature, prior: Prior) -> float | None:
        """log p(y | θ) − ‖θ‖²/2α² − ½ log det(I + α²G)."""
        if any(likelihood.has_shape for likelihood in curvature.likelihoods):
            return None
        totals, pairs = curvature.totals, zip(curvature.likelihoods, self.noise, strict=True)
        constants = [likelihood.log_normaliser(scale) for likelihood, scale in pairs]
        loss = np.sum(totals.loss / self.noise**2 + totals.labels * constants)
        norm = np.sum(np.square(prior.centre(curvature.linear), dtype=np.float64))
        log_det = np.log1p(self.relative_eigenvalues()).sum()
        return float(-loss - (norm / self.prior_scale**2 + log_det) / 2)

    def to_arrays(self) -> Groups:
        return {"posterior": self.tensors()}

    @classmethod
    def from_arrays(cls, prior_scale: float, groups: Groups, rows: Sequence[Batch]) -> Self:
        scale, basis, *rest = (groups["posterior"][each.name] for each in dataclasses.fields(cls))
        return cls(float(scale), tf.constant(basis), *rest)


def _project(jacobian: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    rows = tf.cast(jacobian, tf.float64)
    return rows, tf.einsum("btkp,rp->btkr", rows, basis)


def _times(along: Tensor, basis: Tensor) -> Tensor:
    return tf.einsum("btkr,rp->btkp", along, basis)
