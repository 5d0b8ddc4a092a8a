"""The alternatives to a Laplace posterior. Each has a temperature tuned on the validation data."""

import json
import subprocess

import keras
import numpy as np
import scipy.optimize
from scipy.special import log_softmax, logsumexp, softmax

from benchmarks.predictions._calibration_task import label_losses
from benchmarks.shared.networks import MEMBERS

DRAWS, VOTERS = 16, 8


def logits(model, x):
    return model.predict(x, batch_size=256, verbose=0).astype(np.float64)


def pooled(members):
    return logsumexp(log_softmax(members, -1), 0) - np.log(len(members))


def with_temperature(task, predict):
    x, y = task.parts["validation"]
    held = predict(x)
    best = scipy.optimize.minimize_scalar(
        lambda log: label_losses(softmax(held / np.exp(log), -1), y).mean(), bounds=(-3, 3)
    )
    return task.on_each(lambda x: softmax(predict(x) / np.exp(best.x), -1))


def network(task, model):
    return task.on_each(lambda x: softmax(logits(model, x), -1))


def temperature_scaling(task, model):
    return with_temperature(task, lambda x: logits(model, x))


def mc_dropout(task):
    model = task.trained("dropout")
    return with_temperature(task, lambda x: pooled([logits(model, x) for _ in range(DRAWS)]))


def mc_batch_normalisation(task):
    """Each draw normalises with the statistics of one training batch (Teye et al., 2018)."""
    model, train = task.trained(), task.parts["train"][0]
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0

    def draw(x, seed):
        model(train[np.random.default_rng(seed).choice(len(train), 128, False)], training=True)
        return logits(model, x)

    return with_temperature(task, lambda x: pooled([draw(x, seed) for seed in range(DRAWS)]))


def batch_ensemble(task):
    model = task.trained("batch ensemble")

    def predict(x):
        each = logits(model, np.repeat(x, MEMBERS, 0)).reshape(len(x), MEMBERS, -1)
        return pooled(each.swapaxes(0, 1))

    return with_temperature(task, predict)


def deep_ensemble(task):
    models = [task.trained(seed=seed) for seed in range(MEMBERS)]
    return with_temperature(task, lambda x: pooled([logits(model, x) for model in models]))


def smoothed_votes(task, bayes):
    """The paper's rule: eight draws vote, and output variance scores unfamiliar inputs."""

    def draws(x):
        gaussian = bayes.function_distribution(x, "outputs")
        mean = gaussian.mean().numpy()
        return mean, gaussian.sample(VOTERS, seed=(0, 0)).numpy() - mean

    def votes(mean, deviations, spread):
        classes = mean.shape[-1]
        smoothing = 0.01 if classes <= 10 else 0.1
        shares = np.eye(classes)[(mean + spread * deviations).argmax(-1)].mean(0)
        return (1 - smoothing) * shares + smoothing / classes

    x, y = task.parts["validation"]
    held = draws(x)
    spread = min(np.logspace(-2, 1, 31), key=lambda s: label_losses(votes(*held, s), y).mean())
    found = task.on_each(draws)
    return {part: votes(*each, spread) for part, each in found.items()} | {
        f"{part} score": each[1].var(0).sum(-1) for part, each in found.items()
    }


def laplace_torch(task, model, python, structure):
    """Hand the weights and the data to `_calibration_peer.py`, in its own environment."""
    graph, arrays = [], {}
    for layer in model.layers[1:]:
        sources = [
            tensor._keras_history.operation.name for tensor in keras.tree.flatten(layer.input)
        ]
        strides = getattr(layer, "strides", (1,))
        graph.append([layer.name, type(layer).__name__, sources, strides[0]])
        arrays |= {f"{layer.name}/{n}": weight for n, weight in enumerate(layer.get_weights())}
    for part, (x, y) in task.parts.items():
        arrays |= {f"x_{part}": x} | ({} if y is None else {f"y_{part}": y})
    given, result = task.folder / "peer in.npz", task.folder / "peer out.npz"
    check = logits(model, task.parts["test"][0][:64])
    np.savez(given, graph=json.dumps(graph), check=check, **arrays)
    peer = "benchmarks.predictions._calibration_peer"
    subprocess.run([python, "-m", peer, given, result, structure], check=True)
    return dict(np.load(result))
