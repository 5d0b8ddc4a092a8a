"""Measures from the derivatives of the loss at the trained weights."""

from dataclasses import replace

import numpy as np
import scipy.sparse.linalg
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.diagonal import empirical_cotangents
from keras_ctk._curvature.ggn import Curvature, check_finite
from keras_ctk._data.run import Feed
from keras_ctk._jacobian.routes import Point
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._sharpness.estimators import SharedProbe
from keras_ctk._sharpness.loss import LossLandscape
from keras_ctk._sharpness.rounds import Rounds

# The Hessian's trace can be near zero, where no amount of work reaches a small relative error.
_MAX_VISITS = 100_000
_MAX_DENSE_SIZE = 20


def empirical_fisher(curvature: Curvature, along_weights: bool) -> Estimate:
    """Computes the trace of the empirical Fisher matrix F, or θᵀFθ if `along_weights` is set."""
    linear = curvature.linear

    def step(feed: Feed, point: Point, noise: Tensor, theta: Tensor) -> Tensor:
        cotangents = empirical_cotangents(curvature.terms(feed, point, noise), feed)
        if along_weights:
            pairs = zip(linear.jvp(point, feed.x, theta), cotangents, strict=True)
            squares = tf.square(sum(tf.reduce_sum(image[0] * u, [1, 2]) for image, u in pairs))
        else:
            squares = linear.norms(point, feed.x, cotangents)
        return tf.reduce_sum(tf.cast(squares, tf.float64))

    compiled = curvature.step(step, "jvp" if along_weights else "norms", key=("F", along_weights))
    size = curvature.batch_size if along_weights else curvature.sizer.for_gradients("norms")
    given = curvature.settings.noise, LossLandscape(curvature).weights[None]
    value = float(curvature.total(compiled, curvature.own_batches(), size, *given))
    check_finite(value)
    return Estimate(value / curvature.examples.counted_weight, 0.0)


def hessian_trace(curvature: Curvature, rtol: float) -> Estimate:
    """Estimates the trace by Hutchinson's method, with one random probe for each small batch."""
    linear, settings, landscape = curvature.linear, curvature.settings, LossLandscape(curvature)

    def step(feed: Feed, point: Point) -> Tensor:
        [probe] = seeds.signs_like([[linear.size]], feed.seed, linear.dtype)
        return tf.reduce_sum(probe * landscape.batch_hessian_product(feed, point, probe))[None]

    size = min(replace(curvature.sizer, from_features=False).for_products(2), 16)
    estimator = SharedProbe(
        landscape.step(step, "vjp", key="hessian trace"), size, curvature.labeller
    )
    rounds = Rounds(
        estimator, curvature.examples, rtol=rtol, seed=settings.seed, max_visits=_MAX_VISITS
    )
    estimate = rounds(linear.point)
    check_finite(estimate.value)
    return Estimate(estimate.value, estimate.variance**0.5)


def hessian_top_eigenvalue(curvature: Curvature, rtol: float, max_iterations: int) -> Estimate:
    """Finds the largest eigenvalue by the Lanczos method, or directly if the Hessian is tiny.

    The reported error is the norm of the residual Hv − λv. An eigenvalue lies within that distance
    of the result.
    """
    landscape, size = LossLandscape(curvature), curvature.linear.size

    def product(vector: Array) -> Array:
        image = landscape.hessian_product(vector).astype(np.float64)
        check_finite(image)
        return image

    start = seeds.generator(curvature.settings.seed, "hessian").standard_normal(size)
    if size <= _MAX_DENSE_SIZE:
        values, vectors = np.linalg.eigh(np.stack(list(map(product, np.eye(size)))))
    elif not product(start).any():
        return Estimate(0.0, 0.0)
    else:
        operator = scipy.sparse.linalg.LinearOperator((size, size), product, dtype=np.float64)
        try:
            values, vectors = scipy.sparse.linalg.eigsh(
                operator, 1, which="LA", v0=start, ncv=10, tol=rtol, maxiter=max_iterations
            )
        except scipy.sparse.linalg.ArpackNoConvergence as error:
            raise ValueError(
                "The top eigenvalue did not converge. Raise `max_iterations` or `rtol`."
            ) from error
    value, vector = float(values[-1]), vectors[:, -1]
    return Estimate(value, float(np.linalg.norm(product(vector) - value * vector)))
