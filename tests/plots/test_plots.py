"""Each picture shows the numbers that it claims to."""

import math
import sys

import keras
import matplotlib.pyplot as plt
import numpy as np
import problems
import pytest
import scipy.stats
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk import plots

HISTORY = {"cs": [1.0, 3.0, 2.0], "cs_stderr": [0.1, 0.2, 0.3]}
SHARPNESS = ctk.Sharpness(10.0, 0.0, 5, {"a": 1.0, "b": 4.0, "c": 2.0, "d": 3.0}, "exact")
SPECTRUM = ctk.Spectrum(
    np.array([100.0, 0.0]), ctk.Estimate(103, 0), 8, np.array([100.0, 1.0]), np.array([1.0, 3.0])
)
X = np.array([[2.0], [-1.0], [1.0]], "float32")


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def line():
    """y = (2x, −x) with σ = 1. After six examples the slopes vary by 4/25 and 1/7."""
    inputs = keras.Input((1,))
    sign = layers.Dense(1, "sigmoid", trainable=False)(inputs)
    dense = layers.Dense(2, use_bias=False)
    model = keras.Model(inputs, {"pair": dense(inputs), "sign": sign})
    dense.set_weights([np.array([[2.0, -1.0]])])
    likelihood = {"pair": "gaussian", "sign": "bernoulli"}
    bayes = ctk.ConnectivityLaplace(model, likelihood=likelihood, prior_scale=1.0, noise_scale=1.0)
    labels = {"pair": np.tile([2.0, -1.0], (6, 1)), "sign": np.ones(6)}
    bayes.fit(np.ones((6, 1)), labels, verbose=0)
    return bayes


def band(ax):
    """The rows (x, bottom, top) of the first filled area."""
    corners = ax.collections[0].get_paths()[0].vertices
    heights = {x: corners[corners[:, 0] == x, 1] for x in np.unique(corners[:, 0])}
    return np.array([(x, each.min(), each.max()) for x, each in heights.items()])


def test_the_sharpness_curve_has_a_band_of_two_standard_errors():
    _, given = plt.subplots()
    assert plots.sharpness_curve(HISTORY, label="run", ax=given) is given
    np.testing.assert_allclose(given.lines[0].get_xydata(), [[1, 1], [2, 3], [3, 2]])
    np.testing.assert_allclose(band(given), [[1, 0.8, 1.2], [2, 2.6, 3.4], [3, 1.4, 2.6]])
    assert given.get_legend().get_texts()[0].get_text() == "run"


def test_a_resumed_run_keeps_its_epochs():
    history = keras.callbacks.History()
    history.history, history.epoch = HISTORY, [7, 8, 9]
    assert plots.sharpness_curve(history).lines[0].get_xdata().tolist() == [8, 9, 10]


def test_the_flattest_layers_share_a_bar():
    ax = plots.sharpness_by_layer(SHARPNESS, most=2)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", "d", "2 more"]
    assert [bar.get_width() for bar in ax.patches] == [4, 3, 3]


def test_a_history_is_stacked_by_layer():
    parts = {"cs/_a": [5, 4], "cs/b": [1, 2], "cs/c": [2, 0], "other/d": [9, 9]}
    ax = plots.sharpness_by_layer(parts, most=1)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["2 more", "_a"]
    corners = [set(map(tuple, area.get_paths()[0].vertices)) for area in ax.collections]
    assert corners == [{(1, 0), (2, 0), (1, 5), (2, 4)}, {(1, 5), (2, 4), (1, 8), (2, 6)}]


@pytest.mark.parametrize(("column", "slope", "variance"), [(0, 2, 4 / 25), (1, -1, 1 / 7)])
def test_intervals_are_those_of_the_closed_form(line, column, slope, variance):
    y = np.arange(6).reshape(3, 2)
    ax, x = (
        plots.intervals(line, X, y, coverage=0.8, column=column, output="pair"),
        np.sort(X[:, 0]),
    )
    reach = scipy.stats.norm.ppf(0.9) * np.sqrt(1 + variance * x**2)
    np.testing.assert_allclose(band(ax).T, [x, slope * x - reach, slope * x + reach], rtol=1e-5)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), slope * x, rtol=1e-5)
    np.testing.assert_allclose(ax.collections[1].get_offsets(), np.c_[X, y[:, column]])


def test_inputs_that_are_not_one_number_are_ranked_or_placed_by_hand(line):
    options = {"column": 1, "output": "pair"}
    ranked = plots.intervals(line, tf.data.Dataset.from_tensors(X), **options)
    np.testing.assert_allclose(ranked.lines[0].get_xydata(), [[0, -2], [1, -1], [2, 1]], atol=1e-6)
    placed = plots.intervals(line, X, along=[30, 10, 20], **options)
    np.testing.assert_allclose(placed.lines[0].get_xydata(), [[10, 1], [20, -1], [30, -2]], 1e-6)


