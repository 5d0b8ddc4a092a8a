"""What a monitor returns."""

from dataclasses import dataclass
from typing import Any

from keras_ctk._base.results import Result, as_text


@dataclass(frozen=True, eq=False)
class Issued(Result):
    """What `Monitor.predict` returns. A field is None for an output that it does not apply to.

    Attributes:
        ids: The examples' ids, which `observe` takes with their labels.
        prediction: The predictive means, or a classifier's probabilities.
        lower: The lower ends of a regression's intervals.
        upper: Their upper ends.
        set: A classifier's sets, as booleans that are shaped like the probabilities.

    Example:
        >>> import keras_ctk as ctk
        >>> ctk.Issued([7], [2.0], [1.5], [2.5], None).to_dict()["upper"]
        [2.5]
    """

    ids: Any
    prediction: Any
    lower: Any
    upper: Any
    set: Any


@dataclass(frozen=True, eq=False)
class Status(Result):
    """What `Monitor.status` returns. It prints as a table, and `to_dict` suits `json.dumps`.

    A recent figure is a weighted mean over about the last 200 examples. A figure is NaN until it
    has an example, or if it does not apply.

    Attributes:
        predicted: The number of examples so far.
        pending: How many of them still wait for a label.
        expired: How many were dropped while they waited, to stay under `max_pending`.
        coverage: The share of the labels that were inside what was issued for them.
        recent_coverage: That share lately.
        width: The mean width of an interval or size of a set, over all the outputs.
        recent_width: That mean lately.
        input_alarm: Whether the inputs have changed since the monitor started.
        input_evidence: The largest evidence for that so far. The alarm is at 1/`false_alarm`.
        error_alarm: Whether the errors have changed, for better or worse.
        error_evidence: The largest evidence for that so far.
        estimated_accuracy: A classifier's recent accuracy, estimated without labels. It cannot
            show that the same inputs now have other labels.
        thresholds: The present thresholds on the conformal score, in the outputs' structure.

    Example:
        With `bayes` and the data from the example of `ConnectivityLaplace`:

        >>> bayes.conformalize(x_cal, y_cal)
        >>> print(ctk.Monitor(bayes).status())
        predicted           0
        pending             0
        ...
    """

    predicted: int
    pending: int
    expired: int
    coverage: float
    recent_coverage: float
    width: float
    recent_width: float
    input_alarm: bool
    input_evidence: float
    error_alarm: bool
    error_evidence: float
    estimated_accuracy: float
    thresholds: Any

    def __str__(self) -> str:
        shown = {name: v for name, v in self._items().items() if as_text(v) != "nan"}
        return "\n".join(f"{name:<20}{as_text(value)}" for name, value in shown.items())
