"""Lanczos quadrature against known spectra."""

import numpy as np
import pytest

from keras_ctk._linalg.lanczos import block_lanczos


@pytest.mark.parametrize("copies", [1, 5, 20])
@pytest.mark.parametrize("steps", [6, 20])
def test_lanczos_sums_are_within_their_error_whatever_the_multiplicity(copies, steps):
    values = np.repeat(1e3 / np.arange(1, 1 + 600 // copies) ** 2, copies).astype("float32")
    want, scores = np.log1p(values).sum(), []
    for seed in range(20):
        start = np.sqrt(values) * np.random.default_rng(seed).standard_normal((8, 600), "f")
        *_, (_, found) = zip(range(steps), block_lanczos(lambda v: v * values, start), strict=False)
        estimate = found.total(np.log1p)
        scores.append((estimate.value - want) / estimate.stderr)
    assert np.sqrt(np.mean(np.square(scores))) < 1.5
    assert estimate.stderr < (0.05 if steps == 20 else 0.5) * want
