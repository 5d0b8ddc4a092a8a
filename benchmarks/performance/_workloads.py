"""The five models of the cost benchmark, each with training, validation and test data.

The text and the time series are synthetic, so they show cost and not how well a method predicts.
"""

from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from benchmarks.shared import images

VOCABULARY, LENGTH = 20_000, 64
WINDOW, HORIZON = 48, 12


class Workload(NamedTuple):
    model: keras.Model
    train: tuple
    validation: tuple
    test: tuple
    batch_size: int


def _workload(model, loss, x, y, sizes, batch_size):
    """`sizes` are those of the training and the validation data."""
    model.compile("adam", loss)
    parts = zip(*(np.split(each, np.cumsum(sizes)) for each in (x, y)), strict=True)
    return Workload(model, *parts, batch_size)


def _whole(folder, name):
    splits = (images.load(folder, name, split) for split in ("train", "test"))
    return map(np.concatenate, zip(*splits, strict=True))


def mlp(args):
    stack = layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(128, "relu"), layers.Dense(10)
    model = keras.Sequential([keras.Input((28, 28, 1)), *stack])
    data = _whole(args.data, "fashion_mnist")
    return _workload(model, images.CROSS_ENTROPY, *data, (55_000, 5000), 128)


def resnet20(args):
    """It was trained on all the training images, so 1,000 test images are the validation data."""
    model = keras.saving.load_model(args.resnet20, compile=False)
    return _workload(
        model, images.CROSS_ENTROPY, *_whole(args.data, "cifar10"), (50_000, 1000), 128
    )


@keras.saving.register_keras_serializable("benchmarks")
class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], "random_normal")

    def call(self, x):
        return x + self.table


def transformer(args):
    """Words follow Zipf's law, and each of four topics favours its own."""
    rng = np.random.default_rng(0)
    topics = np.exp(0.4 * rng.normal(size=(4, VOCABULARY))) / (10 + np.arange(VOCABULARY))
    y = rng.integers(4, size=11_000)
    x = np.zeros((len(y), LENGTH), "int32")
    for n, topic in enumerate(topics):
        x[y == n] = rng.choice(VOCABULARY, x[y == n].shape, p=topic / topic.sum())
    tokens = keras.Input((LENGTH,), dtype="int32")
    h = Positions()(layers.Embedding(VOCABULARY, 32)(tokens))
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 16)(h, h))
    h = layers.LayerNormalization()(h + layers.Dense(32)(layers.Dense(64, "relu")(h)))
    model = keras.Model(tokens, layers.Dense(4)(layers.GlobalAveragePooling1D()(h)))
    return _workload(model, images.CROSS_ENTROPY, x, y, (8000, 1000), 32)


def lstm(args):
    """Each example is a noisy sum of two waves, with its own periods and phases."""
    rng, steps = np.random.default_rng(0), np.arange(WINDOW + HORIZON)
    periods, phases = rng.uniform(8, 40, (2, 13_000, 1)), rng.uniform(0, 7, (2, 13_000, 1))
    series = np.sin(2 * np.pi * steps / periods + phases).sum(0)
    series = (series + 0.2 * rng.normal(size=series.shape)).astype("float32")
    model = keras.Sequential([keras.Input((WINDOW, 1)), layers.LSTM(64), layers.Dense(HORIZON)])
    x, y = series[:, :WINDOW, None], series[:, WINDOW:]
    return _workload(model, "mse", x, y, (10_000, 1000), 64)


def unet(args):
    """Each pixel of a noisy Fashion-MNIST image is background, footwear or other clothing."""
    x, kinds = (part[:3800] for part in images.load(args.data, "fashion_mnist", "train"))
    y = (x[..., 0] > 0.1) * np.where(np.isin(kinds, (5, 7, 9)), 1, 2)[:, None, None]
    x = x + np.random.default_rng(0).normal(0, 0.3, x.shape).astype("float32")

    def conv(h, width):
        return layers.Conv2D(width, 3, padding="same", activation="relu")(h)

    pixels = keras.Input((28, 28, 1))
    first = conv(pixels, 16)
    second = conv(layers.MaxPool2D()(first), 32)
    h = conv(layers.MaxPool2D()(second), 64)
    for skip in (second, first):
        h = conv(layers.Concatenate()([layers.UpSampling2D()(h), skip]), skip.shape[-1])
    model = keras.Model(pixels, layers.Conv2D(3, 1)(h))
    return _workload(model, images.CROSS_ENTROPY, x, y, (3000, 300), 32)


WORKLOADS = {each.__name__: each for each in (mlp, resnet20, transformer, lstm, unet)}
