"""The scores of held-out examples, which are all that the guarantees need of them.

Examples are exchangeable, and the tokens or pixels of one example are not. So each example counts
once, through the same number of its labelled positions, drawn at random.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.scores import Scored, hard, wrong_share

_POSITIONS = 16


class HeadScores(NamedTuple):
    """Of the examples that have a label for one output.

    Attributes:
        positions: (n, drawn positions, K or 1).
        classes: For a classifier, each class that an example has.
        by_class: The score of one position of that class in that example.
    """

    positions: Array
    classes: Array
    by_class: Array


class Scores(NamedTuple):
    """What `conformalize` keeps.

    Attributes:
        heads: For each output.
        joint: Each example's largest score over all regression outputs.
        confidence: That of each example that has a class label.
        wrong: Whether any of its labels differs from the likeliest answer.
    """

    heads: list[HeadScores]
    joint: Array
    confidence: Array
    wrong: Array

    def to_arrays(self) -> dict[str, Array]:
        named = {
            f"{n}.{k}": v for n, head in enumerate(self.heads) for k, v in head._asdict().items()
        }
        return named | {name: getattr(self, name) for name in self._fields[1:]}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "Scores":
        count = sum(name.endswith(".positions") for name in arrays)
        heads = [
            HeadScores(*(arrays[f"{n}.{k}"] for k in HeadScores._fields)) for n in range(count)
        ]
        return cls(heads, *(arrays[name] for name in cls._fields[1:]))


def collect(batches: Iterable[list[Scored]], several: Sequence[bool], seed: int) -> Scores:
    """`several` says for each output whether an example can have several positions."""
    rng, parts = seeds.generator(seed, "conformal"), []
    for scored in batches:
        if not all(np.isin(each.weight, (0, 1)).all() for each in scored):
            raise ValueError(
                "The guarantees are for exchangeable examples that each count once, so weights "
                "other than 0 and 1 are refused. Leave out `sample_weight`."
            )
        parts.append(_of_batch(scored, several, rng))
    scores: Scores = tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)
    if not all(len(head.positions) for head in scores.heads):
        raise ValueError(
            "No label counts: for an output of the model, every one is masked, ignored or has "
            "weight 0. Pass examples that have labels."
        )
    return scores


def confidence(likelihoods: Sequence[Likelihood], answer: Sequence[dict[str, Tensor]]) -> Tensor:
    """Minus the log of an example's expected number of wrong decisions, which does not tie at 1."""
    parts = []
    for likelihood, parameters in zip(likelihoods, answer, strict=True):
        if likelihood.classifies:
            logs = tf.cast(likelihood.log_error_chances(parameters), tf.float64)
            logs += tf.math.log(tf.cast(parameters.get("mask", 1.0), tf.float64))
            parts.append(tf.reshape(logs, [tf.shape(logs)[0], -1]))
    return -tf.reduce_logsumexp(tf.concat(parts, 1), 1)


def any_wrong(scored: Sequence[Scored]) -> Tensor:
    """For each example, whether a label of these classifiers differs from the likeliest answer."""
    wrong = []
    for likelihood, parameters, y, weight in scored:
        answers = hard(parameters["logits"], likelihood.binary, 0.0)
        shares = wrong_share(answers, y, likelihood.binary)
        wrong.append(tf.reduce_any((shares > 0) & (weight[..., 0] > 0), 1))
    return tf.reduce_any(wrong, 0)


def _of_batch(scored: list[Scored], several: Sequence[bool], rng: np.random.Generator) -> Scores:
    heads, largest = [], np.full(len(scored[0].y), -np.inf)
    for (likelihood, parameters, y, weight), many in zip(scored, several, strict=True):
        values, labelled = likelihood.nonconformity(parameters, y), weight[..., 0] > 0
        counts = labelled.sum(1, keepdims=True)
        drawn = (rng.random((len(y), _POSITIONS if many else 1)) * counts).astype(int)
        places = np.take_along_axis(np.argsort(~labelled, 1, kind="stable"), drawn, 1)
        positions = np.take_along_axis(values, places[..., None], 1)[counts[:, 0] > 0]
        by_class = likelihood.class_nonconformity(parameters, y)
        if by_class is None:
            largest = np.maximum(largest, np.where(weight > 0, values, -np.inf).max((1, 2)))
            heads.append(HeadScores(positions, np.zeros(0, int), np.zeros(0)))
            continue
        found = np.transpose(np.nonzero(~np.isnan(by_class) & labelled[..., None]))
        found = rng.permutation(found)
        found = found[np.unique(found[:, 0] * y.shape[-1] + found[:, 2], return_index=True)[1]]
        heads.append(HeadScores(positions, found[:, 2], by_class[*found.T]))
    joint = largest[largest > -np.inf]
    classifiers = [each for each in scored if each.likelihood.classifies]
    if not classifiers:
        return Scores(heads, joint, np.zeros(0), np.zeros(0, bool))
    sure = confidence([e.likelihood for e in classifiers], [e.parameters for e in classifiers])
    kept = has_labels(classifiers)
    return Scores(heads, joint, sure.numpy()[kept], any_wrong(classifiers).numpy()[kept])


def has_labels(scored: Sequence[Scored]) -> Array:
    return np.asarray(np.any([each.weight.any((1, 2)) for each in scored], 0))
