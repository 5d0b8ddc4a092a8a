"""Calibration, and detecting unfamiliar images, against baselines (Tables 4, 9).

Networks and predictions are kept under `benchmarks/work/`, so a run resumes where it stopped.
"""

import functools

import numpy as np
import scipy.special
import scipy.stats

import keras_ctk as ctk
from benchmarks.predictions import _calibration_baselines as baselines
from benchmarks.predictions._calibration_task import Task, label_losses, parser, scores
from benchmarks.shared import images


def methods(task, args):
    model = task.trained()

    @functools.lru_cache(1)
    def fitted(wrapper, network, tuned):
        bayes = wrapper(network, method=args.method, prior_scale="auto" if tuned else 1.0)
        held = task.parts["validation"] if tuned else None
        bayes.fit(*task.parts["train"], validation_data=held, verbose=0)
        print(bayes.report)
        return bayes

    def ours(*arguments):
        bayes = fitted(*arguments)
        return task.on_each(lambda x: bayes.predict(x, verbose=0))

    connectivity, linearized = ctk.ConnectivityLaplace, ctk.LinearizedLaplace
    table = {
        "The network": lambda: baselines.network(task, model),
        "Temperature scaling": lambda: baselines.temperature_scaling(task, model),
        "Connectivity Laplace": lambda: ours(connectivity, model, True),
        "Connectivity Laplace, prior_scale=1": lambda: ours(connectivity, model, False),
        "Connectivity Laplace, the paper's votes": lambda: baselines.smoothed_votes(
            task, fitted(connectivity, model, False)
        ),
        "Linearized Laplace": lambda: ours(linearized, model, True),
        "MC dropout": lambda: baselines.mc_dropout(task),
        "Batch ensemble": lambda: baselines.batch_ensemble(task),
        "Deep ensemble": lambda: baselines.deep_ensemble(task),
    }
    if task.network != "mlp":
        table["MC batch normalisation"] = lambda: baselines.mc_batch_normalisation(task)
    if args.peer:
        peer = functools.partial(baselines.laplace_torch, task, model, args.peer)
        table["laplace-torch, last layer"] = lambda: peer("full")
        table["laplace-torch, Kronecker"] = lambda: peer("kron")
    return table


def main():
    options = parser(__doc__)
    options.add_argument("--peer", help="the Python of an environment that has laplace-torch")
    args = options.parse_args()
    task, figures, losses = Task.of(args), {}, {}
    y = task.parts["test"][1]
    for name, method in methods(task, args).items():
        path = task.folder / f"{name}.npz"
        if not path.exists():
            np.savez(path, **method())
        found = dict(np.load(path))
        ranks = [
            found.get(f"{part} score", scipy.special.entr(found[part]).sum(1))
            for part in ("test", "unfamiliar")
        ]
        figures[name], losses[name] = (
            scores(found["test"], y, *ranks),
            label_losses(found["test"], y),
        )
        print(name, figures[name], flush=True)
    for name, each in losses.items():
        gaps = (each - losses["Connectivity Laplace"]).astype(float)
        figures[name]["nll over ours"] = [round(gaps.mean(), 4), round(scipy.stats.sem(gaps), 4)]
    images.record(f"calibration_{task.name}", {"method": args.method, "scores": figures})
