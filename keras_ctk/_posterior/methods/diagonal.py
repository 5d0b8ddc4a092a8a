"""Samples of the posterior with diag(G) in place of G.

Weights that the data pins down only together look free one by one, so on the training data the
variance of the outputs is usually far too large.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.diagonal import MOST_EXACT_OUTPUTS, summed_diagonal
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.sketch import Sketch
from keras_ctk._linalg.cg import Operator
from keras_ctk._posterior.cost import PER_EXAMPLE_GRADIENT, Cost
from keras_ctk._posterior.covariance import Solution
from keras_ctk._posterior.methods.rto import SCALE_PROBES, solve_for_scales
from keras_ctk._posterior.methods.sampled import Sampled, solver_cost, standard_normal
from keras_ctk._posterior.noise.scales import Scales, first_noise
from keras_ctk._posterior.prior import Prior


class Diagonal(Sampled):
    name: ClassVar[str] = "diagonal"

    @classmethod
    def cost(cls, curvature: Curvature, solves_scales: bool) -> Cost:
        cost = solver_cost(curvature, solves_scales, SCALE_PROBES * solves_scales)
        outputs = curvature.num_outputs
        gradients = curvature.examples.count * (outputs if outputs <= MOST_EXACT_OUTPUTS else 1)
        forwards = cost.forwards + PER_EXAMPLE_GRADIENT * gradients
        return cost._replace(passes=cost.passes + 1, forwards=forwards, traces=cost.traces + 10)

    @classmethod
    def fit(cls, curvature: Curvature, prior: Prior) -> Solution:
        # Only a solve needs the sketch; the diagonal is of no use as a preconditioner.
        sketch = functools.cache(
            lambda: Sketch(
                curvature, first_noise(curvature, prior), prior.scale, only_preconditions=True
            )
        )
        scales, residual = solve_for_scales(curvature, prior, sketch)
        relative = prior.scale**2 * summed_diagonal(curvature, scales.noise, "true").numpy()

        def precondition(vectors: Tensor) -> Tensor:
            return sketch().preconditioner(scales.noise)(vectors)

        covariance = cls._drawn(curvature, prior.scale, relative)
        return Solution(covariance, scales, precondition, residual=residual)

    def updated(self, curvature: Curvature) -> tuple[Solution, Operator]:
        variance, noise = self.prior_scale**2, curvature.settings.noise
        relative = self.relative + variance * summed_diagonal(curvature, noise, "true").numpy()
        # Where the earlier posterior is a standard normal, a sketch of the new data preconditions.
        deviations = np.sqrt(variance / (1 + self.relative))
        whitened = replace(curvature, linear=curvature.linear.scaled(deviations))
        inverse = Sketch(whitened, noise, 1.0, only_preconditions=True).preconditioner(noise)
        covariance, scales = self._drawn(curvature, self.prior_scale, relative), Scales.given(noise)
        solution = Solution(covariance, scales, lambda v: deviations * inverse(deviations * v))
        return solution, lambda vectors: self.relative / variance * vectors

    def redrawn(self, count: int, rng: np.random.Generator) -> Iterator[Self]:
        deviations = self.prior_scale / np.sqrt(1 + self.relative)
        while True:
            draws = rng.standard_normal((count, len(deviations)), np.float32) * deviations
            yield replace(self, samples=tf.constant(draws, self.samples.dtype))

    @classmethod
    def _drawn(cls, curvature: Curvature, scale: float, relative: Array) -> Self:
        draws = standard_normal(curvature, curvature.linear.dtype.name)
        return cls(scale, draws * tf.cast(scale / (1 + relative) ** 0.5, draws.dtype), relative)
