"""How well each measure ranks networks by their generalisation gap (Table 2).

A small CIFAR-10 network is trained once at every point of the grid, with SGD, momentum and a cosine
schedule. Those that fit 99% of their training data are kept. The gap is test error minus training
error. Each run is a line of the result file, so the script resumes where it stopped.
"""

import itertools
import json
import time

import keras
import numpy as np

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.networks import vgg

GRIDS = {
    "small": {
        "depth": (1, 2),
        "width": (10, 16),
        "learning rate": (0.01, 0.032, 0.1),
        "weight decay": (0.0, 2e-3),
        "batch size": (32, 128),
    },
    "paper": {
        "depth": (1, 2, 3),
        "width": (32, 64, 128),
        "learning rate": (0.001, 0.032, 0.1),
        "weight decay": (0.0, 1e-4, 5e-4),
        "batch size": (256, 1024, 4096),
    },
}
# Training images, epochs, each stage's width over the first's, and the first stride.
SIZES = {"small": (2000, 20, (1, 2, 4, 8), 2), "paper": (50_000, 200, (1, 2, 4, 8, 8), 1)}
FIT, SEARCH_EXAMPLES, TEST_EXAMPLES = 0.99, 256, 10_000


def connectivity(model, x, y):
    return ctk.connectivity_sharpness(model, x)


# Each measure, whether it is a search, and its options.
MEASURES = {
    "tr H": (ctk.sharpness.hessian_trace, False, {"rtol": 0.05}),
    "tr F": (ctk.sharpness.fisher_trace, False, {}),
    "tr NTK": (ctk.sharpness.ntk_trace, False, {}),
    "SO": (ctk.sharpness.sharpness_orig, True, {"num_steps": 5, "rtol": 0.05}),
    "PO": (ctk.sharpness.pac_bayes_orig, True, {"num_draws": 8, "rtol": 0.05}),
    "SM": (ctk.sharpness.sharpness_mag, True, {"num_steps": 5, "rtol": 0.05}),
    "PM": (ctk.sharpness.pac_bayes_mag, True, {"num_draws": 8, "rtol": 0.05}),
    "AS": (ctk.sharpness.adaptive_sharpness, True, {"num_steps": 10}),
    "FR": (ctk.sharpness.fisher_rao, False, {}),
    "CS": (connectivity, False, {}),
}


def train(model, run, x, y, epochs):
    steps, rate = epochs * -(-len(x) // run["batch size"]), run["learning rate"]
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, 0.7 * steps, warmup_target=rate, warmup_steps=0.3 * steps
    )
    for layer in model.layers:
        if hasattr(layer, "kernel"):
            layer.kernel.regularizer = keras.regularizers.L2(run["weight decay"] / 2)
    model.compile(keras.optimizers.SGD(schedule, 0.9), images.CROSS_ENTROPY, jit_compile=False)
    model.fit(x, y, batch_size=run["batch size"], epochs=epochs, verbose=0)


def error(model, x, y):
    return float(np.mean(model.predict(x, batch_size=250, verbose=0).argmax(1) != y))


def measure(model, x, y):
    values, seconds = {}, {}
    for name, (function, searches, options) in MEASURES.items():
        count, start = SEARCH_EXAMPLES if searches else None, time.process_time()
        try:
            values[name] = function(model, x[:count], y[:count], **options).value
        except ValueError as refusal:
            if "cannot start" not in str(refusal):
                raise
            values[name] = None
        seconds[name] = round(time.process_time() - start, 1)
    return {**values, "processor seconds": seconds}


def print_table(runs, grid):
    kept = [run for run in runs if run["training error"] <= 1 - FIT]
    found = ctk.sharpness.correlate(kept, list(grid), measures=list(MEASURES), num_resamples=1000)
    print(f"{len(kept)} of {len(runs)} runs fit.\n{found}")
    for name in MEASURES:
        cells = [
            "{:.2f} ({:.2f} to {:.2f})".format(found.values[name][key], *found.intervals[name][key])
            for key in ("tau", "psi", "cmi")
        ]
        seconds = np.median([run["processor seconds"][name] for run in kept])
        print(f"| {name} | {' | '.join(cells)} | {seconds:.1f} |")


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--grid", default="small", choices=GRIDS)
    args = parser.parse_args()
    grid, (count, epochs, stages, stride) = GRIDS[args.grid], SIZES[args.grid]
    x, y = (part[:count].copy() for part in images.load(args.data, "cifar10", "train"))
    x_test, y_test = (part[:TEST_EXAMPLES] for part in images.load(args.data, "cifar10", "test"))
    x, x_test = ((each - x.mean()) / x.std() for each in (x, x_test))
    path = images.RESULTS / f"sharpness_study_{args.grid}.jsonl"
    runs = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    models = {}
    for seed, point in list(enumerate(itertools.product(*grid.values())))[len(runs) :]:
        run = dict(zip(grid, point, strict=True))
        keras.utils.set_random_seed(seed)
        widths = [run["width"] * stage for stage in stages]
        fresh = vgg(x.shape[1:], 10, widths=widths, depth=run["depth"], stem_stride=stride)
        # Runs of one architecture share a model, and so its traces.
        models = {point[:2]: models.get(point[:2], fresh)}
        model = models[point[:2]]
        model.set_weights(fresh.get_weights())
        train(model, run, x, y, epochs)
        run["training error"] = error(model, x, y)
        run["gap"] = error(model, x_test, y_test) - run["training error"]
        runs.append(run | (measure(model, x, y) if run["training error"] <= 1 - FIT else {}))
        print(runs[-1], flush=True)
        with path.open("a") as file:
            file.write(json.dumps(runs[-1]) + "\n")
    print_table(runs, grid)
