"""The scores of held-out examples, which are all that the guarantees need of them.

Examples are exchangeable, and the tokens or pixels of one example are not. So each example counts
once, through the same number of its labelled positions, drawn at random.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._decisions import groups as by_group
from keras_ctk._likelihoods.classifier import Classifier
from keras_ctk._likelihoods.predictive import Prediction, Predictive
from keras_ctk._likelihoods.regression import Quantities
from keras_ctk._likelihoods.scores import Scored, hard, wrong_share

_POSITIONS = 16


class HeadScores(NamedTuple):
    """The scores of the examples that have a label for one output.

    Attributes:
        positions: The scores at each example's drawn positions, as (n, positions, K or 1).
        classes: For a classifier, each class that an example has.
        by_class: The score of one position of that class in that example.
        below: For a regression, the one-sided scores for lower limits, shaped like `positions`.
        above: The same for upper limits.
    """

    positions: Array
    classes: Array
    by_class: Array
    below: Array
    above: Array


class Scores(NamedTuple):
    """What `conformalize` keeps.

    Attributes:
        heads: The scores of each output.
        joint: Each example's largest score over all regression outputs.
        confidence: The result of `confidence` for each example that has a class label.
        wrong: Whether any label of such an example differs from the likeliest answer.
        groups: The scores of each group that `conformalize` was given, if it was given any.
    """

    heads: list[HeadScores]
    joint: Array
    confidence: Array
    wrong: Array
    groups: by_group.Groups | None = None

    def to_arrays(self) -> dict[str, Array]:
        """Returns each kind of score sorted by itself, so that none can be tied to another."""
        order = np.lexsort([self.wrong, self.confidence])
        named = {"confidence": self.confidence[order], "wrong": self.wrong[order]}
        for n, head in enumerate(self.heads):
            order = np.lexsort([head.by_class, head.classes])
            head = head._replace(classes=head.classes[order], by_class=head.by_class[order])
            for name, each in head._asdict().items():
                if each.ndim == 3:  # A threshold is taken over examples and positions together.
                    each = np.sort(each.reshape(-1, each.shape[-1]), 0).reshape(each.shape)
                named[f"{n}.{name}"] = each
        return named | {"joint": np.sort(self.joint)} | by_group.to_arrays(self.groups or {})

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "Scores":
        count = sum(name.endswith(".positions") for name in arrays)
        # Format 2 has no one-sided scores. The two-sided ones are at least as large, and so safe.
        sides = itertools.product(range(count), ("below", "above"))
        arrays = {f"{n}.{side}": arrays[f"{n}.positions"] for n, side in sides} | arrays
        heads = [
            HeadScores(*(arrays[f"{n}.{k}"] for k in HeadScores._fields)) for n in range(count)
        ]
        rest = [arrays[name] for name in cls._fields[1:-1]]
        return cls._make([heads, *rest, by_group.from_arrays(arrays)])


def collect(
    batches: Iterable[list[Scored]],
    several: Sequence[bool],
    seed: int,
    groups: Sequence[by_group.Key] | None = None,
) -> Scores:
    """`several` says for each output whether an example can have several positions."""
    rng, parts, labelled = seeds.generator(seed, "conformal"), [], []
    for scored in batches:
        if not all(np.isin(each.weight, (0, 1)).all() for each in scored):
            raise ValueError(
                "The guarantees are for exchangeable examples that each count once, so weights "
                "other than 0 and 1 are refused. Leave out `sample_weight`."
            )
        parts.append(_of_batch(scored, several, rng)[:-1])
        each = [has_labels([head]) for head in scored]
        joint = [has & (not head.family.classifies) for has, head in zip(each, scored, strict=True)]
        labelled.append([*each, np.any(joint, 0)])
    scores = Scores(*tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts))
    if not all(len(head.positions) for head in scores.heads):
        raise ValueError(
            "No label counts: for an output of the model, every one is masked, ignored or has "
            "weight 0. Pass examples that have labels."
        )
    if groups is None:
        return scores
    kinds = [*(head.positions for head in scores.heads), scores.joint[:, None, None]]
    return scores._replace(groups=by_group.split(groups, kinds, list(np.hstack(labelled))))


def confidence(families: Sequence[Predictive], predictions: Sequence[Prediction]) -> Tensor:
    """Returns −log of each example's expected number of errors, which does not tie near 0."""
    parts = []
    for family, prediction in zip(families, predictions, strict=True):
        if isinstance(family, Classifier):
            logs = tf.cast(family.log_error_chances(prediction), tf.float64)
            logs += tf.math.log(tf.cast(prediction.mask, tf.float64))
            parts.append(tf.reshape(logs, [tf.shape(logs)[0], -1]))
    return -tf.reduce_logsumexp(tf.concat(parts, 1), 1)


def any_wrong(scored: Sequence[Scored]) -> Tensor:
    """For each example, whether a label of these classifiers differs from the likeliest answer."""
    wrong = []
    for family, prediction, y, weight in scored:
        answers = hard(prediction.logits, family.binary, 0.0)
        shares = wrong_share(answers, y, family.binary)
        wrong.append(tf.reduce_any((shares > 0) & (weight[..., 0] > 0), 1))
    return tf.reduce_any(wrong, 0)


def _of_batch(scored: list[Scored], several: Sequence[bool], rng: np.random.Generator) -> Scores:
    heads, largest = [], np.full(len(scored[0].y), -np.inf)
    for (family, prediction, y, weight), many in zip(scored, several, strict=True):
        labelled, none = weight[..., 0] > 0, np.zeros(0, np.float32)
        counts = labelled.sum(1, keepdims=True)
        drawn = (rng.random((len(y), _POSITIONS if many else 1)) * counts).astype(int)
        places = np.take_along_axis(np.argsort(~labelled, 1, kind="stable"), drawn, 1)
        examples = np.flatnonzero(counts)
        chosen = examples[:, None], places[examples]
        if isinstance(family, Quantities):
            below, above = (family.one_sided_score(prediction, y, s).astype("f") for s in (-1, 1))
            values = np.maximum(below, above)
            largest = np.maximum(largest, np.where(weight > 0, values, -np.inf).max((1, 2)))
            no_class = none.astype(int)
            heads.append(HeadScores(values[chosen], no_class, none, below[chosen], above[chosen]))
            continue
        assert isinstance(family, Classifier)
        positions = family.nonconformity(prediction, y)[chosen]
        by_class = family.class_nonconformity(prediction, y)
        found = np.transpose(np.nonzero(~np.isnan(by_class) & labelled[..., None]))
        found = rng.permutation(found)
        found = found[np.unique(found[:, 0] * y.shape[-1] + found[:, 2], return_index=True)[1]]
        heads.append(HeadScores(positions, found[:, 2], by_class[*found.T], none, none))
    joint = largest[largest > -np.inf]
    classifiers = [each for each in scored if each.family.classifies]
    if not classifiers:
        return Scores(heads, joint, np.zeros(0), np.zeros(0, bool))
    sure = confidence([e.family for e in classifiers], [e.prediction for e in classifiers])
    kept = has_labels(classifiers)
    return Scores(heads, joint, sure.numpy()[kept], any_wrong(classifiers).numpy()[kept])


def has_labels(scored: Sequence[Scored]) -> Array:
    return np.asarray(np.any([each.weight.any((1, 2)) for each in scored], 0))
