"""How fast RTO's 32 samples converge, and the memory that the fit takes.

An MLP of about 90k weights is trained until it overfits 20,000 Fashion-MNIST examples. A default
fit at α = 1 is compared, on the logits of 1,000 test images, with a solve of the same systems to
a far smaller tolerance. The default fit runs in a new process, whose peak memory is reported.
"""

import resource
import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.timing import in_new_process

EXAMPLES = 20_000


def training_data(folder):
    with np.load(folder / "fashion_mnist.npz") as arrays:
        return arrays["x_train"][:EXAMPLES] / np.float32(255), arrays["y_train"][:EXAMPLES]


def train(folder, path):
    keras.utils.set_random_seed(0)
    model = images.mlp(100, 100)
    model.fit(*training_data(folder), epochs=60, batch_size=128, verbose=0)
    model.save(path)


def solve(folder, path, options):
    bayes = ctk.ConnectivityLaplace(
        keras.saving.load_model(path), method="rto", prior_scale=1.0, **options
    )
    bayes.fit(*training_data(folder), verbose=0)
    figures = {
        "weights": bayes.report.num_weights,
        "passes": bayes.report.passes,
        "residual": bayes.report.residual,
        "xla": bayes.report.xla,
        "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
    }
    x_test = images.load(folder, "fashion_mnist", "test")[0][:1000]
    return figures, bayes.function_distribution(x_test, "joint").parameters["root"].numpy()


def main():
    folder = images.parser(__doc__).parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.keras"
        in_new_process(train, folder, path)
        default, outputs = in_new_process(solve, folder, path, {})
        converged, truth = in_new_process(solve, folder, path, {"rtol": 1e-3})
    each = np.linalg.norm(outputs - truth, axis=(0, 1)) / np.linalg.norm(truth, axis=(0, 1))
    default["error_of_all_samples"] = float(np.linalg.norm(outputs - truth) / np.linalg.norm(truth))
    default["error_of_worst_sample"] = float(each.max())
    images.record("rto_convergence", {"default": default, "converged": converged})
