"""How like the validation data an input is, as a p-value.

Four scores fail on different inputs: the last hidden features' Mahalanobis distance; their angle to
the nearest cluster of validation examples; the uncertainty under a wide posterior that tuning does
not touch; and that posterior's variance, which may also be too small, as for a faint image. Each
becomes a p-value among the validation data's own scores. Minus a weighted sum of their logarithms,
the surprise, is ranked there again, which makes the result uniform.

A validation example is scored as if it were new, against a summary that it had no part in.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._data.batch import Batch, Reservoir, absent, join
from keras_ctk._data.fingerprint import digest, hashes
from keras_ctk._likelihoods.base import FEWEST_DRAWS, Likelihood, calibration_at
from keras_ctk._network.last_hidden import Pooled, mean_over_positions
from keras_ctk._prediction.ensemble import Ensemble, Results
from keras_ctk._prediction.feature_summary import FeatureSummary, summarise
from keras_ctk._prediction.predictor import Predictor
from keras_ctk._prediction.summaries import Uncalibrated

_MOST_SCORES = 8192
_LARGEST = 1e9
_ANGLE_WEIGHT = 4.0
"""The angle is the only score that seldom points the wrong way. The others have a weight of 1."""
_SUMMARY = ("scale", "mean", "covariance", "centres")
_OPTIONAL = ("of_tokens", "angle_weight")
# The same input can round differently in another batch, and a tie must still count as one.
_ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class Reference:
    """What one posterior keeps of its n validation examples.

    Attributes:
        wide: The wide posterior: for each head h, its untuned "noise h" and the "scales h" that
            multiply its tuning root.
        summary: The aggregates of the examples' features.
        scores: (n, scores). Each column is sorted by itself, so that a row is no example's.
        surprise: (n,), in a random order that is the same for the same examples.
        distance_surprise: The part of that which comes from the two distances between features,
            in another such order.
        data: A checksum of the examples in that order.
        has_examples: Whether it was read from format 2, and so holds single examples' features.
        of_tokens: Whether the features are a Transformer's mean token, and not the last ones.
        angle_weight: That of the angle in the surprise. It is 1 in a file that does not record it.
    """

    wide: Mapping[str, Array]
    summary: FeatureSummary
    scores: Array
    surprise: Array
    distance_surprise: Array
    data: int
    has_examples: bool = False
    of_tokens: bool = False
    angle_weight: float = 1.0

    @classmethod
    def of(
        cls, wide: Mapping[str, Array], features: Array, uncertainties: Array, keys: Array
    ) -> "Reference":
        """Returns the reference for some examples. Equal `keys` mark copies of one input."""
        distinct, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
        # Only someone who has all the examples can repeat these draws.
        rng = np.random.default_rng(distinct.sum())
        order = rng.permutation(len(distinct))
        summary, distances = summarise(features[first[order]])
        places = np.argsort(order)[copy_of]
        rows = np.argsort(places, kind="stable")
        scores = np.c_[distances[places], uncertainties][rows].astype(np.float32)
        surprise, of_distances = _own_surprises(scores, _ANGLE_WEIGHT)
        of_distances = rng.permutation(of_distances)  # A pair of scores could identify an example.
        blurred = _sorted_and_blurred(scores, rng)
        fields = wide, summary, blurred, surprise, of_distances, digest(keys[rows])
        return cls(*fields, angle_weight=_ANGLE_WEIGHT)

    def by_features_alone(self) -> "Reference":
        """Returns it without the uncertainties, which an update of the posterior makes stale."""
        # The surprises are then in another order, and the checksum must tell a mixture so.
        scores, data = self.scores[:, :2], self.data + bool(self.wide)
        return replace(self, wide={}, scores=scores, surprise=self.distance_surprise, data=data)

    def without_examples(self) -> "Reference":
        """Returns itself, or for a reference from format 2 one that is made from its examples."""
        if not self.has_examples:
            return self
        # Each example's row of scores is found by its leave-one-out Mahalanobis distance.
        features, count = self.summary.centres * self.summary.scale, len(self.summary.centres)
        squares, share = self.summary.distances(features).numpy()[:, :1], count / (count - 1)
        left_out = share**2 * squares / np.maximum(1 - share * squares, 1e-12)
        rows = np.array([np.abs(self.scores[:, 0] - each).argmin() for each in left_out])
        return self.of(self.wide, features, self.scores[rows, 2:], rows + (self.data << 16))

    def to_arrays(self) -> dict[str, Array]:
        own = {"scores": self.scores, "data": np.array(self.data), **self.wide}
        if self.has_examples:
            return own | {"features": self.summary.centres, "largest": self.summary.scale}
        summary = {name: getattr(self.summary, name) for name in _SUMMARY}
        own |= {name: np.array(getattr(self, name)) for name in _OPTIONAL}
        return (
            own | summary | {"surprise": self.surprise, "distance_surprise": self.distance_surprise}
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Reference":
        wide = {k: v for k, v in arrays.items() if k.startswith(("noise ", "scales "))}
        scores, data = arrays["scores"], int(arrays["data"])
        if "features" not in arrays:
            summary = FeatureSummary(**{name: arrays[name] for name in _SUMMARY}, neighbour=1)
            surprises = arrays["surprise"], arrays["distance_surprise"]
            options = {name: arrays[name].item() for name in _OPTIONAL if name in arrays}
            return cls(wide, summary, scores, *surprises, data, **options)
        summary = FeatureSummary.of_format_2(arrays["features"], arrays["largest"])
        return cls(wide, summary, scores, *_own_surprises(scores, 1.0), data, True)

    def distances(self, features: Pooled) -> Tensor:
        """Returns `FeatureSummary.distances` for the kind of features that it summarises."""
        return self.summary.distances(features.tokens if self.of_tokens else features.last)

    def surprise_at(self, likelihoods: Sequence[Likelihood], heads: list[Uncalibrated]) -> Tensor:
        """Returns the surprise of each example in a batch of new ones."""
        scores = self.distances(heads[0].features)
        if self.wide:
            scores = tf.concat([scores, _uncertainties(self.wide, likelihoods, heads)], -1)
        # Only an export sees NaN, since it cannot refuse it.
        is_finite = tf.reduce_all(tf.math.is_finite(scores), -1)
        surprise = _surprise(self.scores, scores, self.angle_weight, new=True)
        return tf.where(is_finite, surprise, _LARGEST)


class Familiarity:
    """The references of a posterior, or of the members of a mixture.

    Attributes:
        count: The number of validation examples that the p-values are ranks among.
        stored: How many single examples' features it holds. That is 0 except from format 2.
    """

    def __init__(self, references: Sequence[Reference]) -> None:
        self.references = references
        self.count = min(len(each.scores) for each in references)
        self.stored = sum(len(each.summary.centres) for each in references if each.has_examples)
        self._same_data = len({each.data for each in references}) == 1

    def without_examples(self) -> "Familiarity":
        return Familiarity([each.without_examples() for each in self.references])

    def by_features_alone(self) -> "Familiarity":
        return Familiarity([each.by_features_alone() for each in self.references])

    def warn_if_conservative(self) -> None:
        if not self._same_data:
            warn(
                "The members were fitted with different validation data or by different releases, "
                "or only some were updated since. The mixture's p-values are valid but too large, "
                "and raise fewer alarms. Give all members the same validation data."
            )

    def p_values(self, ensemble: Ensemble[Predictor], results: Results[Uncalibrated]) -> Tensor:
        members = zip(self.references, ensemble.members, results, strict=True)
        found = [each.surprise_at(member.likelihoods, heads) for each, member, heads in members]
        known = [each.surprise for each in self.references]
        if self._same_data:
            return _p_value(np.sum(known, 0), tf.add_n(found), new=True)
        # Twice the mean of any p-values is a p-value.
        each = [_p_value(*pair, new=True) for pair in zip(known, found, strict=True)]
        return tf.minimum(2 * tf.reduce_mean(each, 0), 1)


class Collector:
    """Makes a `Familiarity` from an untuned predictor's moments on the validation data.

    `wide_scales` maps the width of a tuning root to the factors that make it the wide posterior's.
    """

    def __init__(self, predictor: Predictor, wide_scales: Callable[[int], Array]) -> None:
        self._predictor, self._wide_scales = predictor, wide_scales
        self._wide: dict[str, Array] = {}
        self._kept, self._rng = Reservoir(_MOST_SCORES), seeds.generator(0, "familiarity")

    def add(self, x: Nest, heads: list[Uncalibrated], counts: Array) -> None:
        """Adds a batch. `counts[i]` is False where example i has no label that counts."""
        for n, head in enumerate(() if self._wide else heads):
            self._wide[f"scales {n}"] = self._wide_scales(head.root.shape[-1])
            self._wide[f"noise {n}"] = self._predictor.calibrations[n].noise.numpy()
        uncertainties = _uncertainties(self._wide, self._predictor.likelihoods, heads).numpy()
        priority = (1 - self._rng.random(len(counts))) * counts
        self._kept.offer(Batch((heads[0].features, uncertainties, hashes(x))), priority)

    def result(self) -> Familiarity | None:
        kept = join(self._kept.batches())
        if kept.size <= 1:
            return None
        (last, tokens), *rest = kept.x
        reference = Reference.of(self._wide, last if absent(tokens) else tokens, *rest)
        return Familiarity([replace(reference, of_tokens=not absent(tokens))])


def pooled(members: Sequence[Familiarity | None]) -> Familiarity | None:
    known = [each for each in members if each]
    whole = len(known) == len(members)
    return Familiarity([one for each in known for one in each.references]) if whole else None


@full_float32()
def _uncertainties(
    wide: Mapping[str, Array], likelihoods: Sequence[Likelihood], heads: list[Uncalibrated]
) -> Tensor:
    """Returns two columns for each head, of the uncertainty under the wide posterior."""
    found = []
    for n, (likelihood, head) in enumerate(zip(likelihoods, heads, strict=True)):
        mean = tf.convert_to_tensor(head.mean)
        root = head.root * tf.cast(wide[f"scales {n}"], head.root.dtype)
        cheaper = replace(likelihood, draws=FEWEST_DRAWS)
        each = cheaper.unfamiliarity(mean, root, calibration_at(wide[f"noise {n}"]))
        found.append(mean_over_positions(each, head.mask))
    return tf.concat(found, -1)


def _surprise(known: Array, scores: Tensor, angle_weight: float, new: bool) -> Tensor:
    """Returns minus a weighted sum of the scores' log-p-values. All the heads count as one."""
    scores = tf.cast(scores, tf.float64)
    p = [_p_value(column, scores[:, i], new) for i, column in enumerate(known.T)]
    for i in range(3, len(p), 2):  # A variance is unusual in either direction.
        p[i] = tf.minimum(2 * tf.minimum(p[i], _p_value(-known[:, i], -scores[:, i], new)), 1)
    logs = -tf.math.log(p)
    # An input can be farther out than every known one at an ordinary angle, and must still show.
    is_farthest = tf.cast(p[0] < 1.5 / (len(known) + 1), tf.float64)
    distances = (1 + (angle_weight - 1) * is_farthest) * logs[0] + angle_weight * logs[1]
    return distances + (2 * tf.reduce_mean(logs[2:], 0) if len(p) > 2 else 0)


def _own_surprises(scores: Array, weight: float) -> tuple[Array, Array]:
    """Returns the known examples' surprise from all the scores, and from the distances alone."""
    every, distances = (
        _surprise(each, each, weight, new=False) for each in (scores, scores[:, :2])
    )
    return every.numpy(), distances.numpy()


def _p_value(known: Array, scores: Tensor, new: bool) -> Tensor:
    """Returns the share of the known scores that are at least as large. A `new` one counts too."""
    ordered = np.sort(known).astype(float)
    below = tf.searchsorted(ordered, scores - _ROUNDING * tf.abs(scores))
    # A graph would multiply by the reciprocal, and 10/200 could then fall on either side of 0.05.
    return tf.gather(np.arange(len(known) + 2) / (len(known) + 1), len(known) + int(new) - below)


def _sorted_and_blurred(scores: Array, rng: np.random.Generator) -> Array:
    """Sorts each column, and moves each score a random part of the way to the next.

    That changes no rank by more than 1. An exact score would show that an example was used.
    """
    ordered = np.sort(scores, 0)
    gaps = np.diff(ordered, axis=0)
    return np.asarray(ordered + np.r_[gaps, gaps[-1:]] * rng.random(ordered.shape, np.float32))
