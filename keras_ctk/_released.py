"""The private modules that the pickles and Keras configs of release 0.1.0 name, as aliases."""

import importlib
import sys

from keras_ctk._posterior import fitting, report

_MOVED = {
    "_base.doubt": "_base.warnings",
    "_face": "_wrappers",
    "_face.bound": "_wrappers.pac_bayes",
    "_face.bound_callback": "_callbacks.bound",
    "_face.bound_metrics": "_metrics.bounds",
    "_face.callback": "_callbacks.connectivity_sharpness",
    "_face.connectivity_layer": "_wrappers.connectivity_layer",
    "_face.ewc": "_continual.ewc",
    "_face.fisher": "_curvature.fisher",
    "_face.laplace": "_wrappers.laplace",
    "_face.measure_callback": "_callbacks.measure",
    "_face.measures": "_sharpness.measures",
    "_face.metrics": "metrics",
    "_face.plots": "plots",
    "_face.serving": "_wrappers.posterior_layer",
    "_face.unfamiliar": "_metrics.unfamiliar",
    "_face.wrapper": "_wrappers.predicting",
    "_likelihoods.heteroscedastic": "_likelihoods.families.heteroscedastic",
}

for _old, _new in _MOVED.items():
    sys.modules[f"keras_ctk.{_old}"] = importlib.import_module(f"keras_ctk.{_new}")
vars(fitting)["Report"] = report.Report
