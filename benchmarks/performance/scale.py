"""How time and memory grow with size, and the memory for a whole ResNet-18.

Each measurement is a new process, whose peak memory is reported. Those that are not asked for
keep their last results.
"""

import gc
import json
import resource
import warnings

import keras
import numpy as np
import tensorflow as tf

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.networks import perceptron
from benchmarks.shared.timing import in_new_process, timed

BASE = {"examples": 4096, "width": 25, "samples": 4, "classes": 10}
FEATURES, EXAMPLES = 784, 200


def peak_gib():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)


def seconds_per_pass(job, examples, width, samples, classes):
    """On an MLP with one hidden layer, and random data that is made as it is read."""
    keras.utils.set_random_seed(0)
    model = perceptron((FEATURES,), classes, widths=(width,))

    def batch(index):
        x = tf.random.stateless_uniform([512, FEATURES], [index, 0])
        return x, tf.random.stateless_uniform([512], [index, 1], 0, classes, "int32")

    data, passes = tf.data.Dataset.range(examples // 512).map(batch), [1]

    def run():
        if job == "sharpness":
            ctk.connectivity_sharpness(model, data)
            return
        options = {"num_samples": samples, "rank": 200, "max_iterations": 4, "rtol": 1e-6}
        bayes = ctk.ConnectivityLaplace(model, method=job, **options)
        bayes.fit(data, verbose=0)
        passes[0] = bayes.report.passes

    return float(np.median(timed([run], 3)[0, 1:])) / passes[0]


def growth(job):
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)
    base, memory = seconds_per_pass(job, **BASE), [peak_gib()]
    found = {"seconds_per_pass": round(base, 3)}
    for name, value in BASE.items():
        if (job, name) != ("sharpness", "samples"):
            found[name] = round(seconds_per_pass(job, **BASE | {name: 10 * value}) / base, 2)
            memory.append(peak_gib())
    return found | {"peak_gib": memory[0], "peak_gib_with_ten_times_the_examples": memory[1]}


def resnet(folder, job):
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)  # Ten passes do not converge.
    x, y = (part[:2500].copy() for part in images.load(folder, "cifar10", "train"))
    model = images.pretrained_classifier(x[:2000], y[:2000], size=32)
    whole = x[: 10 * EXAMPLES], y[: 10 * EXAMPLES]
    held, x, y = (x[-100:], y[-100:]), x[:EXAMPLES], y[:EXAMPLES]
    found = {"weights": model.count_params()}
    if job == "sharpness":
        found["value"] = ctk.connectivity_sharpness(model, x, rtol=0.05).value
    elif job == "kronecker":
        bayes = ctk.ConnectivityLaplace(model, method=job)
        bayes.fit(x, y, validation_data=held, verbose=0)
        found["peak_gib_before_ten_times_the_examples"] = peak_gib()
        bayes = ctk.ConnectivityLaplace(model, method=job)
        gc.collect()
        bayes.fit(*whole, validation_data=held, verbose=0)
    elif job == "bound":
        options = {"prior_scale": 0.01, "rank": 4, "max_iterations": 10}
        found["bound"] = ctk.pac_bayes_bound(model, *held, **options, verbose=0).bound
    else:
        options = {"prior_scale": 0.1, "num_samples": 8, "rank": 64, "max_iterations": 6}
        bayes = ctk.ConnectivityLaplace(model, method=job, **options)
        bayes.fit(x, y, verbose=0)
        found |= {"passes": bayes.report.passes, "residual": bayes.report.residual}
        found["held_out_nll"] = bayes.evaluate(*held, verbose=0)
    return found | {"peak_gib": peak_gib()}


def main():
    jobs = ("sharpness", "kronecker", "low_rank", "rto")
    names = [*(f"growth:{job}" for job in jobs), *(f"resnet:{job}" for job in (*jobs, "bound"))]
    parser = images.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args, path = parser.parse_args(), images.RESULTS / "scale.json"
    for name in args.only:
        kind, job = name.split(":")
        row = in_new_process(*((growth, job) if kind == "growth" else (resnet, args.data, job)))
        print(name, row, flush=True)
        earlier = json.loads(path.read_text())["rows"] if path.exists() else {}
        images.record("scale", {"rows": earlier | {name: row}}, show=False)
