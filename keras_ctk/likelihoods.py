"""Likelihoods that need more than a name."""

from keras_ctk._likelihoods.families.custom import Custom
from keras_ctk._likelihoods.families.heteroscedastic import Heteroscedastic

__all__ = ["Custom", "Heteroscedastic"]
