"""The public names, the docs' code, and what importing does."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import keras
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name != "pretrained.md"  # That needs KerasHub.
]
IMPORT = """
import logging, os, sys, warnings
import keras, numpy as np, scipy.stats, tensorflow as tf, tensorflow_probability as tfp
tfp.distributions.Normal

def settings():
    config, more = tf.config, tf.config.experimental
    return (
        config.functions_run_eagerly(), config.get_soft_device_placement(),
        config.optimizer.get_jit(), config.optimizer.get_experimental_options(),
        config.threading.get_intra_op_parallelism_threads(),
        more.tensor_float_32_execution_enabled(),
        tf.get_logger().level, logging.root.level, tf.image.resize, keras.config.floatx(),
        keras.config.dtype_policy().name, dict(os.environ), list(warnings.filters), np.geterr(),
        np.random.get_state()[1].tolist(), "matplotlib.pyplot" in sys.modules,
    )

before = settings()
for stream in (sys.stdout, sys.stderr):
    print("ours next", file=stream, flush=True)
import keras_ctk
assert not {"torch", "grain", "keras_hub", "keras_ctk.sklearn"} & set(sys.modules)
assert settings() == before, [(a, b) for a, b in zip(before, settings()) if a != b]
tf.config.threading.set_inter_op_parallelism_threads(3)  # Refused once TensorFlow has started.
"""


def test_the_reference_lists_exactly_the_public_names():
    listed = re.findall(
        r"^::: keras_ctk\.([\w.]+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE
    )
    public = [*ctk.__all__, "sklearn"]  # That one is imported only when it is used.
    modules = [name for name in public if inspect.ismodule(getattr(ctk, name))]
    inner = [f"{m}.{name}" for m in modules for name in getattr(ctk, m).__all__]
    assert sorted([*listed, *modules]) == sorted([*public, *inner])
    assert {name for name in vars(ctk) if not name.startswith("_")} - {"check"} == set(public)


@problems.shared
def trained():
    x, y = problems.class_data(140)
    model = problems.mlp(3, layers.Dense(4, "tanh"), layers.Dense(3, "softmax"), loss=zoo.SPARSE)
    model.fit(x[:100], y[:100], epochs=10, verbose=0)
    return model


@pytest.mark.xdist_group("docs")
@pytest.mark.filterwarnings("ignore:.*far less confident")
@pytest.mark.filterwarnings("ignore:Nothing is accepted")  # Of 20 examples.
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.ci_cases("README.md", "guarantees.md", "choosing.md", "saving.md")
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = problems.class_data(140)
    model = trained()
    model.compile(keras.optimizers.Adam(0.02), zoo.SPARSE)
    names = {"ctk": ctk, "tf": tf, "model": model, "x": x[:100], "y": y[:100]}
    names |= {"x_val": x[100:120], "y_val": y[100:120], "x_test": x[120:], "y_test": y[120:]}
    names |= {"x_cal": names["x_val"], "y_cal": names["y_val"]}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)


def test_importing_prints_nothing_and_changes_no_setting():
    done = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for stream in (done.stdout, done.stderr):
        assert stream.endswith("ours next\n")
