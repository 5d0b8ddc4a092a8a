"""How wide a posterior is under `prior_scale="auto"`, judged from the training data alone.

α = 1 is too wide for most classifiers, whose confident predictions have almost no curvature to
narrow the prior. It is too narrow for most regressions, whose intervals then do not widen in a gap.
The network has fitted the training labels, so they cannot choose α. Each rule instead limits how
much the posterior may change the predictions on the training inputs.

The exact posterior moves to another α. Finished samples and a shifted mean belong to the α that
they were solved for, so there each head gets a spread. The rules read only the outputs and the
eigenvalues of α²G, so they are as invariant to rescaling as the posterior is.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.kronecker import COSTLY
from keras_ctk._data.batch import Batch, Reservoir, absent, rebatch
from keras_ctk._data.fingerprint import hashes
from keras_ctk._data.workers import ALONE
from keras_ctk._likelihoods.base import Calibration, Likelihood
from keras_ctk._likelihoods.classifier import Classifier
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.summaries import KeepMoments, Uncalibrated

_FEWEST_EXAMPLES, _MOST_EXAMPLES, _ENOUGH_OUTPUTS = 4, 128, 2**17
_EXAMPLES_BEFORE_TUNING = 32
"""Enough for a costly network whose width is only where the tuning starts."""

# For classifiers. `docs/benchmarks.md` says on which models the constants were chosen.
_HARMLESS_VARIANCE = 0.25
"""In a logit, this variance moves no probability by more than 0.012."""
_SHARE_OF_MARGIN_VARIANCE = 0.5
_CONFIDENCE_POWER = 20
_FORCED_MARGIN = 1e4
"""A larger margin comes from a mask that allows only one class, and says nothing of the weights."""

# For regression.
_LARGEST_PRIOR_SCALE, _KEPT_FREEDOM = 100.0, 0.75
_LARGEST_SPREAD, _ADDED_VARIANCE = 3.0, 1 / 3


class _Variances(NamedTuple):
    """One head's variance from the weights on the training inputs, and the most that it may be.

    Attributes:
        by_column: What each column of the tuning root adds to the variance, as (R,).
    """

    by_column: Array
    allowed: float


def with_default_width(
    predictor: LinearisedPredictor, curvature: Curvature, will_be_tuned: bool
) -> LinearisedPredictor:
    """Returns the predictor with its classifiers narrowed and its regressions widened.

    Tuning widens a regression by a rule of its own, so under `will_be_tuned` those are left alone.
    So are counts and distributions of the user's own, where a wide Gaussian can overflow the link.
    """
    likelihoods, covariance = predictor.likelihoods, predictor.covariance
    changes = [each.classifies or (each.additive and not will_be_tuned) for each in likelihoods]
    if not any(changes):
        return predictor
    rescalable = predictor.mean is None and covariance.root_scales(predictor.root_width) is not None
    if rescalable and all(each.additive for each in likelihoods):
        return _with_wider_prior(predictor, curvature)
    is_rough = will_be_tuned and curvature.linear.flow.multiplications > COSTLY
    sample = _sample(curvature, _EXAMPLES_BEFORE_TUNING if is_rough else _MOST_EXAMPLES)
    heads = _training_variances(predictor, curvature, sample, changes)

    def excess(head: _Variances, factor: float = 1.0) -> float:
        """Returns the head's variance over the allowed one, if α is multiplied by `factor`."""
        scales = covariance.rescaled(factor, 1.0).root_scales(len(head.by_column))
        return float(np.sum(head.by_column * (1 if scales is None else scales**2))) / head.allowed

    if rescalable and all(each.classifies for each in likelihoods):

        def log_excess(log: float) -> float:
            return float(np.log(max(excess(head, np.exp(log)) for head in heads.values())))

        if all(excess(head) <= 1 for head in heads.values()):
            return predictor
        # At this α the prior itself is narrow enough.
        least = min(np.log(h.allowed / (h.by_column.sum() + h.allowed)) for h in heads.values()) / 2
        factor = float(np.exp(scipy.optimize.brentq(log_excess, least - 1, 0)))
        return replace(predictor, covariance=covariance.rescaled(factor, 1.0))

    calibrations = list(predictor.calibrations)
    for n, head in heads.items():
        room = 1 / max(excess(head), 1e-30)
        squared = min(room, 1) if likelihoods[n].classifies else min(1 + room, _LARGEST_SPREAD**2)
        calibrations[n] = calibrations[n]._replace(spread=calibrations[n].spread * squared**0.5)
    return replace(predictor, calibrations=calibrations)


