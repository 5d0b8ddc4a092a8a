"""laplace-torch on a Keras model's weights. `calibration` runs it, in a PyTorch environment.

The prior precision is the best on the validation data of a grid like laplace-torch's own, and the
prediction is its default, the probit approximation of the linearised network.
"""

import json
import math
import sys

import numpy as np
import torch
from laplace import Laplace
from torch import nn
from torch.nn import functional

PRECISIONS = torch.logspace(-4, 5, 37)


class Translated(nn.Module):
    def __init__(self, given):
        super().__init__()
        self.graph, self.parts = json.loads(str(given["graph"])), nn.ModuleDict()
        for name, kind, _, stride in self.graph:
            weights = [torch.tensor(given[key]) for key in given if key.startswith(f"{name}/")]
            if kind == "Dense":
                part, weights[0] = nn.Linear(*weights[0].shape), weights[0].T
            elif kind == "Conv2D":
                size, _, before, after = weights[0].shape
                part = nn.Conv2d(before, after, size, stride, bias=False)
                weights[0] = weights[0].permute(3, 2, 0, 1)
            elif kind == "BatchNormalization":
                # The Kronecker factors cover dense and convolutional layers only.
                part = nn.BatchNorm2d(len(weights[0]), eps=1e-3).requires_grad_(False)
            else:
                continue
            for target, weight in zip(part.state_dict().values(), weights, strict=False):
                target.copy_(weight)
            self.parts[name] = part

    def forward(self, images):
        found = {}
        for name, kind, sources, stride in self.graph:
            x, *others = [found.get(source, images.permute(0, 3, 1, 2)) for source in sources]
            if kind == "Conv2D":
                pad = max(self.parts[name].kernel_size[0] - stride, 0)
                x = functional.pad(x, [pad // 2, pad - pad // 2] * 2)
            found[name] = self.parts[name](x) if name in self.parts else _PLAIN[kind](x, *others)
        return found[name]


_PLAIN = {
    "ReLU": torch.relu,
    "Add": torch.add,
    "Flatten": lambda x: x.permute(0, 2, 3, 1).flatten(1),
    "MaxPooling2D": lambda x: functional.max_pool2d(x, 2),
    "GlobalAveragePooling2D": lambda x: x.mean((2, 3)),
}


def kronecker_variances(posterior, x):
    """Under every precision at once; a call of laplace-torch for each would take hours."""
    jacobians, _ = posterior.backend.jacobians(x)
    rows, start, total = jacobians.detach().flatten(0, 1), 0, 0
    for bases, values in zip(posterior.H.eigenvectors, posterior.H.eigenvalues, strict=True):
        shape = [len(each) for each in values]
        block = rows[:, start : (start := start + math.prod(shape))].reshape(-1, *shape) @ bases[-1]
        block = bases[0].T @ block if len(bases) == 2 else block
        spectrum = torch.outer(*values) if len(bases) == 2 else values[0]
        total = total + block.flatten(1) ** 2 @ (1 / (spectrum.reshape(-1, 1) + PRECISIONS))
    return total.T.reshape(len(PRECISIONS), len(x), -1)


def main(given, result, structure):
    given = dict(np.load(given))
    model = Translated(given).eval()
    x = {key[2:]: torch.tensor(value) for key, value in given.items() if key.startswith("x_")}
    y = {key[2:]: torch.tensor(value).long() for key, value in given.items() if key[:2] == "y_"}
    np.testing.assert_allclose(model(x["test"][:64]).detach(), given["check"], atol=1e-3)
    weights = "all" if structure == "kron" else "last_layer"
    posterior = Laplace(model, "classification", weights, structure)
    train = torch.utils.data.TensorDataset(x["train"], y["train"])
    posterior.fit(torch.utils.data.DataLoader(train, batch_size=128))

    def own(batch, precision):
        posterior.prior_precision = precision
        try:
            return posterior(batch).detach()
        except torch.linalg.LinAlgError:  # The least precisions are singular in float32.
            return torch.full_like(model(batch).detach(), 1e-9)

    def under_each(batch):
        if structure != "kron":
            return torch.stack([own(batch, precision) for precision in PRECISIONS])
        shrink = (1 + math.pi / 8 * kronecker_variances(posterior, batch)).rsqrt()
        return (model(batch).detach() * shrink).softmax(-1)

    size = 8 if structure == "kron" else 500
    held = torch.cat([under_each(batch) for batch in x["validation"].split(size)], 1)
    best = held[:, torch.arange(held.shape[1]), y["validation"]].log().mean(1).argmax()
    print(f"laplace-torch, {structure}: prior precision {PRECISIONS[best]:.3g}")
    np.testing.assert_allclose(
        held[best, :4], own(x["validation"][:4], PRECISIONS[best]), atol=1e-3
    )

    def predict(batch):
        return under_each(batch)[best] if structure == "kron" else own(batch, PRECISIONS[best])

    parts = ("test", "unfamiliar")
    np.savez(result, **{p: torch.cat([predict(b) for b in x[p].split(size)]) for p in parts})


if __name__ == "__main__":
    main(*sys.argv[1:])
