"""NLL and ECE against the prior's scale, on clean and noisy images (Figure 1)."""

import json
import warnings

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import softmax

import keras_ctk as ctk
from benchmarks.predictions._calibration_baselines import logits
from benchmarks.predictions._calibration_task import Task, parser, scores
from benchmarks.shared import images

SCALES, NOISE = np.logspace(-2.5, 1.5, 9), 0.15
WRAPPERS = {"Connectivity": ctk.ConnectivityLaplace, "Linearized": ctk.LinearizedLaplace}


def draw(figures, path):
    figure, grid = plt.subplots(2, 2, figsize=(8, 5.5), sharex=True, layout="constrained")
    for row, score in zip(grid, ("nll", "ece"), strict=True):
        for axes, kind in zip(row, ("clean", "noisy"), strict=True):
            for name in WRAPPERS:
                mean, error = np.array([each[kind][score] for each in figures[name]]).T
                axes.errorbar(SCALES, mean, error, marker=".", label=f"{name} Laplace")
            plain = figures["network"][kind][score][0]
            axes.axhline(plain, color="grey", linestyle="--", label="The network")
            axes.set(xscale="log", ylabel=f"{score.upper()}, {kind} images")
    for axes in grid[1]:
        axes.set_xlabel("prior scale α")
    grid[0, 0].legend()
    figure.savefig(path, dpi=110)


def main():
    args = parser(__doc__).parse_args()
    task = Task.of(args)
    model, (x, y) = task.trained(), task.parts["test"]
    noisy = np.clip(x + NOISE * np.random.default_rng(0).standard_normal(x.shape, "f"), 0, 1)

    def both(predict):
        return {"clean": scores(predict(x), y), "noisy": scores(predict(noisy), y)}

    def at(name, scale):
        path = task.folder / f"{name} {args.method} {scale:.3g}.json"
        if not path.exists():
            bayes = WRAPPERS[name](model, prior_scale=scale, method=args.method)
            bayes.fit(*task.parts["train"], verbose=0)
            path.write_text(json.dumps(both(lambda x: bayes.predict(x, verbose=0))))
        return json.loads(path.read_text())

    warnings.filterwarnings("ignore", ".*far less confident")  # That is what the figure shows.
    figures = {name: [at(name, scale) for scale in SCALES] for name in WRAPPERS}
    figures["network"] = both(lambda x: softmax(logits(model, x), -1))
    images.record(f"prior_sensitivity_{task.name}", {"method": args.method, **figures})
    draw(figures, images.FIGURES / f"prior_sensitivity_{task.name}.png")
