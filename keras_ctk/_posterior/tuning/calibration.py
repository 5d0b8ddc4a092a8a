"""Fitting one head's `Calibration` to recorded validation outputs."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ggn import Settings
from keras_ctk._data.batch import Batch
from keras_ctk._data.monitor import Monitor
from keras_ctk._data.run import Feed, batch_size_within, total
from keras_ctk._data.step import Step
from keras_ctk._likelihoods.base import FEWEST_DRAWS, Calibration, Likelihood
from keras_ctk._likelihoods.scores import top_label

# In the logarithm of a scale, relative to its default. At −12 a spread has no effect left.
LOG_LIMIT = 12.0
REJECTING = 2.0
"""The gain in the summed log-likelihood at which one parameter's value is rejected, at about 5%."""
_MOST_NUMBERS = 2**21
"""Past so many logits, the search uses the fewest draws. Its result is judged with all."""
_TEMPERATURE_DEVIATION, _WIDTH_DEVIATION, _BIAS_DEVIATION = 1.0, 0.5, 1.0
"""The standard deviations of `ScalePrior`: in the logarithms of the scales, and in logits."""


class ScalePrior(NamedTuple):
    """A log-normal prior on a classifier's temperature and width, centred on their untuned values.

    A higher temperature and a wider posterior both soften the predictions, and few labels cannot
    tell which is due. The best fit to them then has only aleatoric or only epistemic uncertainty.
    The split follows the standard deviation of the logits, which is the width over the temperature,
    so that ratio has the tighter prior. The labels are left to set the overall confidence.

    The class biases have a normal prior too. Without it, a class that few labels leave without a
    mistake gets an arbitrarily large bias.

    Attributes:
        untuned: The calibration at the centre of the prior.
        log_prior_scale: The logarithm of the factor by which the search has changed α.
        is_width_tuned: Whether α or the spread may change. If not, the ratio has no prior.
    """

    untuned: Calibration
    log_prior_scale: float
    is_width_tuned: bool

    def penalty(self, calibration: Calibration) -> tuple[float, dict[str, Any]]:
        """Returns minus the log-density, and its slopes in the biases and the log-scales."""
        temperature, spread, noise = (
            float(np.log(getattr(calibration, name) / getattr(self.untuned, name)))
            for name in ("temperature", "spread", "noise")
        )
        # For one-hot labels, σ is a second factor on the temperature.
        ratio = self.log_prior_scale + spread - temperature - noise
        ratio_slope = self.is_width_tuned * ratio / _WIDTH_DEVIATION**2
        value = ratio * ratio_slope + (temperature**2 + noise**2) / _TEMPERATURE_DEVIATION**2
        temperature_slope = temperature / _TEMPERATURE_DEVIATION**2 - ratio_slope
        bias = np.asarray(calibration.bias - self.untuned.bias) / _BIAS_DEVIATION
        slopes = {"temperature": temperature_slope, "spread": ratio_slope}
        return (value + float(np.sum(bias**2))) / 2, slopes | {"bias": bias / _BIAS_DEVIATION}


class CalibrationFit(NamedTuple):
    """A calibration and its summed loss, which includes the penalty of any `prior`."""

    loss: float
    calibration: Calibration
    prior: ScalePrior | None = None


@functools.lru_cache(16)
def _loss_step(likelihood: Likelihood, shapes: Any) -> Step:
    """Rows of other `shapes` get a trace of their own, since the likelihood must know them."""

    def step(feed: Feed, calibration: Calibration) -> tuple[Tensor, Tensor, list[Tensor]]:
        with tf.GradientTape() as tape:
            tape.watch(calibration)
            mean, root, factors = feed.x
            scaled = calibration
            if likelihood.additive:
                scaled = calibration._replace(noise=calibration.noise * factors)
            if likelihood.many_classes:
                scaled = calibration._replace(bias=tf.math.log(factors))
            found = likelihood.predictive(mean, root, scaled).cast(tf.float64)
            terms = likelihood.predictive_loss(found, tf.cast(feed.y, tf.float64))
            weight = tf.cast(feed.weight, tf.float64) * tf.cast(feed.real, tf.float64)
            terms = tf.reduce_sum(terms, [1, 2])
            loss = tf.reduce_sum(weight * terms)
        slopes = tape.gradient(loss, list(calibration), unconnected_gradients="zero")
        return loss, tf.reduce_sum(weight * terms**2), slopes

    return Step(step, False)


