"""Signs that a posterior should not be trusted."""

import numpy as np

from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._likelihoods.scores import top_label
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._posterior.noise.scales import Scales
from keras_ctk._posterior.prior import Prior
from keras_ctk._prediction.ensemble import Ensemble, concatenate
from keras_ctk._prediction.summaries import Predict

_CONFIDENCE_GAP = 0.2
_VARIANCE_RATIO = 10
_MOST_OUTPUTS = 2**17


def warn_if_unsettled(scales: Scales) -> None:
    if not scales.settled:
        warn(
            "The scales that are estimated from the training data did not settle. Give "
            "`prior_scale` and `noise_scale` as numbers."
        )


def warn_about_noise(curvature: Curvature, scales: Scales) -> None:
    if np.isnan(scales.freedom).all():
        return
    remedy = "Pass `validation_data` to `fit`, or set `noise_scale`."
    linear = curvature.linear
    if not linear.structure.flow.reaching <= set(linear.network.indices):
        warn(
            "The noise cannot be identified with a `subset`: the other weights have fitted the "
            f"training labels too, so σ comes out too small and intervals too narrow. {remedy}"
        )
    elif np.nanmin(scales.freedom / curvature.totals.labels) < 0.05:
        warn(
            "The noise cannot be identified: the model has enough effective weights to fit over "
            f"95% of the training labels exactly. {remedy}"
        )


def warn_if_underconfident(
    curvature: Curvature, prior: Prior, predictor: LinearisedPredictor
) -> None:
    """Judges from the few training examples that the self-checks use."""
    if prior.adapts_to_training_data and all(each.classifies for each in predictor.likelihoods):
        return  # Their default width already rules this out.
    probe, size = curvature.examples.probe, curvature.settings.batch_size
    probe = probe.take(slice(_MOST_OUTPUTS // curvature.linear.signature.output_size(probe.x)))
    if not probe.size:
        return
    ensemble = Ensemble(predictor)
    if predictor.difference_step:  # The exact derivative would have to be traced for this alone.
        [predictions] = concatenate(
            [r for _, r in ensemble.stream(Predict(), [probe], size, exact=False)]
        )
    else:  # So few examples are not worth compiling for.
        [predictions] = ensemble.on_tensors(Predict(), probe.x, size)
    for likelihood, found, y, weight in ensemble.scored(curvature.labeller(probe), predictions):
        counted = weight[..., 0] > 0
        if counted.sum() < 8:
            continue
        prediction, y = found.mean[counted], y[counted]
        if likelihood.classifies:
            confidence, right = top_label(prediction, y, likelihood.binary)
            gaps = np.mean(right - confidence, axis=-1)
            if gaps.mean() < max(_CONFIDENCE_GAP, 3 * gaps.std() / np.sqrt(len(gaps))):
                continue
            sign = f"it is {np.mean(right):.0%} right and {np.mean(confidence):.0%} confident"
        else:
            errors = (y - prediction) ** 2 + found.aleatoric[counted]
            ratio = np.max(found.epistemic[counted].mean(0) / errors.mean(0))
            if ratio < _VARIANCE_RATIO:
                continue
            sign = f"its variance is {ratio:,.0f} times what the errors and the noise come to"
        warn(
            "The posterior is far less confident than the training labels warrant: on a sample of "
            f"them {sign}. Pass `validation_data` to `fit`, or lower `prior_scale`."
        )
