"""The paper's other measures of sharpness, and its statistics for comparing them."""

from keras_ctk._callbacks.measure import Callback
from keras_ctk._sharpness.correlation import Correlations, correlate
from keras_ctk._sharpness.measures import (
    adaptive_sharpness,
    fisher_rao,
    fisher_trace,
    hessian_top_eigenvalue,
    hessian_trace,
    ntk_trace,
    pac_bayes_mag,
    pac_bayes_orig,
    sharpness_mag,
    sharpness_orig,
)

__all__ = [
    "Callback",
    "Correlations",
    "adaptive_sharpness",
    "correlate",
    "fisher_rao",
    "fisher_trace",
    "hessian_top_eigenvalue",
    "hessian_trace",
    "ntk_trace",
    "pac_bayes_mag",
    "pac_bayes_orig",
    "sharpness_mag",
    "sharpness_orig",
]
