"""Kernels, their spectra, and rescaling."""

import numpy as np
import oracle
import problems
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk


def dense_kernel(first, second):
    return np.einsum("akp,blp->akbl", first[:, 0], second[:, 0])


def test_kernels_match_the_oracle_in_any_blocks():
    p = problems.classifier()
    want = dense_kernel(p.train[1], p.test[1])
    got = ctk.connectivity_kernel(p.model, tf.data.Dataset.from_tensor_slices((p.x, p.y)), p.x_test)
    assert got.shape == (70, 3, 13, 3)
    assert oracle.relative_error(got, want) < 1e-5
    plain = oracle.linearise(p.reader, p.x[:4], connectivity=False)[0][1]
    for budget in (1e9, 1e4, 4e3):  # Blocks of all examples, of one, and of part of one.
        got = ctk.neural_tangent_kernel(p.model, p.x[:4], memory_budget=budget, jit_compile=False)
        assert oracle.relative_error(got, dense_kernel(plain, plain)) < 1e-5
    with pytest.raises(MemoryError, match="kernel_spectrum"):
        ctk.connectivity_kernel(p.model, p.x, memory_budget=1e5)


def test_the_spectrum_matches_the_oracle():
    model, x = (
        problems.mlp(3, layers.Dense(50, "relu"), layers.Dense(3)),
        problems.class_data(90)[0],
    )
    rows = oracle.linearise(model, x)[0][1].reshape(270, -1)
    want = np.linalg.eigvalsh(rows @ rows.T)[::-1]
    spectrum = ctk.kernel_spectrum(model, x, num_nodes=96)
    np.testing.assert_allclose(spectrum.eigenvalues, want[:8], rtol=1e-3)
    assert abs(spectrum.trace.value - want.sum()) < 3 * spectrum.trace.stderr + 1e-5 * want.sum()
    assert spectrum.size == 270
    points = want[0] * np.logspace(-3, 0, 7)
    gaps = np.log10(points)[:, None] - np.log10(want[want > 0])
    density = scipy.stats.norm.pdf(gaps, scale=0.3).sum(1) / 270
    assert oracle.relative_error(spectrum.density(points, 0.3), density) < 0.1
    with pytest.warns(ctk.ReliabilityWarning, match="stopped at 16 nodes"):
        ctk.kernel_spectrum(model, x, max_iterations=2)
