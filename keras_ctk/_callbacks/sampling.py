"""What the sharpness callbacks share: keeping a sample of the data, and logging every epoch."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments, seeds
from keras_ctk._base.types import Nest
from keras_ctk._callbacks.capture_batches import on_next_train_step
from keras_ctk._callbacks.final_weights import LoggingCallback
from keras_ctk._data.arrays import as_batch
from keras_ctk._data.batch import Batch, Reservoir, absent
from keras_ctk._data.examples import open_examples, row_weights
from keras_ctk._data.outliers import OutlierScore
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.suitability import weights_are_finite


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
        self._largest = Reservoir(math.ceil(self._max_examples / 4))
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
            self._kept = self._kept or self._given or self._sample()
            if weights_are_finite(self.model):
                found = self._measure(*self._kept)
        return {self._name: found.value, f"{self._name}_stderr": found.stderr}

    def _sample(self) -> tuple[list[Batch], bool]:
        """Returns the examples that were kept from `fit`, and whether they are all of them.

        A uniform sample would miss the rare large examples, which can carry most of a measure. So
        those are kept apart, repeated to make up a third of the result, and weighted down to match.
        """
        uniform, large = self._reservoir.batches(), self._largest.batches()
        if self._seen <= self._max_examples or not large or self._size is None:
            return uniform, self._seen <= self._max_examples
        rest = [each.take(self._size(each) <= self._largest.threshold) for each in uniform]
        num_rest, num_large = (sum(each.size for each in part) for part in (rest, large))
        copies = max(num_rest // (2 * num_large), 1)
        factor = max(num_rest, 1) / (self._seen - num_large) / copies
        weighted = [_weighted(each, 1.0) for each in rest if each.size]
        return weighted + [_weighted(each, factor) for each in large] * copies, False

    def _on_batch(self, x: Nest, y: Nest, weight: Nest) -> None:
        if self._given is None:
            per_example = tf.is_tensor(weight) and weight.shape[1:].num_elements() == 1
            kept = weight if per_example or self._labelled else None
            batch = as_batch(x, y if self._labelled else None, kept, None)
            counts = row_weights(batch if per_example else Batch(batch.x)) > 0
            self._seen += int(counts.sum())
            self._size = self._size or OutlierScore(batch)
            self._largest.offer(batch, self._size(batch) * counts)
            self._reservoir.offer(batch, self._rng.random(batch.size) * counts)
        else:
            batch = self._given[0][0]
        if not self._ready and weights_are_finite(self.model):
            self._prepare(batch.take(slice(32)))
            self._ready = True

    def _read_data(self) -> tuple[list[Batch], bool]:
        """Returns the examples to keep, and whether they are all of `data`."""
        expected = expected_inputs(self.model, self._labelled)
        examples = open_examples(self._data, expected, **self._reading)
        is_all_data = examples.count <= self._max_examples
        batches = examples if is_all_data else examples.draw(self._max_examples, self._rng)
        return [batch if self._labelled else batch._replace(y=()) for batch in batches], is_all_data


def _weighted(batch: Batch, factor: float) -> Batch:
    weight = np.ones(batch.size) if absent(batch.weight) else batch.weight
    return batch._replace(weight=tf.nest.map_structure(lambda each: factor * each, weight))
