"""How well each measure ranks networks by their generalisation gap (Table 2).

A batch-normalised network is trained once at every point of a grid, under each of two losses. The
rest of the recipe is that of the paper and of its first author's CIFAR code: SGD with Nesterov
momentum, clipped gradients, a warm-up and a cosine schedule, random shifts, and weight decay on
every weight. Networks that fit 99% of their training data are kept. The gap is the test error
minus the training error. Each run is a line of a result file, so the script resumes where it
stopped.

The candidates in `FORMS` are compared under cross-entropy on the grid `mlp`. Only the best of them
is then judged on the grid `vgg`. The grid `mlp_mnist` repeats the first on digits, and the grid
`paper` needs a GPU.
"""

import itertools
import json
import time
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.networks import vgg

HYPERPARAMETERS = ("depth", "width", "learning rate", "weight decay", "batch size")
FIT, SEARCH_EXAMPLES = 0.99, 256


class Study(NamedTuple):
    """`stages` are the VGG's widths over its first. A study without them trains MLPs."""

    dataset: str
    examples: int
    epochs: int
    largest_shift: int
    grid: tuple
    stages: tuple = ()
    first_stride: int = 1


_RATES = (0.016, 0.063, 0.25)
STUDIES = {
    "mlp": Study("fashion_mnist", 1024, 220, 1, ((2, 4), (128, 256), _RATES, (0, 1e-3), (32, 128))),
    "vgg": Study(
        "mnist", 1024, 60, 2, ((1, 2), (12, 24), _RATES, (0, 2e-3), (16, 64)), (1, 2, 4), 2
    ),
    "paper": Study(
        "cifar10",
        50_000,
        200,
        4,
        ((1, 2, 3), (32, 64, 128), (0.001, 0.032, 0.1), (0, 1e-4, 5e-4), (256, 1024, 4096)),
        (1, 2, 4, 8, 8),
    ),
}
STUDIES["mlp_mnist"] = STUDIES["mlp"]._replace(dataset="mnist")


def squared(y, outputs):
    return keras.ops.sum((outputs - keras.ops.one_hot(y, 10)) ** 2, -1) / 2


# Each loss, and the likelihood by which the measures read the outputs.
LOSSES = {"squared": (squared, "one_hot"), "cross-entropy": (images.CROSS_ENTROPY, "categorical")}
# Each measure, whether it is a search, and its options.
MEASURES = {
    "tr H": (ctk.sharpness.hessian_trace, False, {"rtol": 0.05}),
    "tr F": (ctk.sharpness.fisher_trace, False, {}),
    "SO": (ctk.sharpness.sharpness_orig, True, {"num_steps": 5, "rtol": 0.05}),
    "PO": (ctk.sharpness.pac_bayes_orig, True, {"num_draws": 8, "rtol": 0.05}),
    "SM": (ctk.sharpness.sharpness_mag, True, {"num_steps": 5, "rtol": 0.05}),
    "PM": (ctk.sharpness.pac_bayes_mag, True, {"num_draws": 8, "rtol": 0.05}),
    "AS": (ctk.sharpness.adaptive_sharpness, True, {"num_steps": 10}),
    "FR": (ctk.sharpness.fisher_rao, False, {}),
}
FORMS = ("CS / variance", "mean(CS / variance)", "CS / median margin²", "CS / low margin²")


def network(study, shape, depth, width):
    if study.stages:
        widths = [width * stage for stage in study.stages]
        return vgg(shape, 10, widths=widths, depth=depth, stem_stride=study.first_stride)
    stack = [keras.Input(shape), layers.Flatten()]
    for _ in range(depth):
        normalise = layers.BatchNormalization(momentum=0.9)
        stack += [layers.Dense(width, use_bias=False), normalise, layers.ReLU()]
    return keras.Sequential([*stack, layers.Dense(10)])


def augmented(study, x, y, batch_size, rng):
    """Returns endless batches of randomly shifted images. All but digits are also mirrored."""
    margin, count = study.largest_shift, len(x) // batch_size * batch_size
    padded = np.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, x.shape[1:], (1, 2, 3))

    def epochs():
        while True:
            rows = rng.permutation(len(x))[:count]
            shifted = windows[rows, *rng.integers(2 * margin + 1, size=(2, count)), 0]
            mirrored = (rng.random(count) < 0.5) & (study.dataset != "mnist")
            shifted[mirrored] = shifted[mirrored, :, ::-1]
            yield shifted, y[rows]

    shapes = tf.TensorSpec((count, *x.shape[1:])), tf.TensorSpec([count], "int32")
    return tf.data.Dataset.from_generator(epochs, output_signature=shapes).rebatch(batch_size, True)


