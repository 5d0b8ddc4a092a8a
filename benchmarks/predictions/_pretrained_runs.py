"""The steps of the `pretrained` benchmark for one task and seed. Each has a process of its own."""

import keras
import numpy as np
import scipy.optimize
import scipy.stats
import tensorflow as tf
from scipy.special import log_softmax, logsumexp

import keras_ctk as ctk
from benchmarks.predictions._pretrained_tasks import TASKS, for_keras
from benchmarks.shared import images
from benchmarks.shared.timing import peak_gib, seconds, timed

DRAWS, NEIGHBOUR, FAMILIAR = 8, 10, 300


def _path(name, seed, ending):
    return images.work("pretrained") / f"{name}_{seed}_{ending}"


def _tuned(name, seed):
    model = TASKS[name].model()
    model.set_weights(list(np.load(_path(name, seed, "weights.npz")).values()))
    return model


def fine_tuning(folder, name, seed):
    keras.utils.set_random_seed(seed)
    task = TASKS[name]
    model, (x, y) = task.model(), task.data(folder, seed).train
    options = {"batch_size": task.batch_size, "epochs": task.epochs, "verbose": 0}
    took = seconds(lambda: model.fit(for_keras(x), y, **options))
    found = {"seconds": round(took, 1), "peak_gib": peak_gib()}
    np.savez(_path(name, seed, "weights.npz"), *model.get_weights())
    return found


def fit(folder, name, seed):
    model, data = _tuned(name, seed), TASKS[name].data(folder, seed)
    bayes = ctk.ConnectivityLaplace(model)
    took = seconds(lambda: bayes.fit(*data.train, validation_data=data.validation, verbose=0))
    found = {"seconds": round(took, 1), "peak_gib": peak_gib(), "method": bayes.report.method}
    files = [_path(name, seed, f"{kind}.keras") for kind in ("posterior", "model")]
    bayes.save(files[0])
    model.save(files[1])  # Its optimizer has no state yet.
    x = for_keras(data.test[0][:64])
    ours, own = timed([lambda f=f: f.predict(x, verbose=0) for f in (bayes, model)], 1)[:, 1]
    file_ratio = files[0].stat().st_size / files[1].stat().st_size
    return found | {
        "file_ratio": round(file_ratio, 3),
        "prediction_ratio": round(float(ours / own), 1),
    }


def _nll(logs, y):
    return float(-logs[np.arange(len(y)), y].mean())


def _with_temperature(logits, data):
    """Returns the test NLL at the temperature that is best on the validation data."""
    held, test = logits(data.validation[0]), logits(data.test[0])
    best = scipy.optimize.minimize_scalar(
        lambda log: _nll(log_softmax(held / np.exp(log), -1), data.validation[1]), bounds=(-3, 3)
    )
    return _nll(log_softmax(test / np.exp(best.x), -1), data.test[1])


def _in_batches(model, preprocessor, training=False):
    """Returns a function of raw inputs. Only dropout reads `training`: the norms are frozen."""
    call = tf.function(lambda x: model(x, training=training))

    def outputs(x):
        parts = (preprocessor(for_keras(x[start : start + 50])) for start in range(0, len(x), 50))
        return np.concatenate([call(each) for each in parts], dtype=float)

    return outputs


def _aurocs(score, data):
    low = score(data.test[0][:FAMILIAR])
    highs = {kind: score(x) for kind, x in data.foreign.items()}
    return {
        kind: round(scipy.stats.mannwhitneyu(high, low).statistic / len(high) / len(low), 4)
        for kind, high in highs.items()
    }


def quality(folder, name, seed):
    model, data = _tuned(name, seed), TASKS[name].data(folder, seed)
    bayes, (x, y) = keras.saving.load_model(_path(name, seed, "posterior.keras")), data.test
    last = ctk.ConnectivityLaplace(model, subset="last_layer")
    last.fit(*data.train, validation_data=data.validation, verbose=0)
    plain, dropped = (_in_batches(model, model.preprocessor, each) for each in (False, True))

    def averaged(x):
        return logsumexp([log_softmax(dropped(x), -1) for _ in range(DRAWS)], 0)

    logits = plain(x)
    nll = {
        "network": _nll(log_softmax(logits, -1), y),
        "temperature": _with_temperature(lambda part: logits if part is x else plain(part), data),
        "mc_dropout": _with_temperature(averaged, data),
        "last_layer": _nll(np.log(last.predict(x, verbose=0)), y),
        "default": _nll(np.log(bayes.predict(x, verbose=0)), y),
    }
    features = _in_batches(TASKS[name].pooled(model), model.preprocessor)
    known = keras.utils.normalize(features(data.train[0]))

    def neighbours(x):
        return np.sort(-keras.utils.normalize(features(x)) @ known.T)[:, NEIGHBOUR - 1]

    return {
        "accuracy": float(np.mean(logits.argmax(-1) == y)),
        "nll": {method: round(value, 4) for method, value in nll.items()},
        "familiarity": _aurocs(lambda x: -bayes.familiarity(x, verbose=0), data),
        "neighbours": _aurocs(neighbours, data),
    }
