"""The training runs and posteriors that `averaging` and `familiarity` share."""

import functools
import json
import time
import warnings

import keras
import numpy as np
from keras import layers

import keras_ctk as ctk
from benchmarks.shared import images, networks

VALIDATION = 2000


def cnn(shape, classes):
    stack = [keras.Input(shape)]
    for width in (16, 32):
        stack += [layers.Conv2D(width, 3, activation="relu"), layers.MaxPool2D()]
    stack += [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(classes)]
    return keras.Sequential(stack)


# The network, its data set, and how many examples, epochs and examples in a batch.
RUNS = {
    "mlp": (
        functools.partial(networks.perceptron, widths=(256, 128)),
        "fashion_mnist",
        30_000,
        30,
        128,
    ),
    "cnn": (cnn, "fashion_mnist", 15_000, 20, 64),
    "resnet": (networks.resnet, "cifar10", 12_000, 20, 64),
}


class Timed(ctk.AveragingCallback):
    """Adds up the time that it takes."""

    seconds = 0.0

    def _timed(name):
        def hook(self, *args, **kwargs):
            start = time.perf_counter()
            getattr(ctk.AveragingCallback, name)(self, *args, **kwargs)
            self.seconds += time.perf_counter() - start

        return hook

    on_train_begin, on_epoch_end = _timed("on_train_begin"), _timed("on_epoch_end")
    on_train_end, _keep_inputs = _timed("on_train_end"), _timed("_keep_inputs")


class EachEpoch(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.weights = []

    def on_epoch_end(self, epoch, logs=None):
        self.weights.append(self.model.get_weights())


class Run:
    """Adam at a constant rate. The validation data is the end of the training split."""

    def __init__(self, folder, name, seed):
        self._build, self.dataset, count, self._epochs, self._batch_size = RUNS[name]
        x, y = images.load(folder, self.dataset, "train")
        self.train = x[:count].copy(), y[:count]
        self.validation = x[-VALIDATION:].copy(), y[-VALIDATION:]
        self._seed, self._stem = seed, images.work("runs") / f"{name}_{seed}"

    def path(self, ending):
        return self._stem.with_name(f"{self._stem.name}_{ending}")

    def model(self):
        """With the averaged weights."""
        keras.utils.set_random_seed(self._seed)
        model = self._build(self.train[0].shape[1:], 10)
        model.compile(keras.optimizers.Adam(2e-3), images.CROSS_ENTROPY)
        if not self.path("training.json").exists():
            averaging, kept, start = Timed(self.validation), EachEpoch(), time.perf_counter()
            model.fit(*self.train, self._batch_size, self._epochs, 0, [kept, averaging])
            plain = time.perf_counter() - start - averaging.seconds
            np.savez(self.path("epochs.npz"), *map(np.stack, zip(*kept.weights, strict=True)))
            np.savez(self.path("averaged.npz"), *model.get_weights())
            found = {"training": plain, "averaging": averaging.seconds, "epochs": averaging.epochs}
            self.path("training.json").write_text(json.dumps(found))
        model.set_weights(list(np.load(self.path("averaged.npz")).values()))
        return model

    def epochs(self):
        """The weights after each epoch."""
        self.model()
        return list(zip(*np.load(self.path("epochs.npz")).values(), strict=True))

    def posterior(self):
        if not self.path("posterior.keras").exists():
            warnings.simplefilter("ignore", ctk.ReliabilityWarning)
            bayes, start = ctk.ConnectivityLaplace(self.model()), time.perf_counter()
            bayes.fit(*self.train, validation_data=self.validation, verbose=0)
            self.path("posterior.json").write_text(json.dumps(time.perf_counter() - start))
            bayes.save(self.path("posterior.keras"))
            return bayes
        return keras.saving.load_model(self.path("posterior.keras"))
