"""For regression, the widest scales that the validation data does not reject.

Validation data near the training data says little about α. The value that is best on it is often
so small that intervals stop widening away from the data.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.optimize
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._data.batch import Batch
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._posterior.tuning.calibration import REJECTING, CalibrationFit, HeadTuner

_WIDEST = math.log(10)
_NARROWEST = math.log(0.01)
_HALVINGS = 4


def widest_prior(
    loss: Callable[[Array], float], best: Array, with_noise: bool, stderr: float
) -> Array:
    """Log-factors on α and σ: the largest α whose loss is within a standard error of the best's."""
    found = {best[0]: best[1]}

    def loss_at(log: float) -> float:
        found[log] = best[1]
        if with_noise:
            found[log] = scipy.optimize.minimize_scalar(
                lambda noise: loss(np.array([log, noise])),
                bounds=(best[1] - 1, best[1] + 0.5),
                options={"xatol": 0.01},
            ).x
        return loss(np.array([log, found[log]]))

    log = _widest(loss_at, best[0], loss(best) + stderr)
    return np.array([log, found[log]])


def widest_spread(
    head: HeadTuner, rows: Batch, best: CalibrationFit, names: list[str]
) -> Calibration:
    """The samples' own spread of 1, unless that costs a standard error, and then a little more.

    Unlike a wider prior, a wider spread also widens intervals near the data, so it gets only as far
    as a likelihood-ratio test allows.
    """
    others, start = [name for name in names if name != "spread"], best.calibration
    fits = {(log := math.log(np.min(start.spread))): best}

    def loss_at(log: float) -> float:
        wider = start._replace(spread=tf.maximum(start.spread, math.exp(log)))
        fits[log] = head.best(rows, wider, others)
        return fits[log].loss

    if log < 0 and loss_at(0.0) <= best.loss + head.standard_error(rows, start):
        log = 0.0
    return fits[_widest(loss_at, log, fits[log].loss + REJECTING * rows.weight.mean())].calibration


def noise_margin(rows: Batch) -> float:
    """A factor on σ that raises σ² by its standard error. Too small a σ is the worse mistake."""
    count = rows.weight.sum(dtype=float) ** 2 / np.sum(rows.weight**2, dtype=float)
    return float(1 + (2 / count) ** 0.5) ** 0.5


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
