"""What a monitor knows of its stream, and how predictions and labels change that.

A column is what has a threshold of its own: a unit of a regression's output, each step of one that
is a short sequence, or a whole classifier. Tokens and pixels share their columns.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array
from keras_ctk._decisions.thresholds import conformal_threshold, examples_for
from keras_ctk._monitoring.alarm import Alarm
from keras_ctk._monitoring.overlap import Overlap
from keras_ctk._monitoring.tracker import Limits, Tracker

_LATELY = 200
"""The number of examples after which an example's weight in a recent mean has fallen by e."""
_MOST_POINTS, _MOST_ALARMS = 512, 8
FIGURES = ("coverage", "width", "accuracy")


class Settings(NamedTuple):
    coverage: float
    false_alarm: float
    stride: int
    max_pending: int
    seed: int


class Labels(NamedTuple):
    """One column's new labels, for a batch of B examples with P positions in that column.

    Attributes:
        scores: (B, P).
        is_new: (B, P): which of the scores are of new labels.
        is_first: (B,): whether the example had no label in this column before.
        issued: (B, ...): the tracker's field of that name at the time of the prediction.
        counts: (B,): the tracker's count at that time.
    """

    scores: Array
    is_new: Array
    is_first: Array
    issued: Array
    counts: Array


class Stream(NamedTuple):
    """An immutable nest of numbers and arrays, whose size is bounded.

    Attributes:
        trackers: One for each column.
        error_alarms: One for each of a few columns, by its number.
        input_alarms: One for each score of an input.
        sums: (figures, 2, 2): the sum and the weight of each of `FIGURES`, overall and lately.
        history: A row for some moments: `predicted`, recent coverage and width, and both evidences.
        spacing: The least number of examples between two rows of `history`.
    """

    trackers: list[Tracker]
    error_alarms: dict[int, Alarm]
    input_alarms: list[Alarm]
    overlap: Overlap
    sums: Array
    history: Array
    spacing: int = 1
    predicted: int = 0
    expired: int = 0

    @classmethod
    def start(
        cls, columns: Sequence[Array], limits: list[Limits], inputs: int, coverage: float
    ) -> "Stream":
        """Takes each column's conformal scores, as (n, positions), and its limits."""
        if (fewest := min(len(each) for each in columns)) < examples_for(coverage):
            raise ValueError(
                f"A coverage of {coverage:g} needs at least {examples_for(coverage):,} examples, "
                f"and `conformalize` had {fewest:,}. Give it more, or lower `coverage`."
            )
        trackers = [
            Tracker.start(
                float(np.clip(conformal_threshold(each, coverage), *own)), each.ravel(), coverage
            )
            for each, own in zip(columns, limits, strict=True)
        ]
        watched = np.unique(np.linspace(0, len(columns) - 1, _MOST_ALARMS).round()).astype(int)
        none = np.zeros(0)
        # The scores of drawn positions are not exchangeable with those of whole examples.
        errors = {
            n: Alarm.start(columns[n].ravel() if columns[n].shape[1] == 1 else none)
            for n in watched.tolist()
        }
        sums, history = np.zeros((len(FIGURES), 2, 2)), np.zeros((0, 5))
        return cls(trackers, errors, [Alarm.start(none)] * inputs, Overlap.start(), sums, history)

    def after_inputs(
        self, scores: Array, rises: Any, figures: dict[str, Array], settings: Settings
    ) -> "Stream":
        """`scores` is (B, input alarms). Each figure has a value for each example."""
        overlap = self.overlap.after(*rises)
        rng = seeds.generator(settings.seed, "inputs", self.predicted)
        taken = scores[-self.predicted % settings.stride :: settings.stride]
        shared = overlap.windows_over(overlap.length) / settings.stride
        alarms = [
            alarm.after(column, rng, shared)
            for alarm, column in zip(self.input_alarms, taken.T, strict=True)
        ]
        sums = _added(self.sums, {name: (v, np.ones(len(v))) for name, v in figures.items()})
        changed = self._replace(input_alarms=alarms, overlap=overlap, sums=sums)
        return changed._replace(predicted=self.predicted + len(scores))._recorded()

    def after_labels(
        self, columns: list[Labels], numbers: Array, limits: list[Limits], settings: Settings
    ) -> "Stream":
        """`numbers` are the examples' places in the stream."""
        trackers, alarms = list(self.trackers), dict(self.error_alarms)
        rng = seeds.generator(settings.seed, "errors", sum(each.seen for each in trackers))
        covered, labelled = np.zeros((2, len(numbers)))
        for n, (scores, is_new, is_first, issued, counts) in enumerate(columns):
            rows, new = is_new.nonzero()[0], is_new.sum(1)
            if not len(rows):
                continue
            given = scores[is_new], issued[rows], counts[rows]
            trackers[n] = trackers[n].after(*given, settings.coverage, limits[n])
            covered += np.sum(is_new & (scores <= issued[:, :1]), 1)
            labelled += new
            if n in alarms:
                taken = is_first & (new > 0) & (numbers % settings.stride == 0)
                means = np.sum(scores, 1, where=is_new)[taken] / new[taken]
                # The errors at step n of successive forecasts share up to n + 1 labels.
                shared = self.overlap.windows_over(n + 1) / settings.stride
                alarms[n] = alarms[n].after(means, rng, shared)
        sums = _added(self.sums, {"coverage": (covered[labelled > 0], labelled[labelled > 0])})
        return self._replace(trackers=trackers, error_alarms=alarms, sums=sums)._recorded()

    def means(self) -> dict[str, list[float]]:
        """Returns each figure's mean overall and lately, or NaN before it has any."""
        with np.errstate(invalid="ignore"):
            return dict(zip(FIGURES, (self.sums[..., 0] / self.sums[..., 1]).tolist(), strict=True))

    def evidence(self) -> list[float]:
        """Returns that of the inputs and of the errors. Each pays for its number of alarms."""
        kinds = self.input_alarms, list(self.error_alarms.values())
        return [math.exp(min(max(e.peak for e in kind), 700)) / len(kind) for kind in kinds]

    def to_arrays(self) -> dict[str, Array]:
        return {str(n): np.asarray(leaf) for n, leaf in enumerate(tf.nest.flatten(self))}

    def from_arrays(self, arrays: list[Array]) -> "Stream":
        """Returns the stored state of a stream that started as this one did."""
        leaves = [each if each.ndim else each.item() for each in arrays]
        stored: Stream = tf.nest.pack_sequence_as(self, leaves)
        return stored

    def _recorded(self) -> "Stream":
        means, history, spacing = self.means(), self.history, self.spacing
        row = [self.predicted, means["coverage"][1], means["width"][1], *self.evidence()]
        if len(history) > 1 and history[-1, 0] < history[-2, 0] + spacing:
            history = history[:-1]
        if len(history) >= _MOST_POINTS:
            spacing = math.ceil(2 * self.predicted / _MOST_POINTS)
            history = history[np.unique(history[:, 0] // spacing, return_index=True)[1]]
        return self._replace(history=np.vstack([history, row]), spacing=spacing)


def _added(sums: Array, figures: dict[str, tuple[Array, Array]]) -> Array:
    """Each figure has a sum and a weight for each example."""
    sums = sums.copy()
    for name, pair in figures.items():
        kept, n = np.exp(-np.arange(len(pair[0]), -1, -1) / _LATELY), FIGURES.index(name)
        sums[n] = sums[n, 0] + np.sum(pair, 1), kept[0] * sums[n, 1] + np.array(pair) @ kept[1:]
    return sums
