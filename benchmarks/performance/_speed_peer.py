"""Times laplace-torch on a Keras MLP's weights. `speed` runs it, in a PyTorch environment.

Each job first tries backends and batch sizes on a part of the data, and then times the fastest.
"""

import itertools
import json
import sys
import warnings

import numpy as np
import torch
from laplace import Laplace
from laplace.curvature import BackPackGGN, CurvlinopsGGN
from torch import nn

from benchmarks.shared.timing import seconds, timed

PREDICTED, REPEATS = 48, 3


def network(given):
    parts = []
    for n in range(0, sum(key.startswith("arr_") for key in given), 2):
        kernel, bias = (torch.tensor(given[f"arr_{n + i}"]) for i in (0, 1))
        parts += [nn.Linear(*kernel.shape), nn.ReLU()]
        parts[-2].load_state_dict({"weight": kernel.T, "bias": bias})
    return nn.Sequential(*parts[:-1]).eval()


class Batches(list):
    """Ready-made batches, since a `DataLoader` would spend longer collating than fitting."""

    def __init__(self, x, y, size):
        super().__init__(zip(x.split(size), y.split(size), strict=True))
        self.dataset = x


def fitted(given, job, backend, size, sampled, count=None):
    kinds = ("regression", "all", "full") if job == "full" else ("classification", "all", "kron")
    options = {"backend": backend, "backend_kwargs": {"stochastic": sampled}}
    posterior = Laplace(network(given), *kinds, **options)
    posterior.fit(Batches(*(torch.tensor(given[name][:count]) for name in "xy"), size))
    return posterior


def fastest(function, settings):
    def cost(setting):
        try:
            taken = min(seconds(lambda: function(*setting)) for _ in range(2))
            print(setting, f"{taken:.2f} s", file=sys.stderr)
            return taken
        except (NotImplementedError, ValueError, RuntimeError):
            return np.inf

    return min(settings, key=cost)


def main(path, job):
    given = dict(np.load(path))
    x_test, backends = torch.tensor(given["x_test"]), (CurvlinopsGGN, BackPackGGN)
    np.testing.assert_allclose(network(given)(x_test[:8]).detach(), given["check"], atol=1e-3)
    if job == "full":

        def run(backend, size, count=None):
            fitted(given, job, backend, size, False, count)(x_test)

        # The other backends took from twenty to thousands of times as long.
        settings = itertools.product([BackPackGGN], (512, 4096))
        best = fastest(lambda *s: run(*s, 4096), settings)
        found = {"fit": timed([lambda: run(*best)], REPEATS)[0].tolist(), "setting": best}
    else:
        settings = itertools.product(backends, (1024, 4096), (False, True))
        best = fastest(lambda *s: fitted(given, job, *s, 16384), settings)
        found = {"fit": timed([lambda: fitted(given, job, *best)], REPEATS)[0].tolist()}
        posteriors = {each: fitted(given, job, each, 1024, False, 1024) for each in backends}

        def predict(backend, size, count=PREDICTED):
            for batch in x_test[:count].split(size):
                posteriors[backend](batch, diagonal_output=True)

        quick = fastest(lambda *s: predict(*s, 16), itertools.product(posteriors, (1, 4, 16)))
        times = timed([lambda: predict(*quick)], REPEATS)[0] * len(x_test) / PREDICTED
        found |= {"predict": times.tolist(), "setting": best, "predict_setting": quick}
    print(json.dumps(found, default=lambda backend: backend.__name__))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
