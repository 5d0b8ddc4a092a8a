"""The fine-tuned KerasHub tasks of the `pretrained` benchmark, and their data."""

from typing import NamedTuple

import keras
import keras_hub
import numpy as np
import pandas as pd
import scipy.ndimage
import tensorflow as tf

from benchmarks.shared import images

VALIDATION, TEST, FOREIGN = 200, 600, 200


class Data(NamedTuple):
    """Three pairs of raw inputs and labels, and a dict of inputs from other sources."""

    train: tuple
    validation: tuple
    test: tuple
    foreign: dict


def _splits(x, y, count, seed):
    rows = np.random.default_rng(seed).permutation(len(y))[: count + VALIDATION + TEST]
    return [(x[part], y[part]) for part in np.split(rows, [count, count + VALIDATION])]


class Text:
    """MiniLM with LoRA of rank 4, on 320 sentences."""

    epochs, batch_size = 8, 32

    @staticmethod
    def data(folder, seed):
        table = pd.read_csv(folder / "text" / "labelled.csv")
        foreign = {
            path.stem: np.array(path.read_text("utf-8").splitlines()[:FOREIGN], object)
            for path in sorted((folder / "text").glob("*.txt"))
        }
        x, y = table["text"].to_numpy(object), table["label"].to_numpy()
        return Data(*_splits(x, y, 320, seed), foreign)

    @staticmethod
    def model():
        preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
        task = keras_hub.models.TextClassifier.from_preset(preset, num_classes=2)
        task.preprocessor.sequence_length = 40
        task.backbone.enable_lora(4)
        task.compile(keras.optimizers.Adam(5e-3), images.CROSS_ENTROPY, jit_compile=False)
        return task

    @staticmethod
    def pooled(task):
        """Returns a model that gives the mean of the encoder's outputs over the real tokens."""
        tokens = task.backbone(task.input)["sequence_output"]
        mask = keras.ops.cast(task.input["padding_mask"], "bool")
        return keras.Model(task.input, keras.layers.GlobalAveragePooling1D()(tokens, mask=mask))


class Images:
    """An ImageNet ResNet-18 on 1,000 CIFAR-10 images of 64 by 64 pixels. Its last stage trains."""

    epochs, batch_size = 4, 64

    @staticmethod
    def data(folder, seed):
        def pixels(name):
            x = 255 * images.load(folder, name, "test")[0][:FOREIGN]
            return tf.image.resize(x, (32, 32)).numpy() * np.ones(3, "f")

        x, y = images.load(folder, "cifar10", "train")
        foreign = {name: pixels(name) for name in ("mnist", "fashion_mnist")}
        foreign["blur"] = scipy.ndimage.gaussian_filter(pixels("cifar10"), (0, 1.5, 1.5, 0))
        return Data(*((255 * x, y) for x, y in _splits(x, y, 1000, seed)), foreign)

    @staticmethod
    def model():
        preset = "hf://timm/resnet18.a1_in1k"
        task = keras_hub.models.ImageClassifier.from_preset(preset, num_classes=10, dropout=0.2)
        task.preprocessor.image_size = (64, 64)
        for layer in task.backbone.layers:
            layer.trainable = layer.name.startswith("stack3") and layer.name.endswith("conv")
        task.compile(keras.optimizers.Adam(5e-4), images.CROSS_ENTROPY, jit_compile=False)
        return task

    @staticmethod
    def pooled(task):
        return keras.Model(task.input, task.pooler(task.backbone(task.input)))


TASKS = {"text": Text, "images": Images}


def for_keras(x):
    """KerasHub's own methods take strings as a list, and not as an array."""
    return list(x) if x.dtype == object else x
