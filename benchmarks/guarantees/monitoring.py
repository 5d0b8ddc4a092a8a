"""`Monitor` beside MAPIE's adaptive conformal inference and its test of exchangeability.

MAPIE gets the same standardised residuals, so the two differ only in their thresholds and bets. It
needs `mapie`, and `statsmodels` for the CO₂ series. `--only cost` needs an idle machine.
"""

import functools
import itertools
import json
import time
import tracemalloc
import warnings

import keras
import numpy as np
import scipy.ndimage
import scipy.signal
from keras import layers
from matplotlib import cbook
from sklearn.dummy import DummyRegressor

import keras_ctk as ctk
from benchmarks.shared import images

LENGTH, CHANGE, BATCH, STEP_SIZES = 2000, 600, 5, (0.001, 0.005, 0.02, 0.05)


def simulated(rng, scale):
    x = rng.normal(size=(len(scale), 4)).astype("float32")
    return x, np.sin(x[:, :1]) + x[:, 1:2] + 0.3 * scale[:, None] * rng.normal(size=(len(x), 1))


def windows(series, length, horizon):
    """Each window is centred on its last value."""
    found = np.lib.stride_tricks.sliding_window_view(series, length + horizon).astype("float32")
    found = found - found[:, length - 1, None]
    return found[:, :length], found[:, length:]


def posterior(x, y):
    """The last quarter is validation data."""
    keras.utils.set_random_seed(0)
    stack = keras.Input(x.shape[1:]), layers.Dense(16, "tanh"), layers.Dense(y.shape[1])
    model, cut = keras.Sequential(stack), len(x) * 3 // 4
    model.compile(keras.optimizers.Adam(0.01), "mse", steps_per_execution=8)
    model.fit(x[:cut], y[:cut], epochs=30, verbose=0)
    bayes = ctk.ConnectivityLaplace(model, jit_compile=False)
    bayes.fit(x[:cut], y[:cut], validation_data=(x[cut:], y[cut:]), verbose=0)
    return bayes


@functools.cache
def simulated_posterior():
    return posterior(*simulated(np.random.default_rng(0), np.ones(2000)))


def streams():
    """Yields each stream's name, posterior, calibration examples and examples."""
    from statsmodels.datasets import co2

    rng, t = np.random.default_rng(1), np.arange(LENGTH)
    scales = {"no drift": np.ones(LENGTH), "jump up": 3.0 ** (t >= CHANGE)}
    scales |= {"jump down": 1 / scales["jump up"], "ramp up": 3 ** (t / LENGTH)}
    scales["ramp down"] = 1 / scales["ramp up"]
    for name, scale in scales.items():
        yield name, simulated_posterior(), simulated(rng, np.ones(500)), simulated(rng, scale)
    volume = np.log(cbook.get_sample_data("goog.npz")["price_data"]["volume"])
    for name, series in (("volume", volume), ("CO₂", co2.load().data["co2"].interpolate().values)):
        x, y = windows(series, 20, 1)
        yield name, posterior(x[:300], y[:300]), (x[300:450], y[300:450]), (x[450:], y[450:])


def standardised(bayes, x, y):
    found = bayes.predict_distribution(x, verbose=0)
    return ((y - found.mean().numpy()) / found.stddev().numpy())[:, 0], found.stddev().numpy()[:, 0]


def served(count, delay, predict, observe):
    """Returns the lower and upper ends that were issued. Labels come in batches, and late."""
    ends = []
    for start in range(0, count, BATCH):
        ends.append(predict(np.arange(start, min(start + BATCH, count))))
        if start >= delay:
            observe(np.arange(start - delay, min(start - delay + BATCH, count)))
    return np.concatenate(ends).T


def ours(bayes, x, y, delay):
    monitor = ctk.Monitor(bayes)

    def predict(rows):
        issued = monitor.predict(x[rows])
        return np.hstack([issued.lower, issued.upper]) - issued.prediction

    return served(len(x), delay, predict, lambda rows: monitor.observe(rows, y[rows]))


def mapie(calibration, z, delay, step, renews):
    """With `renews`, new scores also replace the oldest calibration scores."""
    from mapie.regression import TimeSeriesRegressor

    zero = DummyRegressor(strategy="constant", constant=0.0).fit([[0]], [0])
    peer = TimeSeriesRegressor(zero, method="aci", cv="prefit")
    peer.fit(calibration[:, None], calibration)
    level = {"confidence_level": 0.9}

    def observe(rows):
        peer.adapt_conformal_inference(z[rows, None], z[rows], step, **level)
        if renews:
            peer.update(z[rows, None], z[rows])

    return served(
        len(z),
        delay,
        lambda rows: peer.predict(z[rows, None], allow_infinite_bounds=True, **level)[1][..., 0],
        observe,
    )


