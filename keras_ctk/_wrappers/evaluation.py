"""Scoring a wrapper's predictions with its loss and its compiled Keras metrics."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import scipy.special
import tensorflow as tf

from keras_ctk._base.types import Verbose
from keras_ctk._curvature.labelling import Labeller, for_each_head, labels_by_head
from keras_ctk._data.batch import Batch, absent
from keras_ctk._decisions.rules import Decisions
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network import internals
from keras_ctk._posterior.fitting import Fitted
from keras_ctk._posterior.mixture import AnyPredictor
from keras_ctk._posterior.predictor import Answer, scored
from keras_ctk._wrappers import metric_inputs


class _Rules:
    """Works out each threshold once for all the batches."""

    def __init__(self, decisions: Decisions) -> None:
        self._regions = functools.cache(decisions.regions)
        self._acceptance = functools.cache(decisions.acceptance)

    def of(self, heads: list[Scored], head: int) -> metric_inputs.ForDecisions:
        answer = [tf.nest.map_structure(tf.constant, each.parameters) for each in heads]
        return metric_inputs.ForDecisions(
            lambda level, joint, each: self._regions(level, joint=joint, by_class=each)(answer)[
                head
            ],
            lambda risk, delta: self._acceptance(risk, delta)(answer),
        )


def evaluate(
    wrapper: keras.Model,
    posterior: Fitted,
    results: Iterable[tuple[Batch, Answer]],
    callbacks: Sequence[Any] | None,
    verbose: Verbose,
) -> dict[str, Any]:
    """The mean negative log-likelihood of an example as "loss", and then the metrics."""
    predictor = posterior.predictor
    labeller = Labeller(predictor.linear, predictor.likelihoods)
    listeners = keras.callbacks.CallbackList(
        callbacks, model=wrapper, verbose=verbose, epochs=1, steps=None
    )
    listeners.on_test_begin()
    wrapper.reset_metrics()
    rules = _Rules(Decisions(predictor, posterior.scores))
    losses, counts = np.zeros((2, len(predictor.likelihoods)))
    logs: dict[str, Any] = {}
    for step, (batch, answer) in enumerate(results):
        listeners.on_test_batch_begin(step)
        labelled, weights = labeller(batch), _weights(predictor, batch)
        pairs = zip(predictor.members, predictor.split(answer), strict=True)
        members = [scored(member.likelihoods, labelled, own) for member, own in pairs]
        for n, head in enumerate(zip(*members, strict=True)):
            losses[n] += _summed_loss(head)
            per_example = weights[n] is not None and weights[n].size == batch.size
            counts[n] += weights[n].sum() if per_example else batch.size
        logs = {"loss": float(np.sum(losses / np.where(counts > 0, counts, np.nan)))}
        if wrapper.compiled:
            metrics = _update_metrics(wrapper, posterior, labeller, rules, batch, answer)
            logs |= {name: _plain(value) for name, value in metrics.items() if name != "loss"}
        listeners.on_test_batch_end(step, logs)
    if not counts.all():
        raise ValueError("Every example has weight 0. Give some a positive weight.")
    listeners.on_test_end(logs)
    if verbose:
        print(" - ".join(f"{name}: {np.round(value, 4)}" for name, value in logs.items()))
    return logs


def _summed_loss(members: Sequence[Scored]) -> float:
    """Of one head. In a mixture, one member gives all of an example's labels."""
    weight = members[0].weight.astype(np.float64)
    largest = weight.max((1, 2))
    shares = weight / np.where(largest > 0, largest, 1)[:, None, None]
    terms = (each.likelihood.predictive_loss(each.parameters, each.y) for each in members)
    sums = [np.sum(shares * np.where(weight > 0, each, 0), (1, 2)) for each in terms]
    return float(largest @ (np.log(len(sums)) - scipy.special.logsumexp(np.negative(sums), 0)))


def _weights(predictor: AnyPredictor, batch: Batch) -> list[Any]:
    given = None if absent(batch.weight) else batch.weight
    return for_each_head("sample_weight", given, predictor.linear.structure.heads, shared=True)


def _update_metrics(
    wrapper: keras.Model,
    posterior: Fitted,
    labeller: Labeller,
    rules: _Rules,
    batch: Batch,
    answer: Answer,
) -> dict[str, Any]:
    predictor = posterior.predictor
    structure, predictions = predictor.linear.structure, []
    # Keras decides which metrics get the sample weights.
    try:
        unweighted = scored(predictor.likelihoods, labeller(batch._replace(weight=())), answer)
    except ValueError:  # A label of weight 0 is out of range, so it cannot count anywhere.
        signs = tf.nest.map_structure(lambda weight: 1.0 * (weight > 0), batch.weight)
        unweighted = scored(predictor.likelihoods, labeller(batch._replace(weight=signs)), answer)
    weighted = scored(predictor.likelihoods, labeller(batch), answer)
    for n, (parameters, each) in enumerate(zip(answer, unweighted, strict=True)):
        prediction, mask = tf.constant(parameters["prediction"]), parameters["mask"]
        if not mask.all():
            internals.attach_mask(prediction, tf.constant(mask.reshape(mask.shape[:2]) > 0))
        spread = float(np.min(predictor.members[0].calibrations[n].spread))
        kl = None if posterior.kl is None else posterior.kl.total(spread)
        for_bounds = metric_inputs.ForBounds(weighted[n].weight, kl)
        metric_inputs.attach(prediction, each, for_bounds, rules.of(unweighted, n))
        predictions.append(prediction)
    labels = [tf.constant(y, predictor.linear.dtype) for y in _floats(batch, predictor)]
    weights = None if absent(batch.weight) else structure.pack(_weights(predictor, batch))
    wrapper.compute_metrics(batch.x, structure.pack(labels), structure.pack(predictions), weights)
    # That returns them too, but an older Keras sorts them by name.
    logs: dict[str, Any] = {}
    for metric in wrapper.metrics:
        result = metric.result()
        logs |= result if isinstance(result, dict) else {metric.name: result}
    return logs


def _floats(batch: Batch, predictor: AnyPredictor) -> list[Any]:
    linear = predictor.linear
    # NaN is left only where it has no weight, and would survive being multiplied by that.
    given = labels_by_head(batch, linear.structure.heads)
    return [np.nan_to_num(y.astype(linear.dtype.name), posinf=0, neginf=0) for y in given]


def _plain(value: Any) -> Any:
    array = np.asarray(value)
    return float(array) if array.ndim == 0 else array
