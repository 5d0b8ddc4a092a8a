"""LoRA survives saving, also where Keras's config does not record it."""

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._network import copying
from keras_ctk._network.call import PureModel
from keras_ctk._network.suitability import check_adapters

pytestmark = pytest.mark.xdist_group("lora_inside_attention")


def test_a_posterior_with_lora_inside_attention_loads_whole(tmp_path):
    case = zoo.get("lora_inside_attention")
    bayes = ctk.ConnectivityLaplace(case.model, method="exact", prior_scale=0.7)
    problems.fit(bayes, case.x, case.y).save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_allclose(
        problems.variance(loaded, case.x_test), problems.variance(bayes, case.x_test), rtol=1e-5
    )


def test_so_does_a_connectivity_layer(tmp_path):
    case = zoo.get("lora_inside_attention")
    layer = ctk.layers.Connectivity(case.model, linearize=False)
    model = keras.Sequential([keras.Input((3, 2)), layer])
    for change in layer.trainable_weights:
        change.assign(np.full(change.shape, 0.3))
    model.save(tmp_path / "a.keras")
    loaded, want = keras.saving.load_model(tmp_path / "a.keras"), model(case.x)
    np.testing.assert_allclose(loaded(case.x), want, rtol=1e-5)
    np.testing.assert_allclose(loaded.layers[0].merge()(case.x), want, atol=1e-5)


def test_a_config_keeps_which_weights_train_around_the_adapters():
    model = zoo.get("lora_inside_attention").model
    rebuilt = copying.from_config(copying.config_of(model))
    assert [(w.name, w.shape, w.trainable) for w in rebuilt.weights] == [
        (w.name, w.shape, w.trainable) for w in model.weights
    ]


def test_adapters_that_keras_has_reset_are_refused(tmp_path):
    case = zoo.get("lora")
    case.model.save(tmp_path / "a.keras")
    model = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_allclose(model(case.x), case.model(case.x), atol=1e-6)
    with pytest.raises(ValueError, match=r"LoRA adapters.*all zeros.*set_weights"):
        ctk.connectivity_sharpness(model, case.x)
    with pytest.raises(ValueError, match="LoRA adapters"):
        ctk.ConnectivityLaplace(model).fit(case.x, case.y, verbose=0)
    check_adapters(model, model.layers[-2].weights)  # A subset without them is as it was.
    model.set_weights(case.model.get_weights())
    check_adapters(model, model.trainable_weights)


class Subclassed(keras.Model):
    """Its config does not build it."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed, self.attend = layers.Embedding(7, 2), layers.MultiHeadAttention(1, 2)

    def call(self, x):
        embedded = self.embed(x["tokens"])
        return self.attend(embedded, embedded)[:, 0]

    def get_build_config(self):
        return None


@pytest.mark.exhaustive
def test_lora_inside_a_model_that_only_a_call_builds(tmp_path):
    model, x = Subclassed(), {"tokens": zoo.tokens()}
    model(x)
    model.attend.value_dense.enable_lora(1)
    zoo.shake(model)
    bayes = ctk.ConnectivityLaplace(model, method="exact", likelihood="gaussian", noise_scale=1.0)
    problems.fit(bayes, x, zoo.normal(2)).save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras", {"Subclassed": Subclassed})
    np.testing.assert_allclose(problems.variance(loaded, x), problems.variance(bayes, x), rtol=1e-5)


ADAPTED = {
    "Dense": lambda: (layers.Dense(6, "tanh"), zoo.normal(4, 5)),
    "EinsumDense": lambda: (
        layers.EinsumDense("abc,cde->abde", (4, 3, 6), "tanh", "de"),
        zoo.normal(4, 5),
    ),
    "Conv1D": lambda: (layers.Conv1D(6, 2, padding="causal"), zoo.normal(4, 5)),
    "Conv2D": lambda: (layers.Conv2D(6, 2, 2, "same"), zoo.normal(4, 5, 3)),
    "Embedding": lambda: (layers.Embedding(7, 6), zoo.tokens()),
}


@pytest.mark.parametrize("kind", ADAPTED)
def test_a_frozen_kernel_is_only_read_and_never_added_to(kind):
    """A sum with the adapters would be a copy of the kernel for each sample, with a tangent."""
    layer, x = ADAPTED[kind]()
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), layer])
    frozen = tuple(layer.weights[0].shape)
    layer.enable_lora(2, lora_alpha=3)
    zoo.shake(model)
    pure = PureModel(model)
    call = tf.function(lambda values, x: pure(values, x)[0])
    graph = call.get_concrete_function(pure.snapshot(), x).graph
    sums = [op.outputs[0].shape for op in graph.get_operations() if op.type == "AddV2"]
    assert sums
    assert frozen not in sums
    np.testing.assert_allclose(tf.nest.flatten(call(pure.snapshot(), x))[0], model(x), atol=1e-5)
