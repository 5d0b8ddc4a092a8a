"""The KL divergence of a posterior from its prior: μᵀμ/2α² + ½Σh(βᵢ).

h(β) = β − log β − 1, and βᵢ = 1/(1 + α²λᵢ) is the share of the prior's variance that is left
along an eigenvector of G. α²λᵢ is its relative eigenvalue.
"""

from typing import NamedTuple

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.spectrum import quadrature
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._linalg.lanczos import Quadrature
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._posterior.prior import Prior

_PROBES = 8
_MOST_HIDDEN = 0.3
"""The relative eigenvalue that may be lost in rounding."""


class Divergence(NamedTuple):
    """The two terms, and the standard error of the second."""

    perturbation: float
    sharpness: float
    stderr: float = 0.0

    def total(self, spread: float = 1.0) -> float:
        """The KL, if a tuned `spread` multiplies the prior's deviations as the posterior's."""
        return self.perturbation / spread**2 + self.sharpness


def sharpness_terms(relative: Array) -> Array:
    """½h(β) for each."""
    return (np.log1p(relative) - relative / (1 + relative)) / 2


def divergence(
    curvature: Curvature, prior: Prior, predictor: LinearisedPredictor, noise: Array
) -> Divergence:
    """If the covariance does not know its eigenvalues, passes over the data estimate the sum."""
    scale, relative = predictor.covariance.prior_scale, predictor.covariance.relative_eigenvalues()
    mean = np.asarray(0.0 if predictor.mean is None else predictor.mean, np.float64)
    perturbation = float(np.sum((mean - prior.centre(curvature.linear)) ** 2)) / (2 * scale**2)
    if relative is not None:
        return Divergence(perturbation, float(sharpness_terms(relative).sum()))
    estimate = _estimate(curvature, noise, scale)
    return Divergence(perturbation, estimate.value, estimate.stderr)


def _estimate(curvature: Curvature, noise: Array, scale: float) -> Estimate:
    def terms(eigenvalues: Array) -> Array:
        return sharpness_terms(scale**2 * eigenvalues)

    def enough(found: Quadrature) -> bool:
        value, probe_error, gap = found.parts(terms)
        # In the first steps all nodes are far from the small eigenvalues, and the rules can cross.
        _, _, log_gap = found.parts(lambda values: np.log1p(scale**2 * values) / 2)
        return gap <= max(probe_error, 1e-3 * value) and log_gap <= 0.2 * value + 1e-2

    found, converged = quadrature(curvature, noise, _PROBES, enough)
    estimate = found.total(terms)
    if scale**2 * found.floor > _MOST_HIDDEN:
        count = min(curvature.linear.size, float(curvature.totals.rows.sum()))
        hidden = count * float(terms(np.array(found.floor)))
        estimate = Estimate(estimate.value, float(np.hypot(estimate.stderr, hidden)))
        warn(
            "The curvature spans more than the weights' precision can resolve, so the KL's "
            f"sharpness term, {estimate}, may be far too low. Standardise the inputs, lower "
            '`prior_scale`, build the model in float64, or use `method="exact"`.'
        )
    elif not converged:
        warn(
            f"The estimate of the KL's sharpness term did not converge: it is {estimate} at best. "
            "Raise `max_iterations` or `memory_budget`, or lower `prior_scale`."
        )
    return estimate
