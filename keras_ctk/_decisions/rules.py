"""Rules that turn predictions into intervals, sets and acceptance. They also work in a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._decisions import groups
from keras_ctk._decisions.scores import HeadScores, Scores, confidence
from keras_ctk._decisions.thresholds import (
    acceptance_threshold,
    conformal_threshold,
    examples_for,
    examples_for_risk,
    provable_risks,
)
from keras_ctk._likelihoods.predictive import Prediction, Region
from keras_ctk._likelihoods.regression import Quantities
from keras_ctk._prediction.ensemble import Ensemble, Results
from keras_ctk._prediction.familiarity import Familiarity
from keras_ctk._prediction.predictor import Predictor
from keras_ctk._prediction.summaries import Uncalibrated

Rule = Callable[[list[Prediction]], Any]
"""Makes decisions from the prediction of each head."""


@dataclass(frozen=True, eq=False)
class Decisions:
    """The rules of an ensemble. `scores` is None unless it has been conformalized.

    Attributes:
        margin: By how much to make each threshold safer, for a runtime that rounds scores more than
            Python does. Many examples can tie with a threshold, and must stay on its safe side.
    """

    ensemble: Ensemble[Predictor]
    scores: Scores | None
    known: Familiarity | None = None
    guarantee_ended: bool = False
    margin: float = 0.0

    def regions(self, coverage: float, joint: bool = False, by_class: bool = False) -> Rule:
        """Returns the rule that gives each head its intervals or sets."""
        arguments.fraction("coverage", coverage)
        arguments.one_of("joint", joint, (False, True))
        self._check_guarantee()
        if arguments.one_of("by_class", by_class, (False, True)):
            self.required_scores("`by_class=True`")
        families, heads = self.ensemble.families, self.ensemble.signature.heads
        if self.scores is None:
            return partial(self._likely_regions, coverage, joint)
        thresholds = [
            _by_class(scores, head.width, coverage)
            if by_class and family.classifies
            else _checked(self.scores.joint[:, None], coverage)
            if joint and not family.classifies
            else _checked(scores.positions, coverage)
            for family, head, scores in zip(families, heads, self.scores.heads, strict=True)
        ]
        # The tails of a count are the least accurate scores in float32.
        factors = [10 if isinstance(e, Quantities) and e.is_discrete else 1 for e in families]
        thresholds = [_raised(t, f * self.margin) for t, f in zip(thresholds, factors, strict=True)]
        triples = partial(zip, families, thresholds, strict=True)
        return lambda predictions: [
            each.region(found, limit) for each, limit, found in triples(predictions)
        ]

    def regions_by_group(
        self, keys: Sequence[groups.Key], coverage: float, joint: bool
    ) -> Callable[[list[Prediction], slice], list[Region]]:
        """Returns the rule that gives the examples in some rows the regions of their groups."""
        arguments.fraction("coverage", coverage)
        arguments.one_of("joint", joint, (False, True))
        scores = self.required_scores("`groups`")
        if (known := scores.groups) is None:
            raise RuntimeError("`conformalize` had no groups. Call it with `groups=` too.")

        families = self.ensemble.families
        limits = [
            groups.thresholds(known, -1, 1, keys, coverage)
            if joint and not family.classifies
            else groups.thresholds(known, n, scores.heads[n].positions.shape[-1], keys, coverage)
            for n, family in enumerate(families)
        ]

        def of_head(n: int, prediction: Prediction, rows: slice) -> Region:
            rank, own = len(prediction.mean.shape), limits[n][rows]
            shape = [len(own), *[1] * (rank - 2), own.shape[-1]]
            return families[n].region(prediction, own.reshape(shape[:rank]))

        return lambda found, rows: [of_head(n, each, rows) for n, each in enumerate(found)]

    def quantiles(self, q: Any) -> Rule:
        """Returns the rule that gives each head its quantiles at the levels `q`, or None."""
        levels = np.asarray(q, np.float64)
        if not np.all((levels > 0) & (levels < 1)):
            raise ValueError(f"`q` must be between 0 and 1, such as [0.1, 0.5, 0.9]; got {q}.")
        self._check_guarantee()

        def of_head(n: int, prediction: Prediction) -> Array | None:
            if not isinstance(family := self.ensemble.families[n], Quantities):
                return None
            if self.scores is None:
                return family.quantiles(prediction, levels)
            return _one_sided_limits(family, prediction, self.scores.heads[n], levels)

        return lambda predictions: [of_head(*pair) for pair in enumerate(predictions)]

    def acceptance(self, risk: float, delta: float) -> Rule:
        """Returns the rule that says of each example whether it is accepted."""
        arguments.fraction("risk", risk)
        arguments.fraction("delta", delta)
        families = self.ensemble.families
        if not any(family.classifies for family in families):
            raise ValueError(
                "Acceptance is for classifiers, and this is a regression model. Use "
                "`predict_interval`, and accept the intervals that are narrow enough."
            )
        scores = self.required_scores("Acceptance")
        threshold = acceptance_threshold(scores.confidence, scores.wrong, risk, delta)
        if len(scores.wrong) < (needed := examples_for_risk(risk, delta)):
            warn(
                f"Nothing is accepted: a risk of {risk:g} at delta={delta:g} needs at least "
                f"{needed:,} examples, and `conformalize` had {len(scores.wrong):,}. Give it more, "
                "or raise `risk`."
            )
        elif threshold == np.inf:
            lowest = provable_risks(scores.confidence, scores.wrong, risk, delta)[1].min()
            warn(
                f"Nothing is accepted: the model is wrong on {scores.wrong.mean():.1%} of the "
                f"{len(scores.wrong):,} examples of `conformalize`, and even its most confident "
                f"answers prove only a risk of {lowest:.2g}, where {risk:g} was asked for. Raise "
                "`risk`, give `conformalize` more examples, or improve the model."
            )
        return lambda predictions: (
            confidence(families, predictions) > _raised(threshold, self.margin)
        )

    def familiarity(self) -> Callable[[Results[Uncalibrated]], Tensor]:
        """Returns the rule that gives each example a p-value."""
        if self.known is None:
            raise RuntimeError(
                "`familiarity` compares inputs with the validation data, and this posterior keeps "
                "none. Call `fit` with `validation_data=(x_val, y_val)` or `validation_split`. "
                "In a mixture, each member needs that."
            )
        self.known.warn_if_conservative()
        return partial(self.known.p_values, self.ensemble)

    def _likely_regions(
        self, coverage: float, joint: bool, predictions: list[Prediction]
    ) -> list[Region]:
        """A joint interval takes Šidák's level, which is safe for normals of any correlation."""
        families, heads = self.ensemble.families, self.ensemble.signature.heads
        pairs = zip(families, predictions, strict=True)
        counts = sum(_count(found) for each, found in pairs if joint and not each.classifies)
        regions = []
        for family, head, found in zip(families, heads, predictions, strict=True):
            level = tf.constant(coverage, tf.float64)
            if joint and not family.classifies:
                shape = [-1, *[1] * (len(found.mean.shape) - 1)]
                level **= tf.reshape(1 / tf.maximum(counts, 1), shape)
            regions.append(family.likely_region(found, level, head.width))
        return regions

    def _check_guarantee(self) -> None:
        if self.guarantee_ended:
            raise RuntimeError(
                "The guarantee has ended: the conformal scores belonged to the posterior before "
                "the last `fit`, `update` or `load_weights`, to a member of this mixture, or to "
                "the posterior that this model was distilled from. Call "
                "`conformalize(x, y)` on held-out examples, or `conformalize(None)` to go on "
                "without a guarantee."
            )

    def required_scores(self, what: str) -> Scores:
        if self.scores is None:
            raise RuntimeError(
                f"{what} needs the scores of held-out examples. Call `conformalize(x, y)` first, "
                "and again after each `fit` or `update`."
            )
        return self.scores


def _one_sided_limits(
    family: Quantities, prediction: Prediction, scores: HeadScores, levels: Array
) -> Array:
    """Returns upper limits for the levels from ½ on, and lower limits for the others."""

    def limit(level: float) -> Array:
        if level >= 0.5:
            return np.asarray(family.limit(prediction, _checked(scores.above, level), 1))
        # 1 − level in floating point could raise the rank by one.
        threshold = _checked(scores.below, float(1 - Fraction(str(level))))
        return np.minimum(family.limit(prediction, threshold, -1), limit(0.5))

    found = list(map(limit, levels.ravel().tolist()))
    return np.reshape(found, (*levels.shape, *prediction.mean.shape))


def _raised(threshold: Any, margin: float) -> Any:
    return threshold * (1 + margin * np.sign(threshold)) + margin


def _count(found: Prediction) -> Tensor:
    """Returns how many of each example's outputs are not masked."""
    counted = tf.cast(tf.ones_like(found.mean) * found.mask, tf.float64)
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
