"""Scoring a wrapper's predictions with its loss and its compiled Keras metrics."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Verbose
from keras_ctk._curvature.labelling import Labeller, for_each_head, labels_by_head
from keras_ctk._data.batch import Batch, absent
from keras_ctk._decisions.rules import Decisions
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network import internals
from keras_ctk._posterior.fitting import Posterior
from keras_ctk._posterior.predictor import Answer, Predictor
from keras_ctk._wrappers import metric_inputs


class _Rules:
    """Works out each threshold once for all the batches."""

    def __init__(self, decisions: Decisions) -> None:
        self._regions = functools.cache(decisions.regions)
        self._acceptance = functools.cache(decisions.acceptance)

    def of(self, scored: list[Scored], head: int) -> metric_inputs.ForDecisions:
        answer = [tf.nest.map_structure(tf.constant, each.parameters) for each in scored]
        return metric_inputs.ForDecisions(
            lambda level, joint, each: self._regions(level, joint=joint, by_class=each)(answer)[
                head
            ],
            lambda risk, delta: self._acceptance(risk, delta)(answer),
        )


def evaluate(
    wrapper: keras.Model,
    posterior: Posterior,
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
        for n, each in enumerate(predictor.scored(labelled, answer)):
            terms = each.likelihood.predictive_loss(each.parameters, each.y)
            losses[n] += np.sum(each.weight * np.where(each.weight > 0, terms, 0), dtype=np.float64)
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


def _weights(predictor: Predictor, batch: Batch) -> list[Any]:
    given = None if absent(batch.weight) else batch.weight
    return for_each_head("sample_weight", given, predictor.linear.structure.heads, shared=True)


def _update_metrics(
    wrapper: keras.Model,
    posterior: Posterior,
    labeller: Labeller,
    rules: _Rules,
    batch: Batch,
    answer: Answer,
) -> dict[str, Any]:
    predictor = posterior.predictor
    structure, predictions = predictor.linear.structure, []
    # Keras decides which metrics get the sample weights.
    try:
        unweighted = predictor.scored(labeller(batch._replace(weight=())), answer)
    except ValueError:  # A label of weight 0 is out of range, so it cannot count anywhere.
        signs = tf.nest.map_structure(lambda weight: 1.0 * (weight > 0), batch.weight)
        unweighted = predictor.scored(labeller(batch._replace(weight=signs)), answer)
    weighted = predictor.scored(labeller(batch), answer)
    for n, (parameters, each) in enumerate(zip(answer, unweighted, strict=True)):
        prediction, mask = tf.constant(parameters["prediction"]), parameters["mask"]
        if not mask.all():
            internals.attach_mask(prediction, tf.constant(mask.reshape(mask.shape[:2]) > 0))
        spread = float(np.min(predictor.calibrations[n].spread))
        kl = None if posterior.kl is None else posterior.kl.total(spread)
        for_bounds = metric_inputs.ForBounds(weighted[n].weight, kl)
        metric_inputs.attach(prediction, each, for_bounds, rules.of(unweighted, n))
        predictions.append(prediction)
    labels = [tf.constant(y, predictor.linear.dtype) for y in _floats(batch, predictor)]
    weights = None if absent(batch.weight) else structure.pack(_weights(predictor, batch))
    return wrapper.compute_metrics(
        batch.x, structure.pack(labels), structure.pack(predictions), weights
    )


def _floats(batch: Batch, predictor: Predictor) -> list[Any]:
    linear = predictor.linear
    # NaN is left only where it has no weight, and would survive being multiplied by that.
    given = labels_by_head(batch, linear.structure.heads)
    return [np.nan_to_num(y.astype(linear.dtype.name), posinf=0, neginf=0) for y in given]


def _plain(value: Any) -> Any:
    array = np.asarray(value)
    return float(array) if array.ndim == 0 else array
