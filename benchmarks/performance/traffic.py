"""The bytes that each of two workers reads and sends, with sharded data. Linux only.

The workers run in a network namespace of their own, so its loopback device counts only their bytes.
"""

import argparse
import runpy
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_ctk as ctk
from benchmarks.shared import images

EXAMPLES, SAMPLES, BATCH = 8000, 8, 500


def _sent():
    """By both workers together."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return int(next(each for each in lines if each.strip().startswith("lo:")).split()[9])


class Shard(keras.utils.PyDataset):
    """Random images, which it counts as they are read."""

    def __init__(self, seed):
        super().__init__()
        rng, self.bytes_read = np.random.default_rng(seed), 0
        self.x = rng.random((EXAMPLES // 2, 28, 28, 1), "float32")
        self.y = rng.integers(10, size=EXAMPLES // 2, dtype="int32")

    def __len__(self):
        return len(self.y) // BATCH

    def __getitem__(self, index):
        batch = tuple(each[index * BATCH : (index + 1) * BATCH] for each in (self.x, self.y))
        self.bytes_read += sum(each.nbytes for each in batch)
        return batch


def work(strategy, index, folder):
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)  # The solver is stopped early.
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = images.mlp(256, 128)
    shard, marks, start = Shard(index), [], _sent()
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append((shard.bytes_read, _sent() / 2))
    )
    options = {"num_samples": SAMPLES, "rank": 100, "max_iterations": 4, "rtol": 1e-6}
    bayes = ctk.ConnectivityLaplace(model, method="rto", prior_scale=1.0, **options)
    bayes.fit(shard, callbacks=[watch], verbose=0)
    read, sent = np.median(np.diff(marks, axis=0), 0)
    return {
        "weights": bayes.report.num_weights,
        "shard_bytes": shard.x.nbytes + shard.y.nbytes,
        "sample_bytes": 4 * SAMPLES * bayes.report.num_weights,
        "a solver's pass": {"read": int(read), "sent": int(sent)},
        "the whole fit": {"read": shard.bytes_read, "sent": (_sent() - start) // 2},
        "passes": bayes.report.passes,
    }


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    launch = runpy.run_path(str(images.ROOT / "tests" / "workers.py"))["on_two_workers"]
    with tempfile.TemporaryDirectory() as folder:
        images.record("traffic", {"workers": launch(__file__, "work", folder)})
