"""The plot of a monitor's history."""

from typing import TYPE_CHECKING, Any

from keras_ctk._monitoring.monitor import Monitor
from keras_ctk._plots.axes import axes_for, check_type

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def monitor(monitor: Monitor, *, axes: Any = None) -> "list[Axes]":
    """Plots a monitor's recent coverage, its recent width and its alarms' evidence over time.

    Args:
        monitor: A `Monitor`.
        axes: Three matplotlib `Axes` to draw on. By default, a new figure is made.

    Returns:
        The three `Axes` that were drawn on.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `monitor` is not a `Monitor`.
        ValueError: If `axes` are not three.

    Example:
        With `bayes` and the data from the example of `ConnectivityLaplace`:

        >>> import matplotlib.pyplot as plt
        >>> bayes.conformalize(x_cal, y_cal)
        >>> axes = ctk.plots.monitor(ctk.Monitor(bayes))
        >>> [ax.get_ylabel() for ax in axes]
        ['recent coverage', 'recent width', 'evidence']
        >>> plt.close(axes[0].figure)
    """
    check_type("monitor", monitor, Monitor, "a `ctk.Monitor`")
    if axes is None:
        figure: Any = axes_for(None).figure
        figure.clear()
        axes = figure.subplots(3, sharex=True)
    if len(axes) != 3:
        raise ValueError(f"`axes` must be three matplotlib `Axes`; got {len(axes)}.")
    top, middle, bottom = map(axes_for, axes)
    count, coverage, width, inputs, errors = monitor._stream.history.T
    limit = 1 / monitor._settings.false_alarm
    top.plot(count, coverage)
    top.axhline(monitor._settings.coverage, color="black", linestyle=":")
    top.set(ylabel="recent coverage")
    middle.plot(count, width)
    middle.set(ylabel="recent width")
    for label, evidence in (("inputs", inputs), ("errors", errors)):
        bottom.plot(count, evidence.clip(max=limit**3), label=label)
    bottom.axhline(limit, color="black", linestyle=":", label="alarm")
    bottom.set(xlabel="examples predicted", ylabel="evidence", yscale="log")
    bottom.legend(fontsize="small")
    return [top, middle, bottom]
