"""The speed of products with G and of RTO. These reach inside the package, to time one part."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

import keras_ctk as ctk
from benchmarks.performance._speed_baselines import Algorithm1, gradient_pass
from benchmarks.shared import images
from benchmarks.shared.timing import compared, seconds, timed
from keras_ctk._curvature.options import open_curvature
from keras_ctk._curvature.sketch import Sketch
from keras_ctk._linalg.cg import conjugate_gradients

SAMPLES, FOLLOWED, MOST_PASSES, TOLERANCE = 32, 2, 200, 0.05
NOISE = np.ones(1)
BUILDERS = {"MLP": lambda: images.mlp(256, 128), "CNN": images.cnn}
EPOCHS = {"MLP": 10, "CNN": 3}


def trained(name, x, y):
    """Returns one of the two networks, trained and ending at the logits."""
    keras.utils.set_random_seed(0)
    model, path = BUILDERS[name](), images.work("speed") / f"{name}.npz"
    images.train_once(model, path, x, y, 128, EPOCHS[name])
    model.layers[-1].activation = keras.activations.linear
    model.compile(loss=images.CROSS_ENTROPY)
    return model


def curvature_of(model, x, y, **settings):
    curvature = open_curvature(model, x, y, "connectivity", None)
    settings = dataclasses.replace(curvature.settings, **settings)
    return dataclasses.replace(curvature, settings=settings).with_totals()


def product(model, x, y, repeats):
    curvature = curvature_of(model, x, y, num_samples=SAMPLES)
    vectors = tf.random.stateless_normal([SAMPLES, curvature.linear.size], [0, 0])
    ours, baseline = timed(
        [lambda: curvature.product(vectors, NOISE), gradient_pass(model, x, y)], repeats
    )
    return compared(ours, SAMPLES * baseline, examples=len(x))


def rto(model, x, y, x_test):
    """Errors are those of the samples' logits on `x_test`, against a converged solve."""

    def fit(**options):
        bayes = ctk.ConnectivityLaplace(model, method="rto", prior_scale=1.0, **options)
        bayes.fit(x, y, verbose=0)
        return bayes

    def logits(bayes):
        return bayes.function_distribution(x_test, "joint").parameters["root"].numpy()

    def error(found, truth):
        return float(np.linalg.norm(found - truth) / np.linalg.norm(truth))

    fits = []
    [ours] = timed([lambda: fits.append(fit())], 2)
    own_error = error(logits(fits[-1]), logits(fit(rtol=0.005)))

    # Its samples are independent, so a few are followed, and a pass is timed with all of them.
    few = Algorithm1(model, x, FOLLOWED)
    truth = few.outputs(_solved(model, x, y, few.right_hand_side()), x_test)

    def errors(rate, count):
        return [error(few.outputs(each, x_test), truth) for each in few.passes(rate, count)]

    tried = {rate: errors(rate, 25)[-1] for rate in (0.01, 0.03, 0.1, 0.3)}
    curve = errors(min(tried, key=tried.get), MOST_PASSES)
    needed = next((n for n, each in enumerate(curve, 1) if each <= TOLERANCE), MOST_PASSES)
    passes = Algorithm1(model, x, SAMPLES).passes(0.01, 4)
    baseline = [needed * seconds(lambda: next(passes)) for _ in range(4)]
    return compared(
        ours,
        baseline,
        examples=len(x),
        passes=fits[-1].report.passes,
        error=own_error,
        baseline_passes=needed,
        baseline_error=curve[needed - 1],
        baseline_errors_after_25_passes=tried,
    )


def _solved(model, x, y, right):
    curvature = curvature_of(model, x, y, rank=2000)
    states = conjugate_gradients(
        lambda vectors: vectors + curvature.product(vectors, NOISE)[0],
        Sketch(curvature, NOISE, 1.0).preconditioner(NOISE),
        0 * right,
        right,
        xla=False,
    )
    solution = next(s for s in states if tf.norm(s.residual) < 1e-4 * tf.norm(right)).solution
    parts = zip(*map(curvature.linear.network.split, solution), strict=True)
    return [tf.stack(part) for part in parts]
