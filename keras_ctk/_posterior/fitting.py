"""From a curvature to a posterior: the covariance, the mean, the calibration and the report."""

from collections.abc import Sequence
from dataclasses import replace

from keras_ctk._base.types import Array, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.examples import Examples
from keras_ctk._jacobian import forward_difference
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._likelihoods.base import calibration_at
from keras_ctk._posterior.covariance import Covariance, Solution
from keras_ctk._posterior.diagnostics import warn_if_unsettled
from keras_ctk._posterior.divergence import divergence
from keras_ctk._posterior.fitted import Posterior
from keras_ctk._posterior.linearised import LinearisedPredictor, is_faster_by_rows
from keras_ctk._posterior.mean_shift import check_shiftable, find_mode
from keras_ctk._posterior.methods import METHODS
from keras_ctk._posterior.noise.model import Noise
from keras_ctk._posterior.noise.residuals import (
    Candidate,
    candidates,
    sample_residuals,
    with_noise_fits,
)
from keras_ctk._posterior.noise.scales import Scales
from keras_ctk._posterior.prior import Prior
from keras_ctk._posterior.report import report_of
from keras_ctk._posterior.tuning.default_width import with_default_width
from keras_ctk._posterior.tuning.recording import record
from keras_ctk._posterior.tuning.search import tune
from keras_ctk._prediction.ensemble import Ensemble


def fit_posterior(
    curvature: Curvature, prior: Prior, method: str, shift_mean: bool, validation: Examples | None
) -> tuple[Posterior, Scales]:
    """Returns the posterior, and the scales that its curvature was computed at."""
    METHODS[method].check_memory(curvature)
    if shift_mean:
        check_shiftable(curvature.likelihoods)
    if not METHODS[method].is_worth_compiling:
        curvature = replace(curvature, linear=curvature.linear.for_few_passes())
    residuals = sample_residuals(curvature)
    curvature = with_noise_fits(curvature, prior, residuals)
    solution = METHODS[method].fit(curvature, prior).at_settled_scales()
    curvature = replace(curvature, linear=solution.covariance.linearisation(curvature.linear))
    warn_if_unsettled(solution.scales)
    centre = prior.centre(curvature.linear)
    mean, residual = find_mode(curvature, solution, centre) if shift_mean else (None, 0.0)
    noises = list(candidates(curvature, residuals, solution.scales, validation is not None))
    predictor = untuned_predictor(curvature, solution, mean, noises)
    if prior.adapts_to_training_data:
        predictor = with_default_width(predictor, curvature, validation is not None)
    familiarity = None
    if validation is not None:
        recorded = record(predictor, validation, curvature.settings, curvature.monitor)
        familiarity = recorded.familiarity
        predictor = tune(predictor, recorded, prior, curvature, [e.constant for e in noises])
    posterior = posterior_of(curvature, predictor, max(residual, solution.residual))
    evidence = predictor.covariance.log_evidence(curvature, prior) if prior.zero_mean else None
    report = replace(posterior.report, tuned=validation is not None)
    posterior = replace(posterior, report=report, familiarity=familiarity, log_evidence=evidence)
    return posterior, solution.scales


def untuned_predictor(
    curvature: Curvature, solution: Solution, mean: Tensor | None, heads: Sequence[Candidate] = ()
) -> LinearisedPredictor:
    heads = heads or [Candidate(Noise(), calibration_at(each)) for each in solution.scales.noise]
    noises, calibrations, _ = map(list, zip(*heads, strict=True))
    model, budget = (curvature.linear, curvature.likelihoods), curvature.settings.memory_budget
    by_rows = is_faster_by_rows(curvature.linear, solution.covariance)
    step = 0.0 if by_rows else difference_step(curvature.linear, solution.covariance)
    return LinearisedPredictor(
        *model, solution.covariance, mean, calibrations, noises, budget, step, by_rows
    )


def difference_step(linear: Linearisation, covariance: Covariance) -> float:
    """Returns the step for forward differences, or 0 unless they are faster and accurate."""
    if not (covariance.num_samples and forward_difference.is_faster(linear.products, linear.flow)):
        return 0.0
    samples = covariance.tensors()["samples"]
    return forward_difference.best_step(
        linear.products, linear.point, linear.signature.probe, samples
    )


def posterior_of(
    curvature: Curvature, predictor: LinearisedPredictor, residual: float
) -> Posterior:
    """Returns the posterior with its report, and warns if a solver did not converge."""
    rtol, covariance = curvature.settings.rtol, predictor.covariance
    if residual > rtol:
        warn(
            f"The solver did not converge: its relative error is {residual:.2g}, and `rtol` "
            f"is {rtol:g}. Raise `max_iterations` or `rank`, lower `prior_scale`, or use "
            '`method="exact"`. If the error has stopped falling, float32 is the limit: raise '
            "`rtol`, or build the model in float64."
        )
    report = report_of(
        predictor,
        method=covariance.name,
        prior_scale=float(covariance.prior_scale),
        num_weights=curvature.linear.size,
        passes=curvature.monitor.passes,
        residual=float(residual),
        converged=bool(residual <= rtol),
        xla=curvature.linear.xla_use.always,
        sampling_error=(2 * covariance.num_samples) ** -0.5 if covariance.num_samples else 0.0,
        tuned=False,
        num_examples=curvature.examples.count,
        stored_inputs=sum(batch.size for batch in covariance.rows),
    )
    return Posterior(Ensemble(predictor), report)


def with_kl(curvature: Curvature, prior: Prior, posterior: Posterior, noise: Array) -> Posterior:
    kl = divergence(curvature, prior, posterior.predictor, noise)
    report = replace(posterior.report, passes=curvature.monitor.passes)
    return replace(posterior, kl=kl, report=report)
