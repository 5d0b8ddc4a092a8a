"""The data, the trained networks and the scores that the calibration benchmarks share."""

from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import scipy.stats
import tensorflow as tf

from benchmarks.shared import images
from benchmarks.shared.networks import NETWORKS

# The data set, the unfamiliar one, and how many examples and epochs it takes to overfit.
DEFAULTS = {
    "mlp": ("fashion_mnist", "mnist", 20_000, 60),
    "resnet": ("cifar10", "fashion_mnist", 5_000, 16),
    "resnet18": ("cifar10", "fashion_mnist", 48_000, 200),
    "vgg13": ("cifar10", "fashion_mnist", 48_000, 200),
}
VALIDATION, TEST, UNFAMILIAR = 2000, 5000, 1000


def parser(description):
    parser = images.parser(description)
    parser.add_argument("--network", default="mlp", choices=DEFAULTS)
    parser.add_argument("--dataset", help="such as cifar100, in place of the network's own")
    parser.add_argument("--unfamiliar", help="such as svhn")
    parser.add_argument("--method", default="auto", help="the wrappers' method")
    return parser


@dataclass
class Task:
    """`parts` holds (x, y) under "train", "validation", "test" and "unfamiliar"."""

    network: str
    name: str
    epochs: int
    parts: dict

    @classmethod
    def of(cls, args):
        dataset, other, count, epochs = DEFAULTS[args.network]
        dataset = args.dataset or dataset
        x, y = images.load(args.data, dataset, "train")
        x_test, y_test = images.load(args.data, dataset, "test")
        strange = images.load(args.data, args.unfamiliar or other, "test")[0][:UNFAMILIAR]
        strange = tf.image.resize(strange, x.shape[1:3]).numpy() * np.ones(x.shape[-1], "f")
        parts = {
            "train": (x[:count].copy(), y[:count]),
            "validation": (x[-VALIDATION:].copy(), y[-VALIDATION:]),
            "test": (x_test[:TEST], y_test[:TEST]),
            "unfamiliar": (strange, None),
        }
        return cls(args.network, f"{args.network}_{dataset}", epochs, parts)

    @property
    def folder(self) -> Path:
        return images.work(self.name)

    def trained(self, variant="plain", seed=0, early_stopping=False):
        keras.utils.set_random_seed(seed)
        x, y = self.parts["train"]
        model = NETWORKS[self.network](x.shape[1:], int(y.max()) + 1, variant)
        rate = keras.optimizers.schedules.CosineDecay(3e-3, self.epochs * -(-len(x) // 128))
        model.compile(keras.optimizers.Adam(rate), images.CROSS_ENTROPY)
        options = {}
        if early_stopping:
            stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
            options = {"validation_data": self.parts["validation"], "callbacks": [stop]}
        path = self.folder / f"{variant} {seed}{' stopped' * early_stopping}.npz"
        return images.train_once(model, path, x, y, batch_size=128, epochs=self.epochs, **options)

    def on_each(self, predict):
        return {part: predict(self.parts[part][0]) for part in ("test", "unfamiliar")}


def label_losses(p, y):
    return -np.log(np.maximum(p[np.arange(len(y)), y], 1e-30))


def calibration_error(p, y):
    confidence = p.max(1)
    gaps = confidence - (p.argmax(1) == y)
    return np.abs(np.bincount(np.minimum(15 * confidence, 14).astype(int), gaps)).sum() / len(y)


def scores(p, y, familiar=None, unfamiliar=None):
    """Each score with its standard error, by a bootstrap over the test examples."""

    def once(rows, others):
        found = {
            "accuracy": np.mean(p[rows].argmax(1) == y[rows]),
            "nll": label_losses(p[rows], y[rows]).mean(),
            "ece": calibration_error(p[rows], y[rows]),
            "brier": np.sum((p[rows] - np.eye(p.shape[1])[y[rows]]) ** 2, 1).mean(),
        }
        if unfamiliar is not None:
            test = scipy.stats.mannwhitneyu(unfamiliar[others], familiar[rows])
            found["auroc"] = test.statistic / len(rows) / len(others)
        return found

    rng, sizes = np.random.default_rng(0), (len(y), UNFAMILIAR)
    again = [once(*(rng.integers(size, size=size) for size in sizes)) for _ in range(200)]
    return {
        name: [round(float(value), 4), round(float(np.std([each[name] for each in again])), 4)]
        for name, value in once(*map(np.arange, sizes)).items()
    }
