"""Scoring a wrapper's predictions with its loss and its compiled Keras metrics."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import scipy.special
import tensorflow as tf

from keras_ctk._data.batch import Batch, absent
from keras_ctk._labelling import Labeller, labels_by_head, weights_by_head
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network import internals
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._prediction.summaries import Predict
from keras_ctk._wrappers import metric_inputs
from keras_ctk._wrappers.inputs import Inputs


def evaluate(
    wrapper: keras.Model,
    inputs: Inputs,
    needs: metric_inputs.Needs,
    listeners: keras.callbacks.CallbackList,
) -> dict[str, Any]:
    """Returns the mean negative log-likelihood of an example as "loss", and then the metrics."""
    ensemble, metrics = inputs.fitted.ensemble, _Metrics(wrapper, inputs.fitted, needs)
    likelihoods = list(zip(*(member.likelihoods for member in ensemble.members), strict=True))
    listeners.on_test_begin()
    wrapper.reset_metrics()
    losses, counts = np.zeros((2, len(likelihoods)))
    logs: dict[str, Any] = {}
    batches = inputs.stream(
        Predict(votes=needs.votes),
        exact=needs.decisions,
        on_batch_begin=listeners.on_test_batch_begin,
    )
    for step, (batch, results) in enumerate(batches):
        predictions = ensemble.mix(results)
        scored = ensemble.scored(metrics.labeller(batch), predictions)
        for n, weight in enumerate(weights_by_head(batch, ensemble.signature.heads)):
            losses[n] += _summed_loss(likelihoods[n], scored[n])
            counts[n] += weight.sum() if getattr(weight, "size", 0) == batch.size else batch.size
        logs = {"loss": float(np.sum(losses / np.where(counts > 0, counts, np.nan)))}
        if wrapper.compiled:
            logs |= metrics.update(batch, predictions, scored)
        listeners.on_test_batch_end(step, logs)
    if not counts.all():
        raise ValueError("Every example has weight 0. Give some a positive weight.")
    listeners.on_test_end(logs)
    if inputs.verbose:
        print(" - ".join(f"{name}: {np.round(value, 4)}" for name, value in logs.items()))
    return logs


def _summed_loss(likelihoods: Sequence[Likelihood], head: Scored) -> float:
    """Returns one head's loss for a batch. In a mixture, one member gives an example's labels."""
    weight, members = head.weight.astype(np.float64), head.prediction.members or [head.prediction]
    largest = weight.max((1, 2))
    shares = weight / np.where(largest > 0, largest, 1)[:, None, None]
    terms = (each.predictive_loss(p, head.y) for each, p in zip(likelihoods, members, strict=True))
    sums = [np.sum(shares * np.where(weight > 0, each, 0), (1, 2)) for each in terms]
    return float(largest @ (np.log(len(sums)) - scipy.special.logsumexp(np.negative(sums), 0)))


class _Metrics:
    """Feeds a wrapper's compiled metrics. It works out each threshold once for all the batches."""

    def __init__(self, wrapper: keras.Model, fitted: Fitted, needs: metric_inputs.Needs) -> None:
        self._wrapper, self._fitted, self._needs = wrapper, fitted, needs
        self.labeller = Labeller(fitted.ensemble.signature, fitted.ensemble.likelihoods)
        self._regions = functools.cache(fitted.decisions.regions)
        self._acceptance = functools.cache(fitted.decisions.acceptance)

    def update(
        self, batch: Batch, predictions: list[Prediction], weighted: list[Scored]
    ) -> dict[str, Any]:
        """Updates the metrics with a batch, and returns their results so far."""
        ensemble, kl = self._fitted.ensemble, self._fitted.kl
        signature, outputs = ensemble.signature, []
        # Keras decides which metrics get the sample weights.
        try:
            labelled = self.labeller(batch._replace(weight=()))
        except ValueError:  # A label of weight 0 is out of range, so it cannot count anywhere.
            signs = tf.nest.map_structure(lambda weight: 1.0 * (weight > 0), batch.weight)
            labelled = self.labeller(batch._replace(weight=signs))
        unweighted = ensemble.scored(labelled, predictions)
        arranged = [tf.nest.map_structure(tf.constant, each.prediction) for each in unweighted]
        # Keras's metrics cast the labels to the type of the predictions.
        dtype = "float64" if self._needs.float64 else signature.dtype.name
        for n, prediction in enumerate(predictions):
            output, mask = tf.cast(prediction.mean, dtype), prediction.mask
            if not mask.all():
                internals.attach_mask(output, tf.constant(mask.reshape(mask.shape[:2]) > 0))
            spread = float(np.min(ensemble.members[0].calibrations[n].spread))
            attached = metric_inputs.Attached(
                unweighted[n],
                weighted[n].weight,
                kl and kl.total(spread),
                lambda *args, n=n: self._regions(*args)(arranged)[n],
                lambda *args: self._acceptance(*args)(arranged),
            )
            outputs.append(metric_inputs.attach(output, attached))
        # NaN is left only where it has no weight, and would survive being multiplied by that.
        given = (y.astype(dtype) for y in labels_by_head(batch, signature.heads))
        labels = [tf.constant(np.nan_to_num(y, posinf=0, neginf=0)) for y in given]
        weights = signature.pack(weights_by_head(batch, signature.heads))
        self._wrapper.compute_metrics(
            batch.x,
            *map(signature.pack, (labels, outputs)),
            None if absent(batch.weight) else weights,
        )
        # `compute_metrics` returns the results too, but an older Keras sorts them by name.
        logs: dict[str, Any] = {}
        for metric in self._wrapper.metrics:
            result = metric.result()
            logs |= result if isinstance(result, dict) else {metric.name: result}
        plain = {name: np.asarray(value) for name, value in logs.items() if name != "loss"}
        return {name: value if value.ndim else float(value) for name, value in plain.items()}