class HeadTuner:
    """Minimises one head's summed negative log-likelihood over parts of its calibration."""

    def __init__(self, likelihood: Likelihood, settings: Settings, monitor: Monitor) -> None:
        self.likelihood, self._budget, self._monitor = likelihood, settings.memory_budget, monitor

    def best(
        self, rows: Batch, start: Calibration, names: list[str], prior: ScalePrior | None = None
    ) -> CalibrationFit:
        fit = self._minimise(rows, start, names, prior)
        if prior or "spread" not in names:
            return fit
        flat = start._replace(spread=start.spread * np.exp(-LOG_LIMIT))
        without = self._minimise(rows, flat, [name for name in names if name != "spread"])
        return without if without.loss < fit.loss else fit

    def makes_no_error(self, rows: Batch, calibration: Calibration) -> bool:
        """Whether no label is wrong, which leaves the loss without a minimum."""
        if not self.likelihood.classifies:
            return False
        logits = rows.x[0] / calibration.temperature.numpy() + calibration.bias.numpy()
        if self.likelihood.many_classes:
            # The label's class is the last, and the likeliest is the first.
            return bool(np.all(logits[..., -1] >= logits[..., 0]))
        binary = self.likelihood.binary
        _, right = top_label(
            scipy.special.expit(logits) if binary else logits, rows.y.astype(float), binary
        )
        return bool(np.all(right == 1))

    def standard_error(self, rows: Batch, calibration: Calibration) -> float:
        """Of the summed loss, whatever the scale of the weights."""
        loss, squares, _ = self._sums(rows, calibration, self.likelihood)
        variance = float(squares - loss**2 / rows.weight.sum(dtype=np.float64))
        return float(np.sqrt(max(variance, 0) * rows.weight.mean()))

    def with_shape(self, rows: Batch, fit: CalibrationFit, names: list[str]) -> CalibrationFit:
        """Replace the shape that the training residuals gave if these rows reject it."""
        if not self.likelihood.has_shape:
            return fit
        found = self._minimise(rows, fit.calibration, [*names, "shape"])
        return found if fit.loss - found.loss > REJECTING * rows.weight.mean() else fit

    def with_bias(self, rows: Batch, fit: CalibrationFit, names: list[str]) -> CalibrationFit:
        """Add a bias for each class if it gains more than its parameters would by chance."""
        if "temperature" not in names or self.likelihood.many_classes:
            return fit
        biased = self._minimise(rows, fit.calibration, [*names, "bias"], fit.prior)
        if fit.loss - biased.loss <= rows.y.shape[-1] * rows.weight.mean():
            return fit
        always = self.likelihood.binary and (rows.y == 1).all((0, 1)).any()
        if always or not rows.y.any((0, 1)).all():
            warn(
                "Some classes are missing from the validation data, so no class bias is tuned, and "
                "the rest of the tuning may be off. `validation_split` takes the last examples: "
                "shuffle sorted data before training."
            )
            return fit
        return fit if self.makes_no_error(rows, biased.calibration) else biased

    def _sums(self, rows: Batch, calibration: Calibration, likelihood: Likelihood) -> Any:
        numbers = rows.x[0].shape[-1] * (likelihood.num_draws or rows.x[1].shape[-1])
        size = batch_size_within(min(self._budget / 8, 2**26), 64 * numbers, 2**16)
        self._monitor.on_progress(1.0)
        return total(_loss_step(likelihood, rows.layout), [rows], size, calibration)

    def _minimise(
        self, rows: Batch, start: Calibration, names: list[str], prior: ScalePrior | None = None
    ) -> CalibrationFit:
        width, count = rows.y.shape[-1], float(rows.weight.sum(dtype=np.float64))
        per_unit = list(map(self.likelihood.tuned_parameters(width).get, names))
        edges = np.cumsum([0, *(width if each else 1 for each in per_unit)])
        exact = searching = self.likelihood
        if exact.classifies and rows.y.size * exact.draws > _MOST_NUMBERS:
            searching = replace(exact, draws=FEWEST_DRAWS)

        def calibration_at(vector: Array) -> Calibration:
            changed = {}
            for n, name in enumerate(names):
                part = vector[edges[n] : edges[n + 1]] if per_unit[n] else vector[edges[n]]
                value = getattr(start, name)
                changed[name] = value + part if name == "bias" else value * np.exp(part)
            return start._replace(**changed)

        def objective(vector: Array, likelihood: Likelihood = searching) -> tuple[float, Array]:
            calibration = calibration_at(vector)
            loss, _, slopes = self._sums(rows, calibration, likelihood)
            slope = Calibration(*slopes)._asdict()
            chained = [slope[n] * (1 if n == "bias" else getattr(calibration, n)) for n in names]
            if not np.isfinite(loss):
                return np.inf, np.zeros(len(vector))
            if prior:  # It weighs the same against the labels, whatever the scale of their weights.
                (penalty, pull), unit = prior.penalty(calibration), count / rows.size
                loss = float(loss) + unit * penalty
                chained = [s + unit * pull.get(n, 0) for n, s in zip(names, chained, strict=True)]
            return float(loss) / count, np.hstack([[], *chained]) / count

        if not names:
            return CalibrationFit(objective(np.zeros(0), exact)[0] * count, start, prior)
        bounds = [(-LOG_LIMIT, LOG_LIMIT)] * edges[-1]
        found = scipy.optimize.minimize(
            objective, np.zeros(edges[-1]), jac=True, bounds=bounds, options={"ftol": 1e-7}
        )
        if searching == exact:
            return CalibrationFit(found.fun * count, calibration_at(found.x), prior)
        ends = [(objective(each, exact)[0] * count, each) for each in (found.x, 0 * found.x)]
        loss, best = min(ends, key=lambda end: end[0])
        return CalibrationFit(loss, calibration_at(best), prior)
