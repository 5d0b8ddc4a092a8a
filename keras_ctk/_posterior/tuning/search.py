"""Tuning on validation data, with no further solve.

A covariance that can be is rescaled to each candidate α and σ. Finished samples can only be scaled,
and are then no longer the posterior at any α, so that factor is kept apart as the "spread". Each
validation batch goes through the network once.

A classifier's scales have a prior that is centred on their untuned values, where the search starts.
So the result is never worse than those on the validation data. A regression moves on from the best
candidate, to the widest that the data does not reject.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import scipy.optimize
import scipy.special

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import Batch
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._posterior.covariance import Covariance
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._posterior.prior import Prior
from keras_ctk._posterior.tuning.calibration import LOG_LIMIT, CalibrationFit, HeadTuner, ScalePrior
from keras_ctk._posterior.tuning.recording import Recorded, narrowed, without_factors
from keras_ctk._posterior.tuning.widening import widest_prior, widest_spread

_USUAL_EVALUATIONS = 50
_FEWEST_FOR_CORRELATION = 100
"""With fewer validation examples, the training residuals give the better estimate."""
Fits = list[tuple[Batch, CalibrationFit]]


def tune(
    predictor: LinearisedPredictor,
    validation: Recorded,
    prior: Prior,
    curvature: Curvature,
    constants: Sequence[Calibration | None],
) -> LinearisedPredictor:
    """`constants` has, for each head whose σ(x) must prove itself, the calibration without it."""
    settings, monitor = curvature.settings, curvature.monitor
    recorded, vectors = list(validation.rows), validation.residuals
    heads = [HeadTuner(each, settings, monitor) for each in predictor.likelihoods]
    monitor.begin_phase("Tuning", _USUAL_EVALUATIONS * len(heads) * 4)
    starts, noises = list(predictor.calibrations), list(predictor.noises)
    auto_noise, tune_prior = np.isnan(settings.noise), prior.rule == "tuned"

    def rows_at(n: int, covariance: Covariance) -> Batch:
        mean, root, factors = recorded[n].x
        scales = covariance.root_scales(root.shape[-1])
        return recorded[n]._replace(x=(mean, narrowed(root, scales), factors))

    for n, (head, constant) in enumerate(zip(heads, constants, strict=True)):
        correlation = vectors[n].correlation(_FEWEST_FOR_CORRELATION)
        noises[n] = noises[n]._replace(pooled=False)
        if correlation is not None:
            noises[n] = noises[n]._replace(correlation=correlation)
        if constant is not None:
            rows, names = rows_at(n, predictor.covariance), ["noise", "spread"][: 1 + tune_prior]
            varying = head.best(rows, starts[n], names)
            if head.best(without_factors(rows), constant, names).loss <= varying.loss:
                recorded[n], starts[n] = without_factors(recorded[n]), constant
                noises[n] = noises[n]._replace(varying=None)

    faultless = [
        head.makes_no_error(rows, start)
        for head, rows, start in zip(heads, recorded, starts, strict=True)
    ]
    if any(faultless):
        warn(
            "Every validation label is classified correctly, so tuning would push all "
            "probabilities to 0 or 1. That output keeps its defaults. Use more validation data."
        )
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
    for tunable, auto, skip in zip(parameters, auto_noise, faultless, strict=True):
        wanted = {"noise": auto and not searched[1], "spread": tune_prior and not searched[0]}
        free.append([] if skip else [n for n in tunable if wanted.get(n, n == "temperature")])

    def fits_at(logs: Array) -> Fits:
        """With α and σ multiplied by the exponentials of these."""
        covariance, fits = predictor.covariance.rescaled(*np.exp(logs)), []
        for n, (head, start, names) in enumerate(zip(heads, starts, free, strict=True)):
            rows, moved = (
                rows_at(n, covariance),
                start._replace(noise=start.noise * np.exp(logs[1])),
            )
            pull = ScalePrior(start, logs[0], tune_prior) if head.likelihood.classifies else None
            fits.append((rows, head.best(rows, moved, names, pull)))
        return fits

    def loss_at(logs: Array) -> float:
        return sum(fit.loss for _, fit in fits_at(logs))

    logs = _search(loss_at, searched)
    fits = fits_at(logs)
    for n, (head, (rows, fit)) in enumerate(zip(heads, fits, strict=True)):
        shaped = head.with_shape(rows, fit, ["noise"] * bool(auto_noise[n]))
        if shaped is not fit:
            starts[n] = shaped.calibration._replace(
                noise=shaped.calibration.noise / np.exp(logs[1])
            )
            fits = fits_at(logs)
    if searched[0] and not any(head.likelihood.classifies for head in heads):
        errors = [
            head.standard_error(r, f.calibration) for head, (r, f) in zip(heads, fits, strict=True)
        ]
        logs = widest_prior(loss_at, logs, bool(searched[1]), float(np.linalg.norm(errors)))
        fits = fits_at(logs)
    calibrations = []
    for n, (head, (rows, fit), names) in enumerate(zip(heads, fits, free, strict=True)):
        if "spread" in names and not head.likelihood.classifies:
            calibrations.append(widest_spread(head, rows, fit, starts[n], names))
        else:
            calibrations.append(head.with_bias(rows, fit, names).calibration)
    covariance = predictor.covariance.rescaled(*np.exp(logs))
    return replace(predictor, covariance=covariance, calibrations=calibrations, noises=noises)


def _search(loss: Callable[[Array], float], searched: Array) -> Array:
    """The best log-factors on α and σ. They include 0, the defaults, and the least α."""
    count, best = int(searched.sum()), np.zeros(2)
    if not count:
        return best

    def placed(logs: Array) -> Array:
        return np.asarray(logs @ np.eye(2)[searched])

    found = scipy.optimize.minimize(
        lambda logs: loss(placed(logs)),
        np.zeros(count),
        method="Nelder-Mead",
        bounds=[(-LOG_LIMIT, LOG_LIMIT)] * count,
        options={"initial_simplex": -np.eye(count + 1, count, -1), "xatol": 0.03, "fatol": np.inf},
    )
    best = placed(found.x)
    least = np.array([-LOG_LIMIT, best[1]])
    return least if searched[0] and loss(least) < found.fun else best