def _with_wider_prior(predictor: LinearisedPredictor, curvature: Curvature) -> LinearisedPredictor:
    """Raises α until the effective weights have taken a quarter of the labels that were left.

    The noise's variance RSS/(NK − dof) then rises by at most a third, and the variance of
    leave-one-out predictions by about as much again. Where the data pins down the network's outputs
    near it, α reaches its limit and only widens the intervals elsewhere.
    """
    relative, labels = predictor.covariance.relative_eigenvalues(), curvature.totals.labels.sum()
    assert relative is not None
    noise_follows = bool(np.isnan(curvature.settings.noise).all())

    def freedom(ratio: float) -> float:
        """Returns NK − dof if α/σ is multiplied by `ratio`."""
        return float(labels - np.sum(1 - 1 / (1 + ratio**2 * relative)))

    def overshoot(ratio: float) -> float:
        kept = freedom(ratio) / freedom(1)
        too_large = (ratio / _LARGEST_PRIOR_SCALE) ** 2 - (kept if noise_follows else 1)
        return max(_KEPT_FREEDOM - kept, too_large)

    if freedom(1) <= 0:  # Sample weights under 1 can leave fewer labels than effective weights.
        return predictor
    ratio = scipy.optimize.brentq(overshoot, 1, 2 * _LARGEST_PRIOR_SCALE)
    noise = (freedom(1) / freedom(ratio)) ** 0.5 if noise_follows else 1.0
    return replace(
        predictor,
        covariance=predictor.covariance.rescaled(ratio * noise, noise),
        calibrations=[each._replace(noise=each.noise * noise) for each in predictor.calibrations],
    )


def _training_variances(
    predictor: LinearisedPredictor, curvature: Curvature, sample: list[Batch], wanted: list[bool]
) -> dict[int, _Variances]:
    """Predicts a sample of the training inputs. A head with no label in it is left out."""
    monitor = curvature.monitor
    margins: dict[int, list[Array]] = {}
    squares: dict[int, Array] = {}
    monitor.begin_phase("Choosing the posterior's width")
    size = curvature.settings.batch_size
    results = Ensemble(predictor).stream(KeepMoments(), sample, size, exact=False)
    for batch, [heads] in monitor.track(results, sum(each.size for each in sample)):
        weights = curvature.labeller(batch).weight
        for n in np.flatnonzero(wanted).tolist():
            counted = (weights[n] * heads[n].mask > 0).any(-1)
            likelihood, calibration = predictor.likelihoods[n], predictor.calibrations[n]
            means, roots = _standardised(likelihood, calibration, heads[n], counted)
            if likelihood.classifies:
                means, roots = means[means < _FORCED_MARGIN], roots[means < _FORCED_MARGIN]
            if len(means):
                margins.setdefault(n, []).append(means)
                squares[n] = squares.get(n, 0) + np.einsum("mr,mr->r", roots, roots, dtype=float)
    found = {}
    for n, parts in margins.items():
        means = np.concatenate(parts, dtype=float)
        allowed = _allowed_variance(means) if predictor.likelihoods[n].classifies else None
        found[n] = _Variances(squares[n] / len(means), allowed or _ADDED_VARIANCE)
    return found


def _allowed_variance(margins: Array) -> float:
    """Returns the variance that a classifier's posterior may give a margin, on average.

    Margins differ between examples partly because the weights are in error, so their variance over
    the examples limits that error. A network that is sure of all its training examples is
    overconfident on new ones, and gains from a posterior near that limit. One that is unsure of
    them is seldom overconfident, so its posterior gets less.
    """
    confidence = scipy.special.expit(margins).mean()
    share = _SHARE_OF_MARGIN_VARIANCE * confidence**_CONFIDENCE_POWER
    return float(_HARMLESS_VARIANCE + share * margins.var())


def _standardised(
    likelihood: Likelihood, calibration: Calibration, moments: Uncalibrated, counted: Array
) -> tuple[Array, Array]:
    """Returns the quantities that the rules judge, as (M,), and their roots, as (M, R).

    For a classifier they are the margins: the logit of each answer over that of the next likeliest.
    For a regression they are the outputs over σ.
    """
    mean, root = moments.mean[counted], moments.root[counted]
    if isinstance(likelihood, Classifier):
        unit = np.asarray(likelihood.temperature(calibration))
        if not likelihood.binary:
            rows, (second, first) = np.arange(len(mean)), np.argpartition(mean, -2)[:, -2:].T
            mean, root = (each[rows, first] - each[rows, second] for each in (mean, root))
    else:
        factor = 1.0 if absent(moments.noise_factor) else moments.noise_factor[counted]
        unit = np.asarray(calibration.noise) * factor
    return np.abs(mean / unit).ravel(), (root / unit[..., None]).reshape(mean.size, root.shape[-1])


def _sample(curvature: Curvature, most: int) -> list[Batch]:
    """Returns distinct examples that count. Their hashes pick them, so order plays no part."""
    count = int(np.clip(_ENOUGH_OUTPUTS // curvature.num_outputs, _FEWEST_EXAMPLES, most))
    workers = curvature.examples.workers
    own = workers.on_each(lambda: _picked(curvature, curvature.examples.own(), count))
    return own if workers is ALONE else _picked(curvature, workers.merged(own), count)


def _picked(curvature: Curvature, batches: Iterable[Batch], count: int) -> list[Batch]:
    reservoir, offered = Reservoir(count), set()
    for batch in rebatch(batches, curvature.sizer.for_products()):
        counts = np.any([each.any((1, 2)) for each in curvature.labeller(batch).weight], 0)
        priority = np.where(counts, hashes(batch.x) + 1.0, 0.0)
        for row in np.flatnonzero(priority > reservoir.threshold):
            if priority[row] in offered:
                priority[row] = 0.0
            offered.add(priority[row])
        reservoir.offer(batch, priority)
    return sorted(reservoir.batches(), key=lambda batch: batch.layout)
