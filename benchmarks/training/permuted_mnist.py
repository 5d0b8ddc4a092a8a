"""EWC on ten permutations of MNIST, one after another, with one shared head.

With `--fashion`, a smaller network learns ten permutations or rotations of Fashion-MNIST instead.
The strength is chosen on validation data with the first seed, and kept for any others. Each run is
kept under `benchmarks/work/`, so the script resumes where it stopped.
"""

import json

import keras
import numpy as np
import scipy.ndimage
import tensorflow as tf

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.networks import perceptron

TASKS, BATCH, VALIDATION = 10, 128, 5000
DECAYS = {"EWC": None, "Online EWC": 0.9}


def pixel_order(rotated, seed, task):
    """For each pixel of a task's images, the pixel of the original image that it shows."""
    if rotated:
        pixels = np.arange(784).reshape(28, 28)
        angle = 180 * task / TASKS
        return scipy.ndimage.rotate(pixels, angle, reshape=False, order=0, mode="nearest").ravel()
    return np.random.default_rng([seed, task]).permutation(784)


def batches(x, y, orders, steps, seed):
    """Each batch has the same number of examples from each of the permutations."""
    rng, x, y, orders = (
        np.random.default_rng(seed),
        tf.constant(x),
        tf.constant(y),
        np.array(orders),
    )
    tasks = np.arange(BATCH) % len(orders)

    def take(rows):
        return tf.gather(tf.gather(x, rows), orders[tasks], batch_dims=1), tf.gather(y, rows)

    return tf.data.Dataset.from_tensor_slices(rng.integers(len(y), size=(steps, BATCH))).map(take)


def run(args, data, method, strength, seed):
    """Each task's accuracy after the last, on validation and on test data."""
    (x, y), *held = data
    keras.utils.set_random_seed(seed)
    orders = [pixel_order(args.rotated, seed, task) for task in range(TASKS)]
    model = trainer = perceptron((784,), 10, widths=(args.units,) * 2)
    if method in DECAYS:
        trainer = ctk.EWC(model, strength=strength, decay=DECAYS[method])
    optimizer = keras.optimizers.Adam(args.learning_rate)
    trainer.compile(optimizer, images.CROSS_ENTROPY, steps_per_execution=50, jit_compile=True)
    for task, order in enumerate(orders):
        seen = orders if method == "Joint" else [order]
        trainer.fit(batches(x, y, seen, args.steps, [seed, task]), shuffle=False, verbose=0)
        if method in DECAYS and task < TASKS - 1:
            trainer.consolidate(x[: args.fisher_examples].take(order, 1), kind="sampled", seed=task)
    return [
        [np.mean(model(inputs.take(order, 1)).numpy().argmax(1) == labels) for order in orders]
        for inputs, labels in held
    ]


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--large", action="store_true", help="van de Ven and Tolias's size")
    parser.add_argument("--fashion", choices=["permuted", "rotated"], help="use Fashion-MNIST")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    args.units, args.steps, args.learning_rate = (
        (1000, 5000, 1e-4) if args.large else (400, 1000, 3e-4)
    )
    source, name, args.fisher_examples = "mnist", f"permuted_mnist_{args.units}", None
    args.rotated = args.fashion == "rotated"
    strengths = (10, 30, 100, 300, 1000) if args.rotated else (10, 30, 100)
    if args.fashion:
        source, name, args.fisher_examples = "fashion_mnist", f"{args.fashion}_fashion_mnist", 5000
        args.units, args.steps, args.learning_rate = 100, 500, 1e-3
    (x, y), (x_test, y_test) = (images.load(args.data, source, s) for s in ("train", "test"))
    x, x_test = x.reshape(-1, 784), x_test.reshape(-1, 784)
    data = (x[VALIDATION:], y[VALIDATION:]), (x[:VALIDATION], y[:VALIDATION]), (x_test, y_test)

    def accuracies(*key):
        path = images.work(name) / f"{' '.join(map(str, key))}.json"
        if not path.exists():
            path.write_text(json.dumps(run(args, data, *key)))
        print(key, path.read_text(), flush=True)
        return np.mean(json.loads(path.read_text()), 1).round(4).tolist()

    figures = {}
    for method in ("Plain", *DECAYS, "Joint"):
        tried = {s: accuracies(method, s, 0)[0] for s in (strengths if method in DECAYS else [0])}
        best = max(tried, key=tried.get)
        tests = [accuracies(method, best, seed)[1] for seed in range(args.seeds)]
        figures[method] = {
            "validation": tried,
            "strength": best,
            "test": tests,
        }
    images.record(name, figures)
