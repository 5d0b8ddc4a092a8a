"""Test accuracy after rounds of choosing labels, for `select` and its alternatives.

With `--development`, other seeds are judged on part of the training split, and nothing is recorded.
"""

import json
import runpy
import warnings
from pathlib import Path

import keras
import numpy as np
import scipy.stats

import keras_ctk as ctk
from benchmarks.shared import images, networks

POOL, TEST, FIRST, BATCH, ROUNDS, STEPS = 6000, 3000, 100, 100, 5, 400


def pixels(folder, name, development):
    x, y = images.load(folder, name, "train")
    test = (x[-TEST:], y[-TEST:]) if development else images.load(folder, name, "test")
    return x[:POOL].copy(), y[:POOL], test[0][:TEST].copy(), test[1][:TEST]


def repeated(folder, development):
    """Each MNIST image is there four times, with a little noise."""
    x, y, *test = pixels(folder, "mnist", development)
    x, y = np.repeat(x[: POOL // 4], 4, 0), np.repeat(y[: POOL // 4], 4)
    return x + np.random.default_rng(0).normal(0, 0.05, x.shape).astype("f"), y, *test


def features(folder, development):
    """CIFAR-10 as an ImageNet ResNet-18 sees it."""
    x, y, x_test, y_test = pixels(folder, "cifar10", development)
    path = images.work("selection") / f"features_{development}.npy"
    if not path.exists():
        example = runpy.run_path(str(images.ROOT / "examples" / "resnet18.py"))
        np.save(path, example["pretrained"](x.shape[1:], 64).predict(np.r_[x, x_test], 64, 0))
    found = np.load(path)
    return found[:POOL], y, found[POOL:], y_test


def table(folder, development):
    """A regression: the UCI set kin8nm, whose score is the root mean squared error."""
    with np.load(folder / "kin8nm.npz") as arrays:
        x, y = (((a - a.mean(0)) / a.std(0)).astype("f") for a in (arrays["x"], arrays["y"]))
    test = slice(POOL, POOL + 1000) if development else slice(POOL + 1000, None)
    return x[:POOL], y[:POOL], x[test], y[test]


TASKS = {
    "MNIST": lambda args: pixels(args.data, "mnist", args.development),
    "Fashion-MNIST": lambda args: pixels(args.data, "fashion_mnist", args.development),
    "CIFAR-10 features": lambda args: features(args.data, args.development),
    "repeated MNIST": lambda args: repeated(args.data, args.development),
    "kin8nm": lambda args: table(args.uci, args.development),
}


def posterior(model, x, y, **options):
    bayes = ctk.ConnectivityLaplace(model, method="kronecker", prior_scale=1.0, **options)
    bayes.fit(x, y, verbose=0)
    return bayes


def at_random(model, x, y, pool, rng):
    return rng.choice(len(pool), BATCH, replace=False)


def smallest_margin(model, x, y, pool, rng):
    """For a regression, the largest variance."""
    if y.dtype.kind == "f":
        return np.argsort(-posterior(model, x, y).uncertainty(pool, verbose=0).epistemic[:, 0])[
            :BATCH
        ]
    p = np.sort(keras.ops.softmax(model(pool)), 1)
    return np.argsort(p[:, -1] - p[:, -2])[:BATCH]


def information(model, x, y, pool, rng):
    """Greedily the label that most lowers the pool's variances, conditioning on each pick.

    A classifier counts as the one decision between its two likeliest classes.
    """
    bayes = posterior(model, x, y, num_samples=128)
    gaussian = bayes.function_distribution(pool, "joint", verbose=0)
    root = np.asarray(gaussian.parameters["root"], float)
    if y.dtype.kind == "f":
        rows = root[:, 0] / bayes.report.noise_scale
    else:
        p, each = bayes.predict(pool, verbose=0), np.arange(len(pool))
        second, first = np.argsort(p, 1)[:, -2:].T
        curvature = 1 / (1 / p[each, first] + 1 / (p[each, second] + 1e-30))
        rows = np.sqrt(curvature)[:, None] * (root[each, first] - root[each, second])
    picks = []
    for _ in range(BATCH):
        variances = np.sum(rows**2, 1)
        gains = np.sum(rows @ (rows.T @ rows) * rows, 1) / (1 + variances)
        gains[picks] = -1
        picks.append(best := int(gains.argmax()))
        shrink = (1 - (1 + variances[best]) ** -0.5) / variances[best]
        rows = rows - shrink * np.outer(rows @ rows[best], rows[best])
    return np.array(picks)


def select(model, x, y, pool, rng):
    return posterior(model, x, y).select(pool, BATCH, verbose=0)


RULES = {each.__name__: each for each in (at_random, smallest_margin, information, select)}


class Learner:
    """One MLP, trained from new weights in each round."""

    def __init__(self, x, y, x_test, y_test):
        self._x, self._y, self._test = x, y, (x_test, y_test)
        self._regression = y.dtype.kind == "f"
        self._units = 1 if self._regression else 10
        self._model = networks.perceptron(x.shape[1:], self._units, widths=(64,))
        loss = "mse" if self._regression else images.CROSS_ENTROPY
        rate = 1e-2 if self._regression else 3e-3
        self._model.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=10)
        self._model.optimizer.build(self._model.trainable_weights)
        self._fresh = [each.numpy() for each in self._model.optimizer.variables]

    def scores(self, rule, seed):
        """After each round of labels."""
        rng, model, found = np.random.default_rng(seed), self._model, []
        known = rng.choice(len(self._x), FIRST, replace=False)
        for number in range(ROUNDS + 1):
            x, y = self._x[known], self._y[known]
            self._train(x, y, 100 * seed + number)
            outputs, truth = model(self._test[0]).numpy(), self._test[1]
            error = np.sqrt(np.mean((outputs[:, 0] - truth) ** 2))
            found.append(float(error if self._regression else np.mean(outputs.argmax(1) == truth)))
            if number < ROUNDS:
                rest = np.setdiff1d(np.arange(len(self._x)), known)
                known = np.r_[known, rest[rule(model, x, y, self._x[rest], rng)]]
        return found[1:]

    def _train(self, x, y, seed):
        keras.utils.set_random_seed(seed)
        new = networks.perceptron(x.shape[1:], self._units, widths=(64,))
        self._model.set_weights(new.get_weights())
        self._model.optimizer.set_weights(self._fresh)
        rows = np.random.default_rng(seed).integers(len(x), size=64 * STEPS)
        self._model.fit(x[rows], y[rows], 64, shuffle=False, verbose=0)


def main():
    parser = images.parser(__doc__)
    parser.add_argument("uci", type=Path, help="the data folder of the `uci` benchmark")
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args, rows = parser.parse_args(), {}
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)  # There is no validation data.
    seeds = (10, 11) if args.development else (0, 1, 2)
    for task in args.tasks:
        learner = Learner(*TASKS[task](args))
        for name in args.rules:
            path = images.work("selection") / f"{task} {name} {seeds[0]}.json"
            if not path.exists():
                path.write_text(json.dumps([learner.scores(RULES[name], seed) for seed in seeds]))
            scores = np.array(json.loads(path.read_text()))
            found = {"mean_over_rounds": scores.mean(1), "last_round": scores[:, -1]}
            row = {
                k: np.round([v.mean(), scipy.stats.sem(v)], 4).tolist() for k, v in found.items()
            }
            rows.setdefault(task, {})[name] = row
            print(task, name, row, flush=True)
    if not args.development:
        images.record("selection", {"rows": rows}, show=False)
