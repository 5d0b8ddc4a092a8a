"""What a sample of the training residuals says of the noise.

Before the covariance is fitted they give each column's share of σ and the noise's shape, which the
curvature depends on. Afterwards they give σ(x), which it does not.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Nest
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import Batch, Reservoir, join
from keras_ctk._data.run import Feed, each
from keras_ctk._jacobian.routes import Point
from keras_ctk._likelihoods.base import Calibration, NoiseFit, calibration_at
from keras_ctk._likelihoods.symmetric import Symmetric
from keras_ctk._posterior.noise.correlation import ResidualVectors
from keras_ctk._posterior.noise.model import Noise
from keras_ctk._posterior.noise.scales import Scales
from keras_ctk._posterior.noise.varying import beats_constant, fit_varying
from keras_ctk._posterior.prior import Prior

_MOST_ROWS, _FEWEST_ROWS, _MOST_LABELS = 8192, 256, 2**17
_MOST_FITTED = 0.2
"""Where effective weights are a greater share of the labels, the residuals show where the network
is flexible more than where the labels are noisy."""


class Residuals(NamedTuple):
    """Of one head.

    Attributes:
        rows: Labelled positions, with (f, features) for `x` and their example's number for `extra`.
        fit: Of a noise that is the same for all inputs.
    """

    rows: Batch | None
    fit: NoiseFit
    correlation: Array | None


class Candidate(NamedTuple):
    """One head's noise and calibration. `constant` is set if validation data has the last word."""

    noise: Noise
    calibration: Calibration
    constant: Calibration | None = None


def _fitted_heads(curvature: Curvature) -> list[bool]:
    heads, given = curvature.linear.structure.heads, curvature.settings.noise
    return [
        each.has_shape
        or _may_vary(curvature, n)
        or (each.additive and heads[n].width > 1 and np.isnan(given[n]))
        for n, each in enumerate(curvature.likelihoods)
    ]


def needs_residuals(curvature: Curvature) -> bool:
    shapes = curvature.linear.signature.output_shapes(curvature.examples.probe.x)
    pairs = zip(curvature.likelihoods, shapes, strict=True)
    correlated = any(isinstance(each, Symmetric) and math.prod(shape) > 1 for each, shape in pairs)
    return correlated or any(_fitted_heads(curvature))


def sample_residuals(curvature: Curvature) -> list[Residuals]:
    """From one forward pass over a random part of the data, if any head has a use for it."""
    settings, likelihoods = curvature.settings, curvature.likelihoods
    heads, fitted = curvature.linear.structure.heads, _fitted_heads(curvature)
    varies = any(_may_vary(curvature, n) for n in range(len(heads)))
    kept = [
        Reservoir(int(np.clip(_MOST_LABELS / h.width, _FEWEST_ROWS, _MOST_ROWS))) for h in heads
    ]
    vectors = [ResidualVectors(likelihood, settings.memory_budget) for likelihood in likelihoods]
    rng, start = seeds.generator(settings.seed, "residual rows"), 0
    for batch, found in _outputs(curvature, varies) if needs_residuals(curvature) else ():
        for n, (f, mask, features) in enumerate(found):
            weight = batch.weight[n] * mask
            vectors[n].add(f, batch.y[n], weight)
            if fitted[n]:
                numbers = np.repeat(start + np.arange(batch.size), f.shape[1])
                f, features, y = (
                    e.reshape(len(numbers), e.shape[-1]) for e in (f, features, batch.y[n])
                )
                rows = Batch((f, features), y, weight.ravel(), numbers)
                kept[n].offer(rows, (1 - rng.random(len(numbers))) * (weight.ravel() > 0))
        start += batch.size
    results = []
    for n, likelihood in enumerate(likelihoods):
        sample, fit = None, NoiseFit(likelihood, np.ones(1))
        if fitted[n]:
            sample = tf.nest.map_structure(np.float64, join(kept[n].batches()))
            fit = likelihood.noise_fit(sample.x[0], sample.y, sample.weight, settings.noise[n])
        results.append(Residuals(sample, fit, vectors[n].correlation()))
    return results


