"""A predictor's answers as TensorFlow Probability distributions, one for each head."""

from typing import Any

from keras_ctk._likelihoods.distributions import per_example, tfd
from keras_ctk._likelihoods.function_gaussian import DiagonalGaussian, RootGaussian
from keras_ctk._likelihoods.mixture_distributions import MixturePrediction
from keras_ctk._posterior.mixture import AnyPredictor
from keras_ctk._posterior.noise.multivariate import multivariate_distributions
from keras_ctk._posterior.predictor import Answer, Predictor, Query


def distributions(predictor: AnyPredictor, query: Query, answer: Answer) -> list[Any]:
    pairs = zip(predictor.members, predictor.split(answer), strict=True)
    members = [_of_one(member, query, own) for member, own in pairs]
    if len(members) == 1:
        return members[0]
    heads = zip(predictor.likelihoods, answer, *members, strict=True)
    if query == "predictive":
        return [likelihood.mixture_distribution(mixed, own) for likelihood, mixed, *own in heads]
    return [None if own[0] is None else MixturePrediction(own) for _, _, *own in heads]


def _of_one(predictor: Predictor, query: Query, answer: Answer) -> list[Any]:
    if query == "predictive":
        pairs = zip(predictor.likelihoods, answer, strict=True)
        return [likelihood.distribution(each) for likelihood, each in pairs]
    if query == "correlated":
        return multivariate_distributions(predictor, answer)
    if query == "diagonal":
        normals = (tfd.Normal(each["mean"], each["deviation"]) for each in answer)
        masks = (each["mask"] for each in answer)
        return [per_example(DiagonalGaussian, *pair) for pair in zip(normals, masks, strict=True)]
    return [RootGaussian(each["mean"], each["root"], query == "joint") for each in answer]