def judged(ends, errors, widest):
    """In the interval score, an infinite end is replaced by that of the largest earlier score."""
    inside = (ends[0] <= errors) & (errors <= ends[1])
    lower, upper = np.where(np.isfinite(ends), ends, [-widest, widest])
    score = upper - lower + 20 * (np.maximum(lower - errors, 0) + np.maximum(errors - upper, 0))
    found = {"coverage": inside.mean(), "score": score.mean(), "infinite": np.isinf(ends).mean()}
    if len(errors) == LENGTH:
        found["200 to 600 after the change"] = inside[CHANGE + 200 : CHANGE + 600].mean()
    return {name: round(float(value), 4) for name, value in found.items()}


def coverage(args):
    found = {}
    for (name, bayes, calibration, (x, y)), delay in itertools.product(streams(), (0, 30)):
        bayes.conformalize(*calibration, verbose=0)
        known, (z, scale) = standardised(bayes, *calibration)[0], standardised(bayes, x, y)
        widest = (
            scale
            * np.maximum.accumulate(np.abs(np.r_[known, z]))[len(known) - 1 - delay :][: len(z)]
        )
        row = {"ours": judged(ours(bayes, x, y, delay), z * scale, widest)}
        for step, renews in itertools.product(STEP_SIZES, (False, True)):
            ends = scale * mapie(known, z, delay, step, renews)
            row[f"MAPIE {step}" + ", renewed" * renews] = judged(ends, z * scale, widest)
        found[f"{name}, delay {delay}"] = row
    return found


def fed(monitor, x, y):
    monitor.observe(monitor.predict(x, verbose=0).ids, y)
    return monitor.status()


def false_alarms(args):
    """The windows are of a stationary series, with 24 steps of input and 4 of output."""
    rng, found = np.random.default_rng(2), {}
    kinds = {
        "independent": lambda n: simulated(rng, np.ones(n)),
        "windows": lambda n: windows(
            scipy.signal.lfilter([1], [1, -0.9], rng.normal(size=n + 127))[100:], 24, 4
        ),
    }
    for name, draw in kinds.items():
        bayes, alarms = posterior(*draw(2000)), []
        for seed in range(200):
            bayes.conformalize(*draw(500), verbose=0)
            status = fed(ctk.Monitor(bayes, seed=seed), *draw(10_000))
            alarms.append([status.input_evidence, status.error_evidence])
        for rate in (0.01, 0.05):
            found[f"{name}, inputs and errors, at {rate}"] = np.sum(
                np.array(alarms) >= 1 / rate, 0
            ).tolist()
    return found


def delays(args):
    """The median over 15 streams, in labels. It is 3,000 where there is no alarm by then."""
    from mapie.exchangeability_testing import OnlineMartingaleTest

    rng, bayes, found = np.random.default_rng(3), simulated_posterior(), {}
    for quiet, factor in itertools.product((100, 10_000), (1.3, 2, 0.5)):
        waits = []
        for seed in range(15):
            held = simulated(rng, np.ones(500))
            x, y = simulated(rng, np.r_[np.ones(quiet), np.full(3000, factor)])
            bayes.conformalize(*held, verbose=0)
            monitor, own = ctk.Monitor(bayes, seed=seed), quiet
            status = fed(monitor, x[:quiet], y[:quiet])
            while not status.error_alarm and own < len(x):
                status, own = fed(monitor, x[own : own + 10], y[own : own + 10]), own + 10
            scores = np.abs(np.r_[standardised(bayes, *held)[0], standardised(bayes, x, y)[0]])
            peer = OnlineMartingaleTest(task="regression", test_level=0.01, random_state=seed)
            for end in range(500, len(scores)):
                p = peer.compute_p_value(scores[end], scores[:end])
                if peer.update_simple_jumper_martingale(p) > 100:
                    break
            waits.append([own - quiet, 10 * np.ceil((end - 499 - quiet) / 10)])
        found[f"noise × {factor} after {quiet}, ours and MAPIE"] = np.median(waits, 0).tolist()
    return found


