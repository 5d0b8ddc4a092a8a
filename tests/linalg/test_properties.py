"""Properties of the numerical routines, on generated cases."""

import itertools

import numpy as np
import oracle
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_ctk._linalg.cg import conjugate_gradients
from keras_ctk._linalg.factor import GrowingRoot, eigenpairs
from keras_ctk._linalg.low_rank import from_gram, leading_part, products
from keras_ctk._linalg.sampling import allocate, round_shares

rngs = st.integers(0, 2**31).map(np.random.default_rng)
small = st.integers(1, 12)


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


@pytest.mark.parametrize("small", [0, 3e4, np.inf])
def test_a_root_is_the_same_by_squaring_by_qr_and_by_one_after_the_other(small):
    rows = np.random.default_rng(0).normal(size=(9000, 6))
    rows[:, 2], rows[:, 4] = 0, rows[:, 0]
    root = GrowingRoot(6, small)
    for block in np.split(rows, 9):
        root.add(block)
    np.testing.assert_allclose(root.matrix().T @ root.matrix(), rows.T @ rows, atol=1e-8)


def test_the_leading_part_of_a_wide_matrix_preconditions_about_as_well_as_its_eigenvectors():
    rng, rank = np.random.default_rng(0), 20
    left = np.linalg.qr(rng.normal(size=(100, 100)))[0] * 300 / np.arange(1, 101) ** 1.5
    rows = left @ np.linalg.qr(rng.normal(size=(3000, 100)))[0].T * rng.lognormal(size=3000)
    part = leading_part(rows.astype("float32"), rank, rng)
    _, singular, basis = np.linalg.svd(rows, full_matrices=False)
    np.testing.assert_allclose(part.eigenvalues[:10], singular[:10] ** 2, rtol=0.02)
    floor = 1 + part.eigenvalues[-1]
    inverse = floor * part.inverse(1 / floor)(tf.constant(basis, "float32")).numpy() @ basis.T
    largest = np.linalg.eigvals(inverse * (1 + singular**2)).real.max()
    assert largest < 1.5 * (1 + singular[rank - 1] ** 2) < singular[0] ** 2 / 100


@pytest.mark.parametrize("variance", [1e-3, 1e6])
def test_a_low_rank_inverse_by_either_formula(variance):
    rows = np.random.default_rng(0).normal(size=(4, 9))
    matrix = from_gram(*products([tf.constant(rows)]), rows @ rows.T)
    wanted = np.linalg.inv(np.eye(9) / variance + rows.T @ rows)
    np.testing.assert_allclose(matrix.inverse(variance)(tf.eye(9, dtype="float64")), wanted, 1e-6)
