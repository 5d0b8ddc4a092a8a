"""The likeliest few classes of each prediction."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_ctk._base.results import Result
from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.predictive import Prediction, Region


@dataclass(frozen=True)
class TopClasses(Result):
    """What `predict_top_k` returns for one output. The last axis runs from the likeliest class.

    Attributes:
        classes: The classes' numbers, shaped like the output but with k along its last axis.
        probabilities: Their predictive probabilities. They need not add up to 1.
        set_size: If a `coverage` was given, how many classes `predict_set` would have, without the
            last axis. That set is always the likeliest classes, and it can have more than k.

    Example:
        >>> import keras_ctk as ctk
        >>> ctk.TopClasses(classes=[7, 2], probabilities=[0.6, 0.3]).to_dict()
        {'classes': [7, 2], 'probabilities': [0.6, 0.3], 'set_size': None}
    """

    classes: Any
    probabilities: Any
    set_size: Any = None


def top_classes(prediction: Prediction, k: int, region: Region | None) -> list[Tensor]:
    """Returns the fields of a `TopClasses`, of which the last needs a region."""
    logs, classes = tf.math.top_k(prediction.logits, min(k, prediction.logits.shape[-1]))
    sizes = [tf.math.count_nonzero(region["set"], -1)] if region else []
    return [classes, tf.exp(logs), *sizes]
