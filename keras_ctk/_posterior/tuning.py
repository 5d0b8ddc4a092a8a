"""Tuning on validation data, with no further solve.

A covariance that can be is rescaled to each candidate α and σ. Finished samples can only be scaled,
and are then no longer the posterior at any α, so that factor is kept apart as the "spread". Each
validation batch goes through the network once.

The defaults and, if α is free, plain temperature scaling are among the candidates: the result is
never worse than either on the validation data.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ggn import Curvature, Settings
from keras_ctk._curvature.labelling import Labeller
from keras_ctk._data.batch import Batch, Reservoir, join
from keras_ctk._data.examples import Examples
from keras_ctk._data.monitor import Monitor
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._likelihoods.classes import narrow_root
from keras_ctk._posterior.calibration import LOG_LIMIT, CalibrationFit, HeadTuner
from keras_ctk._posterior.diagnostics import warn_if_collapsed
from keras_ctk._posterior.predictor import Predictor
from keras_ctk._posterior.prior import Prior

_MOST_ROWS = 2**15
"""A random sample of so many labels is plenty for a few parameters."""
_USUAL_EVALUATIONS = 50


def tune(
    predictor: Predictor, validation: Examples, prior: Prior, curvature: Curvature
) -> Predictor:
    """The predictor with the scales and calibrations that predict the validation data best."""
    settings, monitor = curvature.settings, curvature.monitor
    recorded = _record(predictor, validation, settings, monitor)
    heads = [HeadTuner(each, settings, monitor) for each in predictor.likelihoods]

    def candidate(factors: Array) -> Iterator[tuple[HeadTuner, Batch, Calibration]]:
        """With α and σ multiplied by these."""
        covariance = predictor.covariance.rescaled(*factors)
        for head, rows, start in zip(heads, recorded, predictor.calibrations, strict=True):
            mean, root = rows.x
            scales = covariance.root_scales(root.shape[-1])
            root = narrow_root(tf.constant(root if scales is None else root * scales)).numpy()
            rows = rows._replace(x=(mean, root))
            yield head, rows, start._replace(noise=start.noise * factors[1])

    faultless = list(itertools.starmap(HeadTuner.makes_no_error, candidate(np.ones(2))))
    if any(faultless):
        warn(
            "Every validation label is classified correctly, so tuning would push all "
            "probabilities to 0 or 1. That output keeps its defaults. Use more validation data."
        )
    auto_noise, tune_prior = np.isnan(settings.noise), prior.rule == "tuned"
    parameters = [
        head.likelihood.tuned_parameters(rows.y.shape[-1])
        for head, rows in zip(heads, recorded, strict=True)
    ]
    one_noise = len(heads) == 1 and auto_noise[0] and not parameters[0].get("noise")
    # μ belongs to the α and σ that it was solved for.
    rescalable = predictor.covariance.root_scales(recorded[0].x[1].shape[-1]) is not None
    searched = np.array([tune_prior, one_noise])
    searched &= rescalable and predictor.mean is None and not any(faultless)
    free = []
    for names, auto, skip in zip(parameters, auto_noise, faultless, strict=True):
        wanted = {"noise": auto and not searched[1], "spread": tune_prior and not searched[0]}
        free.append([] if skip else [n for n in names if wanted.get(n, n != "bias")])

    def factors_at(logs: Array) -> Array:
        factors = np.ones(2)
        factors[searched] = np.exp(logs)
        return factors

    def fits_at(logs: Array) -> list[tuple[Batch, CalibrationFit]]:
        parts = zip(candidate(factors_at(logs)), free, strict=True)
        return [(rows, head.best(rows, start, names)) for (head, rows, start), names in parts]

    monitor.begin_phase("Tuning", _USUAL_EVALUATIONS * len(heads) * (8 if searched.any() else 1))
    logs = _search(lambda logs: sum(fit.loss for _, fit in fits_at(logs)), searched)
    results = zip(heads, fits_at(logs), free, strict=True)
    calibrations = [head.with_bias(*found, names).calibration for head, found, names in results]
    covariance = predictor.covariance.rescaled(*factors_at(logs))
    tuned = replace(predictor, covariance=covariance, calibrations=calibrations)
    # Only connectivity has a natural scale to compare with.
    if tune_prior and predictor.linear.space == "connectivity":
        warn_if_collapsed(tuned)
    return tuned


def _record(
    predictor: Predictor, validation: Examples, settings: Settings, monitor: Monitor
) -> list[Batch]:
    """Each head's labelled positions, with the mean and the tuning root of their outputs."""
    labeller, rng = Labeller(predictor.linear, predictor.likelihoods), np.random.default_rng(0)
    kept: dict[int, Reservoir] = {}
    monitor.begin_phase("Predicting the validation data")
    results = predictor.stream("tuning", validation, settings.batch_size)
    for batch, answer in monitor.track(results, validation.count):
        labelled = labeller(batch)
        for n, (y, found) in enumerate(zip(labelled.y, answer, strict=True)):
            weight = labelled.weight[n].reshape(-1) * found["mask"].reshape(-1)
            mean, y = (each.reshape(len(weight), 1, -1) for each in (found["mean"], y))
            root = found["root"].reshape(*mean.shape, -1)
            most = min(
                int(settings.memory_budget / 8 / len(answer) / root[0].nbytes) + 1, _MOST_ROWS
            )
            priority = (1 - rng.random(len(weight))) * (weight > 0)
            kept.setdefault(n, Reservoir(most)).offer(Batch((mean, root), y, weight), priority)
    if not all(reservoir.batches() for reservoir in kept.values()):
        raise ValueError(
            "No label of the validation data counts: for an output of the model, every one is "
            "masked, ignored or has weight 0."
        )
    return [join(reservoir.batches()) for reservoir in kept.values()]


def _search(loss: Callable[[Array], float], searched: Array) -> Array:
    """The best log-factors on α and σ. They include 0, the defaults, and the least α."""
    count = int(searched.sum())
    if not count:
        return np.zeros(0)
    found = scipy.optimize.minimize(
        loss,
        np.zeros(count),
        method="Nelder-Mead",
        bounds=[(-LOG_LIMIT, LOG_LIMIT)] * count,
        options={"initial_simplex": -np.eye(count + 1, count, -1), "xatol": 0.03, "fatol": np.inf},
    )
    if not searched[0]:
        return np.asarray(found.x)
    least = np.array([-LOG_LIMIT, *found.x[1:]])
    return least if loss(least) < found.fun else np.asarray(found.x)
