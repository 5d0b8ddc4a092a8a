"""A fit that is interrupted resumes from `backup_dir`, and only the same fit does."""

import signal
import subprocess
import sys

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf

import keras_ctk as ctk
from keras_ctk._data.backup import FolderBackup

pytestmark = pytest.mark.xdist_group("backup")


def interrupt(monkeypatch, fit, saves):
    """Stops the fit as a kill would, in the middle of writing what comes after so many saves."""
    write, count = np.save, []

    def failing(file, value):
        count.extend([1] * isinstance(value, int))  # A file begins with its number of arrays.
        if len(count) > 1 + saves and not isinstance(value, int):
            raise KeyboardInterrupt
        write(file, value)

    def unfinished(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(np, "save", failing)
        patch.setattr(FolderBackup, "delete", unfinished)
        fit()


CASES = {
    "rto": (problems.classifier, {"method": "rto", "rank": 2, "num_samples": 4, "rtol": 1e-3}, 6),
    "rto and noise": (problems.regression, {"method": "rto", "rank": 5, "rtol": 1e-3}, 12),
    "kronecker": (problems.classifier, {"method": "kronecker"}, 9),
    "exact": (problems.regression, {"method": "exact"}, 99),
    "diagonal": (problems.classifier, {"method": "diagonal"}, 99),
    "mean": (problems.classifier, {"method": "exact", "shift_mean": True, "rtol": 1e-4}, 3),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.ci_cases("rto", "kronecker", "exact")
def test_it_resumes_with_fewer_passes_to_the_same_posterior(name, tmp_path, monkeypatch):
    problem, options, saves = CASES[name]
    case, folder = problem(), tmp_path / "not yet" / "there"

    def fit(**backup):
        bayes = ctk.ConnectivityLaplace(case.model, prior_scale=1.0, jit_compile=False, **options)
        return problems.fit(bayes, case.x, case.y, **backup)

    interrupt(monkeypatch, lambda: fit(backup_dir=folder), saves)
    resumed, whole = fit(backup_dir=str(folder)), fit()
    assert resumed.report.passes < whole.report.passes
    assert resumed.report.converged
    got, wanted = (each.function_distribution(case.x_test) for each in (resumed, whole))
    assert oracle.relative_error(got.stddev(), wanted.stddev()) < 5e-3
    assert oracle.relative_error(got.mean(), wanted.mean()) < 1e-3
    assert not folder.exists()


KILLED = """
import os, signal, sys, keras, keras_ctk as ctk, numpy as np
from keras_ctk._data.backup import FolderBackup
folder, save, names = sys.argv[1], FolderBackup.save, []

def saving(self, name, arrays):
    save(self, name, arrays)
    names.append(name)
    if names.count("samples 4") == 4:
        os.kill(os.getpid(), signal.SIGKILL)

FolderBackup.save = saving
model, data = keras.saving.load_model(folder + "/model.keras"), np.load(folder + "/data.npz")
bayes = ctk.ConnectivityLaplace(model, prior_scale=1.0, **{options})
bayes.fit(data["x"], data["y"], backup_dir=folder)
"""


@pytest.mark.exhaustive
def test_it_resumes_after_its_process_is_killed(tmp_path):
    case, options = problems.classifier(), CASES["rto"][1]
    case.model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=case.x, y=case.y)
    command = [sys.executable, "-c", KILLED.format(options=options), tmp_path]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL

    def fit(**backup):
        bayes = ctk.ConnectivityLaplace(case.model, prior_scale=1.0, **options)
        return problems.fit(bayes, case.x, case.y, **backup)

    resumed, whole = fit(backup_dir=tmp_path), fit()
    assert resumed.report.passes < whole.report.passes
    got, wanted = (each.function_distribution(case.x_test) for each in (resumed, whole))
    assert oracle.relative_error(got.stddev(), wanted.stddev()) < 5e-3


def test_a_model_with_dropout_resumes_after_it_is_built_again(tmp_path, monkeypatch):
    x, y = problems.regression_data(30)

    def fit(seed):
        model = problems.mlp(3, keras.layers.Dropout(0.5, seed=seed), keras.layers.Dense(1))
        bayes = ctk.ConnectivityLaplace(model, method="exact", noise_scale=1.0)
        return problems.fit(bayes, x, y, backup_dir=tmp_path)

    interrupt(monkeypatch, lambda: fit(1), 99)
    assert fit(2).report.passes == 0


def test_a_backup_of_another_fit_is_refused_and_kept(tmp_path, monkeypatch):
    case, mine = problems.classifier(), tmp_path / "keras_ctk.log"
    mine.touch()

    def fit(model=case.model, x=case.x, y=case.y, weights=None, **options):
        bayes = ctk.ConnectivityLaplace(model, **{"method": "exact"} | options)
        return problems.fit(bayes, x, y, backup_dir=tmp_path, **weights or {})

    def copy(gain=1.0, activation="tanh"):
        model = keras.models.clone_model(case.model)
        model.set_weights([gain * each for each in case.model.get_weights()])
        model.layers[0].activation = keras.activations.get(activation)
        return model

    interrupt(monkeypatch, fit, 99)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    changes = [
        ("weights", {"model": copy(gain=1.001)}),
        ("model", {"model": copy(activation="relu")}),
        ("data", {"x": case.x[1:], "y": case.y[1:]}),
        ("labels", {"y": np.roll(case.y, 1)}),
        ("sample weights", {"weights": {"class_weight": {0: 2.0, 1: 1.0, 2: 1.0}}}),
        ("`prior_scale`", {"prior_scale": 0.3}),
        ("`seed`", {"seed": 1}),
        ("`subset`", {"subset": "last_layer"}),
        ("`method`", {"method": "auto"}),
    ]
    for cause, change in changes:
        with pytest.raises(ValueError, match=f"another fit, which differs in its [^.]*{cause}"):
            fit(**change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    roots = tmp_path / "keras_ctk_backup.roots"
    roots.write_bytes(files[roots][:200])
    with pytest.raises(ValueError, match=r"roots' is damaged. Delete it"):
        fit()
    roots.write_bytes(files[roots])
    shuffled = tf.data.Dataset.from_tensor_slices((case.x, case.y)).shuffle(99, 0).batch(9)
    assert fit(x=shuffled, y=None, memory_budget=2**30).report.passes == 0
    assert list(tmp_path.iterdir()) == [mine]
    with pytest.raises(ValueError, match="must be a folder"):
        ctk.ConnectivityLaplace(case.model).fit(case.x, case.y, backup_dir=mine, verbose=0)
