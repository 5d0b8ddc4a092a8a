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
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.subset import Subset, check_subset
from keras_ctk._network.suitability import check_model
from keras_ctk._sharpness.estimators import NAMES, Estimator, EstimatorName
from keras_ctk._sharpness.rounds import Rounds


@dataclass(frozen=True)
class Sharpness(Estimate):
    """What `connectivity_sharpness` returns.

    Attributes:
        value: The mean over the examples of ‖Jᵢ‖².
        stderr: Its standard error, over the probes and any subsampling of the examples.
        num_examples: N, the number of examples in the data, or the sum of their weights.
        by_layer: Each layer's part of `value`, by the layer's name.
        estimator: The estimator that was used.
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
    """The arguments that the function and the callback share, checked."""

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
        self, model: keras.Model, x: Nest, largest: int = 0
    ) -> tuple[Linearisation, Estimator]:
        """Linearise and check the model on a few inputs, and choose the estimator.

        `largest` is the most numbers in an example to come.
        """
        linear = linearise(model, x, self.subset, self.outputs, self.space, self.jit_compile)
        linear = linear.for_inputs_of(largest)
        return linear, Estimator(linear, self.estimator, self.batch_size, self.memory_budget)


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
    """How much the outputs move when each weight is perturbed in proportion to its size.

    This is the mean over the examples of ‖Jᵢ‖², where J = ∂f/∂θ·diag(θ): the trace of the
    Connectivity Tangent Kernel over N (Kim et al., section 2.5). It does not change when the
    weights are rescaled in a way that keeps the function. Masked positions do not count.

    Args:
        model: A built Keras model. It is read in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes. A dataset's labels are ignored.
        estimator: `"per_example"`, `"forward"`, `"reverse"` or `"exact"`. `"auto"` is
            `"per_example"`, or `"forward"` if the model cannot be vectorised.
        rtol: Stop once the standard error is under this fraction of the value.
        subset: Which variables count: None for all trainable ones, `"last_layer"`, a list of
            layers or variables, or a predicate on a variable.
        outputs: `"logits"` or `"auto"` reads the model before its final softmax or sigmoid,
            `"raw"` as it is.
        space: `"weights"` leaves out diag(θ), which gives the trace of the neural tangent kernel.
        sample_weight: How many times each example counts.
        batch_size: The most examples to compute on at once.
        steps: How many batches to read from data that is endless or can be read only once.
        seed: The same seed and order of data give the same result.
        jit_compile: True for XLA or an error, False for a plain graph, or `"auto"`.
        memory_budget: In bytes. It bounds the batch size.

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
    examples = open_examples((x, None, sample_weight), expected_inputs(model), steps, batch_size)
    linear, measure = options.prepare(model, examples.probe.x, examples.largest)
    linear.warn_if_flat()
    estimate = Rounds(measure, examples, rtol=rtol, seed=seed)(linear.point)
    check_finite(estimate.value)
    count = examples.total_weight
    return Sharpness(
        estimate.value,
        estimate.variance**0.5,
        int(count) if count.is_integer() else count,
        _by_layer(linear, estimate.terms.tolist()),
        measure.name,
    )


def _by_layer(linear: Linearisation, terms: list[float]) -> dict[str, float]:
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
