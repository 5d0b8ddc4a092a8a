"""σ(x): a factor on the noise whose logarithm is linear in the last hidden features.

The features are standardised, so rescaling the network changes nothing. The fit is a ridge
regression under a t distribution, which keeps a few outliers from deciding it. Features and result
are both held to the range that they had in the fit.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor

_RIDGE, _DEGREES, _FOLDS = 30.0, 8.0, 4
_LEAST_VARIATION = 1e-5
"""Of a feature's size. Less is rounding."""


class Varying(NamedTuple):
    """Its factors have a root mean square of 1 in each column, on the rows of its fit."""

    feature_range: Tensor
    """(2, D)."""
    coefficients: Tensor
    """(D, K), of the features less the low end of their range."""
    log_range: Tensor
    """(2, K)."""
    offset: Tensor

    def factors(self, features: Tensor) -> Tensor:
        low, high = self.feature_range[0], self.feature_range[1]
        held = tf.clip_by_value(tf.cast(features, tf.float64), low, high) - low
        logs = tf.einsum("...d,dk->...k", held, self.coefficients)
        return tf.exp(tf.clip_by_value(logs, self.log_range[0], self.log_range[1]) + self.offset)


def fit_varying(features: Array, residuals: Array, weight: Array) -> Varying:
    """From (n, D), (n, K) and (n,)."""
    features, share = features.astype(float), weight / weight.sum()
    centred = features - share @ features
    deviations = np.sqrt(share @ centred**2)
    varies = deviations > _LEAST_VARIATION * np.abs(features).max(0)
    scales = varies / np.where(varies, deviations, 1)
    slopes = _regression(centred * scales, _relative_squares(residuals, share), weight)
    # An extreme is one example's value, so both ranges are rounded: the features' one outwards,
    # to a quarter of a deviation, and that of σ inwards, to 5%.
    quarters = 4 * centred * scales
    steps = np.stack([np.floor(quarters.min(0)), np.ceil(quarters.max(0))])
    ends = share @ features + deviations * varies * steps / 4
    coefficients = scales[:, None] * slopes / 2
    logs = (features - ends[0]) @ coefficients
    least, most = np.sort([np.ceil(20 * logs.min(0)), np.floor(20 * logs.max(0))], 0) / 20
    logs = logs.clip(least, most)
    offset = -most - np.log(share @ np.exp(2 * (logs - most))) / 2
    return Varying(*map(tf.constant, (ends, coefficients, np.stack([least, most]), offset)))


def beats_constant(
    features: Array, residuals: Array, weight: Array, example: Array, errors: int
) -> bool:
    """Whether on examples that it was not fitted to it gains so many standard errors."""
    example = np.unique(example, return_inverse=True)[1]
    if example.max() < 10 * _FOLDS:
        return False
    gains, share = np.zeros(len(weight)), weight / weight.sum()
    factors = np.ones(residuals.shape)
    for fold in range(_FOLDS):
        held = example % _FOLDS == fold
        varying = fit_varying(features[~held], residuals[~held], weight[~held])
        factors[held] = varying.factors(features[held])
    for sign, factor in ((1, np.ones(1)), (-1, factors)):
        squares = (residuals / factor) ** 2
        scale = share @ squares + 1e-300
        for _ in range(10):  # The EM algorithm for the scale of a t distribution.
            scale = share @ (squares * (_DEGREES + 1) / (_DEGREES + squares / scale)) + 1e-300
        gains += sign * weight * _loss(squares / scale, np.log(scale * factor**2)).sum(1)
    sums = np.bincount(example, gains)
    return bool(sums.sum() > errors * sums.std() * np.sqrt(len(sums)))


def _relative_squares(residuals: Array, share: Array) -> Array:
    """With a floor, or a residual of exactly 0 would pull σ down without end."""
    return np.asarray(residuals**2 / (share @ residuals**2 + 1e-300) + 1e-8)


def _loss(squares: Array, log_variance: Array) -> Array:
    return np.asarray((log_variance + (_DEGREES + 1) * np.log1p(squares / _DEGREES)) / 2)


def _regression(x: Array, squares: Array, weight: Array) -> Array:
    """The slopes of log σ². In coordinates that whiten the expected Hessian it takes few steps."""
    values, vectors = np.linalg.eigh((x.T * weight) @ x)
    basis = vectors / np.sqrt(values.clip(0) / 2 + _RIDGE)
    design = np.c_[np.full(len(x), np.sqrt(2 / weight.sum())), x @ basis]
    penalty = np.r_[0, _RIDGE * np.sum(basis**2, 0)][:, None]

    def objective(flat: Array) -> tuple[float, Array]:
        u = flat.reshape(len(penalty), -1)
        logs = design @ u
        z = squares * np.exp(-logs.clip(-100))
        slope = weight[:, None] * (1 - (_DEGREES + 1) * z / (_DEGREES + z)) / 2
        value = np.sum(weight @ _loss(z, logs)) + np.sum(penalty * u**2) / 2
        return float(value), (design.T @ slope + penalty * u).ravel()

    start = np.zeros(len(penalty) * squares.shape[1])
    found = scipy.optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", options={"ftol": 0, "gtol": 1e-3}
    )
    return np.asarray(basis @ found.x.reshape(len(penalty), -1)[1:])
