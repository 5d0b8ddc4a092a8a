"""How many examples `method="auto"` estimates the Kronecker factors from.

The factors are sums over the examples, so those of a large enough random sample can be scaled up.
The sample must be larger where few examples carry the curvature: for a table with many rows, for
uneven weights, and for a classifier that is sure of nearly all its training examples.
"""

import math
from dataclasses import replace

import numpy as np

from keras_ctk._base import seeds
from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import absent, rebatch
from keras_ctk._posterior.cost import GRADIENT, Rates

_FEWEST_EXAMPLES, _PILOT_EXAMPLES = 4096, 256
_EXAMPLES_FOR_A_ROW = 16
"""For each row or column of a matrix, such as an embedding's token or a head's class."""
_LEAST_LOSS = 512
"""In nats, summed over the sample. A classifier's curvature is of the order of its loss."""
_CHEAP_SECONDS = 10
"""At the nominal rates. Data that takes less is used whole."""


def subsampled(curvature: Curvature) -> Curvature:
    """Returns the curvature over a sample of the examples, unless that would save under half."""
    linear, count = curvature.linear, curvature.examples.count
    seconds = count * (1 + GRADIENT) * Rates.nominal(linear.structure.flow).forward
    sides = [max(each.shape) for each in linear.network.variables if len(each.shape) == 2]
    wanted: float = max(_FEWEST_EXAMPLES, _EXAMPLES_FOR_A_ROW * max(sides, default=0))
    if seconds < _CHEAP_SECONDS or 2 * wanted > count:
        return curvature
    share = _effective_share(curvature)
    if share * count < 2 * wanted:
        return curvature
    wanted = max(wanted, _examples_for_enough_loss(curvature)) / share
    return curvature if 2 * wanted > count else _over(curvature, math.ceil(wanted))


def _over(curvature: Curvature, count: int) -> Curvature:
    examples, rng = curvature.examples, seeds.generator(curvature.settings.seed, "subsample")
    return replace(curvature, examples=examples.sample(count, rng), scale=examples.count / count)


def _effective_share(curvature: Curvature) -> float:
    """Returns Kish's effective sample size over the number of examples, for the worst head."""
    labeller, examples = curvature.labeller, curvature.examples
    ignores = any(each.ignore_class is not None for each in curvature.likelihoods)
    if absent(examples.probe.weight) and labeller.class_weight is None and not ignores:
        return 1.0

    def own_sums() -> Array:
        sums = np.zeros((2, len(curvature.likelihoods)))
        for batch in rebatch(examples.own(), curvature.sizer.for_products()):
            weights = np.array([each.sum((1, 2), float) for each in labeller(batch).weight])
            sums += weights.sum(1), np.square(weights).sum(1)
        return sums

    sums = np.sum(examples.workers.gathered(own_sums), 0)
    return float(np.min(sums[0] ** 2 / np.maximum(sums[1], 1e-300))) / examples.count


def _examples_for_enough_loss(curvature: Curvature) -> float:
    """Returns how many examples have the least loss that a classifier needs, from a few of them."""
    classifies = [each.reads_logits for each in curvature.likelihoods]
    if not any(classifies):
        return 0.0
    totals = _over(curvature, _PILOT_EXAMPLES).summed()
    # With weights of mean 1.
    loss = totals.loss * totals.rows / np.maximum(totals.labels, 1e-300)
    return _LEAST_LOSS * _PILOT_EXAMPLES / max(float(loss[classifies].min()), 1e-300)
