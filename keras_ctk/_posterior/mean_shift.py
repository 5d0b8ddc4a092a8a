"""μ: the mode of the linearised log-posterior, by Newton's method.

For a squared loss the first step is the paper's equation 6. For the other likelihoods that step
can overshoot, so each has a line search. The full G is always used; the method's own covariance
only preconditions.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._curvature.ggn import USUAL_PASSES, Curvature, Term, check_finite
from keras_ctk._data.run import Feed
from keras_ctk._jacobian.routes import Point
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._linalg.cg import Operator, conjugate_gradients, row_dots
from keras_ctk._posterior.covariance import Solution

_STEP_LENGTHS = np.array([0.0, *0.5 ** np.arange(12)])


def find_mode(
    curvature: Curvature, solution: Solution, centre: Tensor, earlier: Operator | None = None
) -> tuple[Tensor, float]:
    """μ as (1, P), and its error relative to the smaller of its size and a sample's.

    Args:
        centre: The prior's mean.
        earlier: If the prior is an earlier posterior, the product with its curvature.
    """
    linear, noise, dtype = curvature.linear, solution.scales.noise, solution.dtype
    rtol = min(solution.mean_rtol, curvature.settings.rtol)
    quadratic = all(likelihood.has_noise for likelihood in curvature.likelihoods)

    def moved(
        feed: Feed, point: Point, noise: Tensor, vectors: Tensor
    ) -> tuple[list[Term], Tensor]:
        """The terms at the first vector, in float64, and the images of the others."""
        images = linear.jvp(point, feed.x, vectors)
        terms = []
        for (likelihood, f, _, precision), y, image in zip(
            curvature.terms(feed, point, noise), feed.y, images, strict=True
        ):
            f, y, precision, shift = (tf.cast(t, tf.float64) for t in (f, y, precision, image[0]))
            terms.append(Term(likelihood, f + shift, y, precision))
        return terms, [tf.cast(image[1:], tf.float64) for image in images]

    def pull(feed: Feed, point: Point, cotangents: list[Tensor]) -> Tensor:
        pulled = linear.vjp(point, feed.x, [tf.cast(u, linear.dtype) for u in cotangents])
        return tf.cast(pulled, dtype)

    def score(feed: Feed, point: Point, *args: Tensor) -> Tensor:
        terms, _ = moved(feed, point, *args)
        return pull(feed, point, [t.weighted(t.likelihood.score(t.f, t.y))[None] for t in terms])

    def hessian(feed: Feed, point: Point, *args: Tensor) -> Tensor:
        pairs = zip(*moved(feed, point, *args), strict=True)
        return pull(feed, point, [t.root(t.root_transposed(image)) for t, image in pairs])

    def losses(feed: Feed, point: Point, *args: Tensor) -> Tensor:
        lengths = _STEP_LENGTHS[:, None, None, None]
        return sum(
            tf.reduce_sum(t.weighted(t.likelihood.loss(t.f + lengths * image, t.y)), [1, 2, 3])
            for t, image in zip(*moved(feed, point, *args), strict=True)
        )

    score_step = curvature.step(score, "jvp", "vjp", key=("score", dtype))
    hessian_step = curvature.step(hessian, "jvp", "vjp", key=("moved curvature", dtype))
    losses_step = curvature.step(losses, "jvp", key="line search")
    centre = tf.reshape(tf.cast(centre, dtype), [1, -1])
    mode = centre if earlier else tf.zeros_like(centre)

    def prior_product(vector: Tensor) -> Tensor:
        v = tf.cast(vector, tf.float64)
        image = v / solution.covariance.prior_scale**2
        return tf.cast(image + earlier(v) if earlier else image, vector.dtype)

    def product(vector: Tensor) -> Tensor:
        return prior_product(vector) + curvature.sum(
            hessian_step, noise, tf.concat([mode, vector], 0)
        )

    # However far μ moves, its error must be small beside the spread that a sample has.
    ceiling = min(linear.size, float(curvature.totals.rows.sum()))
    gained, iterations = 0.0, 0
    if kept := curvature.backup.load("mean"):
        mode, gained = tf.cast(kept[0], dtype), float(kept[1])
    curvature.monitor.begin_phase("Solving for the mean", USUAL_PASSES, rtol)
    while True:
        gradient = curvature.sum(score_step, noise, mode) - prior_product(mode - centre)
        squared = float(row_dots(gradient, solution.precondition(gradient))[0])
        check_finite(squared)
        # Twice the gain in the log-posterior is ‖μ‖² in the norm of A.
        residual = (abs(squared) / np.clip(2 * gained, 1, ceiling)) ** 0.5
        stop = curvature.monitor.on_residual(residual)
        if stop or residual <= rtol or iterations >= curvature.settings.max_iterations:
            return tf.cast(mode, linear.dtype), residual
        xla = linear.products.xla_for_vectors
        states = conjugate_gradients(product, solution.precondition, 0 * mode, gradient, xla=xla)
        next(states)
        for state in states:
            iterations += 1
            left = float(row_dots(state.residual, state.preconditioned)[0])
            size = np.clip(2 * gained + float(row_dots(state.solution, gradient)[0]), 1, ceiling)
            if quadratic:  # Every step of the solver is then an improvement.
                curvature.backup.save("mean", [mode + state.solution, size / 2])
            enough = max(rtol**2 * size / 2, (1e-8 if quadratic else 1e-2) * squared)
            if left <= enough or iterations >= curvature.settings.max_iterations:
                break
        pair = tf.concat([mode, state.solution], 0)
        direction = tf.cast(state.solution, tf.float64)
        image = prior_product(direction)
        across = float(tf.reduce_sum(tf.cast(mode - centre, tf.float64) * image))
        along = float(tf.reduce_sum(direction * image))
        objective = curvature.sum(losses_step, noise, pair).numpy()
        objective += _STEP_LENGTHS * (across + _STEP_LENGTHS * along / 2)
        best = int(np.nanargmin(objective))
        if objective[0] - objective[best] <= 1e-12 * max(gained, 1):
            return tf.cast(mode, linear.dtype), residual
        gained += objective[0] - objective[best]
        mode += _STEP_LENGTHS[best] * state.solution
        curvature.backup.save("mean", [mode, gained])


def check_shiftable(likelihoods: Sequence[Likelihood]) -> None:
    if inexact := [each.name for each in likelihoods if not each.exact_loss]:
        raise ValueError(
            f"The {inexact[0]} likelihood keeps the network's mean, so it has no `shift_mean` and "
            "no `update`. Train the model with a robust loss, and call `fit` on all of the data."
        )
