"""What `CSCallback()` adds to an epoch after the first, on all of Fashion-MNIST at batch size 128.

Fits with and without the callback take turns. Whole epochs vary by more than the callback costs,
so the time inside the callback is given too, as a share of an epoch without it.
"""

import collections
import time

import keras
import numpy as np

import keras_ctk as ctk


class Clock(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.starts, self.ends = [], []

    def on_epoch_begin(self, epoch, logs=None):
        self.starts.append(time.perf_counter())

    def on_epoch_end(self, epoch, logs=None):
        self.ends.append(time.perf_counter())


class Timed(ctk.CSCallback):
    """Times itself. It moves ahead of the other callbacks, so no clock can stand before it."""

    def __init__(self):
        super().__init__()
        self.seconds = collections.defaultdict(list)

    def _timed(name):
        def hook(self, *args, **kwargs):
            start = time.perf_counter()
            getattr(ctk.CSCallback, name)(self, *args, **kwargs)
            self.seconds[name].append(time.perf_counter() - start)

        return hook

    on_epoch_end, on_train_end, _on_batch = map(
        _timed, ("on_epoch_end", "on_train_end", "_on_batch")
    )


def run(build, x, y, epochs, callbacks):
    """Returns each epoch's seconds, with those of the callbacks."""
    keras.utils.set_random_seed(0)
    clock = Clock()
    build().fit(x, y, 128, epochs, verbose=0, callbacks=[*callbacks, clock])
    return np.subtract(clock.ends, clock.starts)


def measure(build, x, y, epochs, repeats):
    plain, watched, inside = [], [], []
    for _ in range(repeats):
        plain.append(run(build, x, y, epochs, []))
        callback = Timed()
        watched.append(run(build, x, y, epochs, [callback]))
        inside.append(callback.seconds["on_epoch_end"])
    plain, watched, inside = np.array(plain), np.array(watched), np.array(inside)
    epoch = plain[:, 1:].mean()
    figures = {
        "weights": build().count_params(),
        "epochs_timed": plain[:, 1:].size,
        "epoch_seconds": epoch,
        "epoch_seconds_deviation": plain[:, 1:].std(ddof=1),
        "ratio_of_epochs": watched[:, 1:].mean() / epoch,
        "share_in_callback": inside[:, 1:].mean() / epoch,
        "largest_share_in_callback": inside[:, 1:].max() / epoch,
        "first_epoch_extra_seconds": (watched[:, 0] - plain[:, 0]).mean(),
    }
    return {name: round(float(value), 4) for name, value in figures.items()}
