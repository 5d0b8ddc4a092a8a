"""The plot of a bound."""

from typing import TYPE_CHECKING

import numpy as np

from keras_ctk._bounds.certificate import terms
from keras_ctk._bounds.result import Bound
from keras_ctk._plots.axes import axes_for, check_type

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def bound_terms(bound: Bound, *, ax: "Axes | None" = None) -> "Axes":
    """A bound split into what it pays for, above the network's own holdout bound.

    Each part is what that term adds to those on its left. "Few examples" is the price of chance,
    even with a KL of zero; the last two are the KL's parts.

    Args:
        bound: What `pac_bayes_bound` returned.
        ax: The axes to draw on.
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
