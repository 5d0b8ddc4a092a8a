"""Connectivity Sharpness."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_ctk._base import arguments
from keras_ctk._base.types import JitCompile, Nest, Outputs
from keras_ctk._curvature.ggn import check_finite
from keras_ctk._data.examples import open_examples
from keras_ctk._jacobian.linearisation import Linearisation, Space, linearise
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._network.model_structure import expected_shards
from keras_ctk._network.subset import Subset, check_subset
from keras_ctk._network.suitability import check_model
from keras_ctk._sharpness.estimators import NAMES, Estimator, EstimatorName
from keras_ctk._sharpness.rounds import Rounds


@dataclass(frozen=True)
class Sharpness(Estimate):
    """The result of `connectivity_sharpness`. `float(sharpness)` is its value.

    Attributes:
        value: The mean of ‖Jᵢ‖² over the examples.
        stderr: The standard error of `value`, from the random probes and any sampling of examples.
        num_examples: N, the number of examples in the data, or the sum of their weights.
        by_layer: A dict from each layer's name to its part of `value`. Layers that share a name
            have the keys `"name:0"`, `"name:1"` and so on.
        estimator: The name of the estimator that was used.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> sharpness = ctk.connectivity_sharpness(model, np.ones((3, 1)), estimator="exact")
        >>> sharpness.value, sharpness.total, list(sharpness.by_layer.values())
        (4.0, 12.0, [4.0])
    """

    _derived = ("total",)

    num_examples: float
    by_layer: dict[str, float] = field(hash=False)
    estimator: str

    @property
    def total(self) -> float:
        """N × `value`: the trace of the kernel, which is the paper's CS."""
        return self.num_examples * self.value


@dataclass(frozen=True)
class Options:
    """The validated arguments that `connectivity_sharpness` and `CSCallback` share."""

    estimator: EstimatorName
    rtol: float
    subset: Subset
    outputs: Outputs
    space: Space
    batch_size: int | None
    seed: int
    jit_compile: JitCompile
    memory_budget: float

    def __post_init__(self) -> None:
        arguments.one_of("estimator", self.estimator, NAMES)
        arguments.one_of("space", self.space, ("connectivity", "weights"))
        arguments.positive("rtol", self.rtol)
        arguments.shared_options(self.outputs, self.seed, self.jit_compile, self.memory_budget)
        if self.batch_size is not None:
            arguments.whole("batch_size", self.batch_size)
        check_subset(self.subset)

    def prepare(
        self, model: keras.Model, x: Nest, largest: int = 0, few_passes: bool = False
    ) -> tuple[Linearisation, Estimator]:
        """Linearises the model, checks it on the few inputs `x`, and chooses the estimator.

        `largest` is the size, in numbers, of the largest example that will be measured. With
        `few_passes`, `"auto"` does not use XLA on a CPU.
        """
        linear = linearise(model, x, self.subset, self.outputs, self.space, self.jit_compile)
        linear = linear.for_few_passes() if few_passes else linear
        return linear, Estimator(
            linear, self.estimator, self.batch_size, self.memory_budget, largest
        )


def connectivity_sharpness(
    model: keras.Model,
    x: Any,
    *,
    estimator: EstimatorName = "auto",
    rtol: float = 0.01,
    subset: Subset = None,
    outputs: Outputs = "auto",
    space: Space = "connectivity",
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    jit_compile: JitCompile = "auto",
    memory_budget: float = arguments.DEFAULT_MEMORY_BUDGET,
) -> Sharpness:
    """Measures how much the outputs move when each weight is perturbed in proportion to its size.

    This is the mean of ‖Jᵢ‖² over the examples, where J = ∂f/∂θ·diag(θ). It equals the trace of the
    Connectivity Tangent Kernel divided by N (Kim et al., section 2.5). It does not change when the
    weights are rescaled in a way that keeps the function. Masked positions do not count.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes. A dataset's labels are ignored.
        estimator: `"per_example"` gives each example its own random probe. `"forward"` and
            `"reverse"` use one probe for each small batch. `"exact"` takes a gradient for every
            output of every example. `"auto"` is `"per_example"`, or `"forward"` if the model cannot
            be vectorised.
        rtol: The estimate is refined until its standard error is under this fraction of its value.
        subset: Which variables count: None for all trainable ones, `"last_layer"`, a list of layers
            or variables, or a predicate on a variable.
        outputs: `"logits"` or `"auto"` reads the model before its final softmax or sigmoid, and
            `"raw"` reads it as it is.
        space: `"connectivity"` uses J = ∂f/∂θ·diag(θ). `"weights"` uses J = ∂f/∂θ, which gives the
            neural tangent kernel.
        sample_weight: How many times each example counts, with shape `(N,)`.
        batch_size: The largest number of examples to compute on at once.
        steps: How many batches to read from data that is endless or can be read only once.
        seed: Seeds the random probes. The same seed and order of data give the same result.
        jit_compile: True requires XLA, False uses a plain graph, and `"auto"` uses XLA where it
            works and saves time.
        memory_budget: How many bytes the computation's own arrays may take. The batch size is
            lowered to fit it.

    Returns:
        A `Sharpness`, with the value, its standard error and each layer's part.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If an argument or the data is invalid, or the model has no finite derivatives.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.set_weights([np.array([[1.0], [2.0]]), np.array([3.0])])
        >>> print(ctk.connectivity_sharpness(model, np.ones((4, 2)), estimator="exact"))
        14 ± 0
    """
    options = Options(
        estimator, rtol, subset, outputs, space, batch_size, seed, jit_compile, memory_budget
    )
    check_model(model)
    expected = expected_shards(model, labelled=False)
    examples = open_examples((x, None, sample_weight), expected, steps, batch_size)
    linear, measure = options.prepare(model, examples.probe.x, examples.largest)
    linear.warn_if_flat()
    estimate = Rounds(measure, examples, rtol=rtol, seed=seed)(linear.point)
    check_finite(estimate.value)
    count = examples.total_weight
    return Sharpness(
        estimate.value,
        estimate.variance**0.5,
        int(count) if count.is_integer() else count,
        sum_by_layer(linear, estimate.terms.tolist()),
        measure.name,
    )


def sum_by_layer(linear: Linearisation, terms: list[float]) -> dict[str, float]:
    """Sums the variables' terms for each layer, keyed by the layer's name."""
    owners = linear.structure.pure.owners()
    layers = [owners[i] for i in linear.network.indices]
    namesakes: dict[str, list[keras.Layer]] = defaultdict(list)
    for layer in dict.fromkeys(layers):
        namesakes[layer.name].append(layer)
    sums: dict[str, float] = defaultdict(float)
    for layer, term in zip(layers, terms, strict=True):
        # Names repeat across nested models, and inside attention and recurrent layers.
        twins = namesakes[layer.name]
        sums[layer.name if len(twins) == 1 else f"{layer.name}:{twins.index(layer)}"] += term
    return dict(sums)
