"""One output of a monitored model: its columns, what is issued for it, and its labels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.classifier import Classifier
from keras_ctk._likelihoods.labels import same_but_for_ones
from keras_ctk._likelihoods.predictive import Prediction, Predictive, Region
from keras_ctk._likelihoods.regression import Quantities
from keras_ctk._monitoring.stream import Labels
from keras_ctk._monitoring.tracker import Tracker
from keras_ctk._network.heads import Head

_MOST_STEPS = 256
"""The steps of a longer sequence share their thresholds."""
_LEAST_SCORE, _GREATEST_SCORE = -30.0, 1000.0
"""They stand for the infinite scores of an empty set of labels and of a probability of 0."""


class Pending(NamedTuple):
    """What is kept of an output until its labels come. Each array has a row for each example.

    Attributes:
        prediction: Arranged as (B, T, K).
        waiting: (B, T, K or 1): the labels that have not come yet.
        issued: (B, columns, ...): each tracker's field of that name.
        counts: (B, columns): each tracker's count.
    """

    prediction: Prediction
    waiting: Array
    issued: Array
    counts: Array


class Output:
    """Reads one head. `scores` are its conformal scores, as (n, positions, K or 1).

    `declared` is the output that the model declares, or None if it declares none.

    Attributes:
        shape: That of the columns' thresholds, as (steps or 1, K or 1).
        limits: The least and the greatest threshold to issue.
    """

    def __init__(
        self, head: Head, family: Predictive, likelihood: Likelihood, scores: Array, declared: Any
    ) -> None:
        self._head, self.family, self._likelihood = head, family, likelihood
        self._scores = _finite(scores)
        is_sequence = len(head.shape) + head.positions_last == 2 and not family.classifies
        steps = (declared.shape[1] or 1) if is_sequence and declared is not None else 1
        self.limits = max(family.threshold_range[0], _LEAST_SCORE), family.threshold_range[1]
        self.shape = steps if steps <= _MOST_STEPS else 1, scores.shape[-1]

    def columns(self) -> list[Array]:
        """Returns the conformal scores of each column."""
        return list(np.moveaxis(self._scores, -1, 0)) * self.shape[0]

    def issue(
        self, prediction: Prediction, shape: tuple[int, ...], trackers: Sequence[Tracker]
    ) -> tuple[Region, Pending, Array]:
        """Returns the regions for an output of this shape, their record, and their mean widths."""
        count, positions = len(prediction.mean), math.prod(shape) // self._width(shape)
        arranged = tf.nest.map_structure(
            lambda leaf: leaf.reshape(count, positions, -1), prediction._replace(features=())
        )
        issued, counts = np.array([e.issued for e in trackers]), [e.seen for e in trackers]
        found = self.family.region(arranged, issued[:, 0].reshape(self.shape))
        region = {name: np.asarray(each) for name, each in found.items()}
        waiting = np.broadcast_to(arranged.mask > 0, (count, positions, self.shape[1]))
        if self.family.classifies:
            sizes = region["set"].sum(-1, keepdims=True)
        else:
            sizes = region["upper"] - region["lower"]
        widths = np.sum(sizes, (1, 2), where=waiting) / np.maximum(waiting.sum((1, 2)), 1)
        each = (np.broadcast_to(e, (count, *np.shape(e))) for e in (issued, np.array(counts)))
        shaped = {name: value.reshape(prediction.mean.shape) for name, value in region.items()}
        return shaped, Pending(arranged, waiting, *each), widths

    def judge(
        self, pending: Pending, shape: tuple[int, ...], y: Array
    ) -> tuple[list[Labels], Array, Array]:
        """Returns each column's new labels, the labels still to come, and those that `y` has."""
        prediction, waiting, issued, counts = pending
        count, unknown = len(y), np.isnan(y) if y.dtype.kind == "f" else np.zeros(y.shape, bool)
        forms = prediction.mean.shape[1:], shape, shape[:-1] if self.family.classifies else shape
        if not any(same_but_for_ones(y.shape[1:], form) for form in forms):
            raise ValueError(
                f"Each example's labels have shape {y.shape[1:]}, and its prediction has shape "
                f"{shape}. Pass labels as for `fit`, with NaN for those that are not known yet."
            )
        given: Array = ~np.asarray(unknown.reshape(*waiting.shape, -1).any(-1))
        is_new = given & waiting
        blank = np.where(is_new[..., None], y.reshape(*waiting.shape, -1), y.dtype.type(0))
        targets, present = self._likelihood.targets(
            blank.reshape(y.shape), shape, self._width(shape)
        )
        if isinstance(self.family, Quantities):
            sides = (self.family.one_sided_score(prediction, targets, side) for side in (-1, 1))
            scores = np.maximum(*sides)
        else:
            assert isinstance(self.family, Classifier)
            scores = self.family.nonconformity(prediction, targets)

        def by_column(array: Array) -> Array:
            return array.reshape(count, -1, math.prod(self.shape)).transpose(2, 0, 1)

        is_first = ~np.asarray(by_column((prediction.mask > 0) & ~waiting).any(-1))
        parts = by_column(_finite(scores)), by_column(is_new & (present > 0)), is_first
        return list(map(Labels, *parts, issued.swapaxes(0, 1), counts.T)), waiting & ~given, given

    def thresholds(self, trackers: Sequence[Tracker]) -> Array:
        """Returns them in a shape that broadcasts against one example's prediction."""
        found = np.reshape([each.issued[0] for each in trackers], self.shape)
        return found if len(found) > 1 and not self._head.positions_last else found.ravel()

    def _width(self, shape: tuple[int, ...]) -> int:
        return 1 if self._head.positions_last or not shape else shape[-1]


def _finite(scores: Array) -> Array:
    return np.nan_to_num(scores.astype(float), posinf=_GREATEST_SCORE, neginf=_LEAST_SCORE)
