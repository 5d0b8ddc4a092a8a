"""How well `familiarity` and its alternatives detect unfamiliar inputs.

The nearest-neighbour and Mahalanobis scores use the last layer's inputs on all the training data.
`--only cost` needs an idle machine.
"""

import json
import warnings
from pathlib import Path

import keras
import numpy as np
import scipy.ndimage
import scipy.optimize
import scipy.stats
import tensorflow as tf
from scipy.special import entr, log_softmax, logsumexp, softmax

import keras_ctk as ctk
from benchmarks.shared import images, networks
from benchmarks.shared.runs import RUNS, Run
from benchmarks.shared.timing import compared, timed

FAMILIAR, FOREIGN, NEIGHBOUR = 3000, 500, 10


def other_images(folder, name, shape):
    x = tf.image.resize(images.load(folder, name, "test")[0][:FOREIGN], shape[:2]).numpy()
    return x.mean(-1, keepdims=True) * np.ones(shape[-1], "f")


def foreign_images(folder, dataset):
    x = images.load(folder, dataset, "test")[0]
    rest, rng = x[-FOREIGN:], np.random.default_rng(0)
    other = "fashion_mnist" if dataset == "cifar10" else "cifar10"
    foreign = {each: other_images(folder, each, x.shape[1:]) for each in ("mnist", other)}
    foreign["noise"] = np.clip(rest + rng.normal(0, 0.15, rest.shape), 0, 1).astype("f")
    foreign["blur"] = scipy.ndimage.gaussian_filter(rest, (0, 1.5, 1.5, 0))
    return foreign


def image_task(args, name, seed):
    run = Run(args.data, name, seed)
    x, foreign = (
        images.load(args.data, run.dataset, "test")[0],
        foreign_images(args.data, run.dataset),
    )
    return run.model(), run.posterior(), run.train, run.validation, x[:FAMILIAR], foreign


def small_task(train, validation, classes, seed, epochs):
    keras.utils.set_random_seed(seed)
    model = networks.perceptron(train[0].shape[1:], classes or 1)
    model.compile("adam", images.CROSS_ENTROPY if classes else "mse")
    model.fit(*train, 128, epochs, verbose=0)
    bayes = ctk.ConnectivityLaplace(model)
    bayes.fit(*train, validation_data=validation, verbose=0)
    return model, bayes, train, validation


def held_out_classes(args, name, seed):
    """The network knows the first six classes."""
    (x, y), (test, kinds) = (images.load(args.data, name, each) for each in ("train", "test"))
    x, y = x[y < 6], y[y < 6]
    task = small_task((x[:12_000], y[:12_000]), (x[-2000:], y[-2000:]), 6, seed, 10)
    return *task, test[kinds < 6][:FAMILIAR], {"other classes": test[kinds >= 6][:FOREIGN]}


def table(args, name, seed):
    """The UCI regression protein. Foreign rows have their columns shuffled, or one shifted."""
    rng = np.random.default_rng(seed)
    with np.load(args.uci / "protein.npz") as arrays:
        order = rng.permutation(len(arrays["y"]))
        x, y = (((a - a.mean(0)) / a.std(0))[order].astype("f") for a in (arrays["x"], arrays["y"]))
    task = small_task((x[:10_000], y[:10_000]), (x[10_000:12_000], y[10_000:12_000]), 0, seed, 20)
    rest, columns = x[-FOREIGN:], rng.integers(x.shape[1], size=FOREIGN)
    shifted = rest + 2 * np.eye(x.shape[1], dtype="f")[columns]
    foreign = {"shuffled columns": rng.permuted(rest, axis=0), "a shifted column": shifted}
    return *task, x[12_000 : 12_000 + FAMILIAR], foreign


TASKS = dict.fromkeys(RUNS, image_task) | {"table": table}
TASKS |= dict.fromkeys(["mnist", "fashion_mnist"], held_out_classes)


def baselines(model, train, validation):
    """A function from inputs to scores that are large for foreign ones."""
    both = keras.Model(model.inputs[0], [model.layers[-1].input, model.outputs[0]])
    known, regression = both.predict(train[0], 256, 0)[0].astype(float), train[1].dtype.kind == "f"
    classes = np.zeros(len(known), int) if regression else train[1]
    means = np.stack([known[classes == each].mean(0) for each in np.unique(classes)])
    precision = np.linalg.pinv(np.cov((known - means[classes]).T), 1e-6, hermitian=True)
    directions = keras.utils.normalize(known).astype("f")
    if not regression:
        held, rows = model.predict(validation[0], 256, 0), np.arange(len(validation[1]))
        temperature = scipy.optimize.minimize_scalar(
            lambda t: -log_softmax(held / t, 1)[rows, validation[1]].mean(), bounds=(0.1, 20)
        ).x

    def scores(x):
        features, logits = both.predict(x, 256, 0)
        apart, cosines = features[:, None] - means, keras.utils.normalize(features) @ directions.T
        found = {
            "neighbours": np.partition(-cosines, NEIGHBOUR - 1, 1)[:, NEIGHBOUR - 1],
            "mahalanobis": np.sum(apart @ precision * apart, -1).min(1),
        }
        if not regression:
            found["energy"] = -logsumexp(logits, 1)
            found["temperature"] = entr(softmax(logits / temperature, 1)).sum(1)
        return found

    return scores


def measure(args, name, seed):
    model, bayes, train, validation, familiar, foreign = TASKS[name](args, name, seed)
    others, rows = baselines(model, train, validation), {}
    low, *highs = (
        {"familiarity": -bayes.familiarity(x, verbose=0)} | others(x)
        for x in (familiar, *foreign.values())
    )
    for kind, high in zip(foreign, highs, strict=True):
        tests = {score: scipy.stats.mannwhitneyu(high[score], low[score]) for score in low}
        row = {score: test.statistic / FOREIGN / FAMILIAR for score, test in tests.items()}
        alarms = {f"false_alarms_at_{p}": np.mean(-low["familiarity"] < p) for p in (0.05, 0.01)}
        rows[f"{name}, {kind}"] = row | alarms
    return rows


def cost(args):
    rows = {}
    for name in RUNS:
        run = Run(args.data, name, 0)
        bayes, x = run.posterior(), run.train[0][: 512 if name == "resnet" else 2048]
        calls = (bayes.familiarity, bayes.predict)
        rows[name] = compared(*timed([lambda f=f, x=x: f(x, verbose=0) for f in calls], 3))
    return rows


def main():
    parser = images.parser(__doc__)
    parser.add_argument("uci", type=Path, help="the data folder of the `uci` benchmark")
    parser.add_argument("--only", nargs="+", choices=[*TASKS, "cost"], default=[*TASKS, "cost"])
    parser.add_argument("--seeds", type=int, default=3, help="how many networks of each kind")
    args, path = parser.parse_args(), images.RESULTS / "familiarity.json"
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)
    for name in args.only:
        if name == "cost":
            rows = {f"cost, {network}": row for network, row in cost(args).items()}
        else:
            seeds = [measure(args, name, seed) for seed in range(args.seeds)]
            rows = {
                pair: {k: [round(float(each[pair][k]), 4) for each in seeds] for k in row}
                for pair, row in seeds[0].items()
            }
        print(rows, flush=True)
        earlier = json.loads(path.read_text())["rows"] if path.exists() else {}
        images.record("familiarity", {"rows": earlier | rows}, show=False)
