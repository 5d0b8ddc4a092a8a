"""Measures of how good predicted probabilities are, and bounds on the true error."""

from keras_ctk._metrics.bounds import GibbsError, HoldoutBound, PACBayesBound, PosteriorKL
from keras_ctk._metrics.scores import (
    CRPS,
    BrierScore,
    ExpectedCalibrationError,
    IntervalCoverage,
    NegativeLogLikelihood,
)
from keras_ctk._metrics.unfamiliar import unfamiliar_auroc

__all__ = [
    "CRPS",
    "BrierScore",
    "ExpectedCalibrationError",
    "GibbsError",
    "HoldoutBound",
    "IntervalCoverage",
    "NegativeLogLikelihood",
    "PACBayesBound",
    "PosteriorKL",
    "unfamiliar_auroc",
]
