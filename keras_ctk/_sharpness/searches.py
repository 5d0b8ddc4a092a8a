"""Measures from searches over perturbations of the weights."""

import math
from collections.abc import Callable

import numpy as np

from keras_ctk._base import seeds
from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import check_finite
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._sharpness.loss import LossLandscape

_NOISE_FLOOR = 1e-6
_LOG_RANGE = math.log(1e7)


class CannotSearch(ValueError):
    """The error is on the same side of the threshold however far the weights move."""


def adaptive(landscape: LossLandscape, radius: float, steps: int) -> Estimate:
    """Finds the largest rise of the loss within `radius`, by projected gradient ascent.

    The reported error is how much the second half of the steps added to the result.
    """
    size = np.abs(landscape.weights).astype(np.float64)
    base, gradient, _ = landscape.slope(0 * size)
    # At an exact minimum the gradient is zero, so noise is added to the first direction.
    noise = seeds.generator(landscape.curvature.settings.seed, "ascent").standard_normal(len(size))
    change, losses = radius * _unit(_unit(size * gradient) + 0.1 * _unit(noise * (size > 0))), []
    for _ in range(steps):
        loss, gradient, _ = landscape.slope(size * change)
        check_finite(loss)
        losses.append(loss)
        change = change + 4 * radius * _unit(size * gradient)
        change *= radius / max(radius, float(np.linalg.norm(change)))
    best = max(base, *losses)
    return Estimate(best - base, best - max(base, *losses[: (steps + 1) // 2]))


def measure(
    landscape: LossLandscape,
    worst_case: bool,
    relative: bool,
    threshold: float,
    effort: int,
    rtol: float,
) -> Estimate:
    """Computes one of the four measures of Jiang et al. See `_largest_scale` for the arguments."""
    scale = _largest_scale(landscape, worst_case, relative, threshold, effort, rtol)
    value, theta = scale.value**-2, landscape.weights.astype(np.float64)
    if not relative:
        value *= float(theta @ theta) / 4 * (math.log(2 * len(theta)) if worst_case else 1)
    return Estimate(value, 2 * value * scale.stderr / scale.value)


def _largest_scale(
    landscape: LossLandscape,
    worst_case: bool,
    relative: bool,
    threshold: float,
    effort: int,
    rtol: float,
) -> Estimate:
    """Finds the largest scale s of a perturbation that keeps the error rate under `threshold`.

    Args:
        landscape: The error rate as a function of the weights.
        worst_case: True searches for the worst perturbation in a box. False draws Gaussian noise.
        relative: True gives a weight θ the scale √(s²θ² + 1e-6). False gives every weight s.
        threshold: The error rate to stay under.
        effort: The number of steps of gradient ascent, or of draws of noise.
        rtol: The relative resolution of 1/s².
    """
    theta = landscape.weights.astype(np.float64)
    if not any(likelihood.classifies for likelihood in landscape.curvature.likelihoods):
        raise ValueError(
            "This measure searches on the error rate, and a regression model has none. Use "
            "`adaptive_sharpness` or one of the traces."
        )
    if (error := landscape.error(0 * theta)) > threshold:
        raise CannotSearch(
            f"The search cannot start: the training error is {error:.1%} already, above the "
            f"threshold of {threshold:.1%}. Train further, or raise `threshold`."
        )
    known: dict[float, Array] = {}

    def errors_at(log: float) -> Array:
        if log not in known:
            scale = math.exp(log) + 0 * theta
            scale = np.sqrt((scale * theta) ** 2 + _NOISE_FLOOR) if relative else scale
            search = _worst_error if worst_case else _noisy_errors
            known[log] = np.atleast_1d(search(landscape, scale, effort, threshold))
        return known[log]

    typical = 1.0 if relative else float(np.sqrt(np.mean(theta**2))) or 1.0
    start = math.log(typical * (0.01 if worst_case else 0.3))
    low, high = _bisect(lambda log: errors_at(log).mean() <= threshold, start, rtol / 2)
    middle, spread = (low + high) / 2, 0.0
    if not worst_case:
        # How far the crossing would move if the mean error were off by its standard error.
        slope = (errors_at(low + 0.2).mean() - errors_at(low - 0.2).mean()) / 0.4
        noise = errors_at(low).std(ddof=1) / math.sqrt(effort)
        spread = noise / slope if slope > 0 else 0.2
    return Estimate(math.exp(middle), math.exp(middle) * math.hypot(spread, (high - low) / 2))


def _bisect(under: Callable[[float], bool], start: float, width: float) -> tuple[float, float]:
    """Returns an interval, at most `width` wide, in which `under` turns from True to False."""
    rising, edge = under(start), start
    while under(following := edge + (1.4 if rising else -1.4)) == rising:
        edge = following
        if abs(edge - start) > _LOG_RANGE:
            raise CannotSearch(
                "The error stays under the threshold however large the perturbation is. Lower "
                "`threshold` to under the error of guessing."
                if rising
                else "The search cannot start: the least perturbation takes the error above the "
                "threshold. Train further, or raise `threshold`."
            )
    low, high = sorted((edge, following))
    while high - low > width:
        middle = (low + high) / 2
        low, high = (middle, high) if under(middle) else (low, middle)
    return low, high


def _noisy_errors(landscape: LossLandscape, scale: Array, draws: int, _: float) -> list[float]:
    """Returns the error rate under each draw of Gaussian noise.

    The same draws are used at every scale, so that the search follows one fixed curve.
    """
    rng = seeds.generator(landscape.curvature.settings.seed, "noise")
    return [landscape.error(scale * rng.standard_normal(len(scale))) for _ in range(draws)]


def _worst_error(
    landscape: LossLandscape, scale: Array, steps: int, threshold: float
) -> list[float]:
    """Returns the highest error rate that signed gradient ascent on the loss finds in the box.

    The ascent stops early once the error rate is above the threshold.
    """
    change, worst = 0 * scale, 0.0
    for step in range(steps + 1):
        _, gradient, error = landscape.slope(scale * change)
        worst = max(worst, error)
        if worst > threshold:
            break
        change = np.clip(change + np.sign(gradient) / (1 + step) ** 0.5, -1, 1)
    return [worst]


def _unit(vector: Array) -> Array:
    return vector / (np.linalg.norm(vector) or 1)
