"""Scale-invariant sharpness and Bayesian predictions for Keras models."""

from keras_ctk import (
    _released,  # noqa: F401
    bounds,
    layers,
    likelihoods,
    metrics,
    plots,
    rescale,
    sharpness,
)
from keras_ctk._base.warnings import ReliabilityWarning
from keras_ctk._bounds.result import Bound
from keras_ctk._callbacks.averaging import AveragingCallback
from keras_ctk._callbacks.bound import BoundCallback
from keras_ctk._callbacks.connectivity_sharpness import CSCallback
from keras_ctk._continual.ewc import EWC
from keras_ctk._curvature.fisher import fisher_diagonal
from keras_ctk._decisions.top_classes import TopClasses
from keras_ctk._distillation.fidelity import Fidelity
from keras_ctk._kernels.matrix import connectivity_kernel, neural_tangent_kernel
from keras_ctk._kernels.spectrum import Spectrum, kernel_spectrum
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._monitoring.monitor import Monitor
from keras_ctk._monitoring.results import Issued, Status
from keras_ctk._posterior.plan import Plan
from keras_ctk._posterior.report import Report
from keras_ctk._sharpness.connectivity import Sharpness, connectivity_sharpness
from keras_ctk._training.sharpness_aware import SharpnessAware
from keras_ctk._wrappers.distilled import Distilled
from keras_ctk._wrappers.laplace import ConnectivityLaplace, LinearizedLaplace
from keras_ctk._wrappers.mixture import Mixture
from keras_ctk._wrappers.pac_bayes import pac_bayes_bound
from keras_ctk._wrappers.predicting import Uncertainty

__all__ = [
    "EWC",
    "AveragingCallback",
    "Bound",
    "BoundCallback",
    "CSCallback",
    "ConnectivityLaplace",
    "Distilled",
    "Estimate",
    "Fidelity",
    "Issued",
    "LinearizedLaplace",
    "Mixture",
    "Monitor",
    "Plan",
    "ReliabilityWarning",
    "Report",
    "Sharpness",
    "SharpnessAware",
    "Spectrum",
    "Status",
    "TopClasses",
    "Uncertainty",
    "bounds",
    "connectivity_kernel",
    "connectivity_sharpness",
    "fisher_diagonal",
    "kernel_spectrum",
    "layers",
    "likelihoods",
    "metrics",
    "neural_tangent_kernel",
    "pac_bayes_bound",
    "plots",
    "rescale",
    "sharpness",
]


def __getattr__(name: str) -> object:
    """`sklearn` is imported when it is first used, since scikit-learn is optional."""
    if name != "sklearn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return importlib.import_module("keras_ctk.sklearn")
