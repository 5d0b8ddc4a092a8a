"""RTO's ways to save time leave its products and its samples as they are."""

import dataclasses

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._curvature import sketch
from keras_ctk._curvature.negligible import Histogram
from keras_ctk._curvature.options import open_curvature
from keras_ctk._jacobian import batch_sizer
from keras_ctk._posterior.methods import rto

pytestmark = pytest.mark.xdist_group("solver shortcuts")


@pytest.fixture(scope="module")
def confident():
    """A classifier that is sure of most of its examples. Its pooling leaves a row and a column."""
    problems.reseed()
    stack = layers.Conv2D(2, 2, activation="relu"), layers.MaxPool2D(), layers.Flatten()
    model = keras.Sequential([keras.Input((6, 6, 1)), *stack, layers.Dense(3)])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.layers[-1].kernel.assign(20 * model.layers[-1].kernel)
    x = np.random.default_rng(0).normal(size=(90, 6, 6, 1)).astype("float32")
    y = np.argmax(model(x), 1)
    return problems.Trained(model, model, x[:80], y[:80], x[80:], y[80:])


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_vectors_that_take_turns_give_the_oracles_product(confident, xla, monkeypatch):
    monkeypatch.setattr(batch_sizer, "_MOST_REUSED_BYTES", 2**10)
    monkeypatch.setattr(batch_sizer, "has_gpu", lambda: False)
    given = confident.model, confident.x, confident.y, "connectivity", None
    curvature = open_curvature(*given, jit_compile=xla)
    assert curvature.sizer.for_curvature(18, False)[1] == 9
    vectors = np.random.default_rng(0).normal(size=(18, curvature.linear.size)).astype("float32")
    product, [form] = curvature.product(tf.constant(vectors), np.ones(1))
    wanted = vectors @ oracle.curvature("categorical", *confident.train)
    assert oracle.relative_error(product, wanted) < 1e-4
    assert form == pytest.approx(np.sum(wanted * vectors, 1).mean(), rel=1e-4)


def test_two_dense_heads_in_longer_batches_give_the_oracles_product(monkeypatch):
    monkeypatch.setattr(batch_sizer, "_MOST_REUSED_BYTES", 2**10)
    monkeypatch.setattr(batch_sizer, "has_gpu", lambda: False)
    start = keras.Input((3,))
    hidden = layers.Dense(4, "tanh")(start)
    model = keras.Model(start, [layers.Dense(1)(hidden), layers.Dense(1)(hidden)])
    model.compile(loss=["mse", "mse"])
    (x, y), noise = problems.regression_data(20), np.array([0.5, 2.0])
    many = np.tile(x, (210, 1)), [np.tile(y, 210)] * 2
    curvature = open_curvature(model, *many, "connectivity", None, jit_compile=False)
    assert curvature.sizer.for_curvature(16, True) == (1024, 8)
    vectors = np.random.default_rng(0).normal(size=(16, curvature.linear.size)).astype("float32")
    product, forms = curvature.product(tf.constant(vectors), noise)
    heads = zip(oracle.linearise(model, x), noise, strict=True)
    parts = [210 * vectors @ oracle.curvature("gaussian", *head, sigma) for head, sigma in heads]
    assert oracle.relative_error(product, sum(parts)) < 1e-4
    np.testing.assert_allclose(forms, np.sum(parts * vectors, 2).mean(1), 1e-4)


def test_what_is_left_out_has_no_more_curvature_than_is_allowed(confident):
    curvature = open_curvature(confident.model, confident.x, confident.y, "connectivity", None)
    settings = dataclasses.replace(curvature.settings, rank=30)
    curvature, noise = dataclasses.replace(curvature, settings=settings), np.ones(1)
    select = sketch.Sketch(curvature, noise, 0.5).without_negligible(noise, 0.1)
    kept = np.concatenate([batch.x for batch in select(curvature.own_batches())])
    left_out = ~np.isin(confident.x[:, 0, 0, 0], kept[:, 0, 0, 0])
    assert left_out.mean() > 0.2
    relative = np.linalg.eigvalsh(0.5**2 * oracle.curvature("categorical", *confident.train))
    lost = oracle.curvature("categorical", *confident.train, weight=left_out[:, None])
    assert 0.5**2 * np.trace(lost) < 0.1 * np.sum(relative / (1 + relative))


def test_the_true_residual_corrects_a_solve_that_left_out_too_much(confident, monkeypatch):
    def outputs(negligible):
        monkeypatch.setattr(rto, "_NEGLIGIBLE", negligible)
        options = {"method": "rto", "prior_scale": 0.5, "num_samples": 4, "rank": 30, "rtol": 1e-3}
        bayes = problems.fit(ctk.ConnectivityLaplace(confident.model, **options), *data)
        assert bayes.report.converged
        root = bayes.function_distribution(confident.x_test, "joint").parameters["root"]
        return root, bayes.report.passes

    data = confident.x, confident.y
    (whole, passes), (halved, more_passes) = outputs(0.0), outputs(1e9)
    assert more_passes > passes
    assert oracle.relative_error(halved, whole) < 5e-3


def test_no_example_is_left_out_where_all_have_the_same_output_curvature():
    histogram = Histogram()
    histogram.add(np.full(50, 3.0), np.arange(50.0))
    assert histogram.level(1e9) == 0
    histogram.add(np.full(50, 1e-3), np.full(50, 0.01))
    assert histogram.level(0.4) == 0
    assert 1e-3 < histogram.level(0.6) <= 3
