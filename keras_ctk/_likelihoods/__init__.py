"""Likelihoods: curvature, its root, the gradient and the predictive distribution.

They know no network. Outputs and labels are arranged as (..., B, T, K): examples, positions and
units.
"""

from typing import Any

from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.families.bernoulli import Bernoulli
from keras_ctk._likelihoods.families.categorical import Categorical
from keras_ctk._likelihoods.families.custom import FromDistribution
from keras_ctk._likelihoods.families.gaussian import Gaussian
from keras_ctk._likelihoods.families.heteroscedastic import MeanAndVariance
from keras_ctk._likelihoods.families.negative_binomial import NegativeBinomial
from keras_ctk._likelihoods.families.one_hot import OneHot
from keras_ctk._likelihoods.families.poisson import Poisson
from keras_ctk._likelihoods.families.student_t import StudentT

LIKELIHOODS: dict[str, type[Likelihood]] = {
    each.name: each
    for each in (Gaussian, Categorical, Bernoulli, OneHot, StudentT, Poisson, NegativeBinomial)
}
"""Those that a name alone asks for."""
_WITH_ARGUMENTS: dict[str, type[Likelihood]] = {
    each.name: each for each in (MeanAndVariance, FromDistribution)
}


def likelihood_from_config(name: str, **config: Any) -> Likelihood:
    return (LIKELIHOODS | _WITH_ARGUMENTS)[name].from_config(config)
