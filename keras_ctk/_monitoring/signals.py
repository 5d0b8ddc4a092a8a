"""What a batch of predictions shows without its labels."""

from collections.abc import Sequence

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._likelihoods.predictive import Prediction, Predictive
from keras_ctk._prediction.familiarity import Familiarity


def input_scores(known: Familiarity | None, predictions: Sequence[Prediction]) -> Array:
    """Returns columns of scores that are large for unusual inputs.

    The first is the epistemic uncertainty. With validation data, the second combines the two
    distances of `familiarity`. Neither needs another pass through the network.
    """
    count = len(predictions[0].mean)
    means = [np.mean(each.epistemic.reshape(count, -1), 1, float) for each in predictions]
    columns = [np.prod(means, 0) ** (0.5 / len(means))]
    if known:
        distances = known.references[0].summary.distances(predictions[0].features).numpy()
        columns.append(distances.prod(1))
    return np.stack(columns, 1)


def estimated_accuracy(families: Sequence[Predictive], predictions: Sequence[Prediction]) -> Array:
    """Returns, for each example, the mean probability of the classifiers' likeliest answers."""
    found = []
    for family, prediction in zip(families, predictions, strict=True):
        p, mask = prediction.mean, prediction.mask
        if family.classifies:
            sure = np.maximum(p, 1 - p) if family.binary else p.max(-1, keepdims=True)
            weight = np.broadcast_to(mask, sure.shape).reshape(len(p), -1)
            found.append(
                np.sum(weight * sure.reshape(len(p), -1), 1) / np.maximum(weight.sum(1), 1)
            )
    return np.asarray(np.mean(found, 0))
