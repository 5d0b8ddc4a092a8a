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
from keras_ctk._curvature.ggn import DEFAULT_BATCH_SIZE, Curvature, Settings
from keras_ctk._curvature.labelling import Labeller
from keras_ctk._curvature.spectrum import quadrature
from keras_ctk._data.examples import open_examples
from keras_ctk._jacobian.linearisation import Space, linearise
from keras_ctk._likelihoods.families.gaussian import Gaussian
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._linalg.lanczos import Quadrature
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.subset import Subset
from keras_ctk._network.suitability import check_model

_FEWEST_PROBES = 8
_RESOLVED = 4


@dataclass(frozen=True, eq=False)
class Spectrum(Result):
    """What `kernel_spectrum` returns.

    Attributes:
        eigenvalues: The largest ones, in falling order.
        trace: The sum of them all.
        size: NK, how many there are.
        nodes: Points that stand for the positive eigenvalues, in falling order.
        counts: About how many eigenvalues each stands for. The rest, up to `size`, are zero or
            too far under the smallest node to be seen.
    """

    eigenvalues: Array
    trace: Estimate
    size: int
    nodes: Array = field(repr=False)
    counts: Array = field(repr=False)

    def density(self, eigenvalues: Any, width: float = 0.15) -> Array:
        """The share of all eigenvalues per decade at these, smoothed over `width` decades."""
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
    """The top eigenvalues of the kernel of `x` with itself, and the density of them all.

    It is block Lanczos quadrature, with one pass over the data for each step. Arguments that are
    not listed are those of `connectivity_sharpness`.

    Args:
        num_eigenvalues: How many of the largest to find. A pass costs about as many gradients.
        num_nodes: The fewest points for the density. More resolve smaller eigenvalues.
        rtol: The most relative error to leave in the top eigenvalues.
        max_iterations: The most passes over the data.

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
    linear = linear.for_inputs_of(examples.largest)
    linear.warn_if_flat()
    # JᵀJ has the kernel's positive eigenvalues, and is the curvature of a squared loss.
    noise, probes = np.ones(len(linear.structure.heads)), max(top, _FEWEST_PROBES)
    settings = Settings(
        noise=noise,
        num_samples=probes,
        rtol=arguments.positive("rtol", rtol),
        max_iterations=arguments.whole("max_iterations", max_iterations),
        batch_size=batch_size or DEFAULT_BATCH_SIZE,
        memory_budget=memory_budget,
        seed=seed,
    )
    labeller = Labeller(linear, [Gaussian()] * len(noise), optional=True)
    curvature = Curvature.of(labeller, examples, settings).with_totals()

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
