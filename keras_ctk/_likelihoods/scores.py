"""Scores of predictions. Probabilities and labels are (..., K)."""

from typing import NamedTuple

import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.predictive import Prediction, Predictive


class Scored(NamedTuple):
    """One head's predictions and labels as (B, T, K), and their weights as (B, T, 1)."""

    family: Predictive
    prediction: Prediction
    y: Tensor
    weight: Tensor


def top_label(p: Tensor, y: Tensor, binary: bool) -> tuple[Tensor, Tensor]:
    """The confidence in the likeliest answer, and whether it is right; for each label if binary."""
    if binary:
        return tf.maximum(p, 1 - p), tf.where(p > 0.5, y, 1 - y)
    chosen = tf.one_hot(tf.argmax(p, -1), tf.shape(p)[-1], dtype=p.dtype)
    return tf.reduce_max(p, -1, keepdims=True), tf.reduce_sum(chosen * y, -1, keepdims=True)


def brier(p: Tensor, y: Tensor, binary: bool) -> Tensor:
    squares = tf.square(p - y)
    return squares if binary else tf.reduce_sum(squares, -1, keepdims=True)


def hard(scores: Tensor, binary: bool, threshold: float = 0.5) -> Tensor:
    """Labels or scores, (..., K), as 0 and 1: one class, or if binary a choice for each unit."""
    scores = tf.convert_to_tensor(scores)
    if binary:
        return tf.cast(scores > threshold, scores.dtype)
    return tf.one_hot(tf.argmax(scores, -1), tf.shape(scores)[-1], dtype=scores.dtype)


def wrong_share(votes: Tensor, y: Tensor, binary: bool) -> Tensor:
    """(B, T): the error at each position, in float64."""
    votes, y = tf.cast(votes, tf.float64), tf.cast(hard(y, binary), tf.float64)
    return tf.reduce_mean(tf.abs(votes - y), -1) if binary else tf.reduce_sum(votes * (1 - y), -1)


def sums_before(values: Tensor, keys: Tensor) -> Tensor:
    """For each unit, the sum of the values of those before it in falling order of their keys."""
    order, axes = tf.argsort(keys, direction="DESCENDING", stable=True), keys.shape.rank - 1
    sums = tf.cumsum(tf.gather(values, order, batch_dims=axes), -1, exclusive=True)
    return tf.gather(sums, tf.argsort(order), batch_dims=axes)
