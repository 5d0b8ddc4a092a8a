"""Choosing μ, D and α to make the bound small, by L-BFGS with one pass for each step.

The error of a draw is replaced by a smooth surrogate, 1 − ΠΦ(margin/deviation) over the wrong
classes. That only steers the search: the result is certified afresh.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.optimize
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._bounds import errors, formulas
from keras_ctk._curvature.ggn import Curvature, check_finite
from keras_ctk._data.batch import Batch
from keras_ctk._data.recording import Recording
from keras_ctk._data.run import Feed, each, total
from keras_ctk._data.step import Step
from keras_ctk._jacobian.routes import Point
from keras_ctk._likelihoods.scores import hard
from keras_ctk._posterior.covariance import Covariance
from keras_ctk._posterior.divergence import sharpness_terms

GRID = 2.0 ** (np.arange(-28, 4) / 2)
"""The values that α can take. The bound pays for all of them, tried or not."""
_LEAST_LOG_SHARE = -12.0


def tighten(
    curvature: Curvature, laplace: Any, rank: int, n: int, delta: float
) -> tuple[Covariance, Tensor]:
    """The covariance and the mean of the best Q found, whose U is from Laplace's `closed_form`."""
    basis, values = laplace.basis.numpy()[:rank], laplace.eigenvalues[:rank]
    curvature.monitor.begin_phase("Measuring the margins")
    bound = _Bound(curvature, basis, n, delta)
    curvature.monitor.begin_phase("Tightening the bound", curvature.settings.max_iterations)
    zero = np.zeros(curvature.linear.size)

    def laplace_shares(scale: float) -> Array:
        return np.maximum(-np.log1p(scale**2 * values), _LEAST_LOG_SHARE)

    # Where the draws hardly differ there is no gradient, so start at the widest Q that does not
    # yet cost much.
    plain = bound(zero, 0 * values, GRID[0])[0]
    start = GRID[0]
    for scale in GRID[2::2]:
        if bound.error(laplace_shares(scale), scale) > 1.25 * plain:
            break
        start = scale
    shares = laplace_shares(start)
    shrink = 1 - np.exp(shares / 2)

    def colour(vector: Array) -> Array:
        return start * (vector - (basis @ vector * shrink) @ basis)

    # The search runs in coordinates in which the objective's curvatures are all about 1.
    gain, count = math.sqrt(n), len(values)

    def objective(point: Array) -> tuple[float, Array]:
        scale = math.exp(point[0] * 10 / gain)
        value, (by_mean, by_shares, by_scale) = bound(
            colour(point[1 + count :]), point[1 : 1 + count], scale
        )
        curvature.monitor.on_residual(value)
        return n * value, n * np.hstack([by_scale * 10 / gain, by_shares, colour(by_mean)])

    point = np.hstack([0.0, shares, zero])
    logs, budget = np.log(GRID) * gain / 10, curvature.settings.max_iterations
    point[0] = logs[np.searchsorted(GRID, start)]
    low = np.hstack([logs[0], np.full(count, _LEAST_LOG_SHARE), zero - np.inf])
    high = np.hstack([logs[-1], np.zeros(count), zero + np.inf])
    for passes in (budget - budget // 4, budget // 4):
        if passes:
            found = scipy.optimize.minimize(
                objective,
                point,
                jac=True,
                method="L-BFGS-B",
                bounds=scipy.optimize.Bounds(low, high),
                options={"maxfun": passes, "maxiter": passes, "ftol": 1e-5},
            )
            point = found.x
        index = int(np.abs(logs - point[0]).argmin())
        point[0] = low[0] = high[0] = logs[index]
    mean, shares, scale = colour(point[1 + count :]), point[1 : 1 + count], float(GRID[index])
    if not bound(mean, shares, scale)[0] < plain:
        mean, shares, scale = zero, 0 * shares, float(GRID[0])
    tuned = {"basis": tf.constant(basis), "eigenvalues": np.expm1(-shares) / scale**2}
    shift = tf.constant(mean[None], curvature.linear.dtype)
    return replace(laplace, prior_scale=scale, **tuned), shift


class _Bound:
    """The smooth bound as a function of μ, log(1 − D) and α."""

    def __init__(self, curvature: Curvature, basis: Array, n: int, delta: float) -> None:
        self._curvature, self._n = curvature, n
        self._constant = math.log(2 * len(GRID) * math.sqrt(n) / delta)
        self._binary = curvature.likelihoods[0].binary
        linear = curvature.linear
        self._batches = Recording(self._measured(tf.constant(basis, linear.dtype)))
        self._value_step = curvature.step(lambda f, _, *q: self._summed(f, 0.0, *q), key="error")
        self._gradient_step = curvature.step(self._gradients, "jvp", "vjp", key="error slopes")

    def error(self, shares: Array, scale: float) -> float:
        """The smooth error at μ = 0, which needs no pass through the network."""
        return float(self._sum(self._value_step, shares, np.log(scale))) / self._n

    def __call__(self, mean: Array, shares: Array, scale: float) -> tuple[float, list[Array]]:
        """Its value, and its gradients in μ, log(1 − D) and log α."""
        sums = self._sum(self._gradient_step, mean[None], shares, np.log(scale))
        self._curvature.monitor.on_pass()
        self._curvature.monitor.on_progress(1.0)
        error, *slopes = (np.squeeze(each.numpy()).astype(np.float64) / self._n for each in sums)
        error = np.clip(error, 1e-9, 1 - 1e-9)
        perturbation = mean @ mean / (2 * scale**2)
        kl = perturbation + sharpness_terms(np.expm1(-shares)).sum()
        kl_slopes = mean / scale**2, np.expm1(shares) / 2, -2 * perturbation
        q = min(float(formulas.kl_inverse(error, (kl + self._constant) / self._n)), 1 - 1e-12)
        by_budget = q * (1 - q) / (q - error)
        by_error = by_budget * math.log(q * (1 - error) / (error * (1 - q)))
        pairs = zip(slopes, kl_slopes, strict=True)
        return q, [by_error * a + by_budget * b / self._n for a, b in pairs]

    def _sum(self, step: Step, *args: Array) -> Tensor:
        linear = self._curvature.linear
        size = replace(self._curvature.sizer, max_size=512, from_features=False).for_products(1)
        tensors = [tf.constant(arg, linear.dtype) for arg in args]
        return total(step, self._batches(), size, linear.point, *tensors)

    def _margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """(B, T, K, any): by how much the right answer beats each other one."""
        y = hard(y, self._binary)[..., None]
        if self._binary:
            return (2 * y - 1) * outputs
        return tf.reduce_sum(y * outputs, -2, keepdims=True) - outputs

    def _measured(self, basis: Tensor) -> Iterator[Batch]:
        """Batches with each margin, and its prior variance outside U and along each row of U."""
        curvature, linear = self._curvature, self._curvature.linear

        def step(feed: Feed, point: Point, basis: Tensor) -> tuple[Tensor, ...]:
            forward = linear.forward(point, feed.x)
            rows = self._margins(linear.dense(point, feed.x)[0], feed.y[0])
            along = tf.square(tf.einsum("btkp,rp->btkr", rows, basis))
            variance = tf.reduce_sum(tf.square(rows), -1)
            outside = tf.maximum(variance - tf.reduce_sum(along, -1), 1e-6 * variance)
            margins = self._margins(forward.outputs[0][..., None], feed.y[0])[..., 0]
            return (
                margins,
                outside,
                along,
                errors.position_shares(feed.weight[0] * forward.masks[0]),
            )

        size = max(1, curvature.sizer.for_gradients("rows") // curvature.num_outputs)
        results = each(
            curvature.step(step, linear.dense_uses, key="margins"),
            curvature.batches(),
            size,
            linear.point,
            basis,
        )
        for batch, found in results:
            check_finite(found[1])
            yield batch._replace(weight=found[3], extra=found[:3])

    def _summed(self, feed: Feed, shift: Tensor, shares: Tensor, log_scale: Tensor) -> Tensor:
        margins, outside, along = feed.extra
        # Not `matvec`, whose broadcast can crash the oneDNN of older TensorFlow.
        variance = outside + tf.reduce_sum(along * tf.exp(shares), -1)
        scores = (margins + shift) * tf.math.rsqrt(variance + 1e-20) * tf.exp(-log_scale)
        beaten = tf.math.erfc(tf.clip_by_value(scores, -5, 10) / math.sqrt(2)) / 2
        if self._binary:
            wrong = tf.reduce_mean(beaten, -1)
        else:
            others = 1 - hard(feed.y[0], False)
            wrong = 1 - tf.exp(tf.reduce_sum(others * tf.math.log1p(-beaten), -1))
        return tf.reduce_sum(wrong * feed.weight * tf.cast(feed.real, wrong.dtype)[:, None])

    def _gradients(self, feed: Feed, point: Point, mean: Tensor, *rest: Tensor) -> list[Tensor]:
        linear = self._curvature.linear
        image = linear.jvp(point, feed.x, mean)[0][0]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([image, *rest])
            value = self._summed(feed, self._margins(image[..., None], feed.y[0])[..., 0], *rest)
        by_image, *slopes = tape.gradient(value, [image, *rest])
        sums = value, linear.vjp(point, feed.x, [by_image[None]]), *slopes
        return [tf.cast(each, tf.float64) for each in sums]
