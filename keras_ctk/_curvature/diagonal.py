"""The diagonal of the Fisher matrix, as a sum of squared per-example gradients."""

import math

import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._curvature.ggn import Curvature, Term, check_finite, sign_probes
from keras_ctk._data.fingerprint import digest
from keras_ctk._data.run import Feed
from keras_ctk._jacobian.linearisation import unit_cotangents
from keras_ctk._jacobian.routes import Point

KINDS = ("true", "exact", "sampled", "empirical")
# With more outputs than this for an example, one probe each is far cheaper and nearly as good.
MOST_EXACT_OUTPUTS = 32


def summed_diagonal(curvature: Curvature, noise: Array, kind: str) -> Tensor:
    """Over all examples, as (P,) in float64. For every kind but "empirical" it is diag(G)."""
    linear = curvature.linear
    if kind == "true":
        few = curvature.num_outputs <= MOST_EXACT_OUTPUTS
        kind = "exact" if few else "sampled"

    def step(feed: Feed, point: Point, noise: Tensor) -> Tensor:
        terms = curvature.terms(feed, point, noise)
        if kind == "empirical":
            cotangents = empirical_cotangents(terms, feed)
        elif kind == "exact":
            units = unit_cotangents(feed.extra, [term.f for term in terms])
            cotangents = list(map(Term.root, terms, units))
        else:
            cotangents = list(map(Term.root, terms, sign_probes(terms, feed)))
        return tf.cast(linear.squares(point, feed.x, cotangents), tf.float64)

    batches = curvature.own_batches()
    batches = linear.signature.each_output(batches) if kind == "exact" else batches
    curvature.monitor.begin_phase("Computing the diagonal")
    rng = seeds.generator(curvature.settings.seed, "fisher")
    compiled = curvature.step(step, "squares", key=("fisher", kind))
    size = curvature.sizer.for_gradients("squares")
    [diagonal] = curvature.backup.kept(
        f"diagonal {digest(noise)}",
        lambda: [curvature.total(compiled, batches, size, noise, rng=rng)],
    )
    if not 0 < float(tf.reduce_sum(diagonal)) < math.inf:
        curvature.with_totals()  # It names the cause if it is in the data.
    check_finite(diagonal)
    return tf.convert_to_tensor(diagonal)


def empirical_cotangents(terms: list[Term], feed: Feed) -> list[Tensor]:
    """u such that Σ (Jᵢᵀuᵢ)(Jᵢᵀuᵢ)ᵀ is the summed empirical Fisher."""
    # An example of weight w is w examples, and not one whose gradient is w times as large.
    weights = [tf.reduce_max(weight, 1, keepdims=True) for weight in feed.weight]
    share = tf.math.reciprocal_no_nan(tf.sqrt(tf.reduce_max(weights, 0)))
    return [share * t.weighted(t.likelihood.score(t.f, t.y)) for t in terms]
