"""Measures of how good predicted probabilities are, and bounds on the true error."""

from keras_ctk._metrics.bounds import GibbsError, HoldoutBound, PACBayesBound, PosteriorKL
from keras_ctk._metrics.decisions import (
    AURC,
    IntervalCoverage,
    IntervalWidth,
    SelectiveRisk,
    SetCoverage,
    SetSize,
)
from keras_ctk._metrics.scores import (
    CRPS,
    BrierScore,
    ExpectedCalibrationError,
    NegativeLogLikelihood,
)
from keras_ctk._metrics.unfamiliar import unfamiliar_auroc

__all__ = [
    "AURC",
    "CRPS",
    "BrierScore",
    "ExpectedCalibrationError",
    "GibbsError",
    "HoldoutBound",
    "IntervalCoverage",
    "IntervalWidth",
    "NegativeLogLikelihood",
    "PACBayesBound",
    "PosteriorKL",
    "SelectiveRisk",
    "SetCoverage",
    "SetSize",
    "unfamiliar_auroc",
]
