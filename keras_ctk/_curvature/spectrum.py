"""The spectrum of G, by Lanczos quadrature with one pass over the data for each step."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import USUAL_PASSES, Curvature, check_finite
from keras_ctk._linalg.lanczos import Quadrature, block_lanczos

_WORK_SPACE = 6


def quadrature(
    curvature: Curvature, noise: Array, probes: int, enough: Callable[[Quadrature], bool]
) -> tuple[Quadrature, bool]:
    """The first quadrature that is `enough`, or the last within the limits; and which it is."""
    linear, settings = curvature.linear, curvature.settings
    block = probes * linear.size * linear.dtype.size
    arguments.within_budget(
        f"The Lanczos method over {linear.size:,} weights",
        (_WORK_SPACE + 2) * block,
        settings.memory_budget,
        "Choose a `subset`",
    )
    most = min(settings.max_iterations, int(settings.memory_budget // block) - _WORK_SPACE)
    heads = zip(np.eye(len(noise), dtype=bool), noise.tolist(), strict=True)
    start = np.sum([curvature.label_noise(probes, head)[0] / scale for head, scale in heads], 0)
    check_finite(start)
    if not start.any():
        raise ValueError(
            "The Jacobian is zero on every example, so there is no spectrum. Check the inputs' "
            "scale and `subset`."
        )

    def product(vectors: Array) -> Array:
        return curvature.product(tf.constant(vectors), noise)[0].numpy()

    curvature.monitor.begin_phase("Estimating the spectrum", min(most, USUAL_PASSES))
    for steps, found in enumerate(block_lanczos(product, start), 1):
        if enough(found) or steps >= most:
            return found, enough(found) or not found.errors.any()
    return found, True
