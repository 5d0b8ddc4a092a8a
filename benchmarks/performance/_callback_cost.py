"""What `CSCallback()` adds to an epoch after the first, on all of Fashion-MNIST at batch size 128.

Fits with and without the callback take turns. Whole epochs vary by more than the callback costs,
so the time inside the callback is given too, as a share of an epoch without it.
"""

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


def run(build, x, y, epochs, callbacks):
    """Each epoch's seconds, and how many of them went to the callbacks at its end."""
    keras.utils.set_random_seed(0)
    before, after = Clock(), Clock()
    build().fit(x, y, 128, epochs, verbose=0, callbacks=[before, *callbacks, after])
    return np.subtract(after.ends, before.starts), np.subtract(after.ends, before.ends)


def measure(build, x, y, epochs, repeats):
    plain, watched, inside = [], [], []
    for _ in range(repeats):
        plain.append(run(build, x, y, epochs, [])[0])
        whole, part = run(build, x, y, epochs, [ctk.CSCallback()])
        watched.append(whole), inside.append(part)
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
