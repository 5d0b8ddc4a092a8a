"""From held-out data to a bound: choosing Q, measuring it, and paying for each approximation."""

import math
from dataclasses import replace

from keras_ctk._bounds import formulas, held_out
from keras_ctk._bounds.result import Bound
from keras_ctk._bounds.tightening import GRID, tighten
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._posterior.fitted import Posterior
from keras_ctk._posterior.fitting import fit_posterior, posterior_of, untuned_predictor, with_kl
from keras_ctk._posterior.mean_shift import find_mode
from keras_ctk._posterior.methods.truncated import closed_form
from keras_ctk._posterior.prior import Prior

# The part of δ that pays for estimating the empirical error from draws.
_SAMPLING_SHARE = 0.1


def bound_error(
    unseen: Curvature,
    learning: Curvature,
    prior: Prior,
    method: str,
    rank: int,
    delta: float,
    certified: bool,
) -> tuple[Bound, Posterior]:
    """The bound, without a wrapper yet, and its posterior.

    Args:
        unseen: The held-out examples.
        learning: All the examples that the posterior learns from.
    """
    counted, tuned = held_out.count_examples(unseen), prior.rule == "tuned"
    n, grid = counted.n, len(GRID) if tuned else 1
    if tuned or certified:
        solution, residual = closed_form(learning, prior, method, rank), 0.0
        if tuned:
            covariance, mean = tighten(unseen, solution.covariance, rank, n, delta)
            solution = replace(solution, covariance=covariance)
        else:
            mean, residual = find_mode(learning, solution, prior.centre(learning.linear))
        posterior = posterior_of(learning, untuned_predictor(learning, solution, mean), residual)
    else:
        posterior, _ = fit_posterior(learning, prior, method, True, None)
    posterior = with_kl(learning, prior, posterior, learning.settings.noise)
    predictor, kl, draws = posterior.predictor, posterior.kl, 0
    assert kl is not None
    if certified:
        draws = held_out.number_of_draws(unseen)
        error = held_out.sampled_error(unseen, predictor, draws)
    else:
        error = held_out.expected_error(unseen, predictor)
    holdout = formulas.holdout(counted.network_error, n, delta, counted.all_or_nothing)
    result = Bound(
        bound=_value(error, kl.total(), n, draws, grid, delta),
        certified=certified,
        delta=delta,
        empirical_error=error,
        perturbation_kl=kl.perturbation,
        sharpness_kl=kl.sharpness,
        kl_stderr=kl.stderr,
        num_examples=n,
        num_draws=draws,
        grid_size=grid if certified else 1,
        prior_scale=posterior.report.prior_scale,
        network_error=counted.network_error,
        holdout_bound=float(holdout),
        guess_error=counted.guess_error,
        posterior=None,
    )
    return result, posterior


def terms(result: Bound) -> dict[str, float]:
    """What each thing that a bound pays for adds to those before it. They sum to the bound."""
    error, counts = result.empirical_error, (result.num_examples, result.num_draws)
    without_kl, with_mean = (
        _value(error, kl, *counts, result.grid_size, result.delta)
        for kl in (0.0, result.perturbation_kl)
    )
    return {
        "held-out error": error,
        "few examples": without_kl - error,
        "moving the mean": with_mean - without_kl,
        "sharpness": result.bound - with_mean,
    }


def _value(error: float, kl: float, n: int, draws: int, grid: int, delta: float) -> float:
    """The certificate, or without draws equation 8."""
    if not draws:
        return min(formulas.mcallester(error, kl, n, delta), 1.0)
    sampling = _SAMPLING_SHARE * delta
    upper = float(formulas.kl_inverse(error, math.log(grid / sampling) / (n * draws)))
    return formulas.kl_inverse_bound(upper, kl, n, (delta - sampling) / grid)
