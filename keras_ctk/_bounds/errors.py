"""A classifier's error on each example: the share of its labelled decisions that are wrong.

A decision is a position's class, or under the Bernoulli likelihood each of its units. So an error
lies in [0, 1], and n counts examples and never tokens, pixels or padding.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._likelihoods.predictive import Predictive
from keras_ctk._likelihoods.scores import wrong_share


def summed_errors(votes: Tensor, y: Tensor, weight: Tensor, binary: bool) -> tuple[Tensor, Tensor]:
    """The sum of the examples' errors, and how many examples have a label.

    Args:
        votes: (B, T, K): the chance that each answer is given.
        y: The labels, likewise. Of a soft label, the likeliest class is the right one.
        weight: (B, T, 1): 1 where there is a label, otherwise 0.
        binary: Whether each unit is a decision of its own.
    """
    shares = position_shares(tf.cast(weight, tf.float64))
    return tf.reduce_sum(shares * wrong_share(votes, y, binary)), tf.round(tf.reduce_sum(shares))


def position_shares(weight: Tensor) -> Tensor:
    """(B, T): each position's share of its example."""
    return tf.math.divide_no_nan(weight[..., 0], tf.reduce_sum(weight, 1))


def check_classifier(likelihoods: Sequence[Predictive]) -> None:
    if not any(likelihood.classifies for likelihood in likelihoods):
        raise ValueError(
            "The bounds are on a classifier's error rate, and this is a regression model, whose "
            "loss has no upper limit. If it is a classifier trained with squared error, pass "
            '`likelihood="one_hot"`.'
        )


WEIGHTS_REFUSED = (
    "A bound holds for independent examples that each count once, so weights other than 0 and 1 "
    "are refused. Leave out `sample_weight` and `class_weight`."
)


def check_unweighted(weight: Array) -> None:
    if not np.isin(weight, (0, 1)).all():
        raise ValueError(WEIGHTS_REFUSED)
