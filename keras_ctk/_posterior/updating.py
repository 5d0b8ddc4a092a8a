"""Sequential Bayes: log P(c | A, B) = log P(B | c) + log P(c | A) + const.

The precision gains the new data's curvature, in the form that the method keeps. The mean is the
mode under the earlier posterior as prior, with the new data's full curvature.
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.examples import Examples
from keras_ctk._data.seen import Seen
from keras_ctk._posterior.fitted import Posterior
from keras_ctk._posterior.fitting import posterior_of, with_kl
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._posterior.mean_shift import check_shiftable, find_mode
from keras_ctk._posterior.prior import Prior
from keras_ctk._posterior.tuning.recording import record
from keras_ctk._posterior.tuning.search import tune


def update_posterior(
    earlier: Posterior, new: Curvature, prior: Prior, kl: bool, validation: Examples | None
) -> Posterior:
    """`new` is the new data's curvature. It is taken at the earlier posterior's scales."""
    seen, tuned_on = _seen_after(earlier, new, validation)
    given_settings = new.settings
    predictor, size = earlier.predictor, new.linear.size
    check_shiftable(predictor.likelihoods)
    noise, factors = _noise(predictor)
    count = predictor.covariance.num_samples or new.settings.num_samples
    settings = replace(new.settings, noise=noise, num_samples=count)
    new = replace(new, settings=settings, labeller=replace(new.labeller, factors=factors))
    new = new.with_features().with_totals()
    solution, before = predictor.covariance.updated(new)
    centre = tf.zeros([1, size]) if predictor.mean is None else predictor.mean
    mean, residual = find_mode(new, solution, centre, before)
    predictor = replace(
        predictor, linear=new.linear, covariance=solution.covariance, mean=mean, difference_step=0.0
    )
    familiarity = earlier.familiarity and earlier.familiarity.by_features_alone()
    if validation is not None:
        recorded = record(predictor, validation, given_settings, new.monitor)
        familiarity, constants = recorded.familiarity or familiarity, [None] * len(noise)
        tuning = replace(new, settings=given_settings)
        predictor = tune(predictor, recorded, prior, tuning, constants)
    posterior = posterior_of(new, predictor, residual)
    report = replace(posterior.report, tuned=validation is not None or earlier.report.tuned)
    report = replace(report, stored_features=familiarity.stored if familiarity else 0)
    posterior = Posterior(
        posterior.ensemble, report, seen, familiarity, earlier.columns, tuned_on=tuned_on
    )
    return with_kl(new, prior, posterior, noise) if kl else posterior


def _seen_after(
    earlier: Posterior, new: Curvature, validation: Examples | None
) -> tuple[Seen, Seen]:
    """Returns the new `seen` and `tuned_on`, and refuses data that the posterior already has."""
    added = new.seen()
    if share := earlier.seen.share_of(added):
        raise ValueError(
            f"About {share:.0%} of these examples are already in the posterior. Counting them "
            "twice would make it too sure. Pass only new examples, or call `fit` on all the data."
        )
    seen, held_out = earlier.seen + added, new.seen(validation) if validation else Seen()
    return seen, replace(earlier, seen=seen).with_validation(held_out)


def _noise(predictor: LinearisedPredictor) -> tuple[Array, list[Array]]:
    """Returns σ for each head, and a factor on the precision of each of its columns.

    A regression predicts with a tuned σ, and with its deviations multiplied by a spread s. Bayes's
    rule for those predictions is the plain one at the noise σ/s.
    """
    noise, factors = [], []
    for likelihood, calibration in zip(predictor.likelihoods, predictor.calibrations, strict=True):
        tuned = calibration.noise / (1.0 if likelihood.classifies else calibration.spread)
        noise.append(float(np.min(tuned)))
        factors.append(np.square(noise[-1] / tuned.numpy()))
    return np.array(noise), factors
