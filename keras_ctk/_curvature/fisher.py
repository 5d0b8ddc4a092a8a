"""The Fisher information of a Keras model."""

from typing import Any, Literal

import keras

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, JitCompile
from keras_ctk._curvature.diagonal import KINDS, summed_diagonal
from keras_ctk._curvature.options import open_curvature
from keras_ctk._jacobian.linearisation import Linearisation, Space
from keras_ctk._network.subset import Subset


def fisher_diagonal(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    kind: Literal["true", "exact", "sampled", "empirical"] = "true",
    space: Space = "weights",
    likelihood: Any = "auto",
    noise_scale: Any = "auto",
    subset: Subset = None,
    outputs: Literal["auto", "logits", "raw"] = "auto",
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    jit_compile: JitCompile = "auto",
    memory_budget: float = arguments.DEFAULT_MEMORY_BUDGET,
) -> list[Array]:
    """The diagonal of the Fisher information: the mean over examples of E[(∇ log p(y | x))²].

    Args:
        model: A built Keras model. It is read in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Only `"empirical"` needs them; otherwise they serve `ignore_class`.
        kind: `"true"` takes the expectation over the model's own labels: as `"exact"` does, with
            a gradient for each output, if an example has at most 32, and otherwise as `"sampled"`
            does, without bias, from one random probe. `"empirical"` uses the given labels.
        space: `"connectivity"` multiplies each entry by its weight's square.
        likelihood: As in `ConnectivityLaplace`, like the arguments not listed here.
        noise_scale: σ, for a squared loss. `"auto"` is 1.

    Returns:
        An array for each variable of `subset`, in the order of `model.trainable_variables`.

    >>> import keras, numpy as np, keras_ctk as ctk
    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> kernel, bias = ctk.fisher_diagonal(model, np.array([[1.0, 3.0]]), likelihood="gaussian")
    >>> kernel.ravel().tolist(), bias.tolist()
    ([1.0, 9.0], [1.0])
    """
    given = dict(locals())
    return fisher_with_context(compiled=model, **given)[0]


def fisher_with_context(
    model: keras.Model,
    compiled: keras.Model,
    x: Any,
    y: Any,
    *,
    kind: str = "true",
    space: Space = "weights",
    **options: Any,
) -> tuple[list[Array], Linearisation, float]:
    """The diagonal, the linearisation that it belongs to, and N."""
    arguments.one_of("kind", kind, KINDS)
    arguments.one_of("space", space, ("connectivity", "weights"))
    needed = 'The empirical Fisher needs labels. Pass `y`, or use `kind="true"`.'
    curvature = open_curvature(
        model, x, y, space, needed if kind == "empirical" else None, compiled, **options
    )
    linear, count = curvature.linear, curvature.examples.counted_weight
    diagonal = summed_diagonal(curvature, curvature.settings.noise, kind)
    return [part.numpy() for part in linear.network.split(diagonal / count)], linear, count
