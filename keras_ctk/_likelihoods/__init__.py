"""Likelihoods: curvature, its root, the gradient and the predictive distribution.

They know no network. Outputs and labels are arranged as (..., B, T, K): examples, positions and
units.
"""

from typing import Any

from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.families.bernoulli import Bernoulli
from keras_ctk._likelihoods.families.categorical import Categorical
from keras_ctk._likelihoods.families.gaussian import Gaussian
from keras_ctk._likelihoods.families.heteroscedastic import MeanAndVariance
from keras_ctk._likelihoods.families.one_hot import OneHot

LIKELIHOODS: dict[str, type[Likelihood]] = {
    likelihood.name: likelihood for likelihood in (Gaussian, Categorical, Bernoulli, OneHot)
}
"""Those that a name alone asks for."""


def likelihood_from_config(name: str, **config: Any) -> Likelihood:
    return (MeanAndVariance if name == MeanAndVariance.name else LIKELIHOODS[name]).from_config(
        config
    )
