"""One reading of a worker's data, and whether the workers' data are shards or copies.

Nothing in a dataset says which it is, so the workers compare hashes of their examples. Equal data
are copies, and count once. Data with no more examples in common than chance explains are shards.
Anything in between would count some examples twice, and is refused.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._data.batch import Batch, Reservoir, absent, example_size, rebatch
from keras_ctk._data.fingerprint import checksum, hashes
from keras_ctk._data.seen import Seen

_PROBE_SIZE, _MOST_HASHES = 32, 2**14


@dataclass
class Reading:
    """What a pass over some batches has found.

    Attributes:
        largest: How many numbers the largest example's inputs have.
        sample: A few random examples.
        checksum: Of the examples in any order, or 0 if they were not hashed.
        label_checksum: Of their labels alone, or 0 if there are none.
        least_hashes: The smallest hashes, which are the same random sample in any data.
    """

    count: int = 0
    largest: int = 0
    layouts: set[Any] = field(default_factory=set)
    sample: list[Batch] = field(default_factory=list)
    checksum: int = 0
    label_checksum: int = 0
    least_hashes: Array = field(default_factory=lambda: np.zeros(0, np.uint64))

    @classmethod
    def of(cls, batches: Iterable[Batch], hashed: bool, compared: bool) -> "Reading":
        """With `hashed` it has a `checksum`, and with `compared` all that `are_shards` reads."""
        found, reservoir, rng = cls(), Reservoir(_PROBE_SIZE), np.random.default_rng(0)
        for batch in batches:
            found.count += batch.size
            found.layouts.add(batch.layout)
            found.largest = max(found.largest, example_size(batch.x))
            reservoir.offer(batch, rng.random(batch.size))
            if hashed or compared:
                own = hashes(batch)
                found.checksum = (found.checksum + int(own.sum(dtype=np.uint64))) % 2**64
            if compared:
                labels = 0 if absent(batch.y) else checksum(batch.y)
                found.label_checksum = (found.label_checksum + labels) % 2**64
                both = np.r_[found.least_hashes, own]
                found.least_hashes = np.sort(both, kind="stable")[:_MOST_HASHES]
        found.sample = reservoir.batches()
        return found


def probe_of(readings: Sequence[Reading]) -> Batch:
    """Returns a few examples of one shape, taken from the readings in proportion to their sizes."""
    kept = readings[0].sample
    if len(readings) > 1:
        reservoir, rng = Reservoir(_PROBE_SIZE), np.random.default_rng(0)
        for each in readings:
            for batch in each.sample:
                stands_for = max(each.count / _PROBE_SIZE, 1)
                reservoir.offer(batch, stands_for / (1 - rng.random(batch.size)))
        kept = reservoir.batches()
    kept = sorted(kept, key=lambda batch: batch.layout)
    return max(rebatch(kept, _PROBE_SIZE), key=lambda batch: batch.size)


def are_shards(readings: Sequence[Reading], may_be_augmented: bool) -> bool:
    """Returns False if every worker has the same examples, and True if each has its own."""
    if len({(each.count, each.checksum) for each in readings}) == 1:
        return False
    full = [each.least_hashes[-1] for each in readings if each.count > _MOST_HASHES]
    limit, earlier = min(full, default=np.uint64(2**64 - 1)), Seen()
    for index, each in enumerate(readings):
        own = Seen.of([each.least_hashes[each.least_hashes <= limit]])
        if share := earlier.share_of(own):
            raise ValueError(
                f"About {share:.0%} of the examples of worker {index} are also on an earlier "
                "worker, so they would count twice. Give each worker either all of the data or a "
                "shard of its own, and call `shard` before any `shuffle`."
            )
        earlier += own
    labels = {(each.count, each.label_checksum) for each in readings}
    if may_be_augmented and len(labels) == 1 and readings[0].label_checksum:
        raise ValueError(
            "The workers have the same labels with different inputs. If each has all of the data, "
            "randomly augmented, then every example would count several times: leave out the "
            "augmentation. If these are shards, say so by passing the result of "
            "`strategy.distribute_datasets_from_function`."
        )
    return True
