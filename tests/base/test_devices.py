"""What a GPU would do, imitated on a CPU."""

import functools
import runpy
import threading

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.ops import gen_linalg_ops, gen_math_ops

import keras_ctk as ctk
from keras_ctk._base import devices
from keras_ctk._data import traced

CONFIG = tf.config.experimental


@pytest.fixture
def rounded_products(monkeypatch):
    """While TF32 is on, float32 products keep 10 bits of their operands. It lists those calls."""
    calls, _ = [], problems.classifier().train  # The oracle must not be rounded too.

    def rounded(x):
        bits = tf.bitcast(tf.stop_gradient(x), tf.int32)
        coarse = tf.bitcast(tf.bitwise.bitwise_and(bits + 2**12, -(2**13)), tf.float32)
        return x + tf.stop_gradient(coarse - x)

    def product(original, count, *args, **kwargs):
        operands = tf.nest.map_structure(tf.convert_to_tensor, args[:count])
        if (
            CONFIG.tensor_float_32_execution_enabled()
            and tf.nest.flatten(operands)[0].dtype == "float32"
        ):
            calls.append(original.__name__)
            args = (*tf.nest.map_structure(rounded, operands), *args[count:])
        return original(*args, **kwargs)

    names = "mat_mul", "batch_mat_mul_v2", "batch_mat_mul_v3"
    for module, name, count in [
        (gen_linalg_ops, "einsum", 1),
        *((gen_math_ops, n, 2) for n in names),
    ]:
        monkeypatch.setattr(module, name, functools.partial(product, getattr(module, name), count))
    run = traced.Traced._graph

    def running(*args):  # A GPU reads the setting when a graph runs, and not when it is traced.
        calls.extend(["graph"] * CONFIG.tensor_float_32_execution_enabled())
        return run(*args)

    monkeypatch.setattr(traced.Traced, "_graph", running)
    return calls


def test_no_product_of_ours_is_rounded_and_the_users_are(rounded_products):
    trained = problems.classifier()
    x, y, plain = trained.x, trained.y, {"jit_compile": False}
    model = problems.mlp(
        3, layers.Dense(8, "tanh"), layers.Dense(3, "softmax"), loss=trained.model.loss
    )
    model.set_weights(trained.model.get_weights())
    assert 1e-5 < oracle.relative_error(model(x), keras.ops.softmax(trained.train[0][:, 0])) < 1e-2
    rounded_products.clear()
    options = {"method": "rto", "rank": 8, "num_samples": 4, "rtol": 1e-4, "shift_mean": True}
    bayes = problems.fit(ctk.ConnectivityLaplace(model, **options, **plain), x, y)
    assert bayes.report.converged
    bayes = ctk.ConnectivityLaplace(model, method="kronecker", **plain)
    problems.fit(bayes, x, y, validation_data=problems.class_data(99, seed=1))
    bayes.predict(x), bayes.familiarity(x), bayes.select(x, 3), bayes(tf.constant(x))
    bayes.update(trained.x_test, trained.y_test, verbose=0)
    found = ctk.connectivity_sharpness(model, x, estimator="exact", **plain)
    assert found.total == pytest.approx(np.sum(trained.train[1] ** 2), rel=1e-5)
    ctk.connectivity_kernel(model, x[:3], **plain)
    ctk.kernel_spectrum(model, x, num_nodes=8, **plain)
    ctk.fisher_diagonal(model, x, **plain)
    ctk.sharpness.hessian_top_eigenvalue(model, x, y, **plain)
    ctk.pac_bayes_bound(model, *problems.class_data(99, seed=2), verbose=0, **plain)
    assert not rounded_products
    ctk.rescale.units(problems.mlp(3, layers.Dense(30, "relu"), layers.Dense(3)))
    assert not rounded_products
    assert CONFIG.tensor_float_32_execution_enabled()
    model.train_on_batch(x, y)
    assert "mat_mul" in rounded_products


def test_the_setting_returns_when_the_last_thread_has_left():
    inside, leave = threading.Event(), threading.Event()

    @devices.full_float32()
    def other():
        inside.set()
        leave.wait()

    with devices.full_float32():
        thread = threading.Thread(target=other)
        thread.start()
        inside.wait()
    off = not CONFIG.tensor_float_32_execution_enabled()
    leave.set()
    thread.join()
    assert off
    assert CONFIG.tensor_float_32_execution_enabled()


@pytest.mark.parametrize("kind", ["InternalError", "UnknownError", "FailedPreconditionError"])
def test_a_gpu_that_xla_cannot_use(kind, monkeypatch):
    original, listed = tf.function, tf.config.list_logical_devices

    def failing(*args):
        raise getattr(tf.errors, kind)(None, None, "libdevice not found")

    def function(*args, jit_compile=None, **options):
        return failing if jit_compile else original(*args, **options)

    monkeypatch.setattr(tf, "function", function)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: listed("CPU"))
    for cached in ("xla_failure", "_warn_once"):
        monkeypatch.setattr(devices, cached, functools.cache(getattr(devices, cached).__wrapped__))
    trained = problems.regression()
    bayes = ctk.ConnectivityLaplace(trained.model, method="rto", noise_scale=0.3, num_samples=4)
    with pytest.warns(ctk.ReliabilityWarning, match="XLA cannot use it.*libdevice") as caught:
        found = ctk.connectivity_sharpness(trained.model, trained.x, estimator="exact")
    assert len(caught) == 1
    assert found.total == pytest.approx(np.sum(trained.train[1] ** 2), rel=1e-4)
    report = problems.fit(bayes, trained.x, trained.y).report
    assert (report.converged, report.xla) == (True, False)
    with pytest.raises(ValueError, match=r'XLA cannot use it.*jit_compile="auto"'):
        ctk.connectivity_sharpness(trained.model, trained.x, jit_compile=True)


def test_the_check_prints_versions_devices_and_agreement(capsys):
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("keras_ctk.check", run_name="__main__")
    printed = capsys.readouterr().out
    assert ended.value.code == 0, printed
    for part in (tf.__version__, "CPU:0", "Sharpness", "RTO under XLA", "Kronecker", "All agree"):
        assert part in printed


def test_the_check_reports_each_job_that_fails_or_differs(capsys):
    main = runpy.run_module("keras_ctk.check")["main"]
    main.__globals__["_jobs"] = lambda xla: {
        "a": lambda: 1 / (1 - xla),
        "b": lambda: 1 + xla,
        "c": lambda: 1,
    }
    assert main() == 1
    assert capsys.readouterr().out.endswith("Failed: a, b.\n")
