"""α²(I − UDUᵀ) from the top eigenpairs of a sketch: a covariance whose KL is known exactly.

A PAC-Bayes bound holds for any such Gaussian, so a poor U costs tightness and not validity.
"""

from typing import ClassVar

import scipy.linalg
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.sketch import Sketch
from keras_ctk._posterior.covariance import Solution
from keras_ctk._posterior.methods.exact import Exact
from keras_ctk._posterior.noise.scales import Scales
from keras_ctk._posterior.prior import Prior

_ROWS_FOR_EACH_EIGENPAIR = 16


class Truncated(Exact):
    name: ClassVar[str] = "low_rank"


def closed_form(curvature: Curvature, prior: Prior, method: str, rank: int) -> Solution:
    """The exact posterior if that is asked for, and otherwise one of this rank."""
    if method == Exact.name:
        Exact.check_memory(curvature)
        return Exact.fit(curvature, prior)
    linear, noise = curvature.linear, curvature.settings.noise
    outputs = curvature.num_outputs
    arguments.within_budget(
        f"A certificate of rank {rank} over {linear.size:,} weights",
        8 * linear.size * (2 * min(rank, linear.size) + 3 * outputs),
        curvature.settings.memory_budget,
        "Lower `rank`, choose a `subset`",
    )
    sketch = Sketch(curvature, noise, prior.scale, enough=_ROWS_FOR_EACH_EIGENPAIR * rank)
    values, vectors = sketch.top(rank)
    # The KL is right only if U is orthonormal, which rounding in the sketch does not ensure.
    basis = scipy.linalg.qr(vectors.T, mode="economic", overwrite_a=True)[0].T
    covariance = Truncated(prior.scale, tf.constant(basis), values, noise)
    return Solution(covariance, Scales.given(noise), sketch.preconditioner(noise), sketch.dtype)
