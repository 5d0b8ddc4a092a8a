"""The time of fits and predictions, as a multiple of that in another checkout of the package.

Run it on an idle machine. The two checkouts take turns, each in processes of its own, on the
untrained models of the cost benchmark with a part of their data. With `--solver` they run the
trained models of the speed benchmark instead.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

from benchmarks.shared import images
from benchmarks.shared.timing import in_new_process, seconds, timed

ROOT = Path(__file__).parents[2]
# The numbers of training examples, and of validation and test examples.
SIZES = {"mlp": (4000, 1000), "transformer": (1000, 128), "lstm": (1000, 256), "unet": (128, 32)}
RTO_EXAMPLES, PRODUCT_EXAMPLES = {"MLP": 10_000, "CNN": 1000}, {"MLP": 8192, "CNN": 256}


def measure_solver(checkout, args):
    sys.path.insert(0, str(checkout))
    import keras_ctk as ctk
    from benchmarks.performance import _speed_solver as speed_solver

    assert Path(ctk.__file__).is_relative_to(checkout), ctk.__file__
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)
    x, y = images.load(args.data, "fashion_mnist", "train")

    def times(name):
        model, many, few = (
            speed_solver.trained(name, x, y),
            RTO_EXAMPLES[name],
            PRODUCT_EXAMPLES[name],
        )
        rto = ctk.ConnectivityLaplace(model, method="rto", prior_scale=1.0)
        # Tracing is a large part of the MLP's first fit, and a small part of the CNN's.
        for label in ("first RTO fit", "second RTO fit")[: 1 + (name == "MLP")]:
            yield label, seconds(lambda: rto.fit(x[:many], y[:many], verbose=0))
            assert rto.report.converged
        yield "product", speed_solver.product(model, x[:few], y[:few], 3)["seconds"][0]
        calls = {"sharpness": lambda: ctk.connectivity_sharpness(model, x)}
        if name == "MLP":
            kronecker = ctk.ConnectivityLaplace(model, method="kronecker")
            calls["Kronecker fit"] = lambda: kronecker.fit(x, y, verbose=0)
        for label, found in zip(calls, timed(calls.values(), 3), strict=True):
            yield label, np.median(found[1:])

    return {f"{name}: {label}": time for name in RTO_EXAMPLES for label, time in times(name)}


def measure(checkout, args):
    sys.path.insert(0, str(checkout))
    import keras
    import tensorflow as tf

    import keras_ctk as ctk
    from benchmarks.performance._workloads import WORKLOADS

    assert Path(ctk.__file__).is_relative_to(checkout), ctk.__file__
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)

    def times(name):
        keras.utils.set_random_seed(0)
        work, (count, fewer) = WORKLOADS[name](args), SIZES[name]
        x, y = (each[:count] for each in work.train)
        validation, new = tuple(each[:fewer] for each in work.validation), work.test[0][:fewer]
        bayes = ctk.ConnectivityLaplace(work.model, method="kronecker")
        decide = bayes.predict_interval if name == "lstm" else bayes.predict_set
        calls = {
            "predict": lambda: bayes.predict(new, verbose=0),
            "intervals or sets": lambda: decide(new, verbose=0),
            "call on 8 tensors": lambda: bayes(tf.constant(new[:8])),
        }
        if name == "mlp":
            rto = ctk.ConnectivityLaplace(work.model, method="rto", num_samples=8, rank=200)
            calls["RTO under XLA"] = lambda: rto.fit(x[:1000], y[:1000], verbose=0)
            calls["sharpness"] = lambda: ctk.connectivity_sharpness(work.model, x)
        yield "first fit", seconds(lambda: bayes.fit(x, y, validation_data=validation, verbose=0))
        for label, call in calls.items():
            call()
            yield label, min(seconds(call) for _ in range(1 if "RTO" in label else 3))

    return {f"{name}: {label}": time for name in SIZES for label, time in times(name)}


def main():
    parser = images.parser(__doc__)
    parser.add_argument("other", type=Path, help="The root of the other checkout.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--solver", action="store_true")
    args = parser.parse_args()
    job, result = (measure_solver, "checkout_solver") if args.solver else (measure, "checkout")
    checkouts = ROOT, args.other.resolve()
    rounds = [[in_new_process(job, c, args) for c in checkouts] for _ in range(args.rounds)]
    results = {}
    for name in rounds[0][0]:
        ours, theirs = np.array([[each[name] for each in pair] for pair in rounds]).T
        results[name] = {"seconds": ours.round(4).tolist(), "other": theirs.round(4).tolist()}
        print(f"{name:<36}{ours.min():8.3f} s{ours.min() / theirs.min():8.2f} times the other's")
    images.record(result, {"rows": results}, show=False)
