"""Pictures of the package's results. They need matplotlib, which the `plots` extra installs.

Each function draws on the `Axes` that it is given, or on a new one, and returns it.
"""

from keras_ctk._plots.bounds import bound_terms
from keras_ctk._plots.decisions import coverage, risk_coverage
from keras_ctk._plots.monitor import monitor
from keras_ctk._plots.predictions import intervals, reliability
from keras_ctk._plots.sharpness import sharpness_by_layer, sharpness_curve, spectral_density

__all__ = [
    "bound_terms",
    "coverage",
    "intervals",
    "monitor",
    "reliability",
    "risk_coverage",
    "sharpness_by_layer",
    "sharpness_curve",
    "spectral_density",
]
