"""The plot of a bound."""

from typing import TYPE_CHECKING

import numpy as np

from keras_ctk._bounds.certificate import terms
from keras_ctk._bounds.result import Bound
from keras_ctk._plots.axes import axes_for, check_type

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def bound_terms(bound: Bound, *, ax: "Axes | None" = None) -> "Axes":
    """Plots a PAC-Bayes bound as a bar split into its terms, above the network's holdout bound.

    Each segment is what one term adds to the terms on its left. "Few examples" is what the limited
    number of examples adds even if the KL divergence is zero. The last two segments come from the
    two parts of the KL divergence.

    Args:
        bound: The result of `pac_bayes_bound`.
        ax: The matplotlib `Axes` to draw on. By default, a new figure is made.

    Returns:
        The `Axes` that was drawn on.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `bound` is not a `Bound`.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import keras_ctk as ctk
        >>> bound = ctk.Bound(  # As `pac_bayes_bound` would return it.
        ...     bound=0.04, certified=False, delta=0.1, empirical_error=0.01, perturbation_kl=4.0,
        ...     sharpness_kl=6.0, kl_stderr=0.0, num_examples=10_000, num_draws=0, grid_size=1,
        ...     prior_scale=0.1, network_error=0.01, holdout_bound=0.012, guess_error=0.9,
        ...     posterior=None,
        ... )
        >>> ax = ctk.plots.bound_terms(bound)
        >>> ax.get_legend_handles_labels()[1]
        ['held-out error', 'few examples', 'moving the mean', 'sharpness']
        >>> plt.close(ax.figure)
    """
    check_type("bound", bound, Bound, "the result of `pac_bayes_bound`")
    error, ax = bound.network_error, axes_for(ax)
    network, edges = [error, bound.holdout_bound - error, 0, 0], np.zeros(2)
    for n, (name, part) in enumerate(terms(bound).items()):
        widths = 100 * np.array([part, network[n]])
        ax.barh([1, 0], widths, 0.6, edges, color=f"C{n}", label=name)
        edges = edges + widths
    for row, edge in zip((1, 0), edges, strict=True):
        ax.text(edge, row, f" {np.ceil(edge.round(8) * 100) / 100:.2f}%", va="center")
    kind = "vacuous" if bound.vacuous else "certified" if bound.certified else "an estimate"
    ax.set_yticks([1, 0], [f"one draw\n({kind})", "the network\n(holdout bound)"])
    ax.set(xlabel="true error at most (%)", xlim=(0, 1.2 * edges.max()), ylim=(-0.5, 2.1))
    ax.legend(loc="upper left", ncols=2, fontsize="small")
    return ax
