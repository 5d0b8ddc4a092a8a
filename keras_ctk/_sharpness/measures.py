"""The measures that the paper compares Connectivity Sharpness with.

The loss is always the mean negative log-likelihood of an example, without regularisers.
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
    """Estimates the trace of the loss's Hessian, by Hutchinson's method.

    The loss is the mean negative log-likelihood of an example, without regularisers.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        rtol: The estimate is refined until its standard error is under this fraction of its value,
            or until about 100,000 examples have been measured.
        **options: Any of `likelihood`, `noise_scale`, `subset`, `outputs`, `sample_weight`,
            `batch_size`, `steps`, `seed`, `jit_compile` and `memory_budget`, as in
            `fisher_diagonal`.

    Returns:
        An `Estimate` of the trace, with its standard error.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If there are no labels, an argument or the data is invalid, or the model has no
            finite derivatives.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> model.compile(loss="mse")
        >>> x, y = np.full((16, 1), 3.0), np.full(16, 7.0)
        >>> round(ctk.sharpness.hessian_trace(model, x, y).value, 3)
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
    """Finds the largest eigenvalue of the loss's Hessian, by the Lanczos method.

    The loss is the mean negative log-likelihood of an example, without regularisers.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        rtol: The relative accuracy at which the method stops.
        max_iterations: The largest number of iterations. Each takes about five passes over the
            data.
        **options: Any of `likelihood`, `noise_scale`, `subset`, `outputs`, `sample_weight`,
            `batch_size`, `steps`, `seed`, `jit_compile` and `memory_budget`, as in
            `fisher_diagonal`.

    Returns:
        An `Estimate` of the eigenvalue. Its `stderr` is a bound on the error.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If the method does not converge, there are no labels, an argument or the data is
            invalid, or the model has no finite derivatives.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> model.compile(loss="mse")
        >>> x, y = np.full((16, 1), 3.0), np.full(16, 7.0)
        >>> round(ctk.sharpness.hessian_top_eigenvalue(model, x, y).value, 3)
        9.0
    """
    limits = arguments.positive("rtol", rtol), arguments.whole("max_iterations", max_iterations)
    return derivatives.hessian_top_eigenvalue(_curvature(model, x, y, options), *limits)


def fisher_trace(model: keras.Model, x: Any, y: Any = None, **options: Any) -> Estimate:
    """Computes the trace of the empirical Fisher matrix.

    This is the mean, over the examples, of the squared norm of the gradient of log p(y | x).

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        **options: Any of `likelihood`, `noise_scale`, `subset`, `outputs`, `sample_weight`,
            `batch_size`, `steps`, `seed`, `jit_compile` and `memory_budget`, as in
            `fisher_diagonal`.

    Returns:
        An `Estimate`. The value is exact, so its `stderr` is 0.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If there are no labels, an argument or the data is invalid, or the model has no
            finite derivatives.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> model.compile(loss="mse")
        >>> x, y = np.full((16, 1), 3.0), np.full(16, 7.0)
        >>> print(ctk.sharpness.fisher_trace(model, x, y))
        9 ± 0
    """
    return derivatives.empirical_fisher(_curvature(model, x, y, options), along_weights=False)


def fisher_rao(model: keras.Model, x: Any, y: Any = None, **options: Any) -> Estimate:
    """Computes the squared Fisher-Rao norm θᵀFθ (Liang et al., 2019).

    F is the empirical Fisher matrix, and θ is the vector of weights.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        **options: Any of `likelihood`, `noise_scale`, `subset`, `outputs`, `sample_weight`,
            `batch_size`, `steps`, `seed`, `jit_compile` and `memory_budget`, as in
            `fisher_diagonal`.

    Returns:
        An `Estimate`. The value is exact, so its `stderr` is 0.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If there are no labels, an argument or the data is invalid, or the model has no
            finite derivatives.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> model.compile(loss="mse")
        >>> x, y = np.full((16, 1), 3.0), np.full(16, 7.0)
        >>> print(ctk.sharpness.fisher_rao(model, x, y))
        36 ± 0
    """
    return derivatives.empirical_fisher(_curvature(model, x, y, options), along_weights=True)


