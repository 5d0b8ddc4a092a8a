"""`SharpnessAware` beside plain training that is given twice the epochs.

Each network learns a few thousand images by Adam with a cosine schedule, from clean labels and from
labels of which a fifth are wrong. Its posterior is tuned on clean validation images, and the first
seed's certificate uses others. Each run is a line of the result file, so the script resumes where
it stopped. `--cost` times a step of each instead, and needs an idle machine.
"""

import itertools
import json
import time
import warnings

import keras
import numpy as np
from keras import layers

import keras_ctk as ctk
from benchmarks.performance._workloads import Positions
from benchmarks.shared import images, networks

EXAMPLES, VALIDATION, HELD_OUT, SCORED, BATCH = 2048, 500, 1000, 2000, 64


def transformer(shape, classes):
    """It reads the image as 16 patches."""
    pixels = keras.Input(shape)
    h = Positions()(layers.Reshape((16, 32))(layers.Conv2D(32, 7, 7)(pixels)))
    for _ in range(2):
        normalised = layers.LayerNormalization()(h)
        h += layers.MultiHeadAttention(2, 16)(normalised, normalised)
        h += layers.Dense(32)(layers.Dense(64, "relu")(layers.LayerNormalization()(h)))
    pooled = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(h))
    return keras.Model(pixels, layers.Dense(classes)(pooled))


# Each network, its data set, and its epochs under `SharpnessAware`.
NETWORKS = {
    "MLP": (lambda *given: networks.perceptron(*given, widths=(256, 128)), "fashion_mnist", 40),
    "CNN": (
        lambda *given: networks.vgg(*given, widths=(16, 32, 64), depth=1, stem_stride=2),
        "fashion_mnist",
        20,
    ),
    "Transformer": (transformer, "mnist", 25),
}


def compiled(model, is_flat, epochs, **options):
    trainer = ctk.SharpnessAware(model, **options) if is_flat else model
    schedule = keras.optimizers.schedules.CosineDecay(3e-3, epochs * EXAMPLES // BATCH)
    trainer.compile(keras.optimizers.Adam(schedule), images.CROSS_ENTROPY)
    return trainer


def train(model, name, x, y, noise, seed, is_flat, **options):
    rng, epochs = np.random.default_rng(seed), NETWORKS[name][2] * (1 if is_flat else 2)
    keras.utils.set_random_seed(seed)
    model.set_weights(NETWORKS[name][0](x.shape[1:], 10).get_weights())
    wrong = (y[:EXAMPLES] + rng.integers(1, 10, EXAMPLES)) % 10
    labels = np.where(rng.random(EXAMPLES) < noise, wrong, y[:EXAMPLES])
    compiled(model, is_flat, epochs, **options).fit(x[:EXAMPLES], labels, BATCH, epochs, 0)
    return x[:EXAMPLES], labels


def judge(model, training, rest, test, certify):
    found = {"error": np.mean(model.predict(test[0], 500, 0).argmax(1) != test[1])}
    found["CS"] = ctk.connectivity_sharpness(model, training[0], rtol=0.02).value
    bayes = ctk.ConnectivityLaplace(model, likelihood="categorical", method="kronecker")
    bayes.fit(*training, validation_data=[each[-VALIDATION:] for each in rest], verbose=0)
    predicted = bayes.predict_distribution(test[0][:SCORED], verbose=0)
    found["posterior NLL"] = -np.mean(predicted.log_prob(test[1][:SCORED]))
    held = (each[-VALIDATION - HELD_OUT : -VALIDATION] for each in rest)
    if certify:
        found["certificate"] = ctk.pac_bayes_bound(model, *held, rank=16, verbose=0).bound
    return {name: round(float(value), 5) for name, value in found.items()}


def step_cost(name, x, y):
    """Returns the median over seven rounds of one epoch's time, flat over plain."""
    models = [compiled(NETWORKS[name][0](x.shape[1:], 10), flat, 8) for flat in (False, True)]

    def epoch(model):
        start = time.perf_counter()
        model.fit(x[: 4 * EXAMPLES], y[: 4 * EXAMPLES], BATCH, verbose=0)
        return time.perf_counter() - start

    plain, flat = np.transpose([list(map(epoch, models)) for _ in range(8)][1:])
    return np.quantile(flat / plain, [0.5, 0, 1]).round(2).tolist()


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--cost", action="store_true")
    args, path = parser.parse_args(), images.RESULTS / "flat_minimum.jsonl"
    warnings.simplefilter("ignore", ctk.ReliabilityWarning)
    if args.cost:
        data = images.load(args.data, "mnist", "train")
        images.record("flat_minimum_cost", {name: step_cost(name, *data) for name in NETWORKS})
        return
    runs = list(map(json.loads, path.read_text("utf-8").splitlines())) if path.exists() else []
    points = itertools.product(NETWORKS, (0.0, 0.2), (False, True), range(3))
    for name, group in itertools.groupby(list(points)[len(runs) :], lambda point: point[0]):
        build, dataset, _ = NETWORKS[name]
        rest, test = (images.load(args.data, dataset, split) for split in ("train", "test"))
        model = build(rest[0].shape[1:], 10)  # Its runs share it, and so share its traces.
        for _, noise, is_flat, seed in group:
            training = train(model, name, *rest, noise, seed, is_flat)
            run = {"network": name, "wrong labels": noise, "flat": is_flat, "seed": seed}
            runs.append(run | judge(model, training, rest, test, seed == 0))
            print(runs[-1], flush=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(runs[-1]) + "\n")
    for start in range(0, len(runs), 3):
        values = np.array([list(run.values())[4:7] for run in runs[start : start + 3]])
        print(
            *list(runs[start].values())[:3],
            values.mean(0),
            values.std(0, ddof=1) / 3**0.5,
            runs[start]["certificate"],
        )