def with_noise_fits(curvature: Curvature, prior: Prior, heads: list[Residuals]) -> Curvature:
    """With each column weighted by the precision of its noise, relative to the head's σ.

    The evidence and weight decay are those of a loss that has one σ, so they keep one here too.
    """
    factors = [
        np.asarray(head.fit.information / (1 if prior.zero_mean else _ratios(head.fit, head.rows)))
        for head in heads
    ]
    labeller = replace(
        curvature.labeller, likelihoods=[head.fit.likelihood for head in heads], factors=factors
    )
    totals, exact = (
        curvature.totals,
        [likelihood.exact_loss for likelihood in curvature.likelihoods],
    )
    robust = totals.labels * [head.fit.variances.mean() / 2 for head in heads]
    totals = totals._replace(loss=np.where(exact, totals.loss, robust))
    return replace(curvature, labeller=labeller, totals=totals)


def candidates(
    curvature: Curvature, heads: list[Residuals], scales: Scales, validated: bool
) -> Iterator[Candidate]:
    for n, (rows, fit, correlation) in enumerate(heads):
        noise = Noise(None, correlation, pooled=True)
        constant = calibration_at(scales.noise[n] * np.sqrt(_ratios(fit, rows)), fit.shape)
        if rows is None or not _may_vary(curvature, n):
            yield Candidate(noise, constant)
            continue
        (f, features), forced = rows.x, curvature.settings.noise_rules[n] == "varying"
        errors = 2 if validated else 3
        telling = validated or scales.freedom[n] > (1 - _MOST_FITTED) * curvature.totals.labels[n]
        if not (
            forced
            or (telling and beats_constant(features, rows.y - f, rows.weight, rows.extra, errors))
        ):
            yield Candidate(noise, constant)
            continue
        varying = fit_varying(features, rows.y - f, rows.weight)
        even = (rows.y - f) / varying.factors(features).numpy()
        again = fit.likelihood.noise_fit(0 * even, even, rows.weight, np.nan)
        variances = _ratios(again, rows) * again.variances.mean() / fit.variances.mean()
        calibration = calibration_at(scales.noise[n] * np.sqrt(variances), again.shape)
        yield Candidate(noise._replace(varying=varying), calibration, None if forced else constant)


def _may_vary(curvature: Curvature, head: int) -> bool:
    rule = curvature.settings.noise_rules[head]
    return curvature.likelihoods[head].additive and rule in ("auto", "varying")


def _ratios(fit: NoiseFit, rows: Batch | None) -> Any:
    """Each column's σ² over their mean, without the part of their spread that chance explains."""
    if rows is None or len(fit.variances) == 1:
        return 1.0
    logs = np.log(fit.variances + 1e-12 * fit.variances.mean() + 1e-300)
    ratios = np.exp((logs - logs.max()) * max(1 - 2 / rows.size / (logs.var(ddof=1) + 1e-300), 0))
    return ratios / ratios.mean() if ratios.min() < 1 else 1.0


def _outputs(curvature: Curvature, features: bool) -> Iterator[tuple[Batch, Nest]]:
    """For each head of the sampled examples: f, its mask and, if asked for, its features."""
    linear, size = curvature.linear, curvature.sizer.for_products()
    workers = curvature.examples.workers

    def step(feed: Feed, point: Point) -> Nest:
        if features:
            forward, (hidden, _) = linear.traces.last_hidden(point.values, feed.x)
        else:
            forward = linear.forward(point, feed.x)
            hidden = [f[..., :0] for f in forward.outputs]
        return list(zip(forward.outputs, forward.masks, hidden, strict=True))

    def sampled() -> Iterator[Batch]:
        rng = workers.own_generator(seeds.generator(curvature.settings.seed, "residuals"))
        widths = [head.width for head in linear.structure.heads]
        examples = min(curvature.examples.count, *curvature.totals.rows / widths)
        positions = np.min(curvature.totals.rows / widths) / examples
        chance = np.clip(4 * _MOST_ROWS / positions, 4 * _FEWEST_ROWS, _MOST_ROWS) / examples
        for batch in curvature.own_batches(size):
            yield batch.take(np.flatnonzero(rng.random(batch.size) < chance))

    curvature.monitor.begin_phase("Estimating the noise")
    compiled = curvature.plain_step(step, ("residuals", features))
    return each(compiled, workers.merged(sampled()), size, linear.point)
