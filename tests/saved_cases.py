"""One small object of each kind that can be saved. Run this to write the files of a new format."""

import sys
from pathlib import Path

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

import keras_ctk as ctk

X, Y = problems.regression_data(48)
LABELS = problems.class_data(48)[1]
NEEDS_THEIR_KERAS = pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16),
    reason="Keras 3.16 wrote the stored files, and older ones cannot read its layers' configs.",
)
GRAPH = {"jit_compile": False}


def classifier():
    stack = layers.Dense(4, "tanh"), layers.Dense(3, "softmax")
    return problems.mlp(3, *stack, loss="sparse_categorical_crossentropy")


def exact():
    """Tuned, around a model that has an optimizer and an adapted layer."""
    scale = layers.Normalization()
    scale.adapt(X)
    model = problems.mlp(3, scale, layers.Dense(4, "tanh"), layers.Dense(1))
    model.fit(X[:32], Y[:32], epochs=2, verbose=0)
    bayes = ctk.ConnectivityLaplace(model, **GRAPH)
    return problems.fit(bayes, X[:32], Y[:32], validation_data=(X[32:], Y[32:]))


def rto():
    bayes = ctk.ConnectivityLaplace(
        classifier(), method="rto", num_samples=4, shift_mean=True, **GRAPH
    )
    bayes.compile(metrics=["accuracy", ctk.metrics.PACBayesBound(0.05), ctk.metrics.PosteriorKL()])
    return problems.fit(bayes, X, LABELS)


def low_rank():
    model = classifier()
    options = {"likelihood": "one_hot", "noise_scale": 0.5, "subset": [model.layers[-1]]}
    bayes = ctk.LinearizedLaplace(
        model, method="low_rank", num_samples=4, rank=20, **options, **GRAPH
    )
    problems.fit(bayes, X[:32], LABELS[:32]).update(X[32:], LABELS[32:], verbose=0)
    return bayes


def diagonal():
    """Two outputs, and dict inputs."""
    inputs = {"v": keras.Input((3,), name="v")}
    hidden = layers.Dense(4, "tanh")(inputs["v"])
    outputs = {"noisy": layers.Dense(2)(hidden), "yes": layers.Dense(1, "sigmoid")(hidden)}
    form = ctk.likelihoods.Heteroscedastic(layout="interleaved", link="softplus_stddev", floor=0.1)
    likelihood = {"noisy": form, "yes": "bernoulli"}
    bayes = ctk.ConnectivityLaplace(
        keras.Model(inputs, outputs),
        likelihood=likelihood,
        method="diagonal",
        num_samples=4,
        **GRAPH,
    )
    return problems.fit(bayes, {"v": X}, {"noisy": Y, "yes": Y > 0})


def kronecker():
    """Tuned, updated and conformalized."""
    bayes = ctk.ConnectivityLaplace(classifier(), method="kronecker", num_samples=4)
    problems.fit(bayes, X[:24], LABELS[:24], validation_data=(X[24:40], LABELS[24:40]))
    bayes.update(X[40:], LABELS[40:], verbose=0)
    bayes.conformalize(*problems.class_data(40, seed=1), verbose=0)
    return bayes


def varying():
    """Student's t with a varying σ and correlated outputs, beside overdispersed counts."""
    inputs = keras.Input((3,))
    hidden = layers.Dense(4, "tanh")(inputs)
    model = keras.Model(inputs, [layers.Dense(2)(hidden), layers.Dense(1, "softplus")(hidden)])
    options = {"likelihood": ["student_t", "negative_binomial"], "noise_scale": ["varying", "auto"]}
    bayes = ctk.ConnectivityLaplace(model, **options, **GRAPH)
    return problems.fit(bayes, X, [np.c_[Y, Y * X[:, 0]], LABELS**3])


@keras.saving.register_keras_serializable("tests")
def laplace(outputs):
    return tfp.distributions.Laplace(outputs, 0.5)


def custom():
    model, likelihood = problems.mlp(3, layers.Dense(1)), ctk.likelihoods.Custom(laplace)
    return problems.fit(ctk.ConnectivityLaplace(model, likelihood=likelihood, **GRAPH), X, Y)


