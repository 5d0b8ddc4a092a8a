"""What each of two workers does in `test_shards.py`. One process does the same with the union."""

import contextlib
import runpy
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import problems
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._curvature.ggn import Curvature

SCALE, CUT = 0.5, 90


def sorted_data(count, seed):
    """No shard is a fair sample of it."""
    x, y = problems.class_data(count, seed=seed)
    order = np.argsort(x[:, 0])
    return x[order], y[order]


X, Y = sorted_data(300, 0)
NEW = problems.class_data(20, seed=9)[0]


def network():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return problems.mlp(3, layers.Dense(4, "tanh"), layers.Dense(3), loss=loss)


def shard(index, *arrays, cut=CUT):
    """Worker None has the union."""
    rows = {0: slice(cut), 1: slice(cut, None), None: slice(None)}[index]
    return tuple(each[rows] for each in arrays)


def distributed(strategy, index, *arrays, cut=CUT):
    dataset = tf.data.Dataset.from_tensor_slices(shard(index, *arrays, cut=cut)).shuffle(99, 0)
    return strategy.distribute_datasets_from_function(lambda _: dataset.batch(32))


def variances(bayes):
    return problems.variance(bayes, NEW).tolist()


def laplace(model, method, **options):
    defaults = {"prior_scale": SCALE, "jit_compile": False, "num_samples": 256, "rtol": 0.01}
    return ctk.ConnectivityLaplace(model, method=method, **defaults | options)


def refusal(function, *args, **options):
    try:
        function(*args, **options)
    except ValueError as error:
        return str(error)
    return "no error"


def common(strategy, index, folder):
    with strategy.scope():
        model = network()
    exact, rto, found = laplace(model, "exact"), laplace(model, "rto", rank=20), {}
    forms = {
        "copies": (X, Y),
        "arrays": shard(index, X, Y),
        "an empty shard": (distributed(strategy, index, X, Y, cut=0),),
    }
    found["exact"] = {name: variances(problems.fit(exact, *each)) for name, each in forms.items()}
    found["count"] = exact.report.num_examples
    held = sorted_data(200, 1)
    exact.conformalize(*shard(index, *held), verbose=0)
    found["sets"] = exact.predict_set(NEW, 0.7).tolist()
    found["conformal"] = exact.report.num_conformal
    found["seen"] = refusal(exact.conformalize, *shard(index, X, Y), verbose=0)
    found["rto"] = variances(problems.fit(rto, distributed(strategy, index, X, Y)))
    weights = 1 + 5.0 * (X[:, 0] < -1)
    x, weight = shard(index, X, weights)
    options = {"sample_weight": weight, "rtol": 0.05, "jit_compile": False}
    sharpness = ctk.connectivity_sharpness(model, x, **options)
    found["sharpness"] = sharpness.value, sharpness.stderr, sharpness.num_examples
    if index is not None:
        noisy = tf.data.Dataset.from_tensor_slices((X + 0.01 * index, Y))
        x, y = shard(index, X, Y)
        found["refusals"] = {
            "overlap": refusal(exact.fit, X[: 100 + 200 * index], Y[: 100 + 200 * index]),
            "augmented": refusal(exact.fit, noisy),
            "one bad shard": refusal(exact.fit, x * (np.nan if index else 1), y),
            "one bad label": refusal(exact.fit, x, y + 3 * index, verbose=0),
            "predictions": refusal(exact.predict, x, verbose=0),
        }
        model.set_weights([weight + index for weight in model.get_weights()])
        found["refusals"]["weights"] = refusal(ctk.connectivity_sharpness, model, X)
    return found


def others(strategy, index, folder):
    with strategy.scope():
        model = network()
    data, held, found = shard(index, X, Y), sorted_data(200, 1), {}
    for method in ("kronecker", "diagonal", "low_rank"):
        found[method] = variances(problems.fit(laplace(model, method), *data))
    # The solver leaves out the whole of the first shard.
    x, y, weight = shard(index, X, Y, np.where(np.arange(len(X)) < len(X) // 2, 1e-9, 1))
    bayes = problems.fit(laplace(model, "rto", rank=20), x, y, sample_weight=weight)
    found["negligible"] = variances(bayes)
    tuned = laplace(model, "exact", prior_scale="auto")
    found["default width"] = variances(problems.fit(tuned, *data))
    problems.fit(tuned, *data, validation_data=shard(index, *held, cut=30))
    found["tuned"] = tuned.predict(NEW, verbose=0).tolist()
    found["loss"] = tuned.evaluate(*shard(index, *sorted_data(200, 2)), verbose=0)
    shifted = problems.fit(laplace(model, "exact", shift_mean=True), *data)
    found["mean"] = shifted.function_distribution(NEW).mean().numpy().tolist()
    found["fisher"] = np.concatenate(ctk.fisher_diagonal(model, *data), None).tolist()
    regression = laplace(model, "exact", likelihood="gaussian")
    found["noise"] = problems.fit(regression, *shard(index, X, X)).report.noise_scale

    for n in range(2) if not index else ():
        lines = [",".join(map(str, [*x, y])) for x, y in zip(*shard(n, X, Y), strict=True)]
        (folder / f"{n}.csv").write_text("\n".join(lines))
    ctk.fisher_diagonal(model, *data)  # No worker returns from this before the files are there.
    files = tf.data.Dataset.from_tensor_slices([str(folder / f"{n}.csv") for n in range(2)])
    rows = files.flat_map(tf.data.TextLineDataset).map(lambda s: tf.io.decode_csv(s, [0.0] * 4))
    dataset = rows.map(lambda *row: (tf.stack(row[:3]), row[3])).batch(32)
    by_file = strategy.experimental_distribute_dataset(dataset)
    found["files"] = variances(problems.fit(laplace(model, "exact"), by_file))

    rto, products, product = laplace(model, "rto", rank=2, num_samples=4), [], Curvature.product

    def interrupted(*args):
        products.append(1)
        return product(*args) if len(products) < 3 else 1 / 0

    with mock.patch.object(Curvature, "product", interrupted), contextlib.suppress(ArithmeticError):
        problems.fit(rto, *data, backup_dir=folder / "backup")
    found["resumed"] = variances(problems.fit(rto, *data, backup_dir=folder / "backup"))
    found["uninterrupted"] = variances(problems.fit(rto, *data))
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "multi_worker.py")
    return found | example["analyse"](strategy)[1]
