"""What the sharpness callbacks share: keeping a sample of the data, and logging every epoch."""

import math
from typing import Any

import tensorflow as tf

from keras_ctk._base import arguments, seeds
from keras_ctk._base.types import Nest
from keras_ctk._base.warnings import warn
from keras_ctk._callbacks.capture_batches import on_next_train_step
from keras_ctk._callbacks.final_weights import LoggingCallback
from keras_ctk._data.arrays import as_batch
from keras_ctk._data.batch import Batch, Reservoir, rebatch
from keras_ctk._data.examples import open_examples, row_weights
from keras_ctk._data.outliers import OutlierScore
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.suitability import weights_are_finite

_NUM_LARGEST_KEPT = 16
_MAX_OUTLIER_SHARE = 0.25
"""Warn once the outliers' summed squares exceed this share of those of all typical examples."""


class SamplingCallback(LoggingCallback):
    """Logs an estimate on a fixed sample of `data`, or of the first epoch's training batches."""

    _labelled = False

    def __init__(
        self,
        data: Any,
        name: str,
        max_examples: int,
        steps: int | None,
        batch_size: int | None,
        seed: int,
    ) -> None:
        super().__init__()
        self._max_examples = arguments.whole("max_examples", max_examples, minimum=2)
        self._data, self._name, self._seed = data, name, seed
        self._reading: dict[str, Any] = {"steps": steps, "batch_size": batch_size}
        self._given: tuple[list[Batch], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the examples that it has sampled, which each `fit` samples again."""
        sampled = ("_reservoir", "_largest", "_size", "_kept", "_probe", "_prepared", "_rounds")
        return {name: None if name in sampled else each for name, each in vars(self).items()}

    def _prepare(self, batch: Batch) -> None:
        """Tries the model on a few examples, and raises if it cannot be measured."""
        raise NotImplementedError

    def _measure(self, batches: list[Batch], is_all_data: bool) -> Estimate:
        """Returns the measure on the kept examples, which are the same in each epoch.

        `is_all_data` is False if they are only a sample of the data.
        """
        raise NotImplementedError

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._largest = Reservoir(_NUM_LARGEST_KEPT)
        self._size: OutlierScore | None = None
        self._rng = seeds.generator(self._seed, "callback")
        self._reservoir, self._seen = Reservoir(self._max_examples), 0
        self._ready = False
        self._kept: tuple[list[Batch], bool] | None = None
        if self._data is not None and self._given is None:
            self._given = self._read_data()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._kept is None and (self._given is None or not self._ready):
            on_next_train_step(self.model, self._on_batch)

    def _figures(self) -> dict[str, float]:
        found = Estimate(math.nan, math.nan)
        if self._ready and (self._given or self._seen):
            is_all_data = self._seen <= self._max_examples
            if self._kept is None and not is_all_data:
                self._warn_of_outliers()
            self._kept = self._kept or self._given or (self._reservoir.batches(), is_all_data)
            if weights_are_finite(self.model):
                found = self._measure(*self._kept)
        return {self._name: found.value, f"{self._name}_stderr": found.stderr}

    def _warn_of_outliers(self) -> None:
        kept = sorted(self._reservoir.batches(), key=lambda batch: batch.layout)
        score = OutlierScore(max(rebatch(kept, self._max_examples), key=lambda batch: batch.size))
        outlying = sum(score(each).sum() for each in self._largest.batches())
        if outlying > _MAX_OUTLIER_SHARE * self._seen:
            warn(
                "A few training examples are far larger than the rest. The callback's uniform "
                f"sample may miss them, and {self._name!r} and its error may then be far too low. "
                "Pass the data to the callback, which then samples them more often."
            )

    def _on_batch(self, x: Nest, y: Nest, weight: Nest) -> None:
        if self._given is None:
            per_example = tf.is_tensor(weight) and weight.shape[1:].num_elements() == 1
            kept = weight if per_example or self._labelled else None
            batch = as_batch(x, y if self._labelled else None, kept, None)
            counts = row_weights(batch if per_example else Batch(batch.x)) > 0
            self._seen += int(counts.sum())
            self._size = self._size or OutlierScore(batch)
            self._largest.offer(batch, self._size.ratios(batch) * counts)
            self._reservoir.offer(batch, self._rng.random(batch.size) * counts)
        else:
            batch = self._given[0][0]
        if not self._ready and weights_are_finite(self.model):
            self._prepare(batch.take(slice(32)))
            self._ready = True

    def _read_data(self) -> tuple[list[Batch], bool]:
        """Returns the examples to keep, and whether they are all of `data`."""
        examples = open_examples(self._data, expected_inputs(self.model), **self._reading)
        is_all_data = examples.count <= self._max_examples
        batches = examples if is_all_data else examples.draw(self._max_examples, self._rng)
        return [batch if self._labelled else batch._replace(y=()) for batch in batches], is_all_data