P = np.array([[0.6, 0.4], [0.3, 0.7], [1.0, 0.0], [0.2, 0.8], [0.9, 0.1]])
Y = np.array([0, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("p", "y", "options"),
    [
        (P, Y, {}),
        (P, np.eye(2)[Y], {}),
        (P[:, 1], Y, {}),
        (P[:, 1:], Y[:, None] == 1, {}),
        (P[None, :, 1], Y[None], {"multi_label": True}),
        (np.r_[P, [[0.5, 0.5]]][None], np.r_[Y, 255][None], {"ignore_class": 255}),
    ],
)
def test_reliability_in_every_form_of_labels(p, y, options):
    ax = plots.reliability(p, y, num_bins=4, **options)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.65, 1 / 2], [0.9, 2 / 3]])


def test_the_density_integrates_to_the_share_of_positive_eigenvalues():
    ax = plots.spectral_density(SPECTRUM)
    x, density = ax.lines[0].get_data()
    assert np.trapezoid(density, np.log10(x)) == pytest.approx(4 / 8, rel=0.01)
    assert x[density.argmax()] == pytest.approx(1, rel=0.02)
    assert [segment[0, 0] for segment in ax.collections[0].get_segments()] == [100]


def bars(ax):
    """In percent: a draw's parts, and the network's."""
    return np.array([[bar.get_width() for bar in part] for part in ax.containers]).T


def test_the_terms_of_equation_8():
    def gap(kl):
        return 100 * math.sqrt((kl + math.log(2 * 100 / 0.1)) / 20_000)

    fields = 0.1, 0.05, 20.0, 30.0, 0.0, 10_000, 0, 1, 0.1, 0.04, 0.045, 0.5, None
    draw, network = bars(plots.bound_terms(ctk.Bound(0.05 + gap(50) / 100, False, *fields)))
    np.testing.assert_allclose(draw, [5, gap(0), gap(20) - gap(0), gap(50) - gap(20)])
    np.testing.assert_allclose(network, [4, 0.5, 0, 0])


def test_a_certificate_without_kl_is_all_error_and_chance():
    model = problems.mlp(3, layers.Dense(3, "softmax"), loss=zoo.SPARSE)
    options = {"prior_scale": 1e-4, "jit_compile": False, "verbose": 0}
    result = ctk.pac_bayes_bound(model, *problems.class_data(50), **options)
    draw, _ = bars(plots.bound_terms(result))
    error, bound = 100 * result.empirical_error, 100 * result.bound
    np.testing.assert_allclose(draw, [error, bound - error, 0, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda _: plots.sharpness_curve({"loss": [1.0]}), "CSCallback"),
        (lambda _: plots.sharpness_curve([1.0]), "the result of `fit`"),
        (lambda _: plots.sharpness_by_layer(HISTORY), "by_layer=True"),
        (lambda _: plots.sharpness_by_layer(2.0), "connectivity_sharpness"),
        (lambda _: plots.spectral_density(np.ones(3)), "kernel_spectrum"),
        (lambda _: plots.bound_terms(0.1), "pac_bayes_bound"),
        (lambda _: plots.sharpness_curve(HISTORY, ax=np.ones(2)), "one matplotlib `Axes`"),
        (lambda _: plots.reliability(2 * P, Y), "not class probabilities"),
        (lambda _: plots.reliability(P * np.nan, Y), "not class probabilities"),
        (lambda _: plots.reliability(P, Y[:4]), "a label for each"),
        (lambda _: plots.reliability(P, Y + 1), "out of range"),
        (lambda _: plots.reliability(P[:, 0], Y * np.nan), "NaN"),
        (lambda _: plots.reliability([P, P], [Y, Y]), "several outputs"),
        (lambda _: plots.reliability(P, 0 * Y, ignore_class=0), "Every label is ignored"),
        (lambda _: plots.reliability(P, Y, ignore_class=[0, 1]), "one whole number"),
        (lambda line: plots.intervals(line, tf.data.Dataset.from_tensors(X), X), "any order"),
        (lambda _: plots.intervals(keras.Sequential(), X), "ConnectivityLaplace"),
        (lambda line: plots.intervals(line, X), "Choose one of 'pair'"),
        (lambda line: plots.intervals(line, X, output="pair"), "Set `column`"),
        (lambda line: plots.intervals(line, X, X, column=0, output="pair"), "`y` has shape"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(line, draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(line)
    assert not plt.get_fignums()


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plots.sharpness_curve(HISTORY)
