"""Plots of intervals, sets and acceptance on labelled examples."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_ctk._plots.axes import axes_for, check_type, with_legend
from keras_ctk._plots.predictions import answers_of
from keras_ctk._wrappers.deciding import Deciding

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def risk_coverage(
    probabilities: Any,
    y: Any,
    *,
    multi_label: bool = False,
    ignore_class: int | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plots the error rate among the most confident predictions, against the share accepted.

    Predictions with equal confidence are accepted together.

    Args:
        probabilities: What a classifier's or a wrapper's `predict` returned for one output, with
            shape `(N, ..., K)`.
        y: The labels, as class numbers of shape `(N, ...)`, or shaped like the probabilities.
        multi_label: Whether each unit is a binary label of its own.
        ignore_class: A class number whose labels are left out.
        label: The curve's name in the legend. Without it, no legend is drawn.
        ax: The matplotlib `Axes` to draw on. By default, a new figure is made.

    Returns:
        The `Axes` that was drawn on.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If these are not the probabilities of one output, the labels do not match them,
            or every label is ignored.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import keras_ctk as ctk
        >>> ax = ctk.plots.risk_coverage([[0.9, 0.1], [0.6, 0.4]], [0, 1])
        >>> ax.lines[0].get_xydata().tolist()
        [[0.5, 0.0], [1.0, 0.5]]
        >>> plt.close(ax.figure)
    """
    confidence, right = answers_of(probabilities, y, multi_label, ignore_class)
    _, groups, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    taken, errors = np.cumsum(counts), np.cumsum(np.bincount(groups, 1 - right))
    ax = axes_for(ax)
    ax.plot(taken / taken[-1], errors / taken, label=label)
    ax.set(xlabel="share accepted", ylabel="error rate among them", xlim=(0, 1))
    return with_legend(ax, label)


def coverage(
    bayes: keras.Model,
    x: Any,
    y: Any = None,
    *,
    levels: Sequence[float] = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95),
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plots how often intervals or sets hold the label, against the coverage that was asked for.

    A curve under the diagonal means that the intervals or sets are too small.

    Args:
        bayes: A fitted wrapper, `Mixture` or `Distilled`, conformalized or not.
        x: Inputs that the wrapper has not seen, in any form that `fit` takes.
        y: Labels. Leave them out if `x` yields `(x, y)` pairs.
        levels: The coverages to ask for, each between 0 and 1. One pass over the data serves all.
        label: The curve's name in the legend. Without it, no legend is drawn.
        ax: The matplotlib `Axes` to draw on. By default, a new figure is made.

    Returns:
        The `Axes` that was drawn on.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `bayes` is not one of those models.
        RuntimeError: If `bayes` is not fitted.
        ValueError: If there are no labels, or a level is out of range.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> x, y = np.ones((6, 1)), np.array([0.0, 1.0, 2.0, 2.0, 3.0, 9.0])
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian", noise_scale=1.0)
        >>> _ = bayes.fit(x, y, verbose=0)
        >>> ax = ctk.plots.coverage(bayes, x[2:], y[2:], levels=[0.5, 0.9])
        >>> ax.lines[-1].get_xydata().tolist()
        [[0.5, 0.5], [0.9, 0.75]]
        >>> plt.close(ax.figure)
    """
    check_type("bayes", bayes, Deciding, "a fitted `ConnectivityLaplace`")
    found, ax = bayes._coverages(x, y, sorted(levels)), axes_for(ax)
    ax.axline((levels[0], levels[0]), slope=1, color="gray", linestyle=":", linewidth=1)
    ax.plot(sorted(levels), found, marker="o", markersize=3, label=label)
    ax.set(xlabel="coverage asked for", ylabel="coverage found")
    return with_legend(ax, label)
