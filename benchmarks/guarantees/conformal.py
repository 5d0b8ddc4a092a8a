"""Intervals, sets and acceptance, against MAPIE's on the same network and data.

It needs `pip install mapie`. The classifiers' predictions are those that `cost` has kept. The
regression part also compares the Kronecker posterior with the exact one.
"""

import itertools
import json
import warnings
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

import keras_ctk as ctk
from benchmarks.shared import images, uci_networks
from benchmarks.shared.timing import compared, timed
from keras_ctk._decisions.scores import confidence
from keras_ctk._decisions.thresholds import acceptance_threshold, conformal_threshold
from keras_ctk._likelihoods.families.categorical import Categorical
from keras_ctk._likelihoods.predictive import Prediction

LEVEL, SPLITS, RESAMPLES = 0.9, 5, 100


class Network(RegressorMixin, BaseEstimator):
    def __init__(self, model):
        self.model, self.fitted_ = model, True

    def fit(self, x, y):
        return self

    def predict(self, x):
        return self.model(x).numpy()[:, 0].astype(float)


class Kept(ClassifierMixin, BaseEstimator):
    """A classifier whose inputs are its probabilities."""

    def __init__(self):
        self.classes_ = np.arange(10)

    def fit(self, x, y):
        return self

    def predict_proba(self, x):
        return x / x.sum(1, keepdims=True)

    def predict(self, x):
        return x.argmax(1)


def one_split(model, split, calibration, standard):
    """Under "fifths" it gives the coverage in five equal groups along each input."""
    from mapie.regression import SplitConformalRegressor  # Here, so that `--help` works without it.

    x, y = split.test[0], split.test[1][:, 0]
    peer = SplitConformalRegressor(Network(model), LEVEL, prefit=True)
    peer.conformalize(calibration[0], calibration[1][:, 0].astype(float))
    options = {"likelihood": "gaussian", "jit_compile": False}
    bayes = ctk.ConnectivityLaplace(model, method="exact", **options)
    bayes.fit(*split.train, validation_data=split.held, verbose=0)
    bayes.conformalize(*calibration, verbose=0)
    ends = {"ours": np.hstack(bayes.predict_interval(x, LEVEL, verbose=0))}
    ends["mapie"] = peer.predict_interval(x)[1][..., 0]
    found = {}
    for name, (lower, upper) in ((name, each.T) for name, each in ends.items()):
        inside = (lower <= y) & (y <= upper)
        found[f"{name} coverage"] = inside.mean()
        found[f"{name} width"] = np.mean(upper - lower) * split.unit
        groups = (np.array_split(order, 5) for order in np.argsort(x, 0, kind="stable").T)
        found[f"{name} fifths"] = [[inside[rows].mean() for rows in each] for each in groups]
    if standard:
        kronecker = ctk.ConnectivityLaplace(model, method="kronecker", **options)
        kronecker.fit(*split.train, validation_data=split.held, verbose=0)
        for name, each in (("exact", bayes), ("kronecker", kronecker)):
            found[f"{name} nll"] = each.evaluate(x, y, verbose=0) + np.log(split.unit)
    return found


def regression(folder, name):
    """A fifth of the training rows is calibration data. Of the fifths, the worst mean is kept."""
    units, row = 100 if name == "protein" else 50, {}
    for kind in ("standard", "gap"):
        splits = list(
            itertools.islice(
                uci_networks.splits(folder, name, kind), SPLITS if kind == "standard" else 3
            )
        )
        held_out = []
        for split in splits:
            cut = len(split.train[0]) // 5
            held_out.append([each[:cut] for each in split.train])
            split.train = [each[cut:] for each in split.train]
        networks = uci_networks.with_networks(
            splits, units, images.work("conformal") / f"{name}_{kind}.npz"
        )
        results = [
            one_split(model, split, calibration, kind == "standard")
            for (split, model), calibration in zip(networks, held_out, strict=True)
        ]
        for key in results[0]:
            row[f"{kind}, {key}"] = float(f"{np.mean([r[key] for r in results], 0).min():.4g}")
    return row


def classification(name):
    """Over random halves of the test images."""
    from mapie.classification import SplitConformalClassifier

    kept, rng, results = (
        dict(np.load(images.work("cost") / f"{name}_test.npz")),
        np.random.default_rng(0),
        [],
    )
    y, p = kept["y"], np.exp(kept["network"].astype(float))
    for _ in range(RESAMPLES):
        held, new = np.array_split(rng.permutation(len(y)), 2)
        found = {}
        for level in (0.9, 0.95, 0.99):
            scores = -kept["posterior"]
            sets = {"ours": scores[new] <= conformal_threshold(scores[held, y[held], None], level)}
            for score in ("lac", "aps"):
                peer = SplitConformalClassifier(Kept(), level, score, prefit=True)
                sets[f"mapie {score}"] = peer.conformalize(p[held], y[held]).predict_set(p[new])[1][
                    ..., 0
                ]
            for method, each in sets.items():
                found[f"{level}, {method} size"] = each.sum(1).mean()
                found[f"{level}, {method} coverage"] = each[np.arange(len(new)), y[new]].mean()
        for risk, source in itertools.product((0.01, 0.05), ("posterior", "network")):
            sure = confidence([Categorical()], [Prediction((), logits=kept[source])]).numpy()
            wrong = kept[source].argmax(1) != y
            accepted = sure[new] > acceptance_threshold(sure[held], wrong[held], risk, 0.05)
            found[f"{risk}, {source} accepted"] = accepted.mean()
            found[f"{risk}, {source} exceeded"] = wrong[new][accepted].sum() > risk * accepted.sum()
        results.append(found)
    return {key: round(float(np.mean([r[key] for r in results])), 4) for key in results[0]}


def cost(folder):
    """`conformalize` beside `predict`, and what it keeps."""
    x, y = images.load(folder, "fashion_mnist", "train")
    bayes = ctk.ConnectivityLaplace(images.mlp(256, 128), method="kronecker")
    bayes.fit(x[:5000], y[:5000], verbose=0)
    x, y = x[5000:25_000], y[5000:25_000]
    calls = [lambda: bayes.conformalize(x, y, verbose=0), lambda: bayes.predict(x, verbose=0)]
    row = compared(*timed(calls, 3))
    kept = sum(each.nbytes for each in bayes._fitted().scores.to_arrays().values())
    return row | {"bytes_per_example": kept / len(x)}


def main():
    names = [*uci_networks.SETS, "mlp", "resnet20", "cost"]
    parser = images.parser(__doc__)
    parser.add_argument("uci", type=Path, help="the data folder of the `uci` benchmark")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args, path = parser.parse_args(), images.RESULTS / "conformal.json"
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)  # Every split counts, warned of or not.
    for name in args.only:
        if name in uci_networks.SETS:
            row = regression(args.uci, name)
        else:
            row = cost(args.data) if name == "cost" else classification(name)
        print(name, row, flush=True)
        earlier = json.loads(path.read_text())["rows"] if path.exists() else {}
        images.record("conformal", {"rows": earlier | {name: row}}, show=False)
