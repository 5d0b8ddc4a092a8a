"""Randomise-then-optimise: exact posterior samples, each the solution of a linear system.

A sample solves (I/α² + G)c = z₁/α + JᵀBz₂, for standard normal z₁ and z₂. The right-hand side has
covariance A, so c has covariance A⁻¹. z₂ enters once, there, so the data may be shuffled.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar, NoReturn

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.ggn import USUAL_PASSES, Curvature, Selection, check_finite
from keras_ctk._curvature.sketch import Sketch
from keras_ctk._data.fingerprint import digest
from keras_ctk._linalg.cg import Iterate, conjugate_gradients, row_dots
from keras_ctk._posterior.cost import Cost
from keras_ctk._posterior.covariance import Solution
from keras_ctk._posterior.methods.sampled import Sampled, solver_cost, standard_normal
from keras_ctk._posterior.noise.scales import Scales, estimates_scales, first_noise, settle_scales
from keras_ctk._posterior.prior import Prior

# A scale is settled once it would move by less than this fraction.
_SCALE_TOLERANCE = 0.01
SCALE_PROBES = 4
_NEGLIGIBLE = 2.0
"""Leaving out this many times `rtol` × dof of α²·tr G has made an error of under half of `rtol`."""


class RTO(Sampled):
    name: ClassVar[str] = "rto"

    @classmethod
    def cost(cls, curvature: Curvature, solves_scales: bool) -> Cost:
        return solver_cost(curvature, True, curvature.settings.num_samples)

    @classmethod
    def fit(cls, curvature: Curvature, prior: Prior) -> Solution:
        noise = first_noise(curvature, prior)
        sketch = Sketch(curvature, noise, prior.scale, only_preconditions=True)
        sampler = Sampler(curvature, prior, sketch, curvature.settings.num_samples)
        scales = settle_scales(curvature, prior, sampler.solve, _SCALE_TOLERANCE)
        covariance = cls(prior.scale, tf.cast(sampler.solution, curvature.linear.dtype))
        precondition = sketch.preconditioner(scales.noise)
        return Solution(covariance, scales, precondition, sketch.dtype, sampler.residual)

    def updated(self, curvature: Curvature) -> NoReturn:
        raise ValueError(
            'A posterior from `method="rto"` is samples alone, and cannot take in new data without '
            'the old. Fit with `method="exact"`, `"kronecker"`, `"diagonal"` or `"low_rank"`, or '
            "call `fit` on all of the data."
        )


class Sampler:
    """Solves for `count` samples at any σ, starting from its last solution.

    Attributes:
        solution: The samples, (count, P).
        residual: Their relative error: √(rᵀM r / dof), where M approximates A⁻¹. The numerator
            bounds the squared error of the outputs on the data, and dof is their mean square.
    """

    def __init__(self, curvature: Curvature, prior: Prior, sketch: Sketch, count: int) -> None:
        self._curvature, self._sketch, self._count = curvature, sketch, count
        self._prior_scale, self._dtype = prior.scale, sketch.dtype
        self._label_noise = [
            curvature.label_noise(count, head)
            for head in np.eye(len(curvature.likelihoods), dtype=bool)
        ]
        self._name = f"samples {count}"
        kept = curvature.backup.load(self._name)
        self.solution: Tensor = tf.cast(kept[0], self._dtype) if kept else None
        self.residual = np.inf
        self._stopped = False

    def right_hand_side(self, noise: Array) -> Tensor:
        prior = standard_normal(self._curvature, self._dtype, self._count)
        return prior / self._prior_scale + self._data_part(noise)

    def solve(self, noise: Array) -> tuple[Array, Array]:
        """Solve at this σ, and return NK − dof and dof for each head."""
        name = f"solved {self._count} {digest(noise)}"
        freedom, dof, residual = self._curvature.backup.kept(name, lambda: self._solve(noise))
        self.residual = float(residual)
        return freedom, dof

    def _solve(self, noise: Array) -> tuple[Array, Array, float]:
        curvature, settings = self._curvature, self._curvature.settings
        precondition, variance = self._sketch.preconditioner(noise), self._prior_scale**2
        data_part = self._data_part(noise)
        curvature.monitor.begin_phase("Solving for the samples", USUAL_PASSES, settings.rtol)

        def start(select: Selection) -> tuple[Iterator[Iterate], Array]:
            """A solver that begins from the true residual, and dof at the present solution."""
            residual, dof = self.right_hand_side(noise), np.zeros(len(noise))
            if self.solution is None:
                self.solution = tf.zeros_like(residual)
            else:
                image, dof = curvature.product(self.solution, noise)
                residual -= self.solution / variance + image

            def product(vectors: Tensor) -> Tensor:
                return vectors / variance + curvature.product(vectors, noise, select)[0]

            xla = curvature.linear.products.xla_for_vectors
            return conjugate_gradients(product, precondition, self.solution, residual, xla=xla), dof

        def take(state: Iterate) -> None:
            size = float(tf.reduce_mean(row_dots(state.solution, data_part)))  # Also dof.
            error = float(tf.reduce_mean(row_dots(state.residual, state.preconditioned)))
            check_finite(error)
            self.solution, self.residual = state.solution, (abs(error) / max(size, 1)) ** 0.5
            if size:
                self._stopped |= curvature.monitor.on_residual(self.residual)

        def spent() -> bool:
            return self._stopped or iterations >= settings.max_iterations

        # The solver's running residual drifts from the true one, which has the last word. If a
        # fresh start has not even halved that, rounding is the limit. Only the first run of the
        # solver leaves out examples, so a later run corrects the result if that costs too much.
        most_examples = self._sketch.without_negligible(noise, _NEGLIGIBLE * settings.rtol)
        iterations, previous = 0, np.inf
        while True:
            states, dof = start(iter if iterations else most_examples)
            take(next(states))
            if self.residual <= settings.rtol or self.residual > previous / 2 or spent():
                return self._freedom(noise, dof), dof, self.residual
            previous = self.residual if iterations else np.inf
            while self.residual > 0.85 * settings.rtol and not spent():
                take(next(states))
                curvature.backup.save(self._name, [self.solution])
                iterations += 1
            del states

    def _data_part(self, noise: Array) -> Tensor:
        parts = zip(self._label_noise, noise, strict=True)
        return sum(tf.cast(draws, self._dtype) / float(scale) for (draws, _), scale in parts)

    def _freedom(self, noise: Array, dof: Array) -> Array:
        """NK − dof as the mean of ‖z₂ − BᵀJc‖², which is unbiased and, unlike a difference, > 0."""
        totals = self._curvature.totals
        solution = tf.cast(self.solution, tf.float64)
        squares = [
            square
            - 2 * float(tf.reduce_mean(row_dots(tf.cast(draws, tf.float64), solution))) / scale
            for (draws, square), scale in zip(self._label_noise, noise, strict=True)
        ]
        # An example of weight w has one draw of z₂, and counts w times.
        return np.array(squares) + dof + totals.labels - totals.rows


def solve_for_scales(
    curvature: Curvature, prior: Prior, sketch: Callable[[], Sketch]
) -> tuple[Scales, float]:
    """The scales and the solver's residual, for the methods that replace G.

    Their own dof would be wrong; a sketch's cannot even exceed its rank. So a scale that depends
    on it takes real solves, with few samples unless there are few labels.
    """
    given, totals = curvature.settings.noise, curvature.totals
    if not estimates_scales(curvature, prior):
        return Scales.given(given), 0.0
    count = min(curvature.settings.num_samples, max(SCALE_PROBES, int(20_000 / totals.rows.min())))
    sampler = Sampler(curvature, prior, sketch(), count)
    return settle_scales(curvature, prior, sampler.solve, _SCALE_TOLERANCE), sampler.residual
