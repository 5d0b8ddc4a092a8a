"""The data arguments of one call, and running the call's fitted state on them."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Nest, Verbose
from keras_ctk._data.batch import Batch
from keras_ctk._data.columns import check_columns
from keras_ctk._data.examples import Examples
from keras_ctk._data.names import keys_of
from keras_ctk._data.run import DEFAULT_BATCH_SIZE
from keras_ctk._data.sources import Source, checked, open_source
from keras_ctk._data.workers import ALONE, Workers
from keras_ctk._labelling import Labeller
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.preprocessor import preprocessing_of
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._prediction.ensemble import Results, concatenate, in_pieces
from keras_ctk._prediction.summaries import Predict, Result, Summary
from keras_ctk._wrappers.progress import Bars


@dataclass(frozen=True)
class Inputs:
    """The state that a call has read, with its data in any form that `fit` takes.

    Attributes:
        workers: Those that may each give a shard. The data is then their union, in no set order.
    """

    fitted: Fitted
    x: Any
    batch_size: int | None = None
    steps: int | None = None
    verbose: Verbose = 0
    y: Any = None
    sample_weight: Any = None
    workers: Workers = ALONE

    def batches(self) -> Iterator[Batch]:
        """Returns one pass over the data, which refuses values that are unfit."""
        return checked(self._open().read())

    def stream(
        self,
        summary: Summary[Result],
        *,
        exact: bool = True,
        kept_bytes: int = 0,
        on_batch_begin: Callable[[int], None] = lambda number: None,
    ) -> Iterator[tuple[Batch, Results[Result]]]:
        """Yields each batch with its results as NumPy arrays, behind a progress bar.

        `kept_bytes` is what the caller keeps for each number of an output with many classes.
        """
        source, ensemble, numbers = self._open(), self.fitted.ensemble, itertools.count()

        def begin(batch: Batch) -> Batch:
            on_batch_begin(next(numbers))
            return batch

        bars, batches = Bars(self.verbose), checked(source.read())
        bars.begin_phase("Predicting")
        first, size = next(batches), self.batch_size or DEFAULT_BATCH_SIZE
        count = first.size * (source.num_batches or math.inf)
        if source.given is not None:
            count = source.given.size
            ensemble.check_memory(summary, count)
            ensemble.check_kept(first.x, count, kept_bytes)
        batches = itertools.chain([first], batches)
        results = ensemble.stream(summary, batches, size, exact=exact, before_batch=begin)
        done = 0
        for batch, found in bars.track(results, count):
            ensemble.check_kept(batch.x, done := done + batch.size, kept_bytes)
            yield batch, found
        bars.end_phase()

    def results(self, summary: Summary[Result], *, exact: bool = True) -> Results[Result]:
        """Returns the results for all examples. They are differentiable in tensors `x`."""
        x, ensemble = self.x, self.fitted.ensemble
        parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
        if self.steps is None and any(isinstance(p, tf.Tensor | tf.Variable) for p in parts):
            return self._on_tensors(summary)
        found, count = [], 0
        kept_bytes = 16 * len(ensemble.members)
        for batch, results in self.stream(summary, exact=exact, kept_bytes=kept_bytes):
            found.append(results)
            count += batch.size
            ensemble.check_memory(summary, count)
        return concatenate(found)

    def predictions(self, *, exact: bool = True) -> list[Prediction]:
        """Returns each head's prediction for all examples."""
        return self.fitted.ensemble.mix(self.results(Predict(), exact=exact))

    def mapped(
        self, function: Callable[[list[Prediction], slice], Nest], exact: bool, kept_bytes: int = 0
    ) -> Nest:
        """Returns a function of the predictions and their rows, as NumPy arrays.

        With many classes it is applied to each batch, so that the probabilities are not all kept.
        """
        ensemble = self.fitted.ensemble
        if not any(each.many_classes for each in ensemble.likelihoods):
            found = function(self.predictions(exact=exact), slice(None))
        else:
            parts, end = [], 0
            for batch, results in self.stream(Predict(), exact=exact, kept_bytes=kept_bytes):
                predictions = ensemble.mix(tf.nest.map_structure(tf.constant, results))
                parts.append(function(predictions, slice(end, end := end + batch.size)))
            found = concatenate(parts)
        return tf.nest.map_structure(np.array, found)

    def scored(self) -> Iterator[tuple[Batch, list[Scored]]]:
        """Yields each batch with each head's prediction beside its labels."""
        ensemble = self.fitted.ensemble
        labeller = Labeller(ensemble.signature, ensemble.likelihoods)
        for batch, results in self.stream(Predict()):
            yield batch, ensemble.scored(labeller(batch), ensemble.mix(results))

    def keys(self, groups: Any) -> list[int | str]:
        """Returns the key of each example's group."""
        keys, arrays = keys_of("groups", groups), self._open().given
        if arrays is None:
            raise ValueError(
                "`groups` needs `x` as arrays, since a dataset, a generator or shards may give the "
                "examples in another order than `groups` has. Pass arrays."
            )
        if len(keys) != arrays.size:
            raise ValueError(
                f"`groups` has {len(keys):,} names for {arrays.size:,} examples. Give each "
                "example the name of its group."
            )
        return keys

    def pack(self, per_head: list[Any]) -> Any:
        """Arranges one item for each head like the model's outputs."""
        return self.fitted.ensemble.signature.pack(per_head)

    def _on_tensors(self, summary: Summary[Result]) -> Results[Result]:
        ensemble = self.fitted.ensemble
        preprocessing = preprocessing_of(ensemble.signature.model)
        if not tf.executing_eagerly():
            ensemble.check_unchanged()
            x = preprocessing.inputs(self.x) if preprocessing else self.x
            return ensemble.in_graph(summary, x)
        source = self._open()
        if source.given is None:  # The tensors were a list of batches.
            return concatenate([results for _, results in self.stream(summary)])
        ensemble.check_memory(summary, source.given.size)
        for _ in checked(source.read()):  # Refuses NaN and empty data.
            pass
        tensors = tf.nest.flatten(self.x)
        if len(tensors) != len(tf.nest.flatten(source.given.x)):  # They were a list of examples.
            tensors = [tf.stack(self.x)]
        x = tf.nest.pack_sequence_as(source.given.x, tensors)
        size = self.batch_size or DEFAULT_BATCH_SIZE
        if preprocessing is None:
            return ensemble.on_tensors(summary, x, size)
        pieces = map(preprocessing.inputs, in_pieces(x, size))
        return concatenate([ensemble.on_tensors(summary, piece, size) for piece in pieces])

    def _open(self) -> Source:
        check_columns(self.x, self.fitted.columns)
        self.fitted.ensemble.check_unchanged()
        data = self.x, self.y, self.sample_weight
        expected = expected_inputs(self.fitted.ensemble.signature.model)
        source = open_source(*data, expected=expected, steps=self.steps, batch_size=self.batch_size)
        if self.workers is ALONE:
            return source
        examples = Examples(source, workers=self.workers)
        return Source(examples.__iter__, given=examples.given)
