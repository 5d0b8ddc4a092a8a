"""Sequential Bayes: log P(c | A, B) = log P(B | c) + log P(c | A) + const.

The precision gains the new data's curvature, in the form that the method keeps. The mean is the
mode under the earlier posterior as prior, with the new data's full curvature.
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._posterior.fitted import Posterior
from keras_ctk._posterior.fitting import posterior_of, with_kl
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._posterior.mean_shift import check_shiftable, find_mode
from keras_ctk._posterior.prior import Prior


def update_posterior(earlier: Posterior, new: Curvature, prior: Prior, kl: bool) -> Posterior:
    """`new` is the new data's curvature. It is taken at the earlier posterior's scales."""
    predictor, size = earlier.predictor, new.linear.size
    check_shiftable(predictor.likelihoods)
    noise, factors = _noise(predictor)
    count = predictor.covariance.num_samples or new.settings.num_samples
    settings = replace(new.settings, noise=noise, num_samples=count)
    new = replace(new, settings=settings, labeller=replace(new.labeller, factors=factors))
    new = new.with_totals()
    solution, before = predictor.covariance.updated(new)
    centre = tf.zeros([1, size]) if predictor.mean is None else predictor.mean
    mean, residual = find_mode(new, solution, centre, before)
    predictor = replace(
        predictor, linear=new.linear, covariance=solution.covariance, mean=mean, difference_step=0.0
    )
    posterior = posterior_of(new, predictor, residual)
    posterior = replace(posterior, report=replace(posterior.report, tuned=earlier.report.tuned))
    return with_kl(new, prior, posterior, noise) if kl else posterior


def _noise(predictor: LinearisedPredictor) -> tuple[Array, list[Array]]:
    """σ for each head, and a factor on the precision of each of its columns.

    A regression predicts with a tuned σ, and with its deviations multiplied by a spread s. Bayes's
    rule for those predictions is the plain one at the noise σ/s.
    """
    noise, factors = [], []
    for likelihood, calibration in zip(predictor.likelihoods, predictor.calibrations, strict=True):
        tuned = calibration.noise / (1.0 if likelihood.classifies else calibration.spread)
        noise.append(float(np.min(tuned)))
        factors.append(np.square(noise[-1] / tuned.numpy()))
    return np.array(noise), factors
