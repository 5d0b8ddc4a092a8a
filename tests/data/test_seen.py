"""Seen examples are recognised, fresh ones are not, and what is saved shows no single example."""

import numpy as np
import pytest

from keras_ctk._data import seen
from keras_ctk._data.batch import Batch
from keras_ctk._data.fingerprint import hashes
from keras_ctk._data.seen import Seen, example_hashes


def hashed(x, y=0.0, weight=1.0):
    x = np.reshape(x, (len(x), 1))
    y, weight = (np.ones((len(x), 1, 1)) * np.reshape(each, (-1, 1, 1)) for each in (y, weight))
    return example_hashes(Batch(x, [y], [weight]))


def record(*arguments):
    return Seen.of(np.array_split(hashed(*arguments), 3))


def reloaded(known):
    return Seen.from_arrays(known.to_arrays())


def test_a_few_rows_among_many_are_recognised():
    x = np.arange(200_000)
    known = record(x)
    loaded = reloaded(known)
    for start in range(0, 15_000, 1500):
        assert known.share_of(record(x[start : start + 300])) == 1
        assert loaded.share_of(record(x[start : start + 1500])) > 0.6
        for each in (known, loaded):
            assert each.share_of(record(-1 - x[start : start + 1500])) == 0
    assert known.share_of(record(np.arange(199_700, 202_700))) == pytest.approx(0.1)


@pytest.mark.parametrize("copies", [1.5, 2, 2.5, 100])
def test_tiled_data_is_recognised(copies):
    x = np.r_[np.arange(1000), np.arange(10)]
    tiled = record(np.resize(x, int(copies * len(x))))
    assert tiled.share_of(record(x[100:400])) == 1
    assert record(x).share_of(tiled) > 0.98
    assert tiled.share_of(record(-1 - x)) == 0


@pytest.mark.parametrize("patterns", [2, 8, 60, 500, 3000, 100_000])
def test_fresh_data_of_few_patterns_is_accepted(patterns):
    rng = np.random.default_rng(0)
    for draw in (lambda n: rng.integers(patterns, size=n), lambda n: rng.zipf(1.2, n) % patterns):
        known = Seen()
        for size in (2, 500, 2, 30, 4000, 12, 12, 900, 20_000):
            new = record(draw(size))
            assert known.share_of(new) == reloaded(known).share_of(new) == 0
            known += new


def test_other_labels_and_rows_of_weight_zero_are_not_seen():
    rng, grid = np.random.default_rng(0), np.tile(np.arange(100), 5)
    y = rng.normal(size=500)
    known = record(grid, y, np.arange(500) < 300)
    assert known.share_of(record(grid[:200], y[:200])) == 1
    assert known.share_of(record(grid[300:], y[300:])) == 0
    assert known.share_of(record(grid, rng.normal(size=500))) == 0
    one_hot, weight = np.eye(3)[grid % 3, None], [np.ones((500, 1, 1))]
    hard, smooth = (Batch(grid, [each], weight) for each in (one_hot, 0.7 * one_hot + 0.1))
    np.testing.assert_array_equal(example_hashes(hard), example_hashes(smooth))


def test_whole_small_data_sets_are_recognised_after_loading_and_in_a_mixture():
    first, second, third = (record(np.arange(n, n + 12)) for n in (0, 20, 40))
    known = reloaded(reloaded(first) + second)
    assert [known.share_of(each) for each in (first, second, third)] == [1, 1, 0]
    repetitive = np.random.default_rng(0).integers(12, size=500)
    assert reloaded(record(repetitive)).share_of(record(repetitive[::-1])) == 1
    both = Seen.pooled([record(np.arange(300))] * 2)
    assert both.share_of(record(np.arange(50))) == 1


def test_a_small_data_set_with_new_rows_added_is_recognised_after_loading():
    known = reloaded(record(np.arange(300)))
    for rows in (np.arange(400), np.arange(-100, 300)):
        assert known.share_of(record(rows)) == 0.75
    assert known.share_of(record(np.arange(300, 700))) == 0


def test_inputs_with_other_labels_are_recognised_unless_they_repeat():
    rng, x = np.random.default_rng(0), np.arange(500)
    for inputs, share in ((x, 1), (x % 100, 0), (rng.integers(300, size=500), 0)):
        known = record(inputs, rng.normal(size=500))
        fresh = record(rng.integers(300, size=200) if share == 0 else x[:200], rng.normal(size=200))
        assert known.share_of(fresh, any_labels=True) == share


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(seen, "_MAX_HASHES", 4000)
    x = np.arange(1, 30_001)
    known = record(x[:20_000]) + record(x[20_000:])
    assert len(known.recent.hashes) == 4000
    assert known.share_of(record(x[::100])) == 1
    assert reloaded(known).share_of(record(x[::2])) > 0.7
    assert not np.isin(known.to_arrays()["0.totals"], hashed(x)).any()


def test_a_file_does_not_tell_whether_one_example_was_used():
    members, others = hashed(np.arange(20_000)), hashed(-1 - np.arange(20_000))
    [sketch] = reloaded(Seen.of([members])).others
    guesses = []
    for each in (members, others):
        cells, signs = seen._cells_and_signs(each, len(sketch.cells))
        guesses.append(np.mean(signs * sketch.cells[cells] > 0))
    assert 0.5 < (guesses[0] + 1 - guesses[1]) / 2 < 0.6


def test_the_hashes_of_format_2_are_read():
    x = np.arange(20_000)
    old = {"0.hashes": np.sort(hashes(x[:, None]))[:2048], "0.counts": np.ones(2048, np.uint32)}
    known = Seen.from_arrays(old)
    assert known.share_of(record(x[:300], x[:300])) == 1
    assert known.share_of(record(-1 - x)) == 0
    assert reloaded(known).share_of(record(x, x)) > 0.7
