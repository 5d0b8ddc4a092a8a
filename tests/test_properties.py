"""Properties of the numerical routines and the data handling, on generated cases."""

import itertools

import numpy as np
import oracle
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_ctk._data.batch import Batch, Reservoir, rebatch, repeat_rows
from keras_ctk._data.fingerprint import checksum
from keras_ctk._data.run import each, total
from keras_ctk._data.step import Step
from keras_ctk._likelihoods import LIKELIHOODS
from keras_ctk._linalg.cg import conjugate_gradients
from keras_ctk._linalg.factor import GrowingRoot, eigenpairs
from keras_ctk._linalg.low_rank import from_gram, products
from keras_ctk._linalg.sampling import allocate, round_shares

rngs = st.integers(0, 2**31).map(np.random.default_rng)
small = st.integers(1, 12)
cuts = st.lists(st.integers(1, 9), min_size=1, max_size=6)


def pieces(array, sizes):
    return [Batch(part) for part in np.split(array, np.cumsum(sizes)[:-1])]


@given(rngs, small, small, st.floats(0, 6), st.booleans())
def test_conjugate_gradients_solve_even_dependent_systems(rng, size, count, decades, repeated):
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0]
    matrix = basis * np.logspace(0, decades, size) @ basis.T
    rhs = rng.normal(size=(count, size))
    if repeated:
        rhs[-1], rhs[0] = rhs[0], 0
    states = conjugate_gradients(
        lambda v: v @ matrix,
        lambda v: v / np.diag(matrix),
        0 * tf.constant(rhs),
        tf.constant(rhs),
        xla=False,
    )
    *_, last = itertools.islice(states, 3 * size + 2)
    np.testing.assert_allclose(last.solution, np.linalg.solve(matrix, rhs.T).T, atol=1e-7)


@given(rngs, small, st.lists(st.sampled_from([1, 5, 2100]), min_size=1, max_size=4))
def test_growing_root_keeps_the_spectrum(rng, width, heights):
    blocks, root = [rng.normal(size=(height, width)) for height in heights], GrowingRoot(width)
    for block in blocks:
        root.add(block)
    values, vectors = eigenpairs(root.matrix())
    assert len(values) <= width
    np.testing.assert_allclose(
        vectors.T * values @ vectors, sum(b.T @ b for b in blocks), atol=1e-8
    )


@given(rngs, small, small, st.floats(1e-3, 1e3))
def test_shrinkage_is_the_inverse_root(rng, height, width, variance):
    rows = rng.normal(size=(height, width))
    matrix = from_gram(*products([tf.constant(rows)]), rows @ rows.T)
    root = matrix.root(variance)(tf.eye(width, dtype="float64")).numpy()
    assert (
        oracle.relative_error(root @ root.T, oracle.covariance(rows.T @ rows, variance**0.5)) < 1e-8
    )


@given(rngs, small, st.integers(1, 60))
def test_shares_respect_caps_and_round_without_bias(rng, count, wanted):
    caps = rng.integers(1, 6, count)
    shares = allocate(np.exp(5 * rng.normal(size=count)), caps, wanted)
    assert shares.sum() == pytest.approx(min(wanted, caps.sum()))
    rounded = np.array([round_shares(shares, rng) for _ in range(400)])
    assert np.all((rounded >= 0) & (rounded <= caps))
    np.testing.assert_allclose(rounded.mean(0), shares, atol=0.125)  # Five standard errors.


@given(
    rngs, st.sampled_from(["gaussian", "categorical", "bernoulli", "one_hot"]), st.integers(2, 6)
)
def test_likelihoods_agree_with_their_derivatives(rng, name, width):
    likelihood = LIKELIHOODS[name]()
    f, y = (
        tf.constant(4 * rng.normal(size=(1, 1, width))),
        rng.dirichlet(np.ones(width))[None, None],
    )
    units = np.eye(width)[:, None, None]
    root = np.asarray(likelihood.root(f, units))[:, 0, 0].T
    hessian = oracle.hessian(name, f.numpy(), 1.0)[0, 0]
    np.testing.assert_allclose(root @ root.T, hessian, atol=1e-12)
    np.testing.assert_allclose(
        np.asarray(likelihood.root_transposed(f, units))[:, 0, 0], root, atol=1e-12
    )
    np.testing.assert_allclose(likelihood.diagonal(f)[0, 0], np.diag(hessian), atol=1e-12)
    with tf.GradientTape() as tape:
        tape.watch(f)
        loss = likelihood.loss(f, y)
    np.testing.assert_allclose(likelihood.score(f, y), -tape.gradient(loss, f), atol=1e-12)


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


@pytest.mark.parametrize("small", [0, 3e4, np.inf])
def test_a_root_is_the_same_by_squaring_by_qr_and_by_one_after_the_other(small):
    rows = np.random.default_rng(0).normal(size=(9000, 6))
    rows[:, 2], rows[:, 4] = 0, rows[:, 0]
    root = GrowingRoot(6, small)
    for block in np.split(rows, 9):
        root.add(block)
    np.testing.assert_allclose(root.matrix().T @ root.matrix(), rows.T @ rows, atol=1e-8)
