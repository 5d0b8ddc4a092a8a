"""Plots of predictions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._likelihoods import labels, scores
from keras_ctk._plots.axes import axes_for, check_type, with_legend
from keras_ctk._wrappers.deciding import Deciding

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
    """Plots a regression's predictive mean, inside the band that `predict_interval` gives.

    Args:
        bayes: A fitted wrapper, `Mixture` or `Distilled`.
        x: Inputs, in any form that `predict` takes. With `y` or `along`, they must be arrays.
        y: The labels of the output that is shown. If given, they are drawn as points.
        coverage: The probability with which an interval should hold the label, between 0 and 1.
        along: Each example's position on the horizontal axis, with shape `(N,)`. By default this is
            the input if that is a single number, and otherwise the rank of the prediction.
        column: Which value of the output to show, if it has several for each example.
        output: Which of the model's outputs to show, by position or key, if it has several.
        ax: The matplotlib `Axes` to draw on. By default, a new figure is made.

    Returns:
        The `Axes` that was drawn on.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `bayes` is not one of those models.
        RuntimeError: If `bayes` is not fitted.
        ValueError: If the output is not a regression, `column` or `output` is needed or out of
            range, or `y` or `along` does not match `x`.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> x, y = np.ones((6, 1)), np.array([0.0, 1.0, 2.0, 2.0, 3.0, 9.0])
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian", noise_scale=1.0)
        >>> _ = bayes.fit(x, y, verbose=0)
        >>> ax = ctk.plots.intervals(bayes, np.linspace(-3, 3, 6)[:, None], coverage=0.9)
        >>> ax.get_legend_handles_labels()[1]
        ['predictive mean', '90% interval']
        >>> plt.close(ax.figure)
    """
    check_type("bayes", bayes, Deciding, "a fitted `ConnectivityLaplace`")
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
    """Plots a reliability diagram: accuracy against confidence in the most likely class.

    A curve under the diagonal means that the classifier is overconfident. The bins are those of
    `metrics.ExpectedCalibrationError`. Each bin's error bar is the standard error that its accuracy
    would have if the confidence were right.

    Args:
        probabilities: What a classifier's or a wrapper's `predict` returned for one output, with
            shape `(N, ..., K)`.
        y: The labels, as class numbers of shape `(N, ...)`, or shaped like the probabilities.
        num_bins: The number of bins of confidence, which have equal width.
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
        >>> ax = ctk.plots.reliability([[0.75, 0.25], [0.75, 0.25]], [0, 1])
        >>> ax.lines[-1].get_xydata().tolist()
        [[0.75, 0.5]]
        >>> plt.close(ax.figure)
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
    """Returns two flat arrays: each labelled prediction's confidence, and whether it is right."""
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
