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
    """Computes the diagonal of the Fisher information matrix.

    This is the mean over the examples of E[(∇ log p(y | x))²], with one entry for each weight.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes.
        y: Labels. Only `kind="empirical"` needs them. The other kinds use them only to leave out
            the labels that the loss ignores.
        kind: `"exact"` takes the expectation over the model's own predicted labels, with one
            gradient for each output value. `"sampled"` estimates it without bias, from one random
            probe for each example. `"true"` is `"exact"` if an example has at most 32 output
            values, and otherwise `"sampled"`. `"empirical"` uses the given labels instead.
        space: `"weights"` gives the usual Fisher information. `"connectivity"` multiplies each
            entry by the square of its weight.
        likelihood: The distribution of the labels, as in `ConnectivityLaplace`, except for
            `"student_t"` and `"negative_binomial"`. `"auto"` chooses it from the compiled loss, or
            else from the last layer and the labels.
        noise_scale: σ, for the Gaussian and one-hot likelihoods. `"auto"` is 1.
        subset: Which variables count: None for all trainable ones, `"last_layer"`, a list of layers
            or variables, or a predicate on a variable.
        outputs: `"logits"` reads the model before its final softmax or sigmoid, and `"raw"` reads
            it as it is. `"auto"` is `"logits"` for the categorical and Bernoulli likelihoods.
        sample_weight: How many times each example counts, with shape `(N,)`.
        batch_size: The largest number of examples to compute on at once.
        steps: How many batches to read from data that is endless or can be read only once.
        seed: Seeds the random probes. The same seed and order of data give the same result.
        jit_compile: True requires XLA, False uses a plain graph, and `"auto"` uses XLA where it
            works and saves time.
        memory_budget: How many bytes the computation's own arrays may take. The batch size is
            lowered to fit it.

    Returns:
        A list with a NumPy array for each variable in `subset`, shaped like that variable, in the
        order of `model.trainable_variables`.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If `kind="empirical"` has no labels, an argument or the data is invalid, or the
            model has no finite derivatives.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> x = np.array([[1.0, 3.0]])
        >>> kernel, bias = ctk.fisher_diagonal(model, x, likelihood="gaussian")
        >>> kernel.ravel().tolist(), bias.tolist()
        ([1.0, 9.0], [1.0])
    """
    data = {"sample_weight": sample_weight, "batch_size": batch_size, "steps": steps}
    reading = {"likelihood": likelihood, "noise_scale": noise_scale, "outputs": outputs}
    work = {"seed": seed, "jit_compile": jit_compile, "memory_budget": memory_budget}
    given: dict[str, Any] = {"kind": kind, "space": space, "subset": subset} | data | reading | work
    return fisher_with_context(model, model, x, y, **given)[0]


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
    """Returns `fisher_diagonal`'s result, the linearisation used, and the examples' total weight.

    `compiled` is the model whose compiled loss determines the likelihood.
    """
    arguments.one_of("kind", kind, KINDS)
    arguments.one_of("space", space, ("connectivity", "weights"))
    needed = 'The empirical Fisher needs labels. Pass `y`, or use `kind="true"`.'
    curvature = open_curvature(
        model, x, y, space, needed if kind == "empirical" else None, compiled, **options
    )
    linear, count = curvature.linear, curvature.examples.counted_weight
    diagonal = summed_diagonal(curvature, curvature.settings.noise, kind)
    return [part.numpy() for part in linear.network.split(diagonal / count)], linear, count
