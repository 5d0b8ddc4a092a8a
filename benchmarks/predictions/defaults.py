"""What classifiers get with no validation data, and with very little.

Five classifiers are compared with their default posterior and with that at α = 1. Then one is tuned
on several small validation sets, to see how far the two kinds of uncertainty move between them.
A run resumes after the last classifier that it finished.
"""

import argparse
import functools
import json
from pathlib import Path

import keras
import numpy as np
import scipy.special
import scipy.stats

import keras_ctk as ctk
from benchmarks.predictions._calibration_task import Task, calibration_error, label_losses
from benchmarks.shared import images

RESNET20_FIT, RESNET20_TEST = 4000, 2000
SMALL_SETS, SMALL_SIZE = 10, 100


def task_of(args, network):
    return Task.of(
        argparse.Namespace(network=network, dataset=None, unfamiliar=None, data=args.data)
    )


def trained_here(args, network, early_stopping):
    task = task_of(args, network)
    model = task.trained(early_stopping=early_stopping)
    return compare(model, task.parts["train"], task.parts["test"])


def resnet20(args):
    """A part of the training images is weighted up to stand for all of them."""
    model = keras.saving.load_model(args.resnet20)
    (x, y), test = (images.load(args.data, "cifar10", part) for part in ("train", "test"))
    train, weight = (x[:RESNET20_FIT], y[:RESNET20_FIT]), len(x) / RESNET20_FIT
    test = [each[:RESNET20_TEST] for each in test]
    return compare(model, train, test, sample_weight=np.full(RESNET20_FIT, weight))


def compare(model, train, test, **fit_options):
    """Returns the test scores of the network and of two posteriors without validation data."""
    x, y = test
    plain = scipy.special.softmax(model.predict(x, 128, verbose=0).astype(float), 1)

    def scores(p):
        gaps = label_losses(p, y) - label_losses(plain, y)
        return {
            "nll": round(float(label_losses(p, y).mean()), 4),
            "nll over the network's": np.round([gaps.mean(), scipy.stats.sem(gaps)], 4).tolist(),
            "ece": round(float(calibration_error(p, y)), 4),
        }

    found = {"network": scores(plain)}
    for name, prior_scale in {"default": "auto", "prior_scale=1": 1.0}.items():
        bayes = ctk.ConnectivityLaplace(model, prior_scale=prior_scale)
        bayes.fit(*train, verbose=0, **fit_options)
        report = {"method": bayes.report.method, "spread": round(bayes.report.spread, 3)}
        found[name] = report | scores(bayes.predict(x, verbose=0))
    return found


def small_validation_sets(args):
    """Returns the overfitted MLP's test figures after tuning on each small set, and on all."""
    task = task_of(args, "mlp")
    bayes, (x, y) = ctk.ConnectivityLaplace(task.trained()), task.parts["test"]

    def tuned_on(rows):
        validation = tuple(each[rows] for each in task.parts["validation"])
        bayes.fit(*task.parts["train"], validation_data=validation, verbose=0)
        parts = bayes.uncertainty(x[:1000], verbose=0)
        figures = bayes.evaluate(x, y, verbose=0), parts.aleatoric.mean(), parts.epistemic.mean()
        return [float(f"{each:.4g}") for each in figures]

    small = [tuned_on(slice(n * SMALL_SIZE, (n + 1) * SMALL_SIZE)) for n in range(SMALL_SETS)]
    columns = ["nll", "aleatoric", "epistemic"]
    return {"columns": columns, f"{SMALL_SIZE} labels": small, "all": tuned_on(slice(None))}


JOBS = {
    "MLP, overfitted": functools.partial(trained_here, network="mlp", early_stopping=False),
    "MLP, stopped early": functools.partial(trained_here, network="mlp", early_stopping=True),
    "ResNet, overfitted": functools.partial(trained_here, network="resnet", early_stopping=False),
    "ResNet, stopped early": functools.partial(trained_here, network="resnet", early_stopping=True),
    "ResNet-20": resnet20,
    "Small validation sets": small_validation_sets,
}


def main():
    parser = images.parser(__doc__)
    parser.add_argument("resnet20", type=Path, help="a .keras file of a CIFAR-10 ResNet-20")
    args, figures = parser.parse_args(), {}
    for name, job in JOBS.items():
        path = images.work("defaults") / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(job(args)))
        figures[name] = json.loads(path.read_text())
        print(name, figures[name], flush=True)
    images.record("defaults", figures, show=False)


if __name__ == "__main__":
    main()