def ntk_trace(model: keras.Model, x: Any, y: Any = None, **options: Any) -> Estimate:
    """Estimates the trace of the neural tangent kernel, divided by the number of examples.

    This is `connectivity_sharpness` with `space="weights"`.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Ignored. It is accepted so that all the measures can be called in the same way.
        **options: Any keyword argument of `connectivity_sharpness` except `space`. `likelihood` and
            `noise_scale` are accepted and ignored.

    Returns:
        A `Sharpness`, which is an `Estimate` that also has each layer's part.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If an argument or the data is invalid, or the model has no finite derivatives.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> print(ctk.sharpness.ntk_trace(model, np.full((4, 1), 3.0), estimator="exact"))
        9 ± 0
    """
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
    """Finds the largest rise of the loss when each weight moves relative to its size.

    The perturbation ε of the weights θ satisfies ‖ε/|θ|‖₂ ≤ `radius` (Kwon et al., 2021). The loss
    is the mean negative log-likelihood of an example, without regularisers.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        radius: The largest norm of the relative perturbation.
        num_steps: How many steps of gradient ascent to take, at least 2. Each is a pass over the
            data.
        **options: Any of `likelihood`, `noise_scale`, `subset`, `outputs`, `sample_weight`,
            `batch_size`, `steps`, `seed`, `jit_compile` and `memory_budget`, as in
            `fisher_diagonal`.

    Returns:
        An `Estimate`. Gradient ascent may miss the worst ε, so the value is a lower bound. Its
        `stderr` is how much the second half of the steps added to the value.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If there are no labels, an argument or the data is invalid, or the model has no
            finite derivatives.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> model.compile(loss="mse")
        >>> x, y = np.full((16, 1), 3.0), np.full(16, 7.0)
        >>> round(ctk.sharpness.adaptive_sharpness(model, x, y, radius=0.5).value, 3)
        7.5
    """
    limits = arguments.positive("radius", radius), arguments.whole("num_steps", num_steps, 2)
    return searches.adaptive(LossLandscape(_curvature(model, x, y, options)), *limits)


def pac_bayes_orig(
    model: keras.Model, x: Any, y: Any = None, *, num_draws: int = 16, **options: Any
) -> Estimate:
    """Measures a classifier's sharpness by how much Gaussian noise its weights tolerate.

    The measure is ‖θ‖²/4s² (Jiang et al., 2020). Here s is the largest standard deviation of noise
    on the weights θ at which the mean error rate stays under a threshold.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        num_draws: How many draws of noise the error rate is averaged over. At least 2.
        **options: `threshold`, the error rate to stay under, 0.1 by default; `rtol`, the relative
            resolution of the search, 0.02 by default; and any of `likelihood`, `noise_scale`,
            `subset`, `outputs`, `sample_weight`, `batch_size`, `steps`, `seed`, `jit_compile` and
            `memory_budget`, as in `fisher_diagonal`.

    Returns:
        An `Estimate`, whose `stderr` covers the random draws and the resolution of the search.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If the model is not a classifier, there are no labels, or an argument is
            invalid. Also if the error rate is above the threshold without any perturbation, or
            stays under it for every s.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> dense = keras.layers.Dense(1, "sigmoid", use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), dense])
        >>> x, y = np.array([[-1.0], [1.0]]), np.array([0, 1])
        >>> round(ctk.sharpness.pac_bayes_orig(model, x, y).value, 1)
        0.2
    """
    return _searched(
        model, x, y, False, False, arguments.whole("num_draws", num_draws, 2), **options
    )


