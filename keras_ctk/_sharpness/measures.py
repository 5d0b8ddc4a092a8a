"""The measures that the paper compares Connectivity Sharpness with.

The loss is the mean negative log-likelihood of an example, without regularisers. Each takes
`likelihood`, `noise_scale`, `subset`, `outputs`, `sample_weight`, `batch_size`, `steps`, `seed`,
`jit_compile` and `memory_budget` as `fisher_diagonal` does.
"""

from typing import Any

import keras

from keras_ctk._base import arguments
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.options import open_curvature
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._sharpness import derivatives, searches
from keras_ctk._sharpness.connectivity import connectivity_sharpness
from keras_ctk._sharpness.loss import LossLandscape


def hessian_trace(
    model: keras.Model, x: Any, y: Any = None, *, rtol: float = 0.02, **options: Any
) -> Estimate:
    """tr H of the loss, by Hutchinson's estimator to a relative standard error of `rtol`.

    >>> import keras, numpy as np, keras_ctk as ctk
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> x = np.full((16, 1), 3.0)
    >>> round(ctk.sharpness.hessian_trace(model, x, x, likelihood="gaussian").value, 3)
    9.0
    """
    arguments.positive("rtol", rtol)
    return derivatives.hessian_trace(_curvature(model, x, y, options), rtol)


def hessian_top_eigenvalue(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    rtol: float = 0.01,
    max_iterations: int = 50,
    **options: Any,
) -> Estimate:
    """The largest eigenvalue of H. `stderr` bounds its error; an iteration is about five passes."""
    limits = arguments.positive("rtol", rtol), arguments.whole("max_iterations", max_iterations)
    return derivatives.hessian_top_eigenvalue(_curvature(model, x, y, options), *limits)


def fisher_trace(model: keras.Model, x: Any, y: Any = None, **options: Any) -> Estimate:
    """tr F of the empirical Fisher: the mean squared norm of an example's gradient. It is exact."""
    return derivatives.empirical_fisher(_curvature(model, x, y, options), along_weights=False)


def fisher_rao(model: keras.Model, x: Any, y: Any = None, **options: Any) -> Estimate:
    """θᵀFθ with the empirical Fisher (Liang et al., 2019). It is exact."""
    return derivatives.empirical_fisher(_curvature(model, x, y, options), along_weights=True)


def ntk_trace(model: keras.Model, x: Any, y: Any = None, **options: Any) -> Estimate:
    """The NTK's trace over N. It ignores `y`, and takes what `connectivity_sharpness` does."""
    unused = ("likelihood", "noise_scale")
    options = {name: value for name, value in options.items() if name not in unused}
    return connectivity_sharpness(model, x, space="weights", **options)


def adaptive_sharpness(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    radius: float = 0.5,
    num_steps: int = 20,
    **options: Any,
) -> Estimate:
    """The largest rise of the loss over ‖ε/|θ|‖₂ ≤ `radius` (Kwon et al., 2021).

    Gradient ascent finds a lower bound. `stderr` is what its last half of the steps still gained.
    """
    limits = arguments.positive("radius", radius), arguments.whole("num_steps", num_steps, 2)
    return searches.adaptive(LossLandscape(_curvature(model, x, y, options)), *limits)


def pac_bayes_orig(
    model: keras.Model, x: Any, y: Any = None, *, num_draws: int = 16, **options: Any
) -> Estimate:
    """‖θ‖²/4s², for the largest s at which N(0, s²) noise keeps the mean error under 0.1.

    This and the next three are from Jiang et al. (2020). They take `threshold=0.1`, and
    `rtol=0.02` for the resolution of the search. `stderr` covers that and any draws.
    """
    return _searched(
        model, x, y, False, False, arguments.whole("num_draws", num_draws, 2), **options
    )


def sharpness_orig(
    model: keras.Model, x: Any, y: Any = None, *, num_steps: int = 10, **options: Any
) -> Estimate:
    """‖θ‖²·log(2P)/4s², for the largest s at which the worst |εᵢ| ≤ s keeps the error under 0.1."""
    return _searched(model, x, y, True, False, arguments.whole("num_steps", num_steps), **options)


def pac_bayes_mag(
    model: keras.Model, x: Any, y: Any = None, *, num_draws: int = 16, **options: Any
) -> Estimate:
    """1/s², as in `pac_bayes_orig` with the noise scale √(s²θᵢ² + 1e-6)."""
    return _searched(
        model, x, y, False, True, arguments.whole("num_draws", num_draws, 2), **options
    )


def sharpness_mag(
    model: keras.Model, x: Any, y: Any = None, *, num_steps: int = 10, **options: Any
) -> Estimate:
    """1/s², as in `sharpness_orig` with the box |εᵢ| ≤ √(s²θᵢ² + 1e-6)."""
    return _searched(model, x, y, True, True, arguments.whole("num_steps", num_steps), **options)


def _curvature(model: keras.Model, x: Any, y: Any, options: dict[str, Any]) -> Curvature:
    needed = "This measure needs labels. Pass `y`, or data that yields `(x, y)`."
    return open_curvature(model, x, y, "weights", needed, **options).with_totals()


def _searched(
    model: keras.Model,
    x: Any,
    y: Any,
    worst_case: bool,
    relative: bool,
    effort: int,
    /,
    *,
    threshold: float = 0.1,
    rtol: float = 0.02,
    **options: Any,
) -> Estimate:
    limits = arguments.fraction("threshold", threshold), effort, arguments.positive("rtol", rtol)
    landscape = LossLandscape(_curvature(model, x, y, options))
    return searches.measure(landscape, worst_case, relative, *limits)
