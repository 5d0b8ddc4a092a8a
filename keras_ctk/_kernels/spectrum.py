"""The eigenvalues of a tangent kernel, without forming it."""

from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import scipy.stats

from keras_ctk._base import arguments
from keras_ctk._base.devices import full_float32
from keras_ctk._base.results import Result
from keras_ctk._base.types import Array, JitCompile, Outputs
from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ggn import Curvature, Settings
from keras_ctk._curvature.spectrum import quadrature
from keras_ctk._data.examples import open_examples
from keras_ctk._jacobian.linearisation import Space, linearise
from keras_ctk._labelling import Labeller
from keras_ctk._likelihoods.families.gaussian import Gaussian
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._linalg.lanczos import Quadrature
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.subset import Subset
from keras_ctk._network.suitability import check_model

_MIN_PROBES = 8
_RESOLVED = 4


@dataclass(frozen=True, eq=False)
class Spectrum(Result):
    """The result of `kernel_spectrum`: the largest eigenvalues, and a summary of all of them.

    Attributes:
        eigenvalues: The largest eigenvalues in descending order, with shape `(num_eigenvalues,)`,
            or `(size,)` if the kernel has fewer.
        trace: An `Estimate` of the sum of all the eigenvalues.
        size: The number of eigenvalues, NK for N examples with K output values each.
        nodes: The quadrature points that represent the positive eigenvalues, in descending order.
        counts: About how many eigenvalues each node represents, shaped like `nodes`. The remaining
            eigenvalues are zero, or too far below the smallest node to be resolved.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> spectrum = ctk.kernel_spectrum(model, np.ones((3, 1)), num_eigenvalues=1)
        >>> spectrum.size, spectrum.eigenvalues.round(3).tolist()
        (3, [12.0])
    """

    eigenvalues: Array
    trace: Estimate
    size: int
    nodes: Array = field(repr=False)
    counts: Array = field(repr=False)

    def density(self, eigenvalues: Any, width: float = 0.15) -> Array:
        """Estimates the density of the eigenvalues on a logarithmic axis.

        Args:
            eigenvalues: The positive points at which to evaluate the density, in any shape.
            width: The standard deviation of the Gaussian smoothing, in decades.

        Returns:
            The share of all the eigenvalues per decade, in an array shaped like `eigenvalues`.

        Raises:
            ValueError: If `width` is not positive.

        Example:
            >>> import numpy as np, keras_ctk as ctk
            >>> one = np.ones(1)
            >>> spectrum = ctk.Spectrum(one, ctk.Estimate(1.0, 0.0), size=1, nodes=one, counts=one)
            >>> spectrum.density([1.0, 10.0], width=1.0).round(2).tolist()
            [0.4, 0.24]
        """
        gaps = np.subtract.outer(np.log10(eigenvalues), np.log10(self.nodes))
        bumps = scipy.stats.norm.pdf(gaps, scale=arguments.positive("width", width))
        return bumps @ self.counts / self.size


@full_float32()
def kernel_spectrum(
    model: keras.Model,
    x: Any,
    *,
    num_eigenvalues: int = 8,
    num_nodes: int = 256,
    rtol: float = 0.01,
    max_iterations: int = 100,
    space: Space = "connectivity",
    subset: Subset = None,
    outputs: Outputs = "auto",
    batch_size: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    jit_compile: JitCompile = "auto",
    memory_budget: float = arguments.DEFAULT_MEMORY_BUDGET,
) -> Spectrum:
    """Finds a tangent kernel's largest eigenvalues and the density of all, without forming it.

    The kernel is that of `x` with itself. The method is block Lanczos quadrature, with one pass
    over the data for each step. A `ReliabilityWarning` says if it did not converge, or if rounding
    hides some of the eigenvalues that were asked for.

    Args:
        model: A built Keras model. It is run in inference mode and left unchanged.
        x: Inputs, in any form that `keras.Model.fit` takes. A dataset's labels are ignored.
        num_eigenvalues: How many of the largest eigenvalues to find. A pass costs about this many
            gradients, and at least 8.
        num_nodes: The minimum number of quadrature points for the density. More points resolve
            smaller eigenvalues.
        rtol: The largest relative error to leave in the top eigenvalues.
        max_iterations: The largest number of passes over the data.
        space: `"connectivity"` uses J = ∂f/∂θ·diag(θ). `"weights"` uses J = ∂f/∂θ, which gives the
            neural tangent kernel.
        subset: Which variables count: None for all trainable ones, `"last_layer"`, a list of layers
            or variables, or a predicate on a variable.
        outputs: `"logits"` or `"auto"` reads the model before its final softmax or sigmoid, and
            `"raw"` reads it as it is.
        batch_size: The largest number of examples to compute on at once.
        steps: How many batches to read from data that is endless or can be read only once.
        seed: Seeds the random probes. The same seed and order of data give the same result.
        jit_compile: True requires XLA, False uses a plain graph, and `"auto"` uses XLA where it
            works and saves time.
        memory_budget: How many bytes the Lanczos vectors and a batch may take.

    Returns:
        A `Spectrum`.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        ValueError: If an argument or the data is invalid, or the model has no finite derivatives.
        MemoryError: If the Lanczos vectors do not fit in `memory_budget`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0], [3.0]])])
        >>> ctk.kernel_spectrum(model, np.eye(2)).eigenvalues.round(3).tolist()
        [9.0, 4.0]
    """
    arguments.shared_options(outputs, seed, jit_compile, memory_budget)
    top = arguments.whole("num_eigenvalues", num_eigenvalues)
    arguments.whole("num_nodes", num_nodes)
    check_model(model)
    examples = open_examples((x,), expected_inputs(model), steps, batch_size, labelled=False)
    linear = linearise(model, examples.probe.x, subset, outputs, space, jit_compile, True)
    linear.warn_if_flat()
    # JᵀJ has the kernel's positive eigenvalues, and is the curvature of a squared loss.
    noise, probes = np.ones(len(linear.structure.heads)), max(top, _MIN_PROBES)
    settings = Settings(
        noise=noise,
        num_samples=probes,
        rtol=rtol,
        max_iterations=max_iterations,
        given_batch_size=batch_size,
        memory_budget=memory_budget,
        seed=seed,
    )
    labeller = Labeller(linear.signature, [Gaussian()] * len(noise), optional=True)
    curvature = Curvature(linear, labeller, examples, settings).with_features().with_totals()

    def enough(found: Quadrature) -> bool:
        settled = np.all(found.errors[:top] <= rtol * found.gauss.nodes[:top])
        return bool(settled) and len(found.errors) >= num_nodes

    found, converged = quadrature(curvature, noise, probes, enough)
    nodes, size = found.gauss.nodes, int(curvature.totals.rows.sum())
    if not converged:
        warn(
            f"The Lanczos method stopped at {len(nodes)} nodes, with a relative error of up to "
            f"{np.max(found.errors[:top] / nodes[:top]):.2g} in the top eigenvalues. Raise "
            "`max_iterations` or `memory_budget`, or lower `num_nodes`."
        )
    resolved = nodes > _RESOLVED * found.floor
    eigenvalues = np.pad(nodes[resolved], (0, top))[: min(top, size)]
    if not eigenvalues[: linear.size].all():
        warn(
            f"Only {resolved.sum()} eigenvalues are above {_RESOLVED * found.floor:.2g}, under "
            "which rounding hides them, and the others are given as 0. If the kernel has more, "
            "standardise the inputs and targets, or build the model in float64."
        )
    return Spectrum(
        eigenvalues,
        found.total(lambda values: values),
        size,
        nodes[resolved],
        found.counts[resolved],
    )
