"""LoRA survives saving, also where Keras's config does not record it."""

import keras
import numpy as np
import problems
import pytest
import zoo

import keras_ctk as ctk
from keras_ctk._network import copying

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
