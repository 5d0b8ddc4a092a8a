"""The cost of a default posterior, compared with training the model.

Run it on an idle machine. Each model is trained in one process, and its posterior is fitted in
another, so that the fit is cold. Workloads that are not asked for keep their last results.
"""

import json
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats

import keras_ctk as ctk
from benchmarks.performance._workloads import WORKLOADS
from benchmarks.shared import images
from benchmarks.shared.timing import in_new_process, memory_growth, seconds
from keras_ctk._curvature.kronecker import kronecker_factors
from keras_ctk._curvature.options import open_curvature

EPOCHS, LEAST_SECONDS = 10, 20
# The pretrained network's epoch and warm factors are timed on so many images, and scaled.
PART = 2560


def load(args, name):
    keras.utils.set_random_seed(0)
    return WORKLOADS[name](args)


def train(args, name, path):
    work, epochs = load(args, name), []
    if name == "resnet20":
        np.savez(path, *work.model.get_weights())
        part = [each[:PART] for each in work.train]
        work.model.fit(*(each[:256] for each in part), work.batch_size, verbose=0)
        epoch = seconds(lambda: work.model.fit(*part, work.batch_size, verbose=0))
        epoch *= len(work.train[0]) / PART
        return {"epoch_seconds": epoch, "epochs": EPOCHS, "training_seconds": EPOCHS * epoch}
    while len(epochs) < EPOCHS or sum(epochs) < LEAST_SECONDS:
        epochs.append(seconds(lambda: work.model.fit(*work.train, work.batch_size, verbose=0)))
    np.savez(path, *work.model.get_weights())
    found = {"epoch_seconds": np.median(epochs[1:]), "epochs": len(epochs)}
    return found | {"training_seconds": sum(epochs)}


def trained(args, name, path):
    work = load(args, name)
    work.model.set_weights(list(np.load(path).values()))
    return work


def class_scores(work, ours, path):
    """The test NLL of a label under the network and after temperature scaling.

    The log-probabilities are kept for `conformal`.
    """

    def nll(logits, y):
        terms = -np.take_along_axis(scipy.special.log_softmax(logits, -1), y[..., None], -1)
        return terms.reshape(len(y), -1).mean(1, dtype=float)

    held, (logits, y) = (
        (work.model.predict(x, 128, 0), y) for x, y in (work.validation, work.test)
    )
    best = scipy.optimize.minimize_scalar(
        lambda t: nll(held[0] / t, held[1]).mean(), bounds=(0.1, 20)
    )
    network = scipy.special.log_softmax(logits, -1)
    np.savez(path.with_name(f"{path.stem}_test.npz"), posterior=ours, network=network, y=y)
    scaled = nll(logits / best.x, y)
    return {
        "network_nll": nll(logits, y).mean(),
        "temperature_nll": scaled.mean(),
        "stderr_of_the_difference": scipy.stats.sem(nll(ours, y) - scaled),
    }


def noise_scores(work):
    """The test NLL of a label under the network, with each column's validation residual for σ."""
    held, test = (y - work.model.predict(x, 128, 0) for x, y in (work.validation, work.test))
    variance = np.mean(held**2, 0)
    return {"network_nll": np.mean(test**2 / variance + np.log(2 * np.pi * variance)) / 2}


def measure(args, name, path):
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)
    work = trained(args, name, path)
    model, given = work.model, {"validation_data": work.validation}
    bayes, start = ctk.ConnectivityLaplace(model), time.perf_counter()
    growth = memory_growth(lambda: bayes.fit(*work.train, **given, verbose=args.verbose))
    found = {"fit_seconds": time.perf_counter() - start, "fit_gib": growth / 2**30}
    found |= {"method": bayes.report.method, "weights": bayes.report.num_weights}

    twin = ctk.ConnectivityLaplace(trained(args, name, path).model)  # It shares no trace.
    start = time.perf_counter()
    plan = twin.plan(*work.train, **given)
    found |= {"planning_seconds": time.perf_counter() - start, "planned_seconds": plan.seconds}
    found["planned_gib"] = plan.memory / 2**30

    part = [each[: PART if name == "resnet20" else None] for each in work.train]
    curvature = open_curvature(model, *part, "connectivity", None, jit_compile=False)
    times = [seconds(lambda: kronecker_factors(curvature, np.ones(1))) for _ in range(3)]
    found["factors_seconds"] = min(times[1:]) * len(work.train[0]) / len(part[0])

    x = work.test[0][: {"resnet20": 128, "unet": 256}.get(name, 1024)]
    ours = min(seconds(lambda: bayes.predict(x, verbose=0)) for _ in range(2))
    many = np.concatenate([x] * 8)
    for size in (32, 128, 512):
        model.predict(many[:size], size, 0)
    plain = min(seconds(lambda n=n: model.predict(many, n, 0)) for n in (32, 128, 512)) / 8
    found["forward_passes_per_sample"] = ours / plain / 32
    found["planned_over_true_prediction"] = plan.seconds_per_prediction * len(x) / ours

    with tempfile.TemporaryDirectory() as folder:
        bayes.save(file := Path(folder) / "posterior.keras")
        found["file_over_weights"] = file.stat().st_size / (4 * model.count_params())
    predicted, y = bayes.predict_distribution(work.test[0], verbose=args.verbose), work.test[1]
    found["nll"] = -np.mean(predicted.log_prob(y), dtype=float) / y[0].size
    if name == "lstm":
        return found | noise_scores(work)
    return found | class_scores(work, predicted.logits_parameter().numpy(), path)


def main():
    parser = images.parser(__doc__)
    parser.add_argument("resnet20", type=Path, help="a .keras file of a CIFAR-10 ResNet-20")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--resume", action="store_true", help="keep an earlier run's training")
    parser.add_argument("--verbose", type=int, default=0)
    args, results = parser.parse_args(), images.RESULTS / "cost.json"
    for name in args.only:
        path = images.work("cost") / f"{name}.npz"
        if not (args.resume and path.with_suffix(".json").exists()):
            path.with_suffix(".json").write_text(
                json.dumps(in_new_process(train, args, name, path))
            )
        row = json.loads(path.with_suffix(".json").read_text())
        row |= in_new_process(measure, args, name, path)
        row = {k: v if isinstance(v, str | int) else float(f"{v:.4g}") for k, v in row.items()}
        print(name, row, flush=True)
        earlier = json.loads(results.read_text())["rows"] if results.exists() else {}
        images.record("cost", {"rows": earlier | {name: row}}, show=False)
