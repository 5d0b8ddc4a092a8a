"""Predictive distributions over all the outputs of an example."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._posterior.noise.correlation import BUDGET_SHARE
from keras_ctk._posterior.predictor import Answer, Predictor

_OTHERWISE = 'Use `covariance="diagonal"`, or `predict_interval(joint=True)`'


def check_multivariate(predictor: Predictor) -> None:
    """Refuse what can be refused before any prediction."""
    likelihoods, heads = predictor.likelihoods, predictor.linear.structure.heads
    if not any(each.multivariate for each in likelihoods):
        raise ValueError(
            f'The {likelihoods[0].name} likelihood has no form for `covariance="outputs"`. '
            '`function_distribution(x, "outputs")` gives the covariance without the noise.'
        )
    for likelihood, head in zip(likelihoods, heads, strict=True):
        size = math.prod(head.shape) * likelihood.multivariate
        what = f"Keeping the noise's correlation between {size:,} outputs"
        arguments.within_budget(
            what, 8 * BUDGET_SHARE * size**2, predictor.memory_budget, _OTHERWISE
        )


def multivariate_distributions(predictor: Predictor, answer: Answer) -> list[Any]:
    found: list[Any] = []
    for likelihood, noise, each in zip(
        predictor.likelihoods, predictor.noises, answer, strict=True
    ):
        if not likelihood.multivariate:
            found.append(None)
            continue
        size = each["prediction"].shape[1:].num_elements()
        correlation = np.ones((1, 1)) if size == 1 else noise.correlation
        if correlation is None or size not in (None, len(correlation)):
            raise ValueError(
                f"The noise's correlation between {size} outputs is not known. `fit` finds it if "
                "every example has that many, and a file of format 1 does not hold it. Call `fit` "
                "again on such data."
            )
        if tf.executing_eagerly() and not np.all(each["mask"]):
            raise ValueError(f"The model masks some of these outputs. {_OTHERWISE}.")
        found.append(likelihood.multivariate_distribution(each, correlation.astype(float)))
    return found
