"""Certified bounds for a CNN on MNIST, with much or little data for the prior.

Each run is kept under `benchmarks/work/`, so the script resumes where it stopped.
"""

import json

import keras
import numpy as np
from keras import layers

import keras_ctk as ctk
from benchmarks.shared import images

DELTA, STEPS = 0.035, 6000


def network():
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(12, 5, 2, "same", activation="relu"),
            layers.Conv2D(24, 3, 2, "same", activation="relu"),
            layers.Conv2D(32, 3, 2, activation="relu"),
            layers.Flatten(),
            layers.Dropout(0.1),
            layers.Dense(48, "relu"),
            layers.Dense(10),
        ]
    )


def trained(x, y, shifts):
    """With `shifts`, on images moved by up to two pixels."""
    keras.utils.set_random_seed(0)
    model, steps = network(), min(STEPS * (1 + 2 * shifts), len(x))
    rate = keras.optimizers.schedules.CosineDecay(3e-3, steps)
    model.compile(keras.optimizers.AdamW(rate, 0.05), images.CROSS_ENTROPY)
    padded, rng = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]), np.random.default_rng(0)

    def batches():
        while True:
            rows, (top, left) = rng.integers(len(x), size=64), rng.integers(5, size=2)
            yield padded[rows, top : top + 28, left : left + 28] if shifts else x[rows], y[rows]

    path = images.work("certificates") / f"{len(x)}.npz"
    return images.train_once(model, path, batches(), steps_per_epoch=steps, shuffle=False)


def certify(train, test, count):
    x, y = train
    model = trained(x[:count], y[:count], shifts=count > len(x) / 2)
    result = ctk.pac_bayes_bound(model, x[count:], y[count:], delta=DELTA, verbose=0)
    print(result, flush=True)
    n, grid = result.num_examples, result.grid_size
    result.posterior.compile(metrics=[ctk.metrics.GibbsError()])
    fields = (
        "num_examples",
        "bound",
        "empirical_error",
        "kl",
        "prior_scale",
        "network_error",
        "holdout_bound",
    )
    return {name: getattr(result, name) for name in fields} | {
        "weights": model.count_params(),
        "network_test_error": np.mean(model.predict(test[0], verbose=0).argmax(1) != test[1]),
        "draw_test_error": result.posterior.evaluate(*test, verbose=0)[1],
        "bound_at_zero_kl": ctk.bounds.kl_inverse_bound(result.network_error, 0.0, n, DELTA / grid),
    }


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--prior-examples", type=int, nargs="*", default=[42_000, 300])
    parser.add_argument("--most-held", type=int, default=18_000, help="examples for the posterior")
    args = parser.parse_args()
    train, test = (images.load(args.data, "mnist", split) for split in ("train", "test"))
    # The theorem needs the two parts to be alike.
    order = np.random.default_rng(0).permutation(len(train[1]))
    figures = {}
    for count in args.prior_examples:
        path = images.work("certificates") / f"{count}.json"
        if not path.exists():
            used = [part[order[: count + args.most_held]] for part in train]
            path.write_text(json.dumps(certify(used, test, count)))
        figures[count] = json.loads(path.read_text())
    images.record("certificates", {"delta": DELTA, "by_prior_examples": figures})
