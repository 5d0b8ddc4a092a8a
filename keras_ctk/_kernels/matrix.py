"""The kernel J(x₁)·J(x₂)ᵀ as an array, computed in blocks of rows."""

import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Array, JitCompile, Outputs, Tensor
from keras_ctk._curvature.ggn import check_finite
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.examples import Examples, open_examples
from keras_ctk._data.run import Feed, each
from keras_ctk._jacobian.batch_sizer import BatchSizer
from keras_ctk._jacobian.linearisation import Linearisation, Space, linearise, unit_cotangents
from keras_ctk._jacobian.routes import Point
from keras_ctk._jacobian.steps import product_step
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.subset import Subset
from keras_ctk._network.suitability import check_model


@full_float32()
def connectivity_kernel(
    model: keras.Model,
    x1: Any,
    x2: Any = None,
    *,
    space: Space = "connectivity",
    subset: Subset = None,
    outputs: Outputs = "auto",
    batch_size: int | None = None,
    steps: int | None = None,
    jit_compile: JitCompile = "auto",
    memory_budget: float = arguments.DEFAULT_MEMORY_BUDGET,
) -> Array:
    """Computes the Connectivity Tangent Kernel J(x₁)·J(x₂)ᵀ, where J = ∂f/∂θ·diag(θ).

    The kernel does not change when the weights are rescaled in a way that keeps the function.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x1: N₁ inputs, in any form that `keras.Model.fit` takes. A dataset's labels are ignored.
        x2: N₂ inputs. By default, the kernel is that of `x1` with itself.
        space: `"connectivity"` uses J = ∂f/∂θ·diag(θ). `"weights"` uses J = ∂f/∂θ, which gives the
            neural tangent kernel.
        subset: Which variables count: None for all trainable ones, `"last_layer"`, a list of layers
            or variables, or a predicate on a variable.
        outputs: `"logits"` or `"auto"` reads the model before its final softmax or sigmoid, and
            `"raw"` reads it as it is.
        batch_size: The largest number of examples to compute on at once.
        steps: How many batches to read from data that is endless or can be read only once.
        jit_compile: True requires XLA, False uses a plain graph, and `"auto"` uses XLA where it
            works and saves time.
        memory_budget: How many bytes the kernel and the blocks of J may take.

    Returns:
        A NumPy array of shape `(N₁, K, N₂, K)`. K is the count of all the numbers that the model
        returns for one example, one output after another. Masked positions are zero.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If an argument or the data is invalid, the model has no finite derivatives, or
            the outputs differ in length from batch to batch.
        MemoryError: If the kernel does not fit in `memory_budget`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> ctk.connectivity_kernel(model, np.array([[1.0], [3.0]])).squeeze().tolist()
        [[4.0, 12.0], [12.0, 36.0]]
    """
    arguments.shared_options(outputs, 0, jit_compile, memory_budget)
    check_model(model)
    reading = expected_inputs(model), steps, batch_size
    first = open_examples((x1,), *reading, labelled=False)
    second = first if x2 is None else open_examples((x2,), *reading, labelled=False)
    linear = linearise(model, first.probe.x, subset, outputs, space, jit_compile)
    linear.warn_if_flat()
    shape = (*_shape(linear, first), *_shape(linear, second))
    row_bytes = linear.size * linear.dtype.size
    arguments.within_budget(
        f"A kernel of shape {shape}",
        2 * np.prod(shape, dtype=float) * linear.dtype.size + 8 * row_bytes,
        memory_budget,
        "Pass fewer examples, use `kernel_spectrum`",
    )
    rows = _Rows(linear, int(memory_budget / 8 // row_bytes), memory_budget, batch_size)
    kernel = np.empty((shape[0] * shape[1], shape[2] * shape[3]), linear.dtype.name)
    # A pipeline may shuffle, so each side is read once.
    left = rows.groups(first)
    right = left if x2 is None else rows.groups(second)
    for i, (down, group) in enumerate(left):
        block = rows.block(group)
        for j, (across, other) in enumerate(right[: i + 1] if x2 is None else right):
            same = x2 is None and i == j
            kernel[down, across] = block @ (block if same else rows.block(other)).T
            if x2 is None:
                kernel[across, down] = kernel[down, across].T
    check_finite(kernel)
    return kernel.reshape(shape)


@full_float32()
def neural_tangent_kernel(model: keras.Model, x1: Any, x2: Any = None, **options: Any) -> Array:
    """Computes the empirical neural tangent kernel J(x₁)·J(x₂)ᵀ, where J = ∂f/∂θ.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x1: N₁ inputs, in any form that `keras.Model.fit` takes. A dataset's labels are ignored.
        x2: N₂ inputs. By default, the kernel is that of `x1` with itself.
        **options: Any of `subset`, `outputs`, `batch_size`, `steps`, `jit_compile` and
            `memory_budget`, as in `connectivity_kernel`.

    Returns:
        A NumPy array of shape `(N₁, K, N₂, K)`. K is the count of all the numbers that the model
        returns for one example, one output after another. Masked positions are zero.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If an argument or the data is invalid, the model has no finite derivatives, or
            the outputs differ in length from batch to batch.
        MemoryError: If the kernel does not fit in `memory_budget`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> ctk.neural_tangent_kernel(model, np.array([[1.0], [3.0]])).squeeze().tolist()
        [[1.0, 3.0], [3.0, 9.0]]
    """
    return connectivity_kernel(model, x1, x2, space="weights", **options)


def _shape(linear: Linearisation, examples: Examples) -> tuple[int, int]:
    """Returns the number of examples, and the number of output values for each."""
    sizes = {linear.signature.output_size(batch.x) for batch in examples}
    if len(sizes) > 1:
        raise ValueError(
            "The outputs differ in length from batch to batch, so the kernel is not one array. Pad "
            "the inputs to one length."
        )
    return examples.count, sizes.pop()


class _Rows:
    """Computes the rows of J in blocks of at most `height` rows."""

    def __init__(
        self, linear: Linearisation, height: int, budget: float, batch_size: int | None
    ) -> None:
        def step(feed: Feed, point: Point) -> Tensor:
            forward = linear.forward(point, feed.x)
            units = unit_cotangents(feed.extra, forward.outputs)
            return linear.rows(point, feed.x, list(map(tf.multiply, units, forward.masks)))

        self._linear, self._height = linear, height
        self._step = product_step(linear, step, "rows", key="kernel rows")
        self._size = BatchSizer(linear, budget, batch_size or 256).for_gradients("rows")

    def groups(self, examples: Examples) -> list[tuple[slice, tuple[Batch, slice]]]:
        """Divides the rows into blocks, without computing them.

        Each block is described as `(rows of the kernel, (batch, rows of the batch's Jacobian))`.
        """
        found, start = [], 0
        outputs = self._linear.signature.output_size(examples.probe.x)
        for batch in rebatch(examples, max(1, self._height // outputs)):
            count = batch.size * outputs
            for low, high in itertools.pairwise([*range(0, count, self._height), count]):
                found.append((slice(start + low, start + high), (batch, slice(low, high))))
            start += count
        return found

    def block(self, group: tuple[Batch, slice]) -> Array:
        """Computes one block of J, with shape (rows, P)."""
        batch, rows = group
        places, outputs = (
            np.arange(rows.start, rows.stop),
            self._linear.signature.output_size(batch.x),
        )
        pieces = (
            batch.take(part // outputs)._replace(extra=(part % outputs).astype(np.int32))
            for part in np.array_split(places, -(-len(places) // self._size))
        )
        results = each(self._step, pieces, self._size, self._linear.point)
        return np.concatenate([found for _, found in results])
