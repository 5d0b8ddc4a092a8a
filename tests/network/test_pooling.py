"""Max-pooling has its exact derivatives, with XLA and without."""

import itertools

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._jacobian.linearisation import linearise
from keras_ctk._network.pooling import linear_pooling

SLOW = pytest.mark.exhaustive


def compiled_jvp(function, x, tangent, xla=True):
    def both(x, tangent):
        with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
            y = function(x)
        return y, accumulator.jvp(y)

    spec = tf.TensorSpec([None] * x.ndim)
    return tf.function(both, [spec, spec], jit_compile=xla, autograph=False)(x, tangent)


def close_values(*shape):
    """With many exact ties, and with steps that bfloat16 cannot tell apart; and a tangent."""
    rng = np.random.default_rng(0)
    x = -100 + 0.01 * rng.integers(4, size=shape)
    return x.astype("float32"), rng.normal(size=shape).astype("float32")


def at_first_maxima(x, tangent, sizes, steps, padding):
    """The tangent at each window's first maximum, by a loop. `padding` is a pair for each axis."""
    x, tangent = np.pad(x, padding, constant_values=-np.inf), np.pad(tangent, padding)
    starts = [range(0, n - k + 1, s) for n, k, s in zip(x.shape, sizes, steps, strict=True)]
    windows = [tuple(map(slice, at, np.add(at, sizes))) for at in itertools.product(*starts)]
    found = [tangent[window].flat[x[window].argmax()] for window in windows]
    return np.reshape(found, list(map(len, starts)))


NONE, EDGE = (0, 0), (1, 1)
POOLS = {
    "overlapping": (
        lambda x: keras.ops.max_pool(x, 3, 2, "same"),
        *((2, 5, 6, 2), (1, 3, 3, 1), (1, 2, 2, 1), (NONE, EDGE, (0, 1), NONE)),
    ),
    "tiles": (layers.MaxPool2D(), (2, 5, 7, 2), (1, 2, 2, 1), (1, 2, 2, 1), NONE),
    "1d tiles": (layers.MaxPool1D(4), (2, 9, 2), (1, 4, 1), (1, 4, 1), NONE),
    "1d": (layers.MaxPool1D(3), (2, 8, 2), (1, 3, 1), (1, 3, 1), NONE),
    "3d": (
        lambda x: tf.nn.max_pool3d(x, 2, (1, 2, 2), "VALID"),
        *((2, 3, 4, 5, 2), (1, 2, 2, 2, 1), (1, 1, 2, 2, 1), NONE),
    ),
    "channels first": (
        layers.MaxPool2D((2, 3), data_format="channels_first"),
        *((2, 2, 5, 6), (1, 1, 2, 3), (1, 1, 2, 3), NONE),
    ),
    "explicit padding": (
        lambda x: tf.nn.max_pool2d(x, 2, 2, [NONE, (1, 0), EDGE, NONE]),
        *((2, 5, 4, 2), (1, 2, 2, 1), (1, 2, 2, 1), (NONE, (1, 0), EDGE, NONE)),
    ),
    "raw operation": (
        lambda x: tf.raw_ops.MaxPoolV2(
            input=x, ksize=[1, 2, 1, 1], strides=[1, 3, 2, 1], padding="VALID"
        ),
        *((2, 5, 4, 2), (1, 2, 1, 1), (1, 3, 2, 1), NONE),
    ),
}


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.ci_cases("3d", "tiles")
def test_the_tangent_is_that_of_each_windows_first_maximum(name):
    pool, shape, *window = POOLS[name]
    x, tangent = close_values(*shape)
    x[(1,) * x.ndim] = -np.inf  # As a mask would leave it.
    xla = name != "explicit padding"  # An older XLA has no such pooling at all.
    y, found = compiled_jvp(linear_pooling()(pool), x, tangent, xla)
    np.testing.assert_array_equal(y, pool(x))
    np.testing.assert_array_equal(found, at_first_maxima(x, tangent, *window))


def test_xla_still_follows_the_wrong_element():
    """When this fails, `_network/pooling.py` may be needed only for ties in 3D."""
    pool, shape, *window = POOLS["overlapping"]
    x, tangent = close_values(*shape)
    want = at_first_maxima(x, tangent, *window)
    assert oracle.relative_error(compiled_jvp(pool, x, tangent)[1], want) > 0.1


@pytest.mark.xdist_group("max_pooling")
def test_the_compiled_product_of_a_network_is_the_oracles():
    case = zoo.get("max_pooling")
    linear = linearise(case.model, case.x, None, "logits", "connectivity", jit_compile=True)
    vectors = np.random.default_rng(0).normal(size=(2, linear.size)).astype("float32")
    compiled = tf.function(linear.products.route("jvp").function, jit_compile=True, autograph=False)
    [found], [(_, jacobian)] = compiled(linear.point, case.x[:4], vectors), case.train
    assert oracle.relative_error(found, np.moveaxis(jacobian[:4] @ vectors.T, -1, 0)) < 1e-5


@SLOW
def test_the_hessian_is_the_same_under_xla():
    case = zoo.get("max_pooling")
    plain, compiled = (
        ctk.sharpness.hessian_top_eigenvalue(case.model, case.x, case.y, jit_compile=xla).value
        for xla in (False, True)
    )
    assert compiled == pytest.approx(plain, rel=1e-3)


@SLOW
def test_a_tie_in_3d_counts_once():
    """On a blank volume each output is the bias, whose square is then the sharpness."""
    convolution = layers.Conv3D(1, 1, bias_initializer=keras.initializers.Constant(3.0))
    stack = convolution, layers.MaxPool3D(), layers.Flatten()
    model, x = keras.Sequential([keras.Input((2, 2, 2, 1)), *stack]), np.zeros((4, 2, 2, 2, 1), "f")
    assert ctk.connectivity_sharpness(model, x, estimator="exact").value == pytest.approx(9.0)
