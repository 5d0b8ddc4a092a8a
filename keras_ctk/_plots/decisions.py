"""Plots of intervals, sets and acceptance on labelled examples."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_ctk._plots.axes import axes_for, check_type, with_legend
from keras_ctk._plots.predictions import answers_of
from keras_ctk._wrappers.fitting import Wrapper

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
    """The error rate among the most confident answers, against the share of answers taken.

    Answers that tie are taken together. The arguments are those of `reliability`.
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
    """How often intervals or sets hold the label, against the coverage that was asked for.

    Args:
        bayes: A fitted wrapper, conformalized or not.
        x: Examples that it has not seen, in any form that `fit` takes.
        y: Their labels.
        levels: The coverages to ask for. They share one pass.
        label: For a legend, when several curves share the axes.
        ax: The axes to draw on.
    """
    check_type("bayes", bayes, Wrapper, "a fitted `ConnectivityLaplace`")
    found, ax = bayes._coverages(x, y, sorted(levels)), axes_for(ax)
    ax.axline((levels[0], levels[0]), slope=1, color="gray", linestyle=":", linewidth=1)
    ax.plot(sorted(levels), found, marker="o", markersize=3, label=label)
    ax.set(xlabel="coverage asked for", ylabel="coverage found")
    return with_legend(ax, label)
