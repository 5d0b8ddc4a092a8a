"""A distilled model beside its posterior, the last layer's posterior and temperature scaling.

`--only` takes the five workloads of the cost benchmark, which need an idle machine, and `uci`.
Each workload is trained in one process, and fitted and distilled in another, so that the fit is
cold. Parts that are not asked for keep their last results.
"""

import itertools
import json
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats
import tensorflow as tf

import keras_ctk as ctk
from benchmarks.inputs.familiarity import foreign_images
from benchmarks.performance import _latency
from benchmarks.performance._workloads import WORKLOADS
from benchmarks.performance.cost import load, trained
from benchmarks.shared import images
from benchmarks.shared.timing import in_new_process, seconds
from benchmarks.shared.uci_networks import SETS, splits, with_networks
from keras_ctk._data.batch import Batch
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.summaries import KeepMoments

EPOCHS, RANKED, FAMILIAR, FOREIGN = 10, 256, 400, 150
# The head was designed on the first three splits, so these are the next five, where a set has them.
SPLITS = (3, 8)


def train(args, name, path):
    work = load(args, name)
    if name != "resnet20":
        work.model.fit(*work.train, work.batch_size, EPOCHS, verbose=0)
    np.savez(path, *work.model.get_weights())


def rank_correlation(bayes, models, x):
    """Of the variance at each position, with that of 128 new samples of the posterior."""
    posterior = bayes._fitted().predictor

    def variance(predictor):
        results = Ensemble(predictor).stream(KeepMoments(), [Batch(x)], 256, exact=False)
        root = np.concatenate([heads[0].root for _, [heads] in results])
        root = root - posterior.likelihoods[0].classifies * root.mean(2, keepdims=True)
        return np.sum(root**2, (2, 3)).ravel()

    draws = itertools.islice(posterior.covariance.redrawn(32, np.random.default_rng(1)), 8)
    sets = [variance(replace(posterior, covariance=each)) for each in draws]
    found = {name: variance(each._fitted().predictor) for name, each in models.items()}
    found["128 other samples"] = sum(sets[4:])
    return {name: scipy.stats.spearmanr(sum(sets[:4]), v).statistic for name, v in found.items()}


def temperature(work):
    logits, y = work.model.predict(work.validation[0], 128, 0), work.validation[1]
    return scipy.optimize.minimize_scalar(
        lambda t: losses(scipy.special.log_softmax(logits / t, -1), y).mean(), bounds=(0.1, 20)
    ).x


def losses(log_probabilities, y):
    """Each example's mean NLL of a label."""
    return -np.take_along_axis(log_probabilities, y[..., None], -1).reshape(len(y), -1).mean(1)


def auroc(score, familiar, foreign):
    low = score(familiar)
    tests = (scipy.stats.mannwhitneyu(score(x), low).statistic / len(x) for x in foreign.values())
    return float(np.mean(list(tests))) / len(low)


def measure(args, name, path):
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)
    work = trained(args, name, path)
    given, (x, y) = {"validation_data": work.validation, "verbose": 0}, work.test
    bayes = ctk.ConnectivityLaplace(work.model)
    found = {"fit_seconds": seconds(lambda: bayes.fit(*work.train, **given))}
    start, fast = time.perf_counter(), bayes.distill(work.train[0], **given)
    found |= {"distill_seconds": time.perf_counter() - start, "fidelity": fast.fidelity.to_dict()}
    last = ctk.ConnectivityLaplace(work.model, subset="last_layer", method="kronecker")
    last.fit(*work.train, **given)
    models = {"posterior": bayes, "distilled": fast, "last layer": last}
    ranked = x[: RANKED // 8 if name == "unet" else RANKED]
    found["rank_correlation"] = rank_correlation(bayes, dict(list(models.items())[1:]), ranked)

    nll = {
        label: -model.predict_distribution(x, verbose=0).log_prob(y).numpy() / y[0].size
        for label, model in models.items()
    }
    if name != "lstm":
        scale = temperature(work)

        def scaled(x):
            return scipy.special.log_softmax(work.model.predict(x, 128, 0) / scale, -1)

        nll["temperature"] = losses(scaled(x), y)
    found["nll"] = {label: float(each.mean(dtype=float)) for label, each in nll.items()}
    found["stderr_of_the_difference"] = scipy.stats.sem(nll["distilled"] - nll["posterior"])

    if name in ("mlp", "resnet20"):
        foreign = foreign_images(args.data, "fashion_mnist" if name == "mlp" else "cifar10")
        pairs = x[:FAMILIAR], {kind: each[:FOREIGN] for kind, each in foreign.items()}
        scores = {n: lambda x, m=m: -m.familiarity(x, verbose=0) for n, m in models.items()}
        scores["temperature"] = lambda x: scipy.special.entr(np.exp(scaled(x))).sum(1)
        found["auroc"] = {label: auroc(score, *pairs) for label, score in scores.items()}

    served = {"distilled": fast, "last layer": last}
    for model in served.values():
        model.conformalize(x[-256:], y[-256:], verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        network = keras.Model(work.model.inputs, work.model.outputs)  # It has no optimizer.
        for label, model in (models | {"network": network}).items():
            model.save(file := Path(folder) / "model.keras")
            found.setdefault("keras_bytes", {})[label] = file.stat().st_size
    return found | {"serving": _latency.measure(work.model, served, x[:256], coverage=0.9)}


def uci(args):
    """With the exact posterior. The intervals have no guarantee."""
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)
    for name, kind in itertools.product(SETS, ("standard", "gap")):
        chosen, rows = list(itertools.islice(splits(args.uci, name, kind), *SPLITS)), {}
        path = images.work("distillation") / f"{name}_{kind}_{len(chosen)}.npz"
        for split, model in with_networks(chosen, 100 if name == "protein" else 50, path):
            options = {"likelihood": "gaussian", "method": "exact", "jit_compile": False}
            models = {"posterior": ctk.ConnectivityLaplace(model, **options)}
            models["last layer"] = ctk.ConnectivityLaplace(model, subset="last_layer", **options)
            given = {"validation_data": split.held, "verbose": 0}
            for each in models.values():
                each.fit(*split.train, **given)
            models["distilled"] = models["posterior"].distill(split.train[0], **given)
            for label, each in models.items():
                predicted, y = each(split.test[0]), split.test[1]
                inside = np.abs(y - predicted.mean()) <= 1.96 * predicted.stddev()
                nll = np.log(split.unit) - np.mean(predicted.log_prob(y))
                rows.setdefault(label, []).append([nll, np.mean(inside)])
        yield f"{name}, {kind}", rows


def main():
    parser = images.parser(__doc__)
    parser.add_argument("resnet20", type=Path, help="a .keras file of a CIFAR-10 ResNet-20")
    parser.add_argument("uci", type=Path, help="the data folder of the `uci` benchmark")
    parser.add_argument(
        "--only", nargs="+", choices=[*WORKLOADS, "uci"], default=[*WORKLOADS, "uci"]
    )
    args, results = parser.parse_args(), images.RESULTS / "distillation.json"

    def workload(name):
        if not (path := images.work("distillation") / f"{name}.npz").exists():
            in_new_process(train, args, name, path)
        yield name, in_new_process(measure, args, name, path)

    for part in args.only:
        for name, row in uci(args) if part == "uci" else workload(part):
            row = tf.nest.map_structure(lambda value: float(f"{value:.7g}"), row)
            print(name, row, flush=True)
            earlier = json.loads(results.read_text())["rows"] if results.exists() else {}
            images.record("distillation", {"rows": earlier | {name: row}}, show=False)
