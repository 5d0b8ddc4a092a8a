"""Passes over the held-out examples: the errors of the network, of guessing and of draws."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base import seeds
from keras_ctk._base.types import Array, Tensor
from keras_ctk._bounds import errors
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import rebatch
from keras_ctk._data.run import Feed, each
from keras_ctk._data.step import Step
from keras_ctk._jacobian.routes import Point
from keras_ctk._likelihoods.scores import hard
from keras_ctk._network.call import half_precision
from keras_ctk._network.network import arrange
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.predictor import Predictor
from keras_ctk._prediction.summaries import Outputs, Predict, Summary

_MOST_NUMBERS = 2**22


class Counts(NamedTuple):
    """The held-out data, before any posterior.

    Attributes:
        n: The number of examples that have a label.
        network_error: The network's own.
        guess_error: That of always giving the commonest answer.
        all_or_nothing: Whether each example is one decision.
    """

    n: int
    network_error: float
    guess_error: float
    all_or_nothing: bool


def count_examples(curvature: Curvature) -> Counts:
    linear, binary = curvature.linear, curvature.likelihoods[0].binary
    half = half_precision(linear.model)

    def step(feed: Feed, point: Point) -> tuple[Tensor, Tensor]:
        forward = linear.forward(point, feed.x)
        if not half:
            return hard(forward.outputs[0], binary, 0.0), forward.masks[0]
        # The holdout bound is about the network as it runs, and not about its float32 twin.
        [head], [output] = linear.structure.heads, tf.nest.flatten(linear.model(feed.x))
        threshold = 0.5 if head.activation == "sigmoid" else 0.0
        output = arrange(tf.cast(output, linear.dtype), head)
        return hard(output, binary, threshold), forward.masks[0]

    wrong = n = 0.0
    answers, single = np.zeros(1), True
    curvature.monitor.begin_phase("Measuring the network's error")
    batches, size = curvature.batches(), curvature.batch_size
    compiled = curvature.plain_step(step, "count_examples")
    if half:  # This step reads the model's own weights, and so cannot be kept.
        size = replace(curvature.sizer, max_size=size, from_features=False).for_products()
        batches, compiled = (
            map(curvature.labeller, rebatch(curvature.examples, size)),
            Step(step, False),
        )
    results = each(compiled, batches, size, linear.point)
    for batch, (votes, mask) in results:
        y, weight = hard(batch.y[0], binary).numpy(), batch.weight[0] * mask
        errors.check_unweighted(weight)
        summed, count = errors.summed_errors(votes, y, weight, binary)
        wrong, n = wrong + float(summed), n + float(count)
        answers = answers + np.einsum("bt,btk->k", errors.position_shares(weight), y, dtype=float)
        single &= y.shape[1] == 1 and (y.shape[2] == 1 or not binary)
    guess = np.minimum(answers, n - answers).mean() if binary else n - answers.max()
    return Counts(int(n), wrong / n, max(float(guess) / n, 0.0), single)


def expected_error(curvature: Curvature, predictor: Predictor) -> float:
    """The error of a draw, averaged as the metrics do over draws that all examples share."""
    sums = np.zeros(2)
    size = curvature.settings.batch_size
    for batch, [heads] in _results(curvature, predictor, Predict(votes=True), size):
        [found] = Ensemble(predictor).scored(curvature.labeller(batch), heads)
        votes = found.prediction.votes
        sums += errors.summed_errors(votes, found.y, found.weight, curvature.likelihoods[0].binary)
    return float(sums[0] / sums[1])


def number_of_draws(curvature: Curvature) -> int:
    """Returns m, the number of draws for each example. It follows from the shapes alone."""
    return 1000 if curvature.num_outputs <= 100 else 100


def sampled_error(curvature: Curvature, predictor: Predictor, draws: int) -> float:
    """The error rate of `draws` fresh outputs for each example, all independent."""
    rng, binary = (
        seeds.generator(curvature.settings.seed, "certificate"),
        curvature.likelihoods[0].binary,
    )
    sums = np.zeros(2)
    for batch, [[found]] in _results(
        curvature, predictor, Outputs("outputs"), curvature.batch_size
    ):
        labelled = curvature.labeller(batch)
        y, weight = labelled.y[0], labelled.weight[0]
        mean, root = found.mean.reshape(y.shape), found.scale.reshape(*y.shape, -1)
        votes = _votes(mean, root, draws, binary, rng)
        sums += errors.summed_errors(votes, y, weight * found.mask.reshape(weight.shape), binary)
    return float(sums[0] / sums[1])


def _results(
    curvature: Curvature, predictor: Predictor, summary: Summary[Any], size: int
) -> Iterator[Any]:
    curvature.monitor.begin_phase("Measuring the error of draws")
    results = Ensemble(predictor).stream(summary, curvature.examples, size, exact=False)
    return curvature.monitor.track(results, curvature.examples.count)


def _votes(mean: Array, root: Array, draws: int, binary: bool, rng: np.random.Generator) -> Array:
    votes, most = np.zeros(mean.shape), max(1, _MOST_NUMBERS // mean.size)
    for start in range(0, draws, most):
        noise = rng.standard_normal((*mean.shape[:2], min(most, draws - start), root.shape[-1]))
        outputs = mean[:, :, None] + noise @ root.swapaxes(-1, -2)
        votes += tf.reduce_sum(hard(outputs, binary, 0.0), 2).numpy()
    return votes / draws


def check_boundable(curvature: Curvature) -> None:
    """Refuse before the solve what a bound cannot be had for."""
    errors.check_classifier(curvature.likelihoods)
    for batch in curvature.batches():
        for weight in batch.weight:
            errors.check_unweighted(weight)