def corruptions(x):
    rng = np.random.default_rng(4)
    for level in (1, 2, 3):
        yield np.clip(x + 0.1 * level * rng.normal(size=x.shape), 0, 1).astype("float32")
        yield scipy.ndimage.gaussian_filter(x, (0, 0.7 * level, 0.7 * level, 0))
        yield x * (1 - 0.25 * level)
        yield np.roll(x, level, 2)
        yield x * (np.arange(28) >= 5 * level)[:, None, None]


def classifier(folder, model):
    x, y = images.load(folder, "fashion_mnist", "train")
    model.fit(x[:10_000], y[:10_000], 64, 6, verbose=0)
    bayes = ctk.ConnectivityLaplace(model, method="kronecker")
    bayes.fit(x[:10_000], y[:10_000], validation_data=(x[-1000:], y[-1000:]), verbose=0)
    bayes.conformalize(x[-3000:-1000], y[-3000:-1000], verbose=0)
    return bayes, (x[-3000:-1000], y[-3000:-1000])


def accuracy(args):
    """The mean absolute error over 15 corruptions of 400 images. ATC is Garg et al.'s method."""
    x, y = (each[:400] for each in images.load(args.data, "fashion_mnist", "test"))
    keras.utils.set_random_seed(0)
    found = {}
    for name, model in (("MLP", images.mlp(256, 128)), ("CNN", images.cnn())):
        (bayes, held), rows = classifier(args.data, model), []
        p = bayes.predict(held[0], verbose=0)
        threshold = np.quantile(p.max(1), np.mean(p.argmax(1) != held[1]))
        for changed in corruptions(x):
            monitor = ctk.Monitor(bayes)
            p, own = monitor.predict(changed, verbose=0).prediction, model(changed).numpy()
            estimates = (
                monitor.status().estimated_accuracy,
                p.max(1).mean(),
                np.mean(p.max(1) > threshold),
            )
            errors = np.subtract(estimates, np.mean(p.argmax(1) == y))
            rows.append([*errors, own.max(1).mean() - np.mean(own.argmax(1) == y)])
        names = "ours", "mean probability", "ATC", "the network's confidence"
        found[name] = dict(zip(names, np.abs(rows).mean(0).round(4).tolist(), strict=True))
    return found


def cost(args):
    """Milliseconds for `predict_set`, and the median ratio to it of `predict` with `observe`."""
    x, y = images.load(args.data, "fashion_mnist", "test")
    models = {"MLP": classifier(args.data, images.mlp(256, 128))}
    models["distilled MLP"] = models["MLP"][0].distill(x[-3000:], verbose=0), models["MLP"][1]
    models["distilled MLP"][0].conformalize(*models["MLP"][1], verbose=0)
    models["CNN"], found = classifier(args.data, images.cnn()), {}
    for (name, (bayes, _)), size in itertools.product(models.items(), (1, 256)):
        monitor, times = ctk.Monitor(bayes), []
        for rows in np.arange(size * (6 if name == "CNN" and size > 1 else 30)).reshape(-1, size):
            start, _ = time.perf_counter(), bayes.predict_set(x[rows], 0.9, verbose=0)
            middle = time.perf_counter()
            monitor.observe(monitor.predict(x[rows], verbose=0).ids, y[rows])
            times.append(
                [1000 * (middle - start), (time.perf_counter() - middle) / (middle - start)]
            )
        found[f"{name}, batch {size}"] = np.median(times[1:], 0).round(2).tolist()
    rng, bayes, sizes = np.random.default_rng(5), simulated_posterior(), []
    bayes.conformalize(*simulated(rng, np.ones(500)), verbose=0)
    monitor = ctk.Monitor(bayes)
    tracemalloc.start()
    for _ in range(500):  # Half of the labels never come.
        inputs, labels = simulated(rng, np.ones(2000))
        monitor.observe(monitor.predict(inputs, verbose=0).ids[::2], labels[::2])
        sizes.append(round(tracemalloc.get_traced_memory()[0] / 2**20, 1))
    return found | {"MiB after each 100,000 examples": sizes[49::50]}


PARTS = {each.__name__: each for each in (coverage, false_alarms, delays, accuracy, cost)}


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args, path = parser.parse_args(), images.RESULTS / "monitoring.json"
    warnings.simplefilter("ignore")
    for name in args.only:
        found = {name: PARTS[name](args)}
        print(found, flush=True)
        earlier = json.loads(path.read_text("utf-8")) if path.exists() else {}
        images.record("monitoring", earlier | found, show=False)
