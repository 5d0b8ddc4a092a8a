"""How like the validation data an input is, as a p-value.

Four scores fail on different inputs: the last hidden features' Mahalanobis distance; their angle to
the nearest validation examples; the uncertainty under a wide posterior that tuning does not touch;
and that posterior's variance, which may also be too small, as for a faint image. Each becomes a
p-value among the validation data's own scores. The sum of their logarithms is ranked there again,
which makes the result uniform.

A validation example is scored as if it were new, by leaving it out of its own reference.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._data.batch import Batch, Reservoir, join
from keras_ctk._data.fingerprint import digest, hashes
from keras_ctk._likelihoods.base import FEWEST_DRAWS, Likelihood, calibration_at
from keras_ctk._network.last_hidden import mean_over_positions
from keras_ctk._prediction.ensemble import Ensemble, Results
from keras_ctk._prediction.predictor import Predictor
from keras_ctk._prediction.summaries import Uncalibrated

_MOST_SCORES, _MOST_FEATURES = 8192, 2048
_LARGEST = 1e9
_NEIGHBOUR, _RIDGE = 3, 0.01
# The same input can round differently in another batch, and a tie must still count as one.
_ROUNDING = 1e-4


class Reference:
    """What one posterior keeps of its validation data.

    Attributes:
        arrays: "largest", each feature's greatest size, and "features", some examples' over that,
            which undoes any rescaling; for each head n its untuned "noise n" and
            the "scales n" on its tuning root; "scores", with a row for each example; and "data",
            a checksum of those examples.
    """

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.arrays = arrays

    @functools.cached_property
    def _whitening(self) -> tuple[Array, Array]:
        features = self.arrays["features"].astype(float)
        centre = features.mean(0)
        values, vectors = np.linalg.eigh((features - centre).T @ (features - centre))
        return centre, vectors / np.sqrt(values.clip(0) + _RIDGE * values.mean() + 1e-6)

    @functools.cached_property
    def _directions(self) -> Array:
        return np.asarray(keras.utils.normalize(self.arrays["features"].astype(float)))

    def distances(self, features: Tensor, own: Array | None = None) -> Tensor:
        """(B, 2). `own` is each one's row in "features", for those that have one."""
        known, (centre, whitening) = self.arrays["features"], self._whitening
        z = _scaled(features, self.arrays["largest"])
        squares = tf.reduce_sum(tf.square((z - centre) @ whitening), -1)
        cosines = tf.matmul(tf.math.l2_normalize(z, -1), self._directions, transpose_b=True)
        if own is not None:
            share = len(known) / (len(known) - 1)
            squares = share**2 * squares / tf.maximum(1 - share * squares, 1e-12)
            cosines -= 3 * tf.one_hot(own, len(known), dtype=tf.float64)
        nearest = tf.math.top_k(cosines, min(_NEIGHBOUR, len(known) - 1)).values[:, -1]
        return tf.stack([squares, tf.maximum(1 - nearest, 1e-6)], -1)

    @full_float32()
    def uncertainties(self, likelihoods: Sequence[Likelihood], heads: list[Uncalibrated]) -> Tensor:
        """Returns two columns for each head, of the uncertainty under the wide posterior."""
        found = []
        for n, (likelihood, head) in enumerate(zip(likelihoods, heads, strict=True)):
            mean = tf.convert_to_tensor(head.mean)
            root = head.root * tf.cast(self.arrays[f"scales {n}"], head.root.dtype)
            cheaper = replace(likelihood, draws=FEWEST_DRAWS)
            each = cheaper.unfamiliarity(mean, root, calibration_at(self.arrays[f"noise {n}"]))
            found.append(mean_over_positions(each, head.mask))
        return tf.concat(found, -1)

    def surprise(self, scores: Tensor, new: bool) -> Tensor:
        """Minus the sum of the scores' log-p-values, in which the heads together count as one."""
        columns = self.arrays["scores"].T
        p = [_p(known, scores[:, i], new) for i, known in enumerate(columns)]
        for i in range(3, len(p), 2):
            p[i] = tf.minimum(2 * tf.minimum(p[i], _p(-columns[i], -scores[:, i], new)), 1)
        logs = -tf.math.log(p)
        return logs[0] + logs[1] + 2 * tf.reduce_mean(logs[2:], 0)


