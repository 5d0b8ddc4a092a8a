"""The callback that averages weights over the epochs of one run."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ctk._base import arguments, seeds
from keras_ctk._base.types import Array, Nest
from keras_ctk._callbacks.capture_batches import on_next_train_step
from keras_ctk._callbacks.ordering import after_other_callbacks
from keras_ctk._data.arrays import as_batch
from keras_ctk._data.batch import Reservoir, rebatch
from keras_ctk._data.for_keras import evaluation_data
from keras_ctk._linalg.averages import Block, Blocks
from keras_ctk._network.call import normalisers
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.statistics import Statistics


class _Candidate(NamedTuple):
    loss: float
    epochs: list[int]
    weights: list[Array]


class AveragingCallback(keras.callbacks.Callback):
    """Ends training with the average of several epochs' weights that has the least validation loss.

    It tries every single epoch, and averages of consecutive epochs with batch normalisation's
    statistics recomputed. So the result is never worse on `validation_data` than the best epoch.
    Training itself is unchanged, and an interrupted run keeps its last weights. Its choice replaces
    that of `restore_best_weights`, and checkpoints do not hold it: save the model after `fit`.

    Args:
        validation_data: Held-out examples with labels, in any form that `fit` takes them.
        max_copies: How many copies of the trainable weights to keep for averaging, in host memory.
            The best epoch takes one more copy, and the search at the end takes three.
        max_examples: How many training inputs to keep for batch normalisation, if there is any.
        batch_size: The batch size for the validation loss and for recomputing the statistics.
        steps: How many batches to read, if `validation_data` is endless or can be read only once.
        seed: Seeds the sample of training inputs.

    Attributes:
        epochs: After `fit`, the epochs that were averaged, numbered as in `History.epoch`. It is
            empty if an optimizer's own average was best.
        loss: The validation loss of the weights that `fit` returns.

    Raises:
        ValueError: From `fit`, if `validation_data` holds NaN or does not fit the model, or if
            the model's `test_step` returns no `"loss"`.

    Example:
        The learning rate here is so large that the weight jumps between 0 and 2, around the best
        value of 1.

        >>> import keras, numpy as np, keras_ctk as ctk
        >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), dense])
        >>> model.compile(keras.optimizers.SGD(1.0), "mse")
        >>> x = np.ones((4, 1))
        >>> averaging = ctk.AveragingCallback((x, x))
        >>> history = model.fit(x, x, epochs=2, verbose=0, callbacks=[averaging])
        >>> averaging.epochs, averaging.loss
        ([0, 1], 0.0)
    """

    def __init__(
        self,
        validation_data: Any,
        *,
        max_copies: int = 8,
        max_examples: int = 2048,
        batch_size: int = 256,
        steps: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._max_copies = arguments.whole("max_copies", max_copies)
        self._max_examples = arguments.whole("max_examples", max_examples, minimum=2)
        self._batch_size = arguments.whole("batch_size", batch_size)
        self._seed = arguments.whole("seed", seed, minimum=0)
        self._given, self._steps = validation_data, steps
        self._validation: Any = None
        self.epochs: list[int] = []
        self.loss = math.nan

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the sampled training inputs and the open dataset. `fit` makes both again."""
        return vars(self) | {"_inputs": None, "_validation": None}

    def on_train_begin(self, logs: Any = None) -> None:
        if self._validation is None:
            reading = expected_inputs(self.model), self._steps, self._batch_size
            self._validation = evaluation_data(self._given, *reading)
        self._blocks, self._inputs = Blocks(self._max_copies), Reservoir(self._max_examples)
        self._best, self._sampling = _Candidate(math.inf, [], []), True
        self._rng = seeds.generator(self._seed, "averaging")
        self.epochs, self.loss = [], math.nan

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._sampling:
            on_next_train_step(self.model, self._keep_inputs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._sampling = False
        if math.isfinite(self._consider([epoch])):
            self._blocks.add(epoch, _values(self.model.trainable_weights))

    def on_train_end(self, logs: Any = None) -> None:
        model, last = self.model, _values(self.model.weights)
        statistics = Statistics(model)
        # The sample is in the order of training, which may be sorted.
        pool = sorted(self._inputs.batches(), key=lambda batch: batch.layout)
        joined = rebatch(pool, self._max_examples)
        shuffled = (batch.take(self._rng.permutation(batch.size)) for batch in joined)
        batches = list(rebatch(shuffled, self._batch_size))

        def loss(block: Block) -> float:
            _assign(model.trainable_weights, block.mean)
            statistics.recompute(batches)
            return self._consider(block.numbers)

        try:
            self._consider([])
            self._blocks.search(loss)
        finally:
            _assign(model.weights, last)
        best = self._best
        del self._blocks, self._inputs, self._best
        if best.weights:
            self.epochs, self.loss = best.epochs, best.loss
            _assign(model.weights, best.weights)
            after_other_callbacks(model, lambda: _assign(model.weights, best.weights), first=True)

    def _keep_inputs(self, x: Nest, y: Nest, weight: Nest) -> None:
        if not normalisers(self.model):
            self._sampling = False
            return
        batch = as_batch(x, None, None, None)
        self._inputs.offer(batch, 1 - self._rng.random(batch.size))

    def _consider(self, epochs: list[int]) -> float:
        """Returns the present weights' validation loss, and keeps them if it is the least yet."""
        model = self.model
        # A model that samples when it is evaluated would change the draws of its training.
        state = _values(model.non_trainable_variables)
        try:
            logs = model.evaluate(self._validation, verbose=0, return_dict=True)
        finally:
            _assign(model.non_trainable_variables, state)
        if "loss" not in logs:
            raise ValueError(
                f'`AveragingCallback` compares weights by "loss", and `evaluate` gives {list(logs)}'
                '. Have the model\'s `test_step` return a "loss".'
            )
        if logs["loss"] < self._best.loss:
            self._best = _Candidate(float(logs["loss"]), epochs, _values(model.weights))
        return float(logs["loss"]) if math.isfinite(logs["loss"]) else math.inf


def _values(variables: Sequence[keras.Variable]) -> list[Array]:
    return [np.array(variable.numpy()) for variable in variables]


def _assign(variables: Sequence[keras.Variable], values: Sequence[Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
