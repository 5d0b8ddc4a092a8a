"""The scales that come from the training data: the fixed point of σ² = RSS/(NK − dof).

The plain training residual, RSS/NK, is far too small for a network that can fit its data. dof is
the effective number of weights, tr(GΣ), which itself depends on σ. The α of greatest evidence is
part of the same fixed point, through α² = ‖θ‖²/dof.

A method keeps the α that it started with. Multiplying α and every σ by one factor only multiplies
the posterior's standard deviations by it, so that is applied afterwards.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._posterior.prior import Prior

_MOST_ROUNDS = 60


class Scales(NamedTuple):
    noise: Array
    """σ for each head, over `factor`."""
    freedom: Array
    """NK − dof for each head whose σ was estimated, and NaN for the others."""
    factor: float = 1.0
    settled: bool = True

    @classmethod
    def given(cls, noise: Array) -> "Scales":
        return cls(noise, np.full(len(noise), np.nan))


def first_noise(curvature: Curvature, prior: Prior) -> Array:
    """The given σ, or else the training residual, which is the least that σ can turn out to be."""
    given, totals = curvature.settings.noise, curvature.totals
    if np.any(np.isnan(given) & (totals.loss == 0)):
        raise ValueError(
            "The model fits the labels exactly, so the noise cannot be estimated from them. Pass "
            "`noise_scale`."
        )
    if prior.rule == "follows noise":
        return np.ones(1)
    return np.where(np.isnan(given), np.sqrt(2 * np.abs(totals.loss) / totals.labels), given)


def settle_scales(
    curvature: Curvature,
    prior: Prior,
    counts_at: Callable[[Array], tuple[Array, Array]],
    tolerance: float,
) -> Scales:
    """`counts_at(noise)` gives NK − dof and dof for each head. Its last call is at the result.

    In the logarithms the map falls with a slope between −1 and 0, so plain iteration can swing
    back and forth for ever. Damped steps do not.
    """
    settings, totals = curvature.settings, curvature.totals
    auto, evidence = np.isnan(settings.noise), prior.rule == "evidence"
    squared_norm = float(np.sum(np.square(prior.centre(curvature.linear), dtype=np.float64)))
    logs, previous = np.log([*first_noise(curvature, prior), 1.0]), None
    for _ in range(_MOST_ROUNDS):
        noise, factor = np.exp(logs[:-1] - logs[-1]), float(np.exp(logs[-1]))
        freedom, dof = counts_at(noise)
        freedom = np.where(auto, np.maximum(freedom, 1e-12 * totals.labels), np.nan)
        wanted = np.sqrt(2 * np.abs(totals.loss) / freedom)
        if prior.rule == "follows noise":
            return Scales(noise, freedom, float(wanted[0]))
        widening = np.sqrt(squared_norm / dof.sum()) / prior.scale if evidence else 1.0
        gap = np.nan_to_num(np.log([*wanted, widening]) - logs)
        if np.abs(gap).max() <= tolerance:
            return Scales(noise, freedom, factor)
        slope = np.full(len(gap), -1.5)
        if previous is None:
            slope[:-1] = np.nan_to_num(freedom / totals.labels - 2, nan=-1).clip(-2, -1)
        elif not evidence:
            moved = previous[0] != 0
            slope[moved] = np.minimum((gap - previous[1])[moved] / previous[0][moved], -1)
        step = np.clip(-gap / slope, -5, 5)
        logs, previous = logs + step, (step, gap)
    return Scales(noise, freedom, factor, settled=False)


def estimates_scales(curvature: Curvature, prior: Prior) -> bool:
    """Whether σ or α is to come from the training data."""
    return bool(np.isnan(curvature.settings.noise).any()) or prior.rule == "evidence"
