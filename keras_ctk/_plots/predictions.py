"""Plots of predictions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._likelihoods import labels, scores
from keras_ctk._plots.axes import axes_for, check_type, with_legend
from keras_ctk._wrappers.fitting import Wrapper

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def intervals(
    bayes: keras.Model,
    x: Any,
    y: Any = None,
    *,
    coverage: float = 0.95,
    along: Any = None,
    column: int | None = None,
    output: int | str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A regression's predictive mean, in the interval of `predict_interval`.

    Args:
        bayes: A fitted `ConnectivityLaplace` or `LinearizedLaplace`.
        x: The inputs.
        y: Their labels for the output shown, to draw as points.
        coverage: The interval's probability.
        along: A number for each example to plot it at. By default that is the input, if it is one
            number, and otherwise the rank of the prediction.
        column: Which number of the output to show, if it has several.
        output: Which of the model's outputs, by position or key, if it has several.
        ax: The axes to draw on.
    """
    check_type("bayes", bayes, Wrapper, "a fitted `ConnectivityLaplace`")
    arrays = all(hasattr(leaf, "__array__") or np.isscalar(leaf) for leaf in keras.tree.flatten(x))
    if not arrays and (y is not None or along is not None):
        raise ValueError(
            "With `y` or `along`, `x` must be arrays, since a data set may come in any order."
        )
    found = bayes._bands(x, coverage)
    if not isinstance(found, np.ndarray):
        keys = found if isinstance(found, Mapping) else range(len(found))
        found = found[arguments.one_of("output", output, [k for k in keys if found[k] is not None])]
    elif output not in (None, 0):
        raise ValueError(f"The model has one output, so leave out `output={output!r}`.")
    count, width = found.shape[1], found[0, 0].size
    column = 0 if column is None and width == 1 else column
    if column is None or arguments.whole("column", column, minimum=0) >= width:
        raise ValueError(f"Set `column` to one of the output's, 0 to {width - 1}; got {column}.")
    low, mean, high = found.reshape(3, count, width)[..., column]
    if y is not None:
        y = labels.numbers(_per_example("y", y, count, width))[:, column]
    if along is not None:
        along, name = _per_example("along", along, count, 1)[:, 0], ""
    elif _one_number_each(x, count):
        along, name = np.ravel(x), "input"
    else:
        along, name = mean.argsort().argsort(), "examples, in order of their prediction"
    order, ax = along.argsort(), axes_for(ax)
    [line] = ax.plot(along[order], mean[order], label="predictive mean")
    band = f"{100 * coverage:g}% interval"
    ax.fill_between(
        along[order], low[order], high[order], color=line.get_color(), alpha=0.25, label=band
    )
    if y is not None:
        ax.scatter(along, y, s=6, color="black", label="labels")
    ax.set(xlabel=name, ylabel="target")
    return with_legend(ax, band)


def reliability(
    probabilities: Any,
    y: Any,
    *,
    num_bins: int = 15,
    multi_label: bool = False,
    ignore_class: int | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Accuracy against confidence in the likeliest class. Under the diagonal is overconfident.

    The bins are those of `metrics.ExpectedCalibrationError`. Each has a bar of one standard error,
    as its accuracy would vary if the confidence were right.

    Args:
        probabilities: What a classifier's or a wrapper's `predict` returned.
        y: The labels, as class numbers or shaped like the probabilities.
        num_bins: How many equal bins of confidence.
        multi_label: Whether each unit is a label of its own.
        ignore_class: A label that does not count.
        label: For a legend, when several curves share the axes.
        ax: The axes to draw on.
    """
    confidence, right = answers_of(probabilities, y, multi_label, ignore_class)
    bins = np.minimum(confidence * arguments.whole("num_bins", num_bins), num_bins - 1).astype(int)
    _, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    stated, accuracy = (np.bincount(bins, each) / counts for each in (confidence, right))
    ax = axes_for(ax)
    ax.axline((0, 0), slope=1, color="gray", linestyle=":", linewidth=1)
    chance = np.sqrt(stated * (1 - stated) / counts)
    ax.errorbar(stated, accuracy, chance, marker="o", markersize=3, elinewidth=0.7, label=label)
    ax.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
    return with_legend(ax, label)


def _one_number_each(x: Any, count: int) -> bool:
    if not hasattr(x, "__array__") or np.size(x) != count:
        return False
    return np.asarray(x).dtype.kind in "iuf"


def _per_example(name: str, values: Any, count: int, width: int) -> Array:
    array = np.asarray(values)
    if array.shape[:1] != (count,) or array.size != count * width:
        raise ValueError(
            f"`{name}` has shape {array.shape}. Pass {width} for each of the {count} examples."
        )
    return array.reshape(count, width)


def answers_of(
    probabilities: Any, y: Any, multi_label: bool, ignore_class: int | None
) -> tuple[Array, Array]:
    """The confidence in each answer that has a label, and whether it is right."""
    if isinstance(probabilities, list | tuple) and any(np.ndim(row) > 1 for row in probabilities):
        raise ValueError("These look like several outputs. Pass one of them, with its labels.")
    if ignore_class is not None and not isinstance(ignore_class, int | np.integer):
        raise ValueError(f"`ignore_class` must be one whole number; got {ignore_class!r}.")
    p, y = np.asarray(probabilities), np.asarray(y)
    if p.dtype.kind != "f" or not p.ndim or not p.size or y.shape[:1] != p.shape[:1]:
        raise ValueError(
            "Pass one output of `predict`, and a label for each of its rows; got "
            f"{p.dtype} of shape {p.shape}, and labels of shape {y.shape}."
        )
    shape = p.shape[1:] or (1,)
    p, binary = p.astype(float).reshape(len(p), -1, shape[-1]), multi_label or shape[-1] == 1
    if not np.all((p >= 0) & (p <= 1)) or not (binary or np.allclose(p.sum(-1), 1, atol=0.02)):
        raise ValueError(
            "These are not class probabilities. Apply the softmax or sigmoid to logits, and set "
            "`multi_label=True` if each unit is a label of its own."
        )
    if not np.isfinite(labels.numbers(y)).all():
        raise ValueError("The labels hold NaN or infinity. Leave those examples out.")
    if binary:
        y, _ = labels.like_output(y, shape, shape[-1])
        present = y != ignore_class
        labels.check_binary(y * present)
    else:
        y, present = labels.class_probabilities(y, shape, ignore_class)
    if not present.any():
        raise ValueError(
            "Every label is ignored, so there is nothing to draw. Check `ignore_class`."
        )
    confidence, right = scores.top_label(p, y.astype(float), binary)
    return confidence.numpy()[present], right.numpy()[present]
