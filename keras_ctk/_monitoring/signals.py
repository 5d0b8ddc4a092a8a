"""What a batch of predictions shows without its labels."""

from collections.abc import Sequence

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._likelihoods.predictive import Prediction, Predictive
from keras_ctk._prediction.familiarity import Familiarity

_UNFAMILIAR = 0.03
"""The share of the validation examples that are so far from a cluster as to count as guesses."""


def input_scores(
    known: Familiarity | None, predictions: Sequence[Prediction]
) -> tuple[Array, Array]:
    """Returns columns of scores that are large for unusual inputs, and each input's trust.

    The first score is the epistemic uncertainty. With validation data, the second combines the two
    distances of `familiarity`. Neither needs another pass through the network.

    The trust is 0 for an input that is far from every cluster of validation examples. For the
    others it is a little over 1, so that its mean is 1 while nothing drifts.
    """
    count = len(predictions[0].mean)
    means = [np.mean(each.epistemic.reshape(count, -1), 1, float) for each in predictions]
    columns, trust = [np.prod(means, 0) ** (0.5 / len(means))], np.ones(count)
    if known:
        reference = known.references[0]
        distances = reference.distances(predictions[0].features).numpy()
        columns.append(distances.prod(1))
        angles = reference.scores[:, 1]
        limit = 1.001 * np.quantile(angles, 1 - _UNFAMILIAR, method="higher")
        trust = (distances[:, 1] <= limit) / np.mean(angles <= limit)
    return np.stack(columns, 1), trust


def estimated_accuracy(
    families: Sequence[Predictive], predictions: Sequence[Prediction], trust: Array
) -> Array:
    """Returns, for each example, the mean probability of the classifiers' likeliest answers.

    An answer without trust counts as a guess, since a network can be sure of an input that is
    unlike any it knows (Roschewitz and Glocker, 2023).
    """
    found = []
    for family, prediction in zip(families, predictions, strict=True):
        p, mask = prediction.mean, prediction.mask
        if family.classifies:
            sure = np.maximum(p, 1 - p) if family.binary else p.max(-1, keepdims=True)
            weight = np.broadcast_to(mask, sure.shape).reshape(len(p), -1)
            mean = np.sum(weight * sure.reshape(len(p), -1), 1) / np.maximum(weight.sum(1), 1)
            guess = 0.5 if family.binary else 1 / p.shape[-1]
            found.append(guess + trust * (mean - guess))
    return np.asarray(np.mean(found, 0))
