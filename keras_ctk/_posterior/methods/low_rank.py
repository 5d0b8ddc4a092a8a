"""Samples of the posterior with a sketch in place of G. They need no solve.

The sketch misses the curvature outside its rows, so the variance comes out too large, and more so
as α grows.
"""

from dataclasses import replace
from typing import ClassVar

import tensorflow as tf

from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.sketch import Sketch
from keras_ctk._curvature.sketch_rows import row_products, scaled_rows
from keras_ctk._linalg.cg import Operator
from keras_ctk._posterior.cost import Cost
from keras_ctk._posterior.covariance import Solution
from keras_ctk._posterior.methods.rto import SCALE_PROBES, solve_for_scales
from keras_ctk._posterior.methods.sampled import Sampled, solver_cost, standard_normal
from keras_ctk._posterior.noise.scales import Scales, first_noise
from keras_ctk._posterior.prior import Prior


class Sketched(Sampled):
    name: ClassVar[str] = "low_rank"

    @classmethod
    def cost(cls, curvature: Curvature, solves_scales: bool) -> Cost:
        return solver_cost(curvature, True, SCALE_PROBES * solves_scales)

    @classmethod
    def fit(cls, curvature: Curvature, prior: Prior) -> Solution:
        first = Sketch(curvature, first_noise(curvature, prior), prior.scale)
        scales, residual = solve_for_scales(curvature, prior, lambda: first)
        solution = cls._solution(curvature, prior.scale, first.at(scales.noise), scales)
        return replace(solution, residual=residual)

    def updated(self, curvature: Curvature) -> tuple[Solution, Operator]:
        if not self.rows:
            raise ValueError(
                'A "low_rank" posterior needs some of its training inputs for `update`, and files '
                "and pickles leave those out. Save it with `include_examples=True`, or call `fit` "
                'on all the data. The methods "exact" and "kronecker" need no inputs.'
            )
        scale, noise = self.prior_scale, curvature.settings.noise
        rows = scaled_rows(self.rows, 1 / scale)
        sketch = Sketch(curvature, noise, scale, rows)
        apply, transpose = row_products(curvature, rows)
        solution = self._solution(curvature, scale, sketch, Scales.given(noise))
        return solution, lambda vectors: tf.cast(transpose(apply(vectors)), vectors.dtype)

    @classmethod
    def _solution(
        cls, curvature: Curvature, scale: float, sketch: Sketch, scales: Scales
    ) -> Solution:
        draws = sketch.root(scales.noise)(standard_normal(curvature, sketch.dtype))
        samples = tf.cast(draws, curvature.linear.dtype)
        covariance = cls(scale, samples, *sketch.relative_to_prior(scales.noise))
        return Solution(covariance, scales, sketch.preconditioner(scales.noise), sketch.dtype)
