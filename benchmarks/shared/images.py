"""What the image benchmarks share: the data, the networks and the result files."""

import argparse
import json
import os
import platform
import re
import runpy
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
FIGURES = ROOT / "docs" / "figures"
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data",
        type=Path,
        help="a folder of NAME.npz files, each with x_train, y_train, x_test and y_test; the "
        "images are uint8 and (N, H, W, C)",
    )
    return parser


def load(folder: Path, name: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / f"{name}.npz") as arrays:
        return arrays[f"x_{split}"].astype("float32") / 255, arrays[f"y_{split}"].astype("int32")


def classifier(*body: keras.Layer) -> keras.Model:
    model = keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def mlp(*widths: int) -> keras.Model:
    return classifier(layers.Flatten(), *(layers.Dense(width, "relu") for width in widths))


def cnn() -> keras.Model:
    return classifier(
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(128, "relu"),
    )


def pretrained_classifier(x: np.ndarray, y: np.ndarray, size: int) -> keras.Model:
    """An ImageNet ResNet-18 with a new head trained on its features. Every weight is trainable."""
    example = runpy.run_path(str(ROOT / "examples" / "resnet18.py"))
    keras.utils.set_random_seed(0)
    body, head = example["pretrained"](x.shape[1:], size), keras.Sequential([layers.Dense(10)])
    head.compile(keras.optimizers.Adam(3e-3), CROSS_ENTROPY)
    head.fit(body.predict(x, 64, verbose=0), y, 128, 15, verbose=0)
    return keras.Model(body.input, head(body.output))


def work(name: str) -> Path:
    """A folder for what a run needs in order to resume."""
    folder = ROOT / "benchmarks" / "work" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def train_once(model: keras.Model, path: Path, *data, **options) -> keras.Model:
    """Train the model and keep its weights at `path`, or load them if they are there."""
    if not path.exists():
        history = model.fit(*data, verbose=0, **options).history
        print(f"Trained {path.stem}: loss {history['loss'][-1]:.3g}", flush=True)
        np.savez(path, *model.get_weights())
    model.set_weights(list(np.load(path).values()))
    return model


def record(name: str, figures: dict, show: bool = True) -> None:
    """Print the figures, and keep them with a note of what they were measured on."""
    machine = {
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "gpus": len(tf.config.list_physical_devices("GPU")),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
    }
    text = json.dumps({**figures, "machine": machine}, indent=1)
    text = re.sub(r"\[\s+([^][{}]*?)\s+\]", lambda row: f"[{' '.join(row[1].split())}]", text)
    if show:
        print(text)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")
