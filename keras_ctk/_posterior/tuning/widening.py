"""For regression, the widest scales that the validation data does not reject.

Validation data near the training data says little about α. The value that is best on it is often
so small that intervals stop widening away from the data.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.optimize
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._data.batch import Batch
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._posterior.tuning.calibration import CalibrationFit, HeadTuner

_WIDEST = math.log(20)
_NARROWEST = math.log(0.01)
_HALVINGS = 4


def widest_prior(
    loss: Callable[[Array], float], best: Array, with_noise: bool, stderr: float
) -> Array:
    """Log-factors on α and σ: the largest α whose loss is within a standard error of the best's.

    `with_noise` first moves to at least the untuned α and σ, if that is within it too.
    """
    limit = loss(best) + stderr
    if with_noise:
        prior, noise = max(best[0], 0.0), best[1]
        if best[0] < 0:
            noise = scipy.optimize.minimize_scalar(
                lambda log: loss(np.array([0, log])),
                bounds=(noise - 1, noise + 0.1),
                options={"xatol": 0.01},
            ).x
        trials = np.array([[prior, max(noise, 0)], [prior, noise]])
        best = next((each for each in trials if loss(each) <= limit), best)
    return np.array([_widest(lambda log: loss(np.array([log, best[1]])), best[0], limit), best[1]])


def widest_spread(
    head: HeadTuner, rows: Batch, best: CalibrationFit, default: Calibration, names: list[str]
) -> Calibration:
    """At least the untuned σ and spread, unless that costs a standard error, and then wider.

    A large spread can stand in for σ, and the best fit to few labels then has no noise at all.
    Unlike a wider prior it also widens intervals near the data, so beyond 1 it grows only by its
    own standard error, which costs half a nat.
    """
    limit = best.loss + head.standard_error(rows, best.calibration)

    def at_least(fit: CalibrationFit, name: str, least: Tensor, free: list[str]) -> CalibrationFit:
        raised = {name: tf.maximum(getattr(fit.calibration, name), least)}
        return head.best(rows, fit.calibration._replace(**raised), free)

    if "noise" in names and np.any(best.calibration.noise < default.noise):
        start = best._replace(calibration=best.calibration._replace(spread=default.spread))
        raised = at_least(start, "noise", default.noise, ["spread"])
        best = raised if raised.loss <= limit else best
    if np.min(best.calibration.spread) < 1:
        raised = at_least(best, "spread", default.spread, [])
        best = raised if raised.loss <= limit else best

    def wider(log: float) -> CalibrationFit:
        return at_least(best, "spread", np.exp(log), [])

    least, limit = (
        np.log(np.min(best.calibration.spread)),
        best.loss + rows.weight.mean() / 2,
    )
    return wider(_widest(lambda log: wider(log).loss, least, limit)).calibration


def _widest(loss: Callable[[float], float], start: float, limit: float) -> float:
    """The largest logarithm of a scale, from `start` on, at which the loss is within the limit."""
    if start >= _WIDEST or loss(_WIDEST) <= limit:
        return max(start, _WIDEST)
    found, low, high = start, max(start, _NARROWEST), _WIDEST
    for _ in range(_HALVINGS + (start < 0)):
        middle = (low + high) / 2
        if loss(middle) <= limit:
            found = low = middle
        else:
            high = middle
    return found
