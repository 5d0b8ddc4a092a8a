"""Install the package in new environments, and run it there, outside the checkout.

It downloads TensorFlow, so it is not part of the tests. `make oldest` and `make installs` run it.
The git URL installs the last commit, and the others the working tree.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAIN_JOB = """
import importlib.metadata, importlib.resources, importlib.util, sys
import keras, numpy as np, keras_ctk as ctk

assert ctk.__file__.startswith(sys.prefix)
assert (importlib.resources.files(ctk) / "py.typed").is_file()
keras.utils.set_random_seed(0)
x = np.random.normal(size=(600, 3))
y = (3 * x + np.random.gumbel(size=x.shape)).argmax(1)
layers = [keras.Input((3,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(3, "softmax")]
model = keras.Sequential(layers)
model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
history = model.fit(x[:300], y[:300], epochs=10, verbose=0, callbacks=[ctk.CSCallback()])
assert min(history.history["cs"]) > 0

bayes = ctk.ConnectivityLaplace(model, method="rto", jit_compile=True)
bayes.fit(x[:300], y[:300], verbose=0)
bayes.save("posterior.keras")
loaded = keras.saving.load_model("posterior.keras")
assert bayes.report.converged and np.mean(loaded(x[300:]).log_prob(y[300:])) > -0.8
stack = keras.layers.Embedding(7, 4), keras.layers.Dense(5, "tanh"), keras.layers.Dense(3)
tagger = keras.Sequential([keras.Input((5,), dtype="int32"), *stack])  # It could crash oneDNN.
tokens = np.arange(100).reshape(20, 5) % 7
assert ctk.connectivity_sharpness(tagger, tokens, estimator="exact").value
if importlib.util.find_spec("matplotlib"):
    ctk.plots.sharpness_curve(history).figure.savefig("curve.png")
names = "tensorflow", "keras", "tensorflow-probability", "numpy", "scipy"
print(sys.version.split()[0], *(f"{n} {importlib.metadata.version(n)}" for n in names), sep=", ")
"""


BESIDE = {"tensorflow": "2.20.0", "keras": "3.13.0"}


@contextlib.contextmanager
def environment(python):
    """Gives a function that runs a new environment's Python."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([python, "-m", "venv", folder], check=True)

        def run(*arguments):
            subprocess.run([run.python, "-I", *arguments], check=True, cwd=folder)

        run.python = Path(folder) / "bin" / "python"
        yield run


def install(run, *requirements):
    run("-m", "pip", "install", "--quiet", "--no-compile", *requirements)


def main_job(run):
    """The README's code runs as printed, on a model and data of the names that it uses."""
    readme = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    names = "(x, x_val, x_test), (y, y_val, y_test) = (np.split(a, [300, 450]) for a in (x, y))"
    run("-c", "\n".join([MAIN_JOB, names, *readme]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], help="for the newer ones")
    parser.add_argument("--oldest", action="store_true", help="only the main job, on the oldest")
    args = parser.parse_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needed = project["dependencies"] + ([] if args.oldest else extras["plots"] + extras["sklearn"])
    oldest = [each.replace(">=", "==") for each in needed if ";" not in each]
    with tempfile.TemporaryDirectory() as folder:
        with environment(sys.executable) as run:
            install(run, "build")
            run("-m", "build", "-q", "-o", folder, ROOT)
        [wheel], [sdist] = (Path(folder).glob(pattern) for pattern in ("*.whl", "*.tar.gz"))
        with environment(sys.executable) as run:
            install(run, wheel, *oldest)
            main_job(run)
            if args.oldest:
                return
            # Later ones, which TensorFlow Datasets would take, need a newer protobuf.
            install(run, f"{wheel}[dev]", *oldest, "tensorflow-metadata==1.17.1")
            subprocess.run(["make", "test", f"TESTED={run.python}"], check=True, cwd=ROOT)
        with environment(args.pythons[0]) as run:
            install(run, *map("==".join, BESIDE.items()))
            pip = [run.python, "-I", "-m", "pip", "install", "--quiet", "--no-compile", sdist]
            done = subprocess.run(pip, stderr=subprocess.PIPE, text=True)
            assert done.returncode == 0, done.stderr
            assert "does not provide the extra" not in done.stderr, done.stderr
            for name, version in BESIDE.items():
                run(
                    "-c",
                    f"import importlib.metadata as m; assert m.version({name!r}) == {version!r}",
                )
            main_job(run)
        with environment(args.pythons[-1]) as run:
            install(run, f"git+{ROOT.as_uri()}")
            main_job(run)


if __name__ == "__main__":
    main()
