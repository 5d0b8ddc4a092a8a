"""What a release made public: its pickles and its signatures. Run this to record a new one."""

import inspect
import json
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import saved_cases
import tensorflow as tf
from saved_cases import GRAPH, LABELS, X, Y

import keras_ctk as ctk

FORM = {"layout": "interleaved", "link": "softplus_stddev", "floor": 0.1}


def build_model(x, y):
    """For the estimators, whose pickles name it."""
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(y.shape[1])])
    classes = keras.losses.CategoricalCrossentropy(from_logits=True)
    model.compile("sgd", "mse" if y.shape[1] == 1 else classes)
    return model


def results():
    """One of each kind of object that is not a model."""
    model = saved_cases.classifier()
    bayes = ctk.ConnectivityLaplace(model, **GRAPH)
    bayes.fit(X, LABELS, verbose=0)
    regression, runs = saved_cases.exact(), {"a": [1, 2, 3], "m": [1, 3, 2], "gap": [1, 2, 3]}
    varying, mixture = saved_cases.varying(), saved_cases.mixture()
    estimating = {"posterior_kwargs": GRAPH, "validation_fraction": 0.4, "random_state": 0}
    return {
        "estimate": ctk.Estimate(2.5, 0.1),
        "sharpness": ctk.connectivity_sharpness(model, X, **GRAPH),
        "spectrum": ctk.kernel_spectrum(model, X, num_nodes=8, **GRAPH),
        "bound": ctk.pac_bayes_bound(model, X, LABELS, prior_scale=0.1, verbose=0, **GRAPH),
        "report": bayes.report,
        "uncertainty": bayes.uncertainty(X[:3]),
        "correlations": ctk.sharpness.correlate(runs, ["a"], num_resamples=4),
        "heteroscedastic": ctk.likelihoods.Heteroscedastic(**FORM),
        "warning": ctk.ReliabilityWarning("text"),
        "categorical": bayes(X[:3]),
        "normal": regression(X[:3]),
        "diagonal_gaussian": regression.function_distribution(X[:3]),
        "root_gaussian": regression.function_distribution(X[:3], "joint"),
        "cs_callback": ctk.CSCallback(rtol=0.1),
        "measure_callback": ctk.sharpness.Callback(ctk.sharpness.fisher_trace),
        "bound_callback": ctk.BoundCallback((X, LABELS), prior_scale=0.1),
        "averaging_callback": ctk.AveragingCallback((X, LABELS)),
        "plan": bayes.plan(X, LABELS),
        "regressor": ctk.sklearn.LaplaceRegressor(build_model, **estimating).fit(X, Y),
        "classifier": ctk.sklearn.LaplaceClassifier(build_model, **estimating).fit(X, LABELS),
        "custom_likelihood": ctk.likelihoods.Custom(saved_cases.laplace),
        "student_t": varying(X[:3])[0],
        "counts": varying(X[:3])[1],
        "multivariate": varying.predict_distribution(X[:3], "outputs")[0],
        "class_mixture": mixture(X[:3]),
        "metrics": [getattr(ctk.metrics, n)() for n in ctk.metrics.__all__ if n[0].isupper()],
        "functions": [each for each in public().values() if inspect.isfunction(each)],
        "classes": [each for each in public().values() if inspect.isclass(each)],
    }


def described(thing):
    """What it says, as text or as numbers."""
    if isinstance(thing, list):
        return [getattr(each, "__name__", type(each).__name__) for each in thing]
    if isinstance(thing, keras.callbacks.Callback):
        return type(thing).__name__
    if isinstance(thing, ctk.likelihoods.Custom):
        return thing.make_distribution.__name__
    if hasattr(thing, "posterior_"):
        predict = getattr(thing, "predict_proba", thing.predict)
        return np.c_[predict(X[:3]), thing.posterior_.familiarity(2 * X[:3])].tolist()
    if hasattr(thing, "sample"):
        found = thing.probs_parameter() if hasattr(thing, "logits") else thing.stddev()
        return np.round(tf.cast(found, "float64"), 5).tolist()
    fields = {k: v for k, v in vars(thing).items() if k != "posterior"}
    return [type(thing).__name__, str(thing.args if isinstance(thing, Warning) else fields)]


def public():
    found = {}
    for name in ctk.__all__:
        thing = getattr(ctk, name)
        inner = thing.__all__ if inspect.ismodule(thing) else ()
        found |= {f"{name}.{each}": getattr(thing, each) for each in inner} or {name: thing}
    return found


def signatures():
    """For each public callable and method, its parameters' names, kinds and defaults."""
    callables = public()
    for name, kind in public().items():
        for member in dir(kind) if inspect.isclass(kind) else ():
            owner = next(each for each in kind.__mro__ if member in vars(each))
            if member[0] != "_" and owner.__module__.startswith("keras_ctk"):
                callables[f"{name}.{member}"] = getattr(kind, member)

    def parameters(thing):
        if not callable(thing) or thing is ctk.ReliabilityWarning:
            return []
        found = list(inspect.signature(thing).parameters.values())
        if inspect.isclass(thing) and issubclass(thing, keras.Operation):
            # Early releases of Python 3.11 give those of Keras's `__new__`.
            found = list(inspect.signature(thing.__init__).parameters.values())[1:]
        return [f"{each.name} {each.kind.name} {each.default!r}" for each in found]

    return {name: parameters(thing) for name, thing in callables.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)  # The files of a release are never written again.
    keras.utils.set_random_seed(0)
    answers = {}
    for name, make in saved_cases.CASES.items():
        made = make()
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(made))
        answers[name] = saved_cases.answers(name, made).tolist()
    for name, made in results().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(made))
        answers[name] = described(made)
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")
    (folder / "signatures.json").write_text(json.dumps(signatures()) + "\n")
