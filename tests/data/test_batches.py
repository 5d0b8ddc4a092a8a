"""Properties of batching, on generated cases."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_ctk._data.batch import Batch, Reservoir, rebatch, repeat_rows
from keras_ctk._data.fingerprint import checksum
from keras_ctk._data.run import each, total
from keras_ctk._data.step import Step

rngs = st.integers(0, 2**31).map(np.random.default_rng)

small = st.integers(1, 12)

cuts = st.lists(st.integers(1, 9), min_size=1, max_size=6)


def pieces(array, sizes):
    return [Batch(part) for part in np.split(array, np.cumsum(sizes)[:-1])]


@given(cuts, small)
def test_rebatching_keeps_every_example_in_order(sizes, size):
    batches = list(rebatch(pieces(np.arange(sum(sizes)), sizes), size))
    assert np.concatenate([batch.x for batch in batches]).tolist() == list(range(sum(sizes)))
    assert all(batch.size == size for batch in batches[:-1])


@given(st.lists(st.integers(0, 4), min_size=1, max_size=8), small)
def test_repeating_rows(counts, size):
    found = repeat_rows(Batch(np.arange(len(counts))), np.array(counts), size)
    pairs = [pair for batch, numbers in found for pair in zip(batch.x, numbers, strict=True)]
    assert pairs == [(row, copy) for row, count in enumerate(counts) for copy in range(count)]


SUM = Step(lambda feed: tf.reduce_sum(feed.x * tf.cast(feed.real, "float64")), "auto")

DOUBLE = Step(lambda feed: 2 * feed.x, False)


@given(rngs, cuts, small)
def test_padding_never_counts(rng, sizes, size):
    x = rng.normal(size=sum(sizes))
    assert float(total(SUM, pieces(x, sizes), size)) == pytest.approx(x.sum())
    assert np.concatenate([r for _, r in each(DOUBLE, pieces(x, sizes), size)]).tolist() == list(
        2 * x
    )


@given(rngs, cuts, small)
def test_the_reservoir_keeps_the_highest_priorities(rng, sizes, capacity):
    priorities, reservoir = rng.random(sum(sizes)), Reservoir(capacity)
    for batch in pieces(priorities, sizes):
        reservoir.offer(batch, batch.x)
    kept = np.concatenate([batch.x for batch in reservoir.batches()])
    assert sorted(kept) == sorted(priorities)[-capacity:]


@given(rngs, cuts)
def test_the_checksum_ignores_order_and_batching_and_nothing_else(rng, sizes):
    x = rng.normal(size=(sum(sizes), 3, 2)).astype("float32")
    shuffled = rng.permutation(x)
    assert sum(checksum(batch.x) for batch in pieces(shuffled, sizes)) % 2**64 == checksum(x)
    nudged = x.copy()
    nudged[0, 0, 0] = np.nextafter(x[0, 0, 0], np.float32(9))
    for other in (nudged, x[:, ::-1], x[..., ::-1], -x, np.concatenate([x, x[:1]])):
        assert checksum(other) != checksum(x)
