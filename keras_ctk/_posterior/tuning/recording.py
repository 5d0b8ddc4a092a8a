"""The validation data's outputs and their roots, kept so that tuning needs the network once."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import Settings
from keras_ctk._data.batch import Batch, Reservoir, absent, join
from keras_ctk._data.examples import Examples
from keras_ctk._data.monitor import Monitor
from keras_ctk._labelling import Labeller
from keras_ctk._likelihoods.classes import narrow_root
from keras_ctk._posterior.noise.correlation import ResidualVectors
from keras_ctk._posterior.noise.model import WithNoise
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.familiarity import Collector, Familiarity
from keras_ctk._prediction.summaries import KeepMoments

_MOST_ROWS = 2**15
"""A random sample of so many labels is plenty for a few parameters."""
_MOST_ROWS_OF_MANY_CLASSES = 2**11


class Recorded(NamedTuple):
    """From one pass over the validation data.

    Attributes:
        rows: Each head's labelled positions, whose `x` is the mean, the tuning root and a factor
            on σ. For a head with `many_classes`, a row has only some classes, and `x` ends with
            their weights in place of that factor.
    """

    rows: list[Batch]
    residuals: list[ResidualVectors]
    familiarity: Familiarity | None


def record(
    predictor: WithNoise, validation: Examples, settings: Settings, monitor: Monitor
) -> Recorded:
    labeller, rng = Labeller(predictor.signature, predictor.likelihoods), np.random.default_rng(0)
    kept: dict[int, Reservoir] = {}
    vectors = [ResidualVectors(each, settings.memory_budget) for each in predictor.likelihoods]
    collector = Collector(predictor, predictor.wide_scales)
    monitor.begin_phase("Predicting the validation data")
    has_many = any(each.many_classes for each in predictor.likelihoods)

    def with_classes(batch: Batch) -> Batch:
        return (
            batch._replace(extra=[_drawn(y, rng) for y in labeller(batch).y]) if has_many else batch
        )

    results = Ensemble(predictor).stream(
        KeepMoments(has_many),
        validation,
        settings.batch_size,
        exact=False,
        before_batch=with_classes,
    )
    for batch, [heads] in monitor.track(results, validation.count):
        labelled = labeller(batch)
        collector.add(batch.x, heads, np.any([each.any((1, 2)) for each in labelled.weight], 0))
        for n, (y, head) in enumerate(zip(labelled.y, heads, strict=True)):
            (mean, root, mask, factors), most = head[:4], _MOST_ROWS
            vectors[n].add(mean, y, labelled.weight[n] * mask)
            if head.sampled:
                (mean, root, factors), most = head.sampled, _MOST_ROWS_OF_MANY_CLASSES
                y = np.zeros_like(mean)
                y[..., -1] = 1
            weight = (labelled.weight[n] * mask).reshape(-1)
            factors = np.ones(len(weight)) if absent(factors) else factors
            mean, y, factors = (each.reshape(len(weight), 1, -1) for each in (mean, y, factors))
            root = root.reshape(*mean.shape, -1)
            most = min(int(settings.memory_budget / 8 / len(heads) / root[0].nbytes) + 1, most)
            priority = (1 - rng.random(len(weight))) * (weight > 0)
            rows = Batch((mean, root, factors), y, weight)
            kept.setdefault(n, Reservoir(most)).offer(rows, priority)
    if not all(reservoir.batches() for reservoir in kept.values()):
        raise ValueError(
            "No label of the validation data counts: for an output of the model, every one is "
            "masked, ignored or has weight 0."
        )
    return Recorded([join(each.batches()) for each in kept.values()], vectors, collector.result())


def _drawn(y: Array, rng: np.random.Generator) -> Array:
    """Returns each position's class as (B, T, 1). A soft label gives one at random."""
    sums = y.cumsum(-1)
    marks = rng.random((*y.shape[:2], 1), np.float32) * sums[..., -1:]
    return np.asarray(np.argmax(sums > marks, -1, keepdims=True), np.int32)


def narrowed(root: Array, scales: Array | None) -> Array:
    """With its columns multiplied by any `scales`, and then no more of them than it has rows."""
    if scales is not None and root.shape[-2] == 1:  # The usual regression, in one pass over it.
        return np.asarray(np.sqrt(np.einsum("btkr,btkr,r->btk", root, root, scales**2))[..., None])
    return np.asarray(narrow_root(tf.constant(root if scales is None else root * scales)))


def without_factors(rows: Batch) -> Batch:
    return rows._replace(x=(*rows.x[:2], np.ones_like(rows.x[2])))
