"""Each likelihood against its own derivatives, on generated cases."""

import numpy as np
import oracle
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_ctk._likelihoods import LIKELIHOODS

rngs = st.integers(0, 2**31).map(np.random.default_rng)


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