def mixture():
    """With familiarity and conformal scores."""
    members = [ctk.ConnectivityLaplace(classifier(), method="kronecker", num_samples=4)]
    members.append(ctk.LinearizedLaplace(members[0]._setup.model, **GRAPH))
    for bayes in members:
        problems.fit(bayes, X[:24], LABELS[:24], validation_data=(X[24:], LABELS[24:]))
    mixed = ctk.Mixture(members)
    mixed.conformalize(*problems.class_data(40, seed=1), verbose=0)
    return mixed


def distilled():
    """Of an updated posterior, and so with a shifted mean. It is tuned and conformalized."""
    x, y = problems.class_data(120, seed=2)
    fast = kronecker().distill(x[:60], validation_data=(x[60:], y[60:]), verbose=0)
    fast.conformalize(*problems.class_data(40, seed=1), verbose=0)
    return fast


def weight_decay():
    first, last = (
        layers.Dense(n, kernel_regularizer=keras.regularizers.L2(n / 99)) for n in (3, 1)
    )
    bayes = ctk.LinearizedLaplace(problems.mlp(3, first, last), prior_scale="weight_decay", **GRAPH)
    return problems.fit(bayes, X, Y)


def as_layer():
    inputs = keras.Input((3,))
    found = exact().as_layer()(inputs)
    return keras.Model(inputs, {"mean": 10 * found["mean"] + 3, "stddev": 10 * found["stddev"]})


def connectivity():
    layer = ctk.layers.Connectivity(classifier(), prior_scale=0.5, num_examples=48)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(X, LABELS, verbose=0)
    return model


def ewc():
    stack = layers.Dense(4), layers.BatchNormalization(), layers.Dense(1)
    model = ctk.EWC(problems.mlp(3, *stack), strength=3.0, damping=50.0)
    model.compile("adam", "mse")
    for part in (slice(16), slice(16, 32)):
        model.fit(X[part], Y[part], verbose=0)
        model.consolidate(X[part], **GRAPH)
    return model


def sharpness_aware():
    model = ctk.SharpnessAware(problems.mlp(3, layers.Dense(4), layers.Dense(1)), radius=0.3)
    model.compile("adam", "mse")
    model.fit(X, Y, verbose=0)
    return model


CASES = {
    f.__name__: f
    for f in (exact, rto, low_rank, diagonal, weight_decay, as_layer, connectivity, ewc)
}
CASES |= {f.__name__: f for f in (kronecker, varying, custom, mixture)}  # From format 2 on.
CASES |= {f.__name__: f for f in (distilled, sharpness_aware)}  # From format 3 on.


def answers(name, model):
    """All that the object says about a few inputs, as one vector."""
    x = {"v": X[:5]} if name == "diagonal" else X[:5]
    found = [model.predict(x, verbose=0)]
    if hasattr(model, "uncertainty"):
        found += [each.epistemic for each in tf.nest.flatten(model.uncertainty(x))]
    if name == "rto":
        found.append(model.evaluate(X[:5], LABELS[:5], verbose=0))
    if name == "distilled":
        found.append(tf.nest.flatten(model.fidelity.to_dict()))
    if name in ("mixture", "distilled"):
        found.append(model.familiarity(2 * x))
    if name in ("kronecker", "mixture", "distilled"):
        found += [model.predict_set(x, 0.5), model.report.num_conformal]
    if name in ("varying", "custom"):
        found.append(model.predict_interval(x, 0.8))
    if name == "varying":
        found.append(model.predict_distribution(x, "outputs")[0].scale.to_dense())
    if name == "weight_decay":
        found.append(model.log_marginal_likelihood())
    if name == "sharpness_aware":
        found += [model.get_config()["radius"], model.optimizer.variables]
    if name == "ewc":
        found += [model.penalty(), model.num_tasks]
    return np.concatenate([np.ravel(each) for each in tf.nest.flatten(found)], dtype=float)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)  # The files of a released format are never written again.
    for name, make in CASES.items():
        keras.utils.set_random_seed(0)
        made = make()
        made.save(folder / f"{name}.keras")
        np.save(folder / f"{name}.npy", answers(name, made))
