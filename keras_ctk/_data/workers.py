"""What the worker processes of a `tf.distribute` strategy exchange, through its collectives.

Every worker must call these methods in the same order. A worker that fails therefore tells the
others in place of sending its result, and all of them raise.
"""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor

Item = TypeVar("Item")
_ROUND_BYTES = 2**22


class Workers:
    """A single process. Its subclass stands for several, and has the same methods.

    Attributes:
        index: This worker's number.
        count: The number of workers.
    """

    index, count = 0, 1

    def gathered(self, function: Callable[[], Item]) -> list[Item]:
        """Calls the function on each worker, and returns the results of all of them."""
        return [function()]

    def on_each(self, function: Callable[[], Item]) -> Item:
        """Calls the function on each worker, and returns this one's result if none has failed."""
        own: list[Item] = []
        self.gathered(lambda: own.append(function()))
        return own[0]

    def merged(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yields the items of all the workers, in an order that is the same on each of them."""
        return iter(items)

    def summed(self, function: Callable[[], Nest]) -> Nest:
        """Calls the function on each worker, and returns the sum of the tensors that it gives.

        On a worker that has nothing to add, it may give None.
        """
        return function()

    def own_generator(self, shared: np.random.Generator) -> np.random.Generator:
        """Returns a generator whose draws are independent of the other workers' draws."""
        return shared


ALONE = Workers()


class SeveralWorkers(Workers):
    """The workers of a strategy. `local` has the numbers of this worker's replicas."""

    def __init__(self, strategy: tf.distribute.Strategy, local: list[int]) -> None:
        self._strategy, self._first = strategy, local[0]

        def on_replica(words: Tensor) -> Tensor:
            context = tf.distribute.get_replica_context()
            sends = tf.cast(tf.equal(context.replica_id_in_sync_group, local[0]), tf.int32)
            return context.all_gather(words[: sends * tf.size(words)], 0)

        self._gather = tf.function(
            lambda words: strategy.experimental_local_results(strategy.run(on_replica, (words,)))[
                0
            ],
            input_signature=[tf.TensorSpec([None], tf.int64)],
            autograph=False,
        )
        firsts = self._exchanged(local[0])
        self.index, self.count = firsts.index(local[0]), len(firsts)

    def gathered(self, function: Callable[[], Item]) -> list[Item]:
        try:
            result = function()
        except Exception as error:
            self._exchanged((None, f"{type(error).__name__}: {error}"))
            raise
        found = self._exchanged((result, ""))
        for index, (_, failure) in enumerate(found):
            if failure:
                raise ValueError(f"Worker {index} has failed with {failure}")
        return [result for result, _ in found]

    def merged(self, items: Iterable[Item]) -> Iterator[Item]:
        remaining = map(pickle.dumps, items)

        def next_round() -> list[bytes]:
            found, size = [], 0
            for each in remaining:
                found.append(each)
                if (size := size + len(each)) >= _ROUND_BYTES:
                    break
            return found

        while any(parts := self.gathered(next_round)):
            yield from map(pickle.loads, itertools.chain(*parts))

    def summed(self, function: Callable[[], Nest]) -> Nest:
        own = self.on_each(function)
        layouts = self._exchanged(None if own is None else tf.nest.map_structure(_spec, own))
        if own is None:
            known = next((each for each in layouts if each is not None), ())
            own = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), known)

        def over_workers(leaf: Tensor) -> Tensor:
            values = self._strategy.experimental_distribute_values_from_function(
                lambda context: tf.convert_to_tensor(
                    leaf if context.replica_id_in_sync_group == self._first else tf.zeros_like(leaf)
                )
            )
            return self._strategy.reduce("SUM", values, axis=None)

        return tf.nest.map_structure(over_workers, own)

    def own_generator(self, shared: np.random.Generator) -> np.random.Generator:
        return shared.spawn(self.count)[self.index]

    def _exchanged(self, value: Any) -> list[Any]:
        """Collectives take only numbers, so each pickle travels as its length and then words."""
        content = pickle.dumps(value)
        words = np.frombuffer(content + bytes(-len(content) % 8), np.int64)
        rest, found = self._gather(np.r_[len(words), words]).numpy(), []
        while len(rest):
            found.append(pickle.loads(rest[1 : 1 + rest[0]].tobytes()))
            rest = rest[1 + rest[0] :]
        return found


def _spec(leaf: Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(leaf.shape, leaf.dtype)
