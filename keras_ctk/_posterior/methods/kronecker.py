"""Samples of the posterior with a Kronecker product in place of each variable's block of G.

The prior must factorise in the same way, so for connectivity α²rᵢcⱼ takes the place of α²θᵢⱼ².
r and c come from the weights alone, which keeps the prior valid for a bound. They follow any
rescaling of rows and columns, which keeps the posterior invariant.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments, buffers, seeds
from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.kronecker import blocks_of, kronecker_factors, schedule
from keras_ctk._curvature.sketch import Sketch
from keras_ctk._data.batch import Batch
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._linalg.cg import Operator
from keras_ctk._linalg.kronecker import Factors, KroneckerSpectrum, separable
from keras_ctk._posterior.cost import ELEMENTWISE, GRADIENT, Cost
from keras_ctk._posterior.covariance import Groups, Solution
from keras_ctk._posterior.methods.sampled import Sampled, sampled_cost
from keras_ctk._posterior.noise.scales import Scales, estimates_scales, first_noise, settle_scales
from keras_ctk._posterior.prior import Prior

_MOST_LOADED = 2**35


@dataclass(frozen=True, eq=False, kw_only=True)
class Kronecker(Sampled):
    """A `Covariance` whose samples are drawn again from the rest when it is loaded.

    Attributes:
        factors: For each variable. α²G is `gain` times their Kronecker product.
        variances: For each variable r and c, or nothing in the space of the weights.
        key: The seed of the samples.
    """

    name: ClassVar[str] = "kronecker"
    is_worth_compiling: ClassVar[bool] = False
    factors: Sequence[Factors]
    gain: float
    variances: Sequence[tuple[Array, Array]]
    key: Array

    @classmethod
    def cost(cls, curvature: Curvature, solves_scales: bool) -> Cost:
        linear, blocks = curvature.linear, blocks_of(curvature.linear)
        (size, passes), count = schedule(curvature), curvature.examples.count
        samples, gradients = curvature.settings.num_samples, passes * math.ceil(count / size)
        sides = [shape[0] for block in blocks for shape in block.shapes if len(shape) == 2]
        products = (2 * gradients + 4 * samples) * sum(block.multiplications for block in blocks)
        elementwise = ELEMENTWISE * (4 * gradients + 16 * samples) * linear.size
        return sampled_cost(
            curvature,
            passes=passes,
            forwards=GRADIENT * passes * count,
            operations=products + elementwise + 25 * sum(side**3 for side in sides),
            steps=gradients,
            traces=6,
            memory=cls._memory(curvature),
            file=4 * sum(side**2 for side in sides) + 16 * sum(map(sum, blocks)),
        )

    @classmethod
    def check_memory(cls, curvature: Curvature) -> None:
        arguments.within_budget(
            f"A Kronecker posterior over {curvature.linear.size:,} weights",
            cls._memory(curvature),
            curvature.settings.memory_budget,
            "Lower `num_samples`, or choose a `subset`",
        )

    @classmethod
    def fit(cls, curvature: Curvature, prior: Prior) -> Solution:
        variances = _variances(curvature.linear)
        curvature = replace(curvature, linear=_in_coordinates(curvature.linear, variances))
        first, labels = first_noise(curvature, prior), curvature.totals.labels
        factors = kronecker_factors(curvature, first)
        spectrum = KroneckerSpectrum(factors)

        def gain_at(noise: Array) -> float:
            return prior.scale**2 * float(np.max(first / noise)) ** 2

        def counts_at(noise: Array) -> tuple[Array, Array]:
            """The factors overcount dof, so at most half of the labels are taken off."""
            gain = gain_at(noise)
            dof = sum(np.sum(1 - 1 / (1 + gain * each)) for each in spectrum.eigenvalues())
            return labels * max(1 - dof / labels.sum(), 0.5), dof * labels / labels.sum()

        scales = Scales.given(first)
        if estimates_scales(curvature, prior):
            scales = settle_scales(curvature, prior, counts_at, 1e-3)
        if np.any(scales.freedom <= labels / 2) and not prior.will_be_tuned:
            warn(
                'The noise cannot be identified by `method="kronecker"`: it counts more effective '
                "weights than half the labels. Pass `validation_data` to `fit`, set `noise_scale`, "
                'or use `method="rto"`.'
            )
        if not np.allclose(scales.noise / first, scales.noise[0] / first[0], rtol=0.02):
            first, factors = scales.noise, kronecker_factors(curvature, scales.noise)
            spectrum = KroneckerSpectrum(factors)
        key = seeds.key(seeds.generator(curvature.settings.seed, "prior noise"))
        scale, noise = prior.scale * scales.factor, scales.noise * scales.factor
        state: dict[str, Any] = {
            "factors": factors,
            "gain": gain_at(scales.noise),
            "variances": variances,
        }
        shape = curvature.settings.num_samples, curvature.linear.dtype.name
        covariance = cls._drawn(scale, *shape, spectrum, key=key, **state)
        # Only a solve for the mean needs the sketch; the factors are of no use as a preconditioner.
        inverse = functools.cache(
            lambda: Sketch(curvature, noise, scale, only_preconditions=True).preconditioner(noise)
        )
        settled = scales._replace(noise=noise, factor=1.0)
        return Solution(covariance, settled, lambda vectors: inverse()(vectors))

    def updated(self, curvature: Curvature) -> tuple[Solution, Operator]:
        variance, noise = self.prior_scale**2, curvature.settings.noise
        factors = [
            Factors(*(self.gain * a + variance * b for a, b in zip(old, new, strict=True)))
            for old, new in zip(self.factors, kronecker_factors(curvature, noise), strict=True)
        ]
        state: dict[str, Any] = {
            "factors": factors,
            "gain": 1.0,
            "variances": self.variances,
            "key": self.key,
        }
        shape = self.num_samples, self.samples.dtype.name
        covariance = self._drawn(self.prior_scale, *shape, KroneckerSpectrum(factors), **state)
        earlier = KroneckerSpectrum(self.factors)

        def operator(function: Callable[[Array], Array]) -> Operator:
            return lambda v: tf.constant(earlier.apply_in_place(np.array(v), function))

        precondition = operator(lambda values: variance / (1 + self.gain * values))
        solution = Solution(covariance, Scales.given(noise), precondition)
        return solution, operator(lambda values: self.gain * values / variance)

    def redrawn(self, count: int, rng: np.random.Generator) -> Iterator[Self]:
        spectrum, shape = KroneckerSpectrum(self.factors), (count, self.samples.shape[1])
        while True:
            draws = rng.standard_normal(shape, self.samples.dtype.name)
            spectrum.apply_in_place(draws, lambda v: self.prior_scale / np.sqrt(1 + self.gain * v))
            yield replace(self, samples=tf.constant(draws))

    def linearisation(self, linear: Linearisation) -> Linearisation:
        return _in_coordinates(linear, self.variances)

    def relative_eigenvalues(self) -> Array:
        blocks = KroneckerSpectrum(self.factors).eigenvalues()
        return self.gain * np.concatenate([each.ravel() for each in blocks])

    def to_arrays(self) -> Groups:
        """Of a symmetric factor, the lower triangle is enough."""
        none = np.zeros((self.num_samples, 0), self.samples.dtype.name)
        arrays = {"gain": np.array(self.gain), "key": self.key, "no_samples": none}
        for n, factors in enumerate(self.factors):
            for side, factor in factors._asdict().items():
                kind = "diagonal" if factor.ndim == 1 else "triangle"
                kept = factor if factor.ndim == 1 else factor[np.tril_indices(len(factor))]
                arrays[f"{n}.{side}.{kind}"] = kept
        for n, (rows, columns) in enumerate(self.variances):
            arrays |= {f"{n}.rows": rows, f"{n}.columns": columns}
        return {"posterior": arrays}

    @classmethod
    def from_arrays(cls, prior_scale: float, groups: Groups, rows: Sequence[Batch]) -> Self:
        arrays = groups["posterior"]

        def factor(name: str) -> Array:
            if f"{name}.diagonal" in arrays:
                return arrays[f"{name}.diagonal"]
            triangle = arrays[f"{name}.triangle"]
            matrix = np.zeros([math.isqrt(2 * len(triangle))] * 2, triangle.dtype)
            matrix[np.tril_indices(len(matrix))] = triangle
            return matrix

        numbers = range(sum(".left." in name for name in arrays))
        factors = [Factors(factor(f"{n}.left"), factor(f"{n}.right")) for n in numbers]
        scaled = numbers if "0.rows" in arrays else ()
        variances = [(arrays[f"{n}.rows"], arrays[f"{n}.columns"]) for n in scaled]
        state: dict[str, Any] = {
            "factors": factors,
            "gain": float(arrays["gain"]),
            "variances": variances,
        }
        shape = len(arrays["no_samples"]), arrays["no_samples"].dtype.name
        if shape[0] * sum(math.prod(each.shape) for each in factors) > _MOST_LOADED:
            raise ValueError(
                f"The file declares {shape[0]:,} samples, which would be over the limit of "
                f"{_MOST_LOADED:,} numbers. It is damaged: load another copy of it."
            )
        spectrum = KroneckerSpectrum(factors)
        return cls._drawn(prior_scale, *shape, spectrum, key=arrays["key"], **state)

    @classmethod
    def _drawn(
        cls, scale: float, count: int, dtype: str, spectrum: KroneckerSpectrum, **state: Any
    ) -> Self:
        size = sum(math.prod(factors.shape) for factors in state["factors"])
        draws = buffers.empty_aligned((count, size), dtype)
        for n in range(count):
            seed = state["key"].astype(np.int64) + np.array([0, n])
            draws[n] = seeds.normal_vector(tf.constant(size, tf.int64), tf.constant(seed))
        spectrum.apply_in_place(draws, lambda values: scale / np.sqrt(1 + state["gain"] * values))
        return cls(scale, buffers.as_tensor(draws), **state)

    @staticmethod
    def _memory(curvature: Curvature) -> float:
        linear = curvature.linear
        factors = sum(math.prod(shape) for block in blocks_of(linear) for shape in block.shapes)
        vectors = curvature.settings.num_samples + 10
        return (vectors * linear.size + 8 * factors) * linear.dtype.size


def _variances(linear: Linearisation) -> list[tuple[Array, Array]]:
    if linear.space == "weights":
        return []
    pairs = zip(linear.network.split(linear.point.scale), blocks_of(linear), strict=True)
    return [separable(np.square(theta, dtype=float).reshape(block)) for theta, block in pairs]


def _in_coordinates(linear: Linearisation, variances: Sequence[Any]) -> Linearisation:
    roots = [np.outer(*map(np.sqrt, pair)).astype(linear.dtype.name).ravel() for pair in variances]
    return linear.with_scale(np.concatenate(roots)) if roots else linear
