"""An ensemble's results as TensorFlow Probability distributions, one for each head."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.distributions import per_example, tfd
from keras_ctk._likelihoods.function_gaussian import DiagonalGaussian, RootGaussian
from keras_ctk._likelihoods.mixture_distributions import MixturePrediction
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.symmetric import Symmetric
from keras_ctk._prediction.ensemble import Ensemble, Results
from keras_ctk._prediction.predictor import Predictor
from keras_ctk._prediction.summaries import OutputGaussian

CORRELATION_SHARE = 512
"""A posterior keeps the noise's correlation only if `memory_budget` is so many times its size."""
_OTHERWISE = 'Use `covariance="diagonal"`, or `predict_interval(joint=True)`'


def predictive(ensemble: Ensemble[Predictor], results: Results[Prediction]) -> list[Any]:
    """Returns the distributions over the labels."""
    members = [
        [likelihood.distribution(p) for likelihood, p in zip(m.likelihoods, own, strict=True)]
        for m, own in zip(ensemble.members, results, strict=True)
    ]
    if len(members) == 1:
        return members[0]
    heads = zip(ensemble.likelihoods, ensemble.mix(results), *members, strict=True)
    return [likelihood.mixture_distribution(mixed, own) for likelihood, mixed, *own in heads]


def over_outputs(results: Results[OutputGaussian], covariance: str) -> list[Any]:
    """Returns the Gaussians over the network's outputs."""

    def gaussian(found: OutputGaussian) -> Any:
        if covariance == "diagonal":
            return per_example(DiagonalGaussian, tfd.Normal(found.mean, found.scale), found.mask)
        return RootGaussian(found.mean, found.scale, covariance == "joint")

    return _mixed([list(map(gaussian, heads)) for heads in results])


def check_joint(ensemble: Ensemble[Predictor], what: str) -> None:
    if not all(member.has_joint_roots for member in ensemble.members):
        raise ValueError(
            f"{what} needs the covariance between two inputs or positions, and a distilled model "
            "describes each one alone. Use the posterior itself, or `predict_interval(joint=True)`."
        )


def check_multivariate(ensemble: Ensemble[Predictor]) -> None:
    """Refuses, before any prediction, a request that `multivariate` could not answer."""
    pairs = zip(ensemble.likelihoods, ensemble.signature.heads, strict=True)
    sizes = [math.prod(head.shape) for each, head in pairs if isinstance(each, Symmetric)]
    if not sizes:
        raise ValueError(
            f'The {ensemble.likelihoods[0].name} likelihood has no form for `covariance="outputs"`.'
            ' `function_distribution(x, "outputs")` gives the covariance without the noise.'
        )
    pairs = zip(ensemble.likelihoods, ensemble.signature.heads, strict=True)
    if any(isinstance(e, Symmetric) and math.prod(h.shape) > h.width for e, h in pairs):
        check_joint(ensemble, 'For an output with positions, `covariance="outputs"`')
    arguments.within_budget(
        f"Keeping the noise's correlation between {max(sizes):,} outputs",
        8 * CORRELATION_SHARE * max(sizes) ** 2,
        min(member.memory_budget for member in ensemble.members),
        _OTHERWISE,
    )


def multivariate(ensemble: Ensemble[Predictor], results: Results[Prediction]) -> list[Any]:
    """Returns distributions over all of an example's labels, or None for a head that has none."""
    pairs = zip(ensemble.members, results, strict=True)
    return _mixed([list(map(_multivariate, m.likelihoods, m.correlations, r)) for m, r in pairs])


def _multivariate(likelihood: Likelihood, known: Array | None, prediction: Prediction) -> Any:
    if not isinstance(likelihood, Symmetric):
        return None
    size = prediction.mean.shape[1:].num_elements()
    correlation = np.ones((1, 1)) if size == 1 else known
    if correlation is None or size not in (None, len(correlation)):
        raise ValueError(
            f"The noise's correlation between {size} outputs is not known. `fit` finds it if "
            "every example has that many, and a file of format 1 does not hold it. Call `fit` "
            "again on such data."
        )
    if tf.executing_eagerly() and not np.all(prediction.mask):
        raise ValueError(f"The model masks some of these outputs. {_OTHERWISE}.")
    return likelihood.multivariate_distribution(prediction, correlation.astype(float))


def _mixed(members: list[list[Any]]) -> list[Any]:
    heads = zip(*members, strict=True)
    return [own[0] if len(own) == 1 or own[0] is None else MixturePrediction(own) for own in heads]
