"""The likelihood comes from what the loss does, and a label that counts for nothing is not read."""

import functools
from functools import partial

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers, ops

import keras_ctk as ctk
from keras_ctk._labelling import compiled_losses
from keras_ctk._likelihoods.choice import choose_likelihood
from keras_ctk._network.heads import Head

X, Y = problems.class_data(60)
TOKENS, TAGS = X.reshape(10, 6, 3), Y.reshape(10, 6)
GRAPH = {"jit_compile": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*far less confident")


def sparse(y, f):
    return keras.losses.sparse_categorical_crossentropy(y, f, from_logits=True)


def masked(keep, each=sparse):
    def loss(y, f):
        kept = keep(y)
        terms = each(ops.where(kept, y, 0), f)
        kept = ops.reshape(ops.cast(kept, "float32"), ops.shape(terms))
        return ops.sum(terms * kept) / ops.sum(kept)

    return loss


def pinball(y, f):
    levels, miss = np.arange(1, 4, dtype="float32") / 4, ops.reshape(y, (-1, 1)) - f
    return ops.mean(ops.maximum(levels * miss, (levels - 1) * miss), -1)


def chosen(units, activation, loss, y, given="auto"):
    head = Head("output", (), (units,), activation)
    return choose_likelihood(head, given, loss, y, "auto").name


@pytest.mark.parametrize(
    ("units", "activation", "loss", "y", "want"),
    [
        (3, None, sparse, Y, "categorical"),
        (3, None, sparse, None, "categorical"),
        (3, None, lambda y, f: (1 + y) * sparse(y, f), Y, "categorical"),
        (3, "softmax", lambda y, p: -ops.sum(y * ops.log(p), -1), np.eye(3)[Y], "categorical"),
        (3, "softmax", lambda y, p: ops.square(y - p), np.eye(3)[Y], "gaussian"),
        (1, "sigmoid", lambda y, p: ops.square(y - p), Y > 0, "gaussian"),
        (1, "sigmoid", lambda y, p: ops.square(y - p), None, "gaussian"),
        (1, None, lambda y, f: ops.sqrt(ops.mean(ops.square(y - f))), Y, "gaussian"),
        (3, None, lambda y, f: ops.square(y - f) * np.float32([1, 2, 3]), 1e4 * X, "gaussian"),
        (3, None, tf.nn.sigmoid_cross_entropy_with_logits, X > 0, "bernoulli"),
        (1, None, partial(keras.losses.binary_crossentropy, from_logits=True), Y > 0, "bernoulli"),
    ],
)
def test_an_own_loss_is_recognised_by_its_gradient(units, activation, loss, y, want):
    assert chosen(units, activation, loss, y) == want


@pytest.mark.parametrize(
    ("units", "activation", "loss", "y", "want"),
    [
        (1, None, lambda y, f: ops.abs(y - f), X[:, 0], "gaussian"),
        (1, None, partial(keras.losses.huber, delta=2.0), X[:, 0], "gaussian"),
        (3, None, lambda y, f: sparse(y, f) + 0.1 * sparse(0 * y, f), Y, "categorical"),
        (1, "sigmoid", lambda y, p: 1 - ops.sum(y * p) / ops.sum(y + p), Y > 0, "bernoulli"),
    ],
)
def test_any_other_own_loss_is_a_guess_with_a_warning(units, activation, loss, y, want):
    with pytest.warns(ctk.ReliabilityWarning, match="is a guess.*likelihood="):
        assert chosen(units, activation, loss, y) == want


@pytest.mark.parametrize(
    ("units", "loss", "y", "given", "message"),
    [
        (3, pinball, Y, "auto", "none of the likelihoods"),
        (1, keras.losses.BinaryCrossentropy(), Y > 0, "auto", "as probabilities.*from_logits"),
        (3, keras.losses.SparseCategoricalCrossentropy(), Y, "auto", "as probabilities"),
        (1, keras.losses.MeanSquaredError(), Y > 0, "bernoulli", "as probabilities"),
        (3, keras.losses.CategoricalCrossentropy(True, axis=0), Y, "auto", "another axis"),
    ],
)
def test_what_is_not_logits_is_not_read_as_logits(units, loss, y, given, message):
    with pytest.raises(ValueError, match=message):
        chosen(units, None, loss, y, given)


def test_a_bound_is_not_about_another_threshold_than_the_models():
    model = problems.mlp(3, layers.Dense(1), loss="binary_crossentropy")
    with pytest.raises(ValueError, match="reads it as probabilities"):
        ctk.pac_bayes_bound(model, X, Y > 0, verbose=0)


@pytest.mark.parametrize(
    ("name", "units", "activation", "want"),
    [
        ("crossentropy", 3, "softmax", "categorical"),
        ("CE", 1, "sigmoid", "bernoulli"),
        ("BCE", 1, "sigmoid", "bernoulli"),
        ("kld", 3, "softmax", "categorical"),
        ("MeanSquaredError", 1, None, "gaussian"),
    ],
)
def test_every_name_that_compile_takes(name, units, activation, want):
    model = problems.mlp(3, layers.Dense(units, activation), loss=name)
    [loss] = compiled_losses(model, [Head("output", (), (units,), activation)])
    assert chosen(units, activation, loss, None) == want


@functools.cache
def tagger(units=3):
    return keras.Sequential([keras.Input((6, 3)), layers.Dense(units)])


def dense_variance(model, likelihood, weight):
    [(f, jacobian)] = oracle.linearise(model, TOKENS)
    covariance = oracle.covariance(oracle.curvature(likelihood, f, jacobian, 1.0, weight), 1.0)
    return np.einsum("ntkk->ntk", oracle.output_covariance(jacobian, covariance))


@pytest.mark.parametrize("kind", ["tag 0", "negative tags", "NaN"])
def test_an_own_loss_masks_what_it_masks(kind, tmp_path):
    hidden = np.arange(60).reshape(10, 6) % 4 == 0
    y, keep = {
        "tag 0": (TAGS, lambda y: y > 0),
        "negative tags": (np.where(hidden, -1 - 99 * (TAGS > 0), TAGS), lambda y: y >= 0),
        "NaN": (np.where(hidden, np.nan, TOKENS[..., 0])[..., None], lambda y: ~ops.isnan(y)),
    }[kind]
    regression = kind == "NaN"
    model, weight = tagger(1 if regression else 3), np.asarray(keep(y)).reshape(10, 6)
    model.compile(loss=masked(keep, keras.losses.mean_squared_error if regression else sparse))
    bayes = ctk.ConnectivityLaplace(
        model, prior_scale=1.0, **{"noise_scale": 1.0} if regression else {}, **GRAPH
    )
    problems.fit(bayes, TOKENS, y).save(tmp_path / "a.keras")
    want = dense_variance(model, "gaussian" if regression else "categorical", weight)
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    nll = loaded.evaluate(TOKENS, y, verbose=0)
    assert nll == pytest.approx(bayes.evaluate(TOKENS, y, verbose=0, sample_weight=1.0 * weight))
    assert -np.mean(loaded(TOKENS).log_prob(y)) == pytest.approx(nll, rel=1e-5)
    for each in (bayes, problems.fit(loaded, TOKENS, y)):
        assert oracle.relative_error(problems.variance(each, TOKENS), want) < 1e-4


def test_a_mask_by_place_is_warned_of():
    tagger().compile(loss=lambda y, f: sparse(y, f)[:, 1:])
    with pytest.warns(ctk.ReliabilityWarning, match="skips some labels.*sample_weight"):
        problems.fit(ctk.ConnectivityLaplace(tagger(), **GRAPH), TOKENS, TAGS)


@pytest.mark.parametrize("junk", [-100, np.nan])
@pytest.mark.ci_cases("nan")
def test_a_label_of_weight_zero_may_be_anything_at_every_entry_point(junk):
    model, weight = tagger(), 1.0 * (np.arange(60).reshape(10, 6) % 3 > 0)
    model.compile(loss=zoo.LOGITS)

    def answers(y):
        given = {"sample_weight": weight, **GRAPH}
        bayes = ctk.ConnectivityLaplace(model, prior_scale=1.0, **GRAPH)
        bayes.compile(weighted_metrics=["accuracy", ctk.metrics.BrierScore()])
        problems.fit(bayes, TOKENS, y, sample_weight=weight, validation_data=(TOKENS, y, weight))
        bayes.update(TOKENS + 0.5, y, sample_weight=weight, verbose=0)
        plain = (ctk.metrics.NegativeLogLikelihood, ctk.metrics.HoldoutBound)
        return [
            *bayes.evaluate(TOKENS, y, sample_weight=weight, verbose=0),
            ctk.fisher_diagonal(model, TOKENS, y, kind="empirical", **given)[0].sum(),
            ctk.sharpness.fisher_trace(model, TOKENS, y, **given).value,
            ctk.pac_bayes_bound(model, TOKENS, y, prior_scale=0.1, verbose=0, **given).bound,
            *(float(each(from_logits=True)(y, model(TOKENS), weight)) for each in plain),
        ]

    assert answers(np.where(weight, TAGS, junk)) == pytest.approx(answers(TAGS), rel=1e-5)
    with pytest.raises(ValueError, match=r"out of range|holds NaN"):
        problems.fit(ctk.ConnectivityLaplace(model), TOKENS, np.where(weight, TAGS, junk))


@pytest.mark.xdist_group("masked_tokens")
def test_a_label_under_the_models_mask_may_be_anything():
    case = zoo.get("masked_tokens")
    junk = np.where(case.mask, case.y, -100)
    clean, bayes = (
        problems.fit(ctk.ConnectivityLaplace(case.model), case.x, y) for y in (case.y, junk)
    )
    np.testing.assert_allclose(bayes(case.x).log_prob(junk), clean(case.x).log_prob(case.y), 1e-5)
