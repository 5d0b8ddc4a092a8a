"""Test NLL on nine UCI regression sets, with standard and gap splits (Table 3).

In each split a tenth of the training rows is validation data. It chooses the network's L2 strength
by squared error, and is then given to every method that tunes. The baselines run on the first three
splits. A run resumes after the last set that it finished, and ends by printing the tables.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.uci_networks import (
    SETS,
    dropout_mask,
    forward,
    grouped,
    splits,
    train,
    with_networks,
)

RESULTS = images.RESULTS / "uci"
DROPOUT_RATES, MEMBERS, BASELINE_SPLITS = (0.01, 0.05, 0.1), 5, 3
# Each method's wrapper, its options, and whether it gets the validation data.
METHODS = {
    "CL, no validation data": (ctk.ConnectivityLaplace, {}, False),
    "CL": (ctk.ConnectivityLaplace, {}, True),
    "CL, t": (ctk.ConnectivityLaplace, {"likelihood": "student_t"}, True),
    "LL": (ctk.LinearizedLaplace, {}, True),
}


def mixture_scores(means, noise, y):
    """NLL and coverage of an equal mixture of normals, whose means are (members, N, 1)."""
    normal = scipy.stats.norm(means, noise)
    nll = np.log(len(means)) - scipy.special.logsumexp(normal.logpdf(y), axis=0).mean()
    return float(nll), float(np.mean(np.abs(normal.cdf(y).mean(0) - 0.5) <= 0.475))


def baseline(predict, split):
    """The validation NLL and the test scores, with the noise tuned on validation data."""
    means = predict(split.held[0])
    best = scipy.optimize.minimize_scalar(
        lambda log: mixture_scores(means, np.exp(log), split.held[1])[0], bounds=(-10, 2)
    )
    return best.fun, mixture_scores(predict(split.test[0]), np.exp(best.x), split.test[1])


def ensemble(members):
    return lambda x: np.stack([forward(weights, x) for weights in members])


def mc_dropout(weights, rate):
    masks = [dropout_mask(weights[1].shape, rate, [n, 2]) for n in range(200)]
    return lambda x: np.stack([forward(weights, x, mask) for mask in masks])


def run(all_splits, units, path, found):
    """Add to `found`, for each method that it lacks, the test NLL and coverage on each split.

    Those of our methods are followed by the validation NLL.
    """
    missing = {name: method for name, method in METHODS.items() if name not in found}

    def note(method, split, nll, *more):
        found.setdefault(method, []).append(np.round([nll + np.log(split.unit), *more], 4).tolist())

    for split, model in with_networks(all_splits, units, path):
        for method, (wrapper, options, tuned) in missing.items():
            options = {"likelihood": "gaussian", "method": "exact", "jit_compile": False} | options
            bayes = wrapper(model, **options)
            bayes.compile(metrics=[ctk.metrics.IntervalCoverage()])
            bayes.fit(*split.train, validation_data=split.held if tuned else None, verbose=0)
            held = bayes.evaluate(*split.held, verbose=0)[0]
            note(method, split, *bayes.evaluate(*split.test, verbose=0), held)

    if "Ensemble" in found:
        return found
    few, rates = all_splits[:BASELINE_SPLITS], (0,) * (MEMBERS - 1) + DROPOUT_RATES
    jobs = [(*split.train, split.decay, rate) for split in few for rate in rates]
    for split, others in zip(few, grouped(train(jobs, units, 1), len(rates)), strict=True):
        members, dropped = [split.weights, *others[: MEMBERS - 1]], others[MEMBERS - 1 :]
        note("Ensemble", split, *baseline(ensemble(members), split)[1])
        tried = (baseline(each, split) for each in map(mc_dropout, dropped, DROPOUT_RATES))
        note("MC dropout", split, *min(tried)[1])
    return found


def print_table(kind):
    def cell(values):
        return f"{np.mean(values):.2f} ± {scipy.stats.sem(values):.2f}"

    header = ["Set", *METHODS, "CL, t where preferred", "CL, 3 splits", "Ensemble", "MC dropout"]
    print(f"\n{kind}\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for path in sorted(RESULTS.glob(f"*_{kind}.json")):
        found = {method: np.array(rows) for method, rows in json.loads(path.read_text()).items()}
        if not set(METHODS) <= set(found):
            continue
        preferred = np.where(
            found["CL, t"][:, 2:] < found["CL"][:, 2:], found["CL, t"], found["CL"]
        )
        ours = [*map(found.get, METHODS), preferred]
        cells = [f"{cell(rows[:, 0])} ({rows[:, 1].mean():.1%})" for rows in ours]
        cells += [cell(found[m][:BASELINE_SPLITS, 0]) for m in ("CL", "Ensemble", "MC dropout")]
        print(f"| {path.stem.split('_')[0]} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of NAME.npz with x, y and test_index")
    parser.add_argument("--sets", nargs="*", default=SETS, choices=SETS)
    args = parser.parse_args()
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)  # Every split counts, warned of or not.
    RESULTS.mkdir(parents=True, exist_ok=True)
    for kind in ("standard", "gap"):
        for name in args.sets:
            path = RESULTS / f"{name}_{kind}.json"
            found = json.loads(path.read_text()) if path.exists() else {}
            if not set(METHODS) <= set(found):
                each, units = list(splits(args.data, name, kind)), 100 if name == "protein" else 50
                found = run(each, units, images.work("uci") / f"{path.stem}.npz", found)
                path.write_text(json.dumps(found) + "\n")
        print_table(kind)