def train(model, run, study, x, y, seed):
    each_epoch = len(x) // run["batch size"]
    steps = study.epochs * each_epoch
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, 0.7 * steps, warmup_target=run["learning rate"], warmup_steps=0.3 * steps
    )
    for weight in model.trainable_weights:
        weight.regularizer = keras.regularizers.L2(run["weight decay"] / 2)
    optimizer = keras.optimizers.SGD(schedule, 0.9, nesterov=True, global_clipnorm=5.0)
    model.compile(
        optimizer, LOSSES[run["loss"]][0], jit_compile=False, steps_per_execution=each_epoch
    )
    data = augmented(study, x, y, run["batch size"], np.random.default_rng(seed))
    model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)


def error(model, x, y):
    predicted = [np.argmax(model(each), 1) for each in np.array_split(x, -(-len(x) // 1000))]
    return float(np.mean(np.concatenate(predicted) != y))


def measure(model, x, y, likelihood):
    values = {}
    for name, (function, searches, options) in MEASURES.items():
        count = SEARCH_EXAMPLES if searches else None
        given = {"likelihood": likelihood, "jit_compile": False, **options}
        try:
            values[name] = function(model, x[:count], y[:count], **given).value
        except ValueError as refusal:
            if "cannot start" not in str(refusal):
                raise
            values[name] = None

    def sharpness(**options):
        return ctk.connectivity_sharpness(model, x, jit_compile=False, **options)

    logits, cs = np.sort(model.predict(x, 256, verbose=0).astype(float)), sharpness().value
    variances, margins = logits.var(1), logits[:, -1] - logits[:, -2]
    forms = (
        cs / variances.mean(),
        sharpness(sample_weight=1 / variances).total / len(x),
        *(cs / np.quantile(margins, [0.5, 0.1]) ** 2),
    )
    values |= {"tr NTK": sharpness(space="weights").value, "CS": cs}
    return values | dict(zip(FORMS, forms, strict=True))


def print_tables(runs):
    measures = [*MEASURES, "tr NTK", "CS", *FORMS]
    for loss in LOSSES:
        tried = [run for run in runs if run["loss"] == loss]
        kept = [run for run in tried if run["training error"] <= 1 - FIT]
        gaps = [run["gap"] for run in kept]
        print(f"{loss}: {len(kept)} of {len(tried)} fit; gaps {min(gaps):.1%} to {max(gaps):.1%}")
        found = ctk.sharpness.correlate(
            kept, list(HYPERPARAMETERS), measures=measures, num_resamples=1000
        )
        print(found)
        for name in measures:
            low, high = found.intervals[name]["tau"]
            print(f"| {name} | {found.values[name]['tau']:.2f} ({low:.2f} to {high:.2f}) |")


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--grid", default="vgg", choices=STUDIES)
    parser.add_argument("--tables", action="store_true", help="print the correlations at the end")
    args = parser.parse_args()
    study = STUDIES[args.grid]
    x, y = (each[: study.examples] for each in images.load(args.data, study.dataset, "train"))
    x_test, y_test = images.load(args.data, study.dataset, "test")
    x, x_test = ((each - x.mean()) / x.std() for each in (x, x_test))
    path = images.RESULTS / f"sharpness_study_{args.grid}.jsonl"
    runs = list(map(json.loads, path.read_text("utf-8").splitlines())) if path.exists() else []
    points, models = list(enumerate(itertools.product(*study.grid, LOSSES))), {}
    for seed, point in points[len(runs) :]:
        run = dict(zip([*HYPERPARAMETERS, "loss"], point, strict=True))
        keras.utils.set_random_seed(seed)
        fresh, start = network(study, x.shape[1:], *point[:2]), time.process_time()
        # Runs of one architecture share a model, and so its traces.
        models = {point[:2]: models.get(point[:2], fresh)}
        model = models[point[:2]]
        model.set_weights(fresh.get_weights())
        train(model, run, study, x, y, seed)
        run["training error"] = error(model, x, y)
        run["gap"] = error(model, x_test, y_test) - run["training error"]
        print(run, f"{time.process_time() - start:.0f} s", flush=True)
        if run["training error"] <= 1 - FIT:
            run |= measure(model, x, y, LOSSES[run["loss"]][1])
        runs.append(run)
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(run) + "\n")
    if args.tables:
        print_tables(runs)
