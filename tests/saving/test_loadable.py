"""`save` leaves a file that loads, or else the previous file."""

import keras
import numpy as np
import problems
import pytest
from keras import layers

import keras_ctk as ctk

X, Y = problems.regression_data(20)


class Scale(layers.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return self.factor * x


class Forgetful(Scale):
    def get_config(self):
        return {"name": self.name}


class Broken(Scale):
    def get_config(self):
        return {"size": self.factor}


class Halves(keras.initializers.Constant):
    pass


class BrokenMetric(keras.metrics.MeanSquaredError):
    def get_config(self):
        return {"size": 2}


def bent(x):
    return x + keras.ops.tanh(x)


def wrapper(layer):
    model = problems.mlp(3, layers.Dense(1), layer)
    return ctk.ConnectivityLaplace(model, method="exact", noise_scale=1.0)


def with_a_broken_metric():
    bayes = wrapper(Scale())
    bayes.compile(metrics=[BrokenMetric()])
    return bayes


def mixture():
    return ctk.Mixture([problems.fit(wrapper(each), X, Y) for each in (Scale(), Forgetful(2.0))])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: wrapper(Broken()), "size"),
        (with_a_broken_metric, "size"),
        (lambda: ctk.EWC(problems.mlp(3, layers.Dense(1), Broken()), strength=1.0), "size"),
        (lambda: problems.fit(wrapper(Forgetful(2.0)), X, Y), "another function"),
        pytest.param(mixture, "another function", marks=pytest.mark.exhaustive),
    ],
)
def test_what_would_not_load_is_refused(make, cause, tmp_path):
    path, model = tmp_path / "a.keras", make()
    path.write_text("previous")
    with pytest.raises(ValueError, match=rf"(?s)was not saved.*{cause}.*save_weights"):
        model.save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "previous")
    model.save_weights(tmp_path / "a.weights.h5")


def test_what_loads_with_custom_objects_is_saved(tmp_path):
    stack = layers.Dense(2, bent, bias_initializer=Halves(0.5)), Scale(2.0), layers.Lambda(bent)
    model = problems.mlp(3, *stack)
    ctk.ConnectivityLaplace(model).save(tmp_path / "a.keras")
    custom = {each.__name__: each for each in (Scale, Halves, bent)}
    loaded = keras.saving.load_model(tmp_path / "a.keras", custom)
    np.testing.assert_array_equal(loaded._setup.model(X), model(X))
