import keras
import numpy as np
import pytest
from keras import layers

import keras_ctk as ctk

TOKENS = np.arange(12).reshape(4, 3) % 5


class TiedEmbedding(layers.Embedding):
    def decode(self, hidden):
        return keras.ops.matmul(hidden, keras.ops.transpose(self.embeddings))


class LanguageModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.mix = TiedEmbedding(5, 2, name="table"), layers.Dense(2, name="mix")

    def call(self, tokens):
        return self.table.decode(self.mix(self.table(tokens)))


@pytest.mark.parametrize(("is_frozen", "taken"), [(False, "table/embeddings"), (True, "mix/bias")])
def test_a_last_layer_that_is_not_the_head_is_refused(is_frozen, taken):
    model = LanguageModel()
    model(TOKENS)
    model.table.trainable = not is_frozen
    with pytest.raises(ValueError, match=f"{taken}.*not the model's head"):
        ctk.connectivity_sharpness(model, TOKENS, subset="last_layer")


def test_a_head_with_lora_or_before_fixed_statistics_is_the_last_layer():
    head, unscale = layers.Dense(2, name="head"), layers.BatchNormalization(trainable=False)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4), head, unscale])
    head.enable_lora(1)
    head.lora_kernel_b.assign([[1.0, 2.0]])
    found = ctk.connectivity_sharpness(model, TOKENS * 1.0, subset="last_layer", estimator="exact")
    assert list(found.by_layer) == ["head"]
