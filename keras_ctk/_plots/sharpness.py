"""Plots of sharpness and of a kernel's spectrum."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._kernels.spectrum import Spectrum
from keras_ctk._plots.axes import axes_for, check_type, with_legend
from keras_ctk._sharpness.connectivity import Sharpness

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def sharpness_curve(
    history: Any, name: str = "cs", *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plots the sharpness after each epoch, in a band of two standard errors on each side.

    Args:
        history: The `History` that `fit` returned, or its `history` dict.
        name: The key under which the callback logged the sharpness.
        label: The curve's name in the legend. Without it, no legend is drawn.
        ax: The matplotlib `Axes` to draw on. By default, a new figure is made.

    Returns:
        The `Axes` that was drawn on.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `history` is neither a `History` nor a dict.
        ValueError: If the history lacks the key `name`, or the key of its standard error.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import keras_ctk as ctk
        >>> ax = ctk.plots.sharpness_curve({"cs": [4.0, 3.0], "cs_stderr": [0.1, 0.1]})
        >>> ax.lines[0].get_xydata().tolist()
        [[1.0, 4.0], [2.0, 3.0]]
        >>> plt.close(ax.figure)
    """
    logs = history.history if isinstance(history, keras.callbacks.History) else history
    check_type("history", logs, Mapping, "the result of `fit`")
    if name not in logs or f"{name}_stderr" not in logs:
        raise ValueError(
            f"The history has no {name!r} with a standard error, only {sorted(logs)}. Train with "
            "`callbacks=[ctk.CSCallback()]`, or pass the callback's `name`."
        )
    values, reach = np.asarray(logs[name], float), 2 * np.asarray(logs[f"{name}_stderr"], float)
    epochs, ax = _epochs(history, len(values)), axes_for(ax)
    [line] = ax.plot(epochs, values, marker="." if len(values) < 20 else "", label=label)
    ax.fill_between(epochs, values - reach, values + reach, color=line.get_color(), alpha=0.25)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="epoch", ylabel=f"{name} ± 2 standard errors")
    return with_legend(ax, label)


def sharpness_by_layer(
    sharpness: Any, *, most: int = 20, name: str = "cs", ax: "Axes | None" = None
) -> "Axes":
    """Plots each layer's part of the sharpness, as bars or as stacked areas over the epochs.

    Args:
        sharpness: The result of `connectivity_sharpness`, for bars. For areas, the `History` of a
            `fit` with `CSCallback(by_layer=True)`, or its `history` dict.
        most: How many of the sharpest layers are drawn separately. The others are summed.
        name: The key under which the callback logged the sharpness.
        ax: The matplotlib `Axes` to draw on. By default, a new figure is made.

    Returns:
        The `Axes` that was drawn on.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `sharpness` is neither a `Sharpness` nor a history.
        ValueError: If `most` is not a positive integer, or the history has no layer's part.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import keras_ctk as ctk
        >>> sharpness = ctk.Sharpness(5.0, 0.0, 100, {"hidden": 3.0, "head": 2.0}, "exact")
        >>> ax = ctk.plots.sharpness_by_layer(sharpness)
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['hidden', 'head']
        >>> plt.close(ax.figure)
    """
    if isinstance(sharpness, Sharpness):
        bars, ax = _sharpest(sharpness.by_layer, most), axes_for(ax)
        ax.barh(range(len(bars)), list(bars.values()), tick_label=list(bars))
        ax.yaxis.set_inverted(True)
        ax.set(xlabel=f"part of the sharpness, {sharpness.value:.3g}")
        return ax
    logs = sharpness.history if isinstance(sharpness, keras.callbacks.History) else sharpness
    check_type("sharpness", logs, Mapping, "the result of `connectivity_sharpness` or of `fit`")
    keys = [key for key in logs if key.startswith(f"{name}/")]
    if not keys:
        raise ValueError(
            f"The history has no layer's part of {name!r}, only {sorted(logs)}. Train with "
            "`callbacks=[ctk.CSCallback(by_layer=True)]`, or pass the callback's `name`."
        )
    areas = _sharpest({key.removeprefix(f"{name}/"): np.array(logs[key]) for key in keys}, most)
    ax = axes_for(ax)
    drawn = ax.stackplot(_epochs(sharpness, len(logs[keys[0]])), *areas.values())
    ax.legend(drawn, list(areas), reverse=True)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="epoch", ylabel=name)
    return ax


def _sharpest(parts: Mapping[str, Any], most: int) -> dict[str, Any]:
    """Keeps the largest parts in their order, and sums the others."""
    shown = sorted(parts, key=lambda name: -np.nansum(parts[name]))[: arguments.whole("most", most)]
    kept = {name: value for name, value in parts.items() if name in shown}
    if others := [value for name, value in parts.items() if name not in shown]:
        kept[f"{len(others)} more"] = sum(others)
    return kept


def _epochs(history: Any, count: int) -> Any:
    return 1 + np.asarray(getattr(history, "epoch", None) or range(count))


def spectral_density(
    spectrum: Spectrum, *, width: float = 0.15, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plots the density of a kernel's eigenvalues, with a tick at each of the largest.

    Both axes are logarithmic. The density is the share of all the eigenvalues per decade.

    Args:
        spectrum: The result of `kernel_spectrum`.
        width: The standard deviation of the Gaussian smoothing, in decades.
        label: The curve's name in the legend. Without it, no legend is drawn.
        ax: The matplotlib `Axes` to draw on. By default, a new figure is made.

    Returns:
        The `Axes` that was drawn on.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `spectrum` is not a `Spectrum`.
        ValueError: If the kernel has no positive eigenvalue, or `width` is not positive.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import numpy as np, keras_ctk as ctk
        >>> values = np.array([9.0, 4.0])
        >>> spectrum = ctk.Spectrum(values, ctk.Estimate(13.0, 0.0), 2, values, np.ones(2))
        >>> ax = ctk.plots.spectral_density(spectrum)
        >>> ax.get_xlabel(), ax.get_xscale()
        ('eigenvalue', 'log')
        >>> plt.close(ax.figure)
    """
    check_type("spectrum", spectrum, Spectrum, "the result of `kernel_spectrum`")
    if not len(spectrum.nodes):
        raise ValueError("The kernel has no positive eigenvalue to draw. Check the `subset`.")
    decades, margin = np.log10(spectrum.nodes), 3 * arguments.positive("width", width)
    points = np.logspace(decades.min() - margin, decades.max() + margin, 400)
    ax = axes_for(ax)
    [line] = ax.plot(points, spectrum.density(points, width), label=label)
    top = spectrum.eigenvalues[spectrum.eigenvalues > 0]
    ax.vlines(top, 0, 0.04, line.get_color(), transform=ax.get_xaxis_transform())
    ax.set(xscale="log", yscale="log", xlabel="eigenvalue", ylabel="share per decade")
    # One eigenvalue alone makes a bump of 0.4/(width·size); far under that there is nothing.
    ax.set_ylim(bottom=0.02 / (width * spectrum.size), auto=None)
    return with_legend(ax, label)
