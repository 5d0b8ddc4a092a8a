"""The speed of each feature, compared with plain TensorFlow or laplace-torch.

Run it on an idle machine. Rows that are not asked for keep their last results.
"""

import functools
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_ctk as ctk
from benchmarks.performance import _callback_cost as callback_cost
from benchmarks.performance import _speed_solver as speed_solver
from benchmarks.performance._speed_baselines import fastest_algorithm_2, gradient_pass
from benchmarks.performance._speed_solver import BUILDERS
from benchmarks.shared import images
from benchmarks.shared.timing import compared, seconds, spread, timed
from keras_ctk._curvature.kronecker import kronecker_factors
from keras_ctk._curvature.options import open_curvature
from keras_ctk._data.examples import open_examples
from keras_ctk._jacobian.linearisation import linearise
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._sharpness.estimators import Estimator
from keras_ctk._sharpness.rounds import Rounds

UCI_UNITS = {"kin8nm": 50, "protein": 100}
FIRST_RESULT = """
import time, tensorflow, tensorflow_probability as tfp
tfp.distributions.Normal
start = time.perf_counter()
import keras, numpy as np, keras_ctk as ctk
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])
x = np.random.default_rng(0).normal(size=(200, 4))
{}
print(time.perf_counter() - start)
"""


class Suite:
    """Each public method returns rows of the results, by name."""

    def __init__(self, args):
        self._args = args
        self._x, self._y = images.load(args.data, "fashion_mnist", "train")
        self._x_test = images.load(args.data, "fashion_mnist", "test")[0][:5000]

    @functools.cache  # noqa: B019
    def _model(self, name):
        return speed_solver.trained(name, self._x, self._y)

    def _peer(self, job, model, x, y, x_test):
        with tempfile.TemporaryDirectory() as folder:
            flat = {"x": x.reshape(len(x), -1), "x_test": x_test.reshape(len(x_test), -1)}
            path = Path(folder) / "given.npz"
            np.savez(path, *model.get_weights(), **flat, y=y, check=model(x_test[:8]))
            command = [self._args.peer, "-m", "benchmarks.performance._speed_peer", path, job]
            return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def sharpness(self):
        rows = {}
        for name in BUILDERS:
            model, x, rng = self._model(name), self._x, np.random.default_rng(0)

            def whole(model=model, x=x, rng=rng):
                # Other weights each time, or the self-checks would be remembered.
                model.weights[-1].assign_add(rng.normal(0, 1e-6, 10))
                ctk.connectivity_sharpness(model, x, seed=int(rng.integers(1000)))

            first = seconds(whole)
            examples = open_examples((x,), expected_inputs(model))
            linear = linearise(model, examples.probe.x, None, "auto", "connectivity", "auto")
            estimator = Estimator(linear, "auto", None, 2**32)

            def alone(estimator=estimator, examples=examples, linear=linear, rng=rng):
                Rounds(estimator, examples, rtol=0.01, seed=int(rng.integers(1000)))(linear.point)

            best = fastest_algorithm_2(model, x, (4, 8, 16, 32, 64))
            times = timed([whole, alone, best], 5)
            times[0, 0] = first
            large = fastest_algorithm_2(model, x, (256,))
            slow = [0, *(seconds(large) for _ in range(5 if name == "MLP" else 2))]
            for part, ours in zip(("whole call", "estimator"), times, strict=False):
                rows[f"CS, {name}, {part}, batch 256"] = compared(ours, slow)
                rows[f"CS, {name}, {part}, best batch"] = compared(ours, times[2], batch=best.size)
        return rows

    def callback_mlp(self):
        return {"callback, MLP": callback_cost.measure(BUILDERS["MLP"], self._x, self._y, 6, 3)}

    def callback_cnn(self):
        return {"callback, CNN": callback_cost.measure(BUILDERS["CNN"], self._x, self._y, 3, 1)}

    def product(self):
        return {
            f"product, {name}": speed_solver.product(self._model(name), self._x[:n], self._y[:n], 5)
            for name, n in (("MLP", 8192), ("CNN", 256))
        }

    def rto(self):
        x, y = self._x[:10_000], self._y[:10_000]
        return {"RTO": speed_solver.rto(self._model("MLP"), x, y, self._x_test[:500])}

    def kronecker(self):
        model, x, y = self._model("MLP"), self._x, self._y
        bayes = ctk.ConnectivityLaplace(model, method="kronecker")
        curvature = open_curvature(model, x, y, "connectivity", None, jit_compile=False)
        factors, fit, predict = timed(
            [
                lambda: kronecker_factors(curvature, np.ones(1)),
                lambda: bayes.fit(x, y, verbose=0),
                lambda: bayes.predict_distribution(self._x_test, verbose=0),
            ],
            3,
        )
        peer = self._peer("kron", model, x, y.astype("int64"), self._x_test)
        return {
            "Kronecker factors": compared(factors, peer["fit"], peer=peer["setting"]),
            "Kronecker fit": compared(fit, peer["fit"]),
            "prediction": compared(predict, peer["predict"], peer=peer["predict_setting"]),
        }

    def exact(self):
        return {f"exact, {name}": self._exact(name, n) for name, n in UCI_UNITS.items()}

    def _exact(self, name, units):
        with np.load(self._args.uci / f"{name}.npz") as arrays:
            x, y = ((a - a.mean(0)) / a.std(0) for a in (arrays["x"], arrays["y"][:, None]))
            test = np.isin(np.arange(len(x)), arrays["test_index"][0])
        x, y, x_test = (part.astype("float32") for part in (x[~test], y[~test], x[test]))
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(units, "relu"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
        model.compile(keras.optimizers.Adam(0.01), "mse")
        model.fit(x, y, 256, 10, verbose=0)

        def run():
            bayes = ctk.ConnectivityLaplace(model, method="exact", noise_scale=1.0)
            bayes.fit(x, y, verbose=0)
            bayes.predict_distribution(x_test)

        [ours], peer = timed([run], 5), self._peer("full", model, x, y, x_test)
        return compared(ours, peer["fit"], peer=peer["setting"])

    def last_layer(self):
        x, y = (part[:4000] for part in images.load(self._args.data, "cifar10", "train"))
        model = images.pretrained_classifier(x, y, size=64)
        bayes = ctk.ConnectivityLaplace(model, subset="last_layer")
        times = timed(
            [lambda: bayes.fit(x, y, verbose=0), lambda: model.predict(x, 64, verbose=0)], 2
        )
        return {"last layer": compared(*times, examples=len(x), method=bayes.report.method)}

    def fisher(self):
        model, x, y = self._model("MLP"), self._x, self._y
        ours = functools.partial(ctk.fisher_diagonal, model, x, y, kind="sampled")
        return {"Fisher diagonal": compared(*timed([ours, gradient_pass(model, x, y)], 5))}

    def first_result(self):
        jobs = {
            "CS": "ctk.connectivity_sharpness(model, x)",
            "posterior": "bayes = ctk.ConnectivityLaplace(model, likelihood='gaussian')\n"
            "bayes.fit(x, x[:, 0], verbose=0); bayes.predict(x, verbose=0)",
        }

        def extra(job):
            command = [sys.executable, "-W", "ignore", "-c", FIRST_RESULT.format(job)]
            return float(subprocess.run(command, check=True, capture_output=True).stdout)

        return {
            f"first result, {name}": {"extra_seconds": spread([extra(job) for _ in range(3)])}
            for name, job in jobs.items()
        }


def main():
    names = [name for name in vars(Suite) if not name.startswith("_")]
    parser = images.parser(__doc__)
    parser.add_argument("uci", type=Path, help="the data folder of the `uci` benchmark")
    parser.add_argument("peer", help="a Python that has laplace-torch")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)  # No scale is tuned here.
    suite, path = Suite(args), images.RESULTS / "speed.json"
    for name in args.only:
        rows = getattr(suite, name)()
        print(json.dumps(rows), flush=True)
        earlier = json.loads(path.read_text())["rows"] if path.exists() else {}
        images.record("speed", {"rows": earlier | rows}, show=False)
