"""What the plots share. Matplotlib is imported only when one is drawn."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_for(ax: "Axes | None") -> "Axes":
    """Returns `ax` after checking its type, or the axes of a new figure if it is None."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("`ctk.plots` needs matplotlib: `pip install matplotlib`.") from error
    if ax is None:
        return plt.subplots(layout="constrained")[1]
    check_type("ax", ax, plt.Axes, "one matplotlib `Axes`")  # type: ignore[attr-defined]
    return ax


def with_legend(ax: "Axes", label: str | None) -> "Axes":
    if label is not None:
        ax.legend(fontsize="small")
    return ax


def check_type(name: str, value: Any, kind: type, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be {wanted}; got a {type(value).__name__}.")
