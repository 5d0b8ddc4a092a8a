"""Dealing the batches of a pass to the replicas of a `tf.distribute` strategy.

Each replica takes whole batches, with the seeds that one device would have used, so only the order
of a sum differs. Every worker is given the same batches, computes its share and gets every result.
A pass over a worker's own shard uses only that worker's replicas.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._data.fingerprint import digest
from keras_ctk._data.traced import Traced
from keras_ctk._data.workers import ALONE, SeveralWorkers, Workers

Choose = Callable[..., Traced]
"""Gives the function that serves `(feed, *args)`."""
_DATA_DIFFERS = (
    "the same examples in the same order here. Give any `shuffle` and the `seed` argument the same "
    "seed on all of them. Calls that return a result for each example take no shards"
)


class Replicas:
    """The replicas of a strategy that has several.

    Attributes:
        workers: The processes that they run in.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self._count = strategy, strategy.num_replicas_in_sync
        numbers = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(context.replica_id_in_sync_group)
        )
        self._local = list(map(int, strategy.experimental_local_results(numbers)))
        self._remote, self._places = len(self._local) < self._count, self._local
        self.workers = SeveralWorkers(strategy, self._local) if self._remote else ALONE
        self._runners: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._copy = tf.function(lambda args: strategy.run(tf.identity_n, (args,)), autograph=False)

    def of_this_worker(self) -> "Replicas | None":
        """Returns those that deal batches only within this process, if it has several."""
        own = copy.copy(self)
        own._count, own._remote = len(self._local), False
        own._places = list(range(own._count))
        return own if own._count > 1 else None

    def each(self, choose: Choose, feeds: Iterable[Nest], args: Nest) -> Iterator[Nest]:
        """The result for each feed, in order."""
        for group, local in self._rounds(choose, feeds, args):
            if self._remote:
                self.check_alike(digest(group), _DATA_DIFFERS)
                gathered = tf.nest.map_structure(lambda *parts: self._gather(parts), *local)
                local = [_row(gathered, n) for n in range(len(group))]
            yield from local[: len(group)]
        self.check_alike(-1, _DATA_DIFFERS)

    def total(self, choose: Choose, feeds: Iterable[Nest], args: Nest) -> Nest:
        """The sum of the results. Each replica keeps its own until the pass has ended."""
        sums: list[Nest] = []
        seen = 0
        for group, local in self._rounds(choose, feeds, args):
            seen = digest(group, seen) if self._remote else 0
            sums = sums or [tf.nest.map_structure(_zeros_beside, result) for result in local]
            for place, replica in enumerate(self._places):
                if replica < len(group):
                    sums[place] = tf.nest.map_structure(_add_beside, sums[place], local[place])
        self.check_alike(seen, _DATA_DIFFERS)
        if self._count < self._strategy.num_replicas_in_sync:
            return tf.nest.map_structure(lambda *parts: tf.add_n(parts), *sums) if sums else None
        return tf.nest.map_structure(
            lambda *parts: self._strategy.reduce("SUM", self._spread(parts), axis=None), *sums
        )

    def check_alike(self, number: int, what: str) -> None:
        """Refuse, on every worker, a number that differs between them."""
        if self._remote and len(set(self.workers.gathered(lambda: number))) > 1:
            raise ValueError(f"The workers of the strategy must all have {what}.")

    def _rounds(
        self, choose: Choose, feeds: Iterable[Nest], args: Nest
    ) -> Iterator[tuple[list[Nest], list[Nest]]]:
        """Groups of feeds, with the local replicas' results. An idle one repeats the first feed."""
        leaves = list(map(tf.convert_to_tensor, tf.nest.flatten(args)))
        copies = self._copy(leaves) if leaves else []
        for group in _groups(feeds, self._count):
            graph = choose(group[0], *args).concrete(group[0], *args)
            own = [tf.nest.flatten(group[n if n < len(group) else 0]) for n in self._places]
            dealt = [self._spread(parts) for parts in zip(*own, strict=True)]
            with full_float32():
                flat = self._runner(graph)([*dealt, *copies])
            local = self._strategy.experimental_local_results(flat)
            yield group, [tf.nest.pack_sequence_as(graph.structured_outputs, r) for r in local]

    def _runner(self, graph: Any) -> Any:
        if graph not in self._runners:
            strategy, known = self._strategy, weakref.ref(graph)

            def on_replica(*leaves: Tensor) -> list[Tensor]:
                alive: Any = known()
                return tf.nest.flatten(alive(*leaves))

            self._runners[graph] = tf.function(
                lambda leaves: strategy.run(on_replica, tuple(leaves)), autograph=False
            )
        return self._runners[graph]

    def _spread(self, parts: Sequence[Any]) -> Any:
        """One value for each local replica, as a distributed value."""
        values = dict(zip(self._local, map(tf.convert_to_tensor, parts), strict=True))
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: values[context.replica_id_in_sync_group]
        )

    def _gather(self, parts: Sequence[Tensor]) -> Tensor:
        """Every replica's value along a new first axis."""
        dtype = parts[0].dtype
        sent = [tf.cast(part, tf.int32 if dtype == tf.bool else dtype)[None] for part in parts]
        return tf.cast(self._strategy.gather(self._spread(sent), 0), dtype)


_replicas_of = functools.cache(Replicas)


def replicas_for(*models: Any) -> Replicas | None:
    """Those of the strategy in whose scope we are, or else the first model's that has one."""
    strategies = [tf.distribute.get_strategy(), *(model.distribute_strategy for model in models)]
    for strategy in strategies:
        if strategy.num_replicas_in_sync > 1:
            return _replicas_of(strategy)
    return None


def workers_of(replicas: Replicas | None) -> Workers:
    return ALONE if replicas is None else replicas.workers


def _groups(feeds: Iterable[Nest], count: int) -> Iterator[list[Nest]]:
    """Up to `count` feeds of one shape at a time."""
    group: list[Nest] = []
    layout = None
    for feed in feeds:
        shapes = type(feed.x), list(map(np.shape, tf.nest.flatten(feed)))
        if group and (len(group) == count or shapes != layout):
            yield group
            group = []
        group.append(feed)
        layout = shapes
    if group:
        yield group


def _row(nest: Nest, row: int) -> Nest:
    return tf.nest.map_structure(lambda leaf: leaf[row], nest)


def _beside(tensor: Tensor) -> Any:
    """The scope of the device that holds it. On a worker, the job in that name can be wrong."""
    spec = tf.DeviceSpec.from_string(tensor.backing_device)
    return tf.device(f"{spec.device_type}:{spec.device_index}")


def _zeros_beside(tensor: Tensor) -> Tensor:
    with _beside(tensor):
        return tf.zeros_like(tensor)


def _add_beside(total: Tensor, tensor: Tensor) -> Tensor:
    with _beside(tensor):
        return total + tensor
