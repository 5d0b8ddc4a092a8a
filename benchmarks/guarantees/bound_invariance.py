"""The CTK and NTK bounds as weights before batch normalisation scale (Table 1).

Each row is kept under `benchmarks/work/`, so the script resumes where it stopped.
"""

import json

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_ctk as ctk
from benchmarks.shared import images
from benchmarks.shared.networks import resnet, resnet18


def small_resnet(shape, classes):
    """On images pooled to half their size."""
    inputs = keras.Input(shape)
    pooled = keras.layers.AveragePooling2D(2)(inputs)
    return keras.Model(inputs, resnet(pooled.shape[1:], classes, widths=(8, 16, 32))(pooled))


SCALES, SPACES = (0.5, 1, 2, 4), {"connectivity": "CTK", "weights": "NTK"}
NETWORKS = {"resnet": small_resnet, "resnet18": resnet18}
SPECTRUM_EXAMPLES, POINTS = 500, np.logspace(-2, 7, 46)


def trained(args, x, y, folder):
    keras.utils.set_random_seed(0)
    classes = int(y.max()) + 1
    model = NETWORKS[args.network](x.shape[1:], classes)
    rate = keras.optimizers.schedules.CosineDecay(1e-2, args.epochs * -(-len(x) // 128))
    model.compile(keras.optimizers.AdamW(rate, 0.05), "mse")
    labels = np.eye(classes, dtype="f")[y]
    return images.train_once(model, folder / "model.npz", x, labels, 128, args.epochs)


def measure(model, space, held, test, prior_data, args):
    result = ctk.pac_bayes_bound(
        model,
        *held,
        delta=0.1,
        certified=False,
        prior_scale=0.1,
        noise_scale=1.0,
        likelihood="one_hot",
        prior_data=prior_data,
        space=space,
        method="rto",
        num_samples=8,
        max_iterations=args.max_iterations,
        verbose=0,
    )
    result.posterior.compile(metrics=[ctk.metrics.GibbsError()])
    trace = ctk.connectivity_sharpness(model, held[0], space=space)
    spectrum = ctk.kernel_spectrum(model, held[0][:SPECTRUM_EXAMPLES], space=space)
    fields = ("perturbation_kl", "sharpness_kl", "kl_stderr", "kl", "empirical_error", "bound")
    return {name: getattr(result, name) for name in (*fields, "holdout_bound", "vacuous")} | {
        "trace": [trace.total, trace.stderr * trace.num_examples],
        "test_error": result.posterior.evaluate(*test, verbose=0)[1],
        "converged": result.posterior.report.converged,
        "passes": result.posterior.report.passes,
        "density": spectrum.density(POINTS).round(7).tolist(),
    }


def draw(figures, path):
    figure, row = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    for axes, name in zip(row, SPACES.values(), strict=True):
        for scale, style in zip(SCALES, ("-", "--", "-.", ":"), strict=True):
            axes.plot(POINTS, figures[name][scale]["density"], style, label=f"scale {scale}")
        axes.set(xscale="log", yscale="log", ylim=(1e-4, 2), xlabel=f"eigenvalue of the {name}")
    row[0].set_ylabel("share per decade")
    row[0].legend()
    figure.savefig(path, dpi=110)


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--network", default="resnet", choices=NETWORKS)
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--prior-examples", type=int, default=45_000, help="5000 for Table 8")
    parser.add_argument("--prior-data", action="store_true", help="the posterior learns from both")
    parser.add_argument("--max-iterations", type=int, default=40)
    args = parser.parse_args()
    name = f"bound_invariance_{args.network}_{args.dataset}_{args.prior_examples}"
    name += "_both" * args.prior_data
    folder, cut = images.work(name), args.prior_examples
    (x, y), test = (images.load(args.data, args.dataset, split) for split in ("train", "test"))
    model, prior_data = trained(args, x[:cut], y[:cut], folder), (x[:cut], y[:cut])
    figures = {kernel: {} for kernel in SPACES.values()}
    for scale in SCALES:
        scaled = ctk.rescale.before_normalization(model, scale)
        for space, kernel in SPACES.items():
            path = folder / f"{kernel} {scale}.json"
            if not path.exists():
                data = (x[cut:], y[cut:]), test, prior_data if args.prior_data else None
                path.write_text(json.dumps(measure(scaled, space, *data, args)))
            figures[kernel][scale] = json.loads(path.read_text())
            print(kernel, scale, path.read_text()[:400], flush=True)
    images.record(name, figures)
    draw(figures, images.FIGURES / f"{name}.png")