def sharpness_orig(
    model: keras.Model, x: Any, y: Any = None, *, num_steps: int = 10, **options: Any
) -> Estimate:
    """Measures a classifier's sharpness by the worst-case perturbation that it tolerates.

    The measure is ‖θ‖²·log(2P)/4s² for P weights θ (Jiang et al., 2020). Here s is the largest size
    at which the worst perturbation with every |εᵢ| ≤ s keeps the error rate under a threshold.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        num_steps: How many steps of gradient ascent look for the worst ε at each s.
        **options: `threshold`, the error rate to stay under, 0.1 by default; `rtol`, the relative
            resolution of the search, 0.02 by default; and any of `likelihood`, `noise_scale`,
            `subset`, `outputs`, `sample_weight`, `batch_size`, `steps`, `seed`, `jit_compile` and
            `memory_budget`, as in `fisher_diagonal`.

    Returns:
        An `Estimate`, whose `stderr` is the resolution of the search. Gradient ascent may miss the
        worst ε, so the true value can be higher.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If the model is not a classifier, there are no labels, or an argument is
            invalid. Also if the error rate is above the threshold without any perturbation, or
            stays under it for every s.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> dense = keras.layers.Dense(1, "sigmoid", use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), dense])
        >>> x, y = np.array([[-1.0], [1.0]]), np.array([0, 1])
        >>> round(ctk.sharpness.sharpness_orig(model, x, y).value, 2)
        0.17
    """
    return _searched(model, x, y, True, False, arguments.whole("num_steps", num_steps), **options)


def pac_bayes_mag(
    model: keras.Model, x: Any, y: Any = None, *, num_draws: int = 16, **options: Any
) -> Estimate:
    """Measures a classifier's sharpness by how much relative noise its weights tolerate.

    The measure is 1/s² (Jiang et al., 2020). Each weight θᵢ gets Gaussian noise with the standard
    deviation √(s²θᵢ² + 1e-6), and s is the largest value at which the mean error rate stays under a
    threshold.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        num_draws: How many draws of noise the error rate is averaged over. At least 2.
        **options: `threshold`, the error rate to stay under, 0.1 by default; `rtol`, the relative
            resolution of the search, 0.02 by default; and any of `likelihood`, `noise_scale`,
            `subset`, `outputs`, `sample_weight`, `batch_size`, `steps`, `seed`, `jit_compile` and
            `memory_budget`, as in `fisher_diagonal`.

    Returns:
        An `Estimate`, whose `stderr` covers the random draws and the resolution of the search.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If the model is not a classifier, there are no labels, or an argument is
            invalid. Also if the error rate is above the threshold without any perturbation, or
            stays under it for every s.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> dense = keras.layers.Dense(1, "sigmoid", use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), dense])
        >>> x, y = np.array([[-1.0], [1.0]]), np.array([0, 1])
        >>> round(ctk.sharpness.pac_bayes_mag(model, x, y).value)
        1
    """
    return _searched(
        model, x, y, False, True, arguments.whole("num_draws", num_draws, 2), **options
    )


def sharpness_mag(
    model: keras.Model, x: Any, y: Any = None, *, num_steps: int = 10, **options: Any
) -> Estimate:
    """Measures a classifier's sharpness by the worst relative perturbation that it tolerates.

    The measure is 1/s² (Jiang et al., 2020). Here s is the largest value at which the worst
    perturbation with every |εᵢ| ≤ √(s²θᵢ² + 1e-6) keeps the error rate under a threshold.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        num_steps: How many steps of gradient ascent look for the worst ε at each s.
        **options: `threshold`, the error rate to stay under, 0.1 by default; `rtol`, the relative
            resolution of the search, 0.02 by default; and any of `likelihood`, `noise_scale`,
            `subset`, `outputs`, `sample_weight`, `batch_size`, `steps`, `seed`, `jit_compile` and
            `memory_budget`, as in `fisher_diagonal`.

    Returns:
        An `Estimate`, whose `stderr` is the resolution of the search. Gradient ascent may miss the
        worst ε, so the true value can be higher.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If the model is not a classifier, there are no labels, or an argument is
            invalid. Also if the error rate is above the threshold without any perturbation, or
            stays under it for every s.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> dense = keras.layers.Dense(1, "sigmoid", use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), dense])
        >>> x, y = np.array([[-1.0], [1.0]]), np.array([0, 1])
        >>> round(ctk.sharpness.sharpness_mag(model, x, y).value, 1)
        1.0
    """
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
