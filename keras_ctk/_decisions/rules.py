"""Rules that turn predictions into intervals, sets and acceptance. They also work in a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._decisions.scores import HeadScores, Scores, confidence
from keras_ctk._decisions.thresholds import (
    acceptance_threshold,
    conformal_threshold,
    examples_for,
    examples_for_risk,
)
from keras_ctk._posterior.familiarity import Familiarity
from keras_ctk._posterior.mixture import AnyPredictor
from keras_ctk._posterior.predictor import Answer

Rule = Callable[[Answer], Any]


@dataclass(frozen=True, eq=False)
class Decisions:
    """For a predictor, with `scores` if it has been conformalized."""

    predictor: AnyPredictor
    scores: Scores | None
    known: Familiarity | None = None

    def regions(self, coverage: float, *, joint: bool = False, by_class: bool = False) -> Rule:
        """For each head "lower" and "upper", or a "set"."""
        arguments.fraction("coverage", coverage)
        arguments.one_of("joint", joint, (False, True))
        if arguments.one_of("by_class", by_class, (False, True)):
            self._require_scores("`by_class=True`")
        likelihoods, heads = self.predictor.likelihoods, self.predictor.linear.structure.heads
        if self.scores is None:
            return partial(self._likely_regions, coverage, joint)
        thresholds = [
            _by_class(scores, head.width, coverage)
            if by_class and likelihood.classifies
            else _checked(self.scores.joint[:, None], coverage)
            if joint and not likelihood.classifies
            else _checked(scores.positions, coverage)
            for likelihood, head, scores in zip(likelihoods, heads, self.scores.heads, strict=True)
        ]
        triples = partial(zip, likelihoods, thresholds, strict=True)
        return lambda answer: [each.region(found, limit) for each, limit, found in triples(answer)]

    def acceptance(self, risk: float, delta: float) -> Rule:
        """One boolean for each example."""
        arguments.fraction("risk", risk)
        arguments.fraction("delta", delta)
        likelihoods = self.predictor.likelihoods
        if not any(likelihood.classifies for likelihood in likelihoods):
            raise ValueError(
                "Acceptance is for classifiers, and this is a regression model. Use "
                "`predict_interval`, and accept the intervals that are narrow enough."
            )
        scores = self._require_scores("Acceptance")
        if len(scores.wrong) < (needed := examples_for_risk(risk, delta)):
            warn(
                f"Nothing is accepted: a risk of {risk:g} at delta={delta:g} needs at least "
                f"{needed:,} examples, and `conformalize` had {len(scores.wrong):,}. Give it more, "
                "or raise `risk`."
            )
        threshold = acceptance_threshold(scores.confidence, scores.wrong, risk, delta)
        return lambda answer: confidence(likelihoods, answer) > threshold

    def familiarity(self) -> Rule:
        """One p-value for each example, from an answer to the query "tuning"."""
        if self.known is None:
            raise RuntimeError(
                "`familiarity` compares inputs with the validation data, and this posterior keeps "
                "none. Call `fit` with `validation_data=(x_val, y_val)` or `validation_split`: for "
                "each member of a mixture, and again after `update`."
            )
        self.known.warn_if_conservative()
        return partial(self.known.p_values, self.predictor)

    def _likely_regions(self, coverage: float, joint: bool, answer: Answer) -> list[Any]:
        """A joint one takes Šidák's level, which is safe for normals of any correlation."""
        likelihoods, heads = self.predictor.likelihoods, self.predictor.linear.structure.heads
        pairs = zip(likelihoods, answer, strict=True)
        counts = sum(_count(found) for each, found in pairs if joint and not each.classifies)
        regions = []
        for likelihood, head, found in zip(likelihoods, heads, answer, strict=True):
            level = tf.constant(coverage, tf.float64)
            if joint and not likelihood.classifies:
                shape = [-1, *[1] * (len(found["prediction"].shape) - 1)]
                level **= tf.reshape(1 / tf.maximum(counts, 1), shape)
            regions.append(likelihood.likely_region(found, level, head.width))
        return regions

    def _require_scores(self, what: str) -> Scores:
        if self.scores is None:
            raise RuntimeError(
                f"{what} needs the scores of held-out examples. Call `conformalize(x, y)` first, "
                "and again after each `fit` or `update`."
            )
        return self.scores


def _count(found: dict[str, Tensor]) -> Tensor:
    """Of each example's outputs that are not masked."""
    counted = tf.cast(tf.ones_like(found["prediction"]) * found["mask"], tf.float64)
    return tf.reduce_sum(tf.reshape(counted, [tf.shape(counted)[0], -1]), 1)


def _checked(scores: Array, coverage: float) -> Array:
    if len(scores) < (needed := examples_for(coverage)):
        warn(
            f"Intervals are infinite and sets are full: a coverage of {coverage:g} needs at least "
            f"{needed:,} examples, and `conformalize` had {len(scores):,}. Give it more, or lower "
            "`coverage`."
        )
    return conformal_threshold(scores, coverage)


def _by_class(scores: HeadScores, width: int, coverage: float) -> Array:
    counts, needed = np.bincount(scores.classes, minlength=width), examples_for(coverage)
    if len(rare := np.flatnonzero(counts < needed)):
        warn(
            f"The classes {rare[:10].tolist()}{' and more' * (len(rare) > 10)} are in every set: a "
            f"coverage of {coverage:g} needs at least {needed:,} examples of each, and "
            f"`conformalize` had as few as {counts.min():,}. Give it more, or lower `coverage`."
        )
    groups = np.split(scores.by_class[np.argsort(scores.classes)], np.cumsum(counts)[:-1])
    return np.array([conformal_threshold(group[:, None], coverage) for group in groups])
