"""Test NLL of weight averaging and of a mixture, against an ensemble of four.

The times are those of the first seed, which must be trained on an idle machine.
"""

import json

import numpy as np
import scipy.optimize
import scipy.stats
from scipy.special import log_softmax, logsumexp

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.runs import RUNS, VALIDATION, Run

TEST, SEEDS, MEMBERS = 5000, 3, 4


def losses(logits, y):
    return -log_softmax(logits.astype(float), -1)[np.arange(len(y)), y]


def predictions(run, x):
    """Logits on the validation data and then on `x`, and the posterior's on `x`."""
    if not (path := run.path("predictions.npz")).exists():
        model, (held, y) = run.model(), run.validation
        found = {"averaged": model.predict(np.r_[held, x], 256, 0)}
        found["posterior"] = run.posterior().predict_distribution(x, verbose=0).logits_parameter()

        def loss_at(weights):
            model.set_weights(weights)
            return losses(model.predict(held, 256, 0), y).mean()

        model.set_weights(min(run.epochs(), key=loss_at))
        np.savez(path, best_epoch=model.predict(np.r_[held, x], 256, 0), **found)
    return dict(np.load(path))


def measure(folder, name):
    runs = [Run(folder, name, seed) for seed in range(MEMBERS)]
    x, y = (part[:TEST] for part in images.load(folder, runs[0].dataset, "test"))
    found = [predictions(run, x) for run in runs]

    def scaled(logits):
        held, test = np.split(logits, [VALIDATION])
        best = scipy.optimize.minimize_scalar(
            lambda t: losses(held / t, runs[0].validation[1]).mean(), bounds=(0.1, 20)
        )
        return losses(test / best.x, y)

    def ensemble(kind):
        return scaled(logsumexp([log_softmax(each[kind], -1) for each in found], 0))

    def summary(values):
        return np.round([np.mean(values), scipy.stats.sem(values)], 4).tolist()

    if not (path := runs[0].path("mixture.npy")).exists():
        mixture = ctk.Mixture([run.posterior() for run in runs])
        np.save(path, -mixture.predict_distribution(x, verbose=0).log_prob(y))
    best, averaged = (
        np.array([scaled(each[kind]).mean() for each in found[:SEEDS]])
        for kind in ("best_epoch", "averaged")
    )
    ours = np.array([losses(each["posterior"], y).mean() for each in found[:SEEDS]])
    times = json.loads(runs[0].path("training.json").read_text())
    fit = json.loads(runs[0].path("posterior.json").read_text())
    return {
        "best_epoch_scaled": summary(best),
        "averaged_scaled": summary(averaged),
        "averaged_posterior": summary(ours),
        "ensemble_of_best_epochs": round(ensemble("best_epoch").mean(), 4),
        "gap_closed": summary((best - ours) / (best.mean() - ensemble("best_epoch").mean())),
        "ensemble_of_averaged": round(ensemble("averaged").mean(), 4),
        "mixture": round(float(np.load(path).mean()), 4),
        "mixture_minus_ensemble": summary(np.load(path) - ensemble("averaged")),
        "training_seconds": round(times["training"], 1),
        "averaging_over_training": round(times["averaging"] / times["training"], 3),
        "posterior_over_training": round(fit / times["training"], 3),
    }


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    args, path = parser.parse_args(), images.RESULTS / "averaging.json"
    for name in args.only:
        row = measure(args.data, name)
        print(name, row, flush=True)
        earlier = json.loads(path.read_text())["rows"] if path.exists() else {}
        images.record("averaging", {"rows": earlier | {name: row}}, show=False)