class Familiarity:
    """For a posterior, or for the members of a mixture."""

    def __init__(self, references: Sequence[Reference]) -> None:
        self.references = references
        self.count = min(len(each.arrays["scores"]) for each in references)
        self.stored = sum(len(each.arrays["features"]) for each in references)
        with tf.init_scope():
            self._known = [
                each.surprise(each.arrays["scores"].astype(float), False).numpy()
                for each in references
            ]
        self._aligned = len({int(each.arrays["data"]) for each in references}) == 1

    def warn_if_conservative(self) -> None:
        if not self._aligned:
            warn(
                "The members were fitted with different validation data, so the mixture's "
                "p-values are valid but too large, and raise fewer alarms. Give them the same."
            )

    def p_values(self, ensemble: Ensemble[Predictor], results: Results[Uncalibrated]) -> Tensor:
        found = []
        for reference, member, own in zip(self.references, ensemble.members, results, strict=True):
            distances = reference.distances(own[0].features)
            scores = tf.concat([distances, reference.uncertainties(member.likelihoods, own)], -1)
            # Only an export sees NaN, since it cannot refuse it.
            sound = tf.reduce_all(tf.math.is_finite(scores), -1)
            found.append(tf.where(sound, reference.surprise(scores, True), _LARGEST))
        if self._aligned:
            return _p(np.sum(self._known, 0), tf.add_n(found), True)
        # Twice the mean of any p-values is one.
        each = [_p(known, own, True) for known, own in zip(self._known, found, strict=True)]
        return tf.minimum(2 * tf.reduce_mean(each, 0), 1)


class Collector:
    """Makes a `Familiarity` from an untuned predictor's moments on the validation data.

    `wide_scales` maps the width of a tuning root to the factors that make it the wide posterior's.
    """

    def __init__(self, predictor: Predictor, wide_scales: Callable[[int], Array]) -> None:
        self._predictor, self._wide_scales, self._arrays = (
            predictor,
            wide_scales,
            dict[str, Array](),
        )
        self._kept, self._rng = Reservoir(_MOST_SCORES), seeds.generator(0, "familiarity")

    def add(self, x: Nest, heads: list[Uncalibrated], counts: Array) -> None:
        """Adds a batch. `counts[i]` is False where example i has no label that counts."""
        for n, head in enumerate(() if self._arrays else heads):
            self._arrays[f"scales {n}"] = self._wide_scales(head.root.shape[-1])
            self._arrays[f"noise {n}"] = self._predictor.calibrations[n].noise.numpy()
        scores = Reference(self._arrays).uncertainties(self._predictor.likelihoods, heads)
        priority = (1 - self._rng.random(len(counts))) * counts
        found = heads[0].features, scores.numpy(), hashes(x), priority
        self._kept.offer(Batch(found), priority)

    def result(self) -> Familiarity | None:
        features, uncertainties, keys, priority = join(self._kept.batches()).x
        if len(features) < 2:
            return None
        chosen = np.argsort(priority)[-_MOST_FEATURES:]
        largest = np.abs(features[chosen]).max(0).astype(float) + 1e-30
        scaled = _scaled(features[chosen], largest).numpy().astype(np.float16)
        reference = Reference(self._arrays | {"largest": largest, "features": scaled})
        distances = np.empty((len(features), 2))
        others = np.setdiff1d(np.arange(len(features)), chosen)
        for start in range(0, _MOST_SCORES, 512):
            own = np.arange(len(chosen))[start : start + 512]
            for rows, places in ((chosen[own], own), (others[start : start + 512], None)):
                if len(rows):
                    distances[rows] = reference.distances(features[rows], places)
        order = np.argsort(keys)  # The members of a mixture then agree on it.
        reference.arrays["scores"] = np.c_[distances, uncertainties][order].astype(np.float32)
        reference.arrays["data"] = np.array(digest(keys[order]))
        return Familiarity([reference])


def pooled(members: Sequence[Familiarity | None]) -> Familiarity | None:
    known = [each for each in members if each]
    whole = len(known) == len(members)
    return Familiarity([one for each in known for one in each.references]) if whole else None


def _scaled(features: Tensor, largest: Array) -> Tensor:
    """In the range that the reference has, and in steps that float16 holds exactly."""
    return tf.round(tf.clip_by_value(tf.cast(features, tf.float64) / largest, -1, 1) * 2048) / 2048


def _p(known: Array, scores: Tensor, new: bool) -> Tensor:
    """The share of the known scores, and of a `new` one, that are at least as large as each."""
    ordered = np.sort(known).astype(float)
    below = tf.searchsorted(ordered, scores - _ROUNDING * tf.abs(scores))
    # A graph would multiply by the reciprocal, and 10/200 could then fall on either side of 0.05.
    return tf.gather(np.arange(len(known) + 2) / (len(known) + 1), len(known) + int(new) - below)
