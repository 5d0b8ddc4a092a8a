"""Small models with their data, shared between test files. None changes a `Trained` one."""

import dataclasses
import functools
import gc
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import oracle
import tensorflow as tf
from keras import layers


@dataclasses.dataclass
class Trained:
    model: keras.Model
    reader: keras.Model
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    @functools.cached_property
    def train(self):
        return oracle.linearise(self.reader, self.x)[0]

    @functools.cached_property
    def test(self):
        return oracle.linearise(self.reader, self.x_test)[0]


def reseed():
    """Seed all but TensorFlow, whose global seed stays as `conftest.py` set it.

    Setting that one empties its cache of kernels, and every shared graph would be optimised again.
    """
    with mock.patch.object(tf.random, "set_seed"):
        keras.utils.set_random_seed(0)


def mlp(inputs, *stack, loss="mse"):
    model = keras.Sequential([keras.Input((inputs,)), *stack])
    # The layers drew their seeds when they were made, from whatever state the last test left.
    for seed, weight in enumerate(model.weights):
        if weight.name == "kernel":
            weight.assign(keras.initializers.GlorotUniform(seed)(weight.shape))
    reseed()
    model.compile(keras.optimizers.Adam(0.02), loss)
    return model


def shared(build):
    """Build a model once for the same arguments, and give it out with its first weights.

    It keeps its traces, and also its optimizer's state: compile it again where that matters.
    """

    @functools.cache
    def first(*arguments):
        model = build(*arguments)
        return model, model.get_weights()

    def again(*arguments):
        model, weights = first(*arguments)
        model.set_weights(weights)
        reseed()
        return model

    return again


def _trained(model, x, y, count, reader=None):
    for _ in range(120):
        model.train_on_batch(x[:count], y[:count])
    return Trained(model, reader or model, x[:count], y[:count], x[count:], y[count:])


def regression_data(count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3)).astype("float32")
    return x, (np.sin(x[:, 0]) + x[:, 1] / 2 + 0.2 * rng.normal(size=count)).astype("float32")


def class_data(count, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3)).astype("float32")
    return x, (2 * x[:, :classes] + rng.gumbel(size=(count, classes))).argmax(1)


@functools.cache
def regression():
    return _trained(mlp(3, layers.Dense(8, "tanh"), layers.Dense(1)), *regression_data(83), 70)


def _classifier(classes, units, activation, loss):
    stack = layers.Dense(8, "tanh"), layers.Dense(units), layers.Activation(activation)
    model = mlp(3, *stack, loss=loss)
    reader = keras.Model(model.inputs[0], stack[1].output)
    return _trained(model, *class_data(83, classes), 70, reader)


@functools.cache
def classifier(dtype=None):
    """Name any `dtype` of inputs but float32, since a model's traces are kept for only one."""
    return _classifier(3, 3, "softmax", "sparse_categorical_crossentropy")


@functools.cache
def binary():
    return _classifier(2, 1, "sigmoid", "binary_crossentropy")


@functools.cache
def reference(name):
    folder = Path(__file__).parent / "reference"
    return keras.saving.load_model(folder / f"{name}.keras"), dict(np.load(folder / f"{name}.npz"))


def always_training(kind):
    """Such a layer. An older Keras ignores the `training=True` of a call in a functional model."""

    class Forced(kind):
        def call(self, inputs):
            return super().call(inputs, training=True)

    return Forced


def fit(bayes, x, y=None, **options):
    bayes.fit(x, y, verbose=0, **options)
    return bayes


def variance(bayes, x):
    return bayes.function_distribution(x).variance().numpy()


def live_objects():
    gc.collect()
    objects = gc.get_objects()
    return {
        "graphs": sum(issubclass(type(each), tf.Graph) for each in objects),
        "tensors": sum(issubclass(type(each), tf.Tensor) for each in objects),
        "all": len(objects),
    }


def rescale_units(model, exactly=False):
    """Of the first layer, which must be a ReLU before a `Dense`, by about 100 either way.

    With `exactly` the factors are powers of two, which round nothing.
    """
    kernel, bias, following, *rest = model.get_weights()
    factors = np.geomspace(0.01, 100, len(bias))
    factors = 2 ** np.log2(factors).round() if exactly else factors
    model.set_weights([kernel * factors, bias * factors, following / factors[:, None], *rest])
