"""Bad input and unsuitable models get an error or a warning that names the cause."""

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers, ops

import keras_ctk as ctk

X, Y = problems.class_data(20)


def spoilt(array, value):
    array = array.astype("float32")
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, Y[:5], {}, "lengths differ.*20.*5"),
        (X, Y, {"sample_weight": np.ones(3)}, "lengths differ.*sample_weight"),
        (X[:, :2], Y, {}, r"cannot be called.*\[20, 2\]"),
        (X, np.ones((20, 2)), {}, r"labels have shape \(N, 2\).*\(N, 3\)"),
        (spoilt(X, np.nan), Y, {}, "`x` holds NaN.*example 7"),
        (X, spoilt(Y, np.inf), {}, "`y` holds NaN"),
        (X[:0], Y[:0], {}, "empty"),
        (X, None, {}, "no labels"),
        (X, spoilt(Y, 3), {}, "label 3 is out of range"),
        (X, spoilt(Y, -1), {}, "label -1 is out of range"),
        (X, spoilt(Y, 0.5), {}, "label 0.5 is out of range"),
        (X, np.ones((20, 3)), {}, "sum to 1"),
        (X, Y.astype(str), {}, "must be numbers"),
        (X, Y, {"sample_weight": -np.ones(20)}, "negative"),
        (X, Y, {"sample_weight": np.zeros(20)}, "weight 0"),
        (X, Y, {"class_weight": {5: 1}}, "class_weight"),
        (X, Y, {"epochs": 3}, "takes no `epochs`"),
        (X, Y, {"batch_size": 0}, "batch_size"),
        ([[1, 2, 3], [1]], [0, 1], {}, "not a rectangular array"),
        (tf.data.Dataset.from_tensors(X), Y, {}, "cannot be passed beside it"),
    ],
)
def test_bad_data(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        problems.fit(ctk.ConnectivityLaplace(problems.classifier().model), x, y, **options)


@pytest.mark.parametrize(
    ("x", "message"), [(spoilt(X, np.nan), "NaN"), (X[:0], "empty"), (X[:, :2], "cannot be called")]
)
def test_bad_inputs_at_every_entry_point(x, message):
    model = problems.classifier().model
    bayes = problems.fit(ctk.ConnectivityLaplace(model), X, Y)
    for call in (
        bayes,
        bayes.predict,
        bayes.uncertainty,
        lambda x: ctk.connectivity_sharpness(model, x),
    ):
        with pytest.raises(ValueError, match=message):
            call(x)


@pytest.mark.parametrize(
    "options",
    [
        {"prior_scale": 0},
        {"prior_scale": float("nan")},
        {"prior_scale": "best"},
        {"noise_scale": -1.0},
        {"method": "kron"},
        {"likelihood": "gamma"},
        {"num_samples": 0},
        {"outputs": "probs"},
        {"subset": "first_layer"},
        {"jit_compile": "yes"},
        {"seed": None},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ctk.ConnectivityLaplace(problems.classifier().model, **options)


@pytest.mark.parametrize(
    "options", [{"estimator": "hutch"}, {"rtol": 0}, {"space": "ntk"}], ids=str
)
def test_bad_sharpness_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ctk.CSCallback(**options)
    with pytest.raises(ValueError, match=next(iter(options))):
        ctk.connectivity_sharpness(problems.classifier().model, X, **options)


def test_unfitted_wrapper():
    bayes = ctk.ConnectivityLaplace(problems.classifier().model)
    calls = [bayes, bayes.predict, bayes.predict_interval, bayes.function_distribution]
    for call in (*calls, bayes.uncertainty, lambda x: bayes.evaluate(x, Y), lambda x: bayes.report):
        with pytest.raises(RuntimeError, match="not fitted"):
            call(X)


def test_empty_and_foreign_subsets():
    model, other = problems.classifier().model, problems.regression().model
    for subset, message in (
        ([], "selects no"),
        (lambda v: False, "selects no"),
        (other.layers, "another model"),
    ):
        with pytest.raises(ValueError, match=message):
            ctk.connectivity_sharpness(model, X, subset=subset)


def around(function):
    """A model with `function` in the middle, as a layer named "culprit"."""
    problems.reseed()
    start = keras.Input((3,))
    middle = (
        function if isinstance(function, keras.Layer) else layers.Lambda(function, name="culprit")
    )
    return keras.Model(start, layers.Dense(2)(middle(layers.Dense(8, "tanh")(start))))


def changed(change):
    model = around(layers.Identity())
    change(model)
    return model


def stateful():
    rnn = layers.SimpleRNN(2, stateful=True, name="culprit")
    return keras.Sequential([keras.Input(batch_shape=(20, 3)), layers.Reshape((3, 1)), rnn])


def bypassed_resize(h):
    resized = tf.raw_ops.ResizeBilinear(images=tf.reshape(h, [-1, 2, 4, 1]), size=[4, 4])
    return tf.reshape(resized, [-1, 16])


UNSUITABLE = {
    "unbuilt": (lambda: keras.Sequential([layers.Dense(2)]), "not built"),
    "frozen": (lambda: changed(lambda m: setattr(m, "trainable", False)), "wholly frozen"),
    "quantised": (lambda: changed(lambda m: m.quantize("int8")), "is quantised"),
    "diverged": (lambda: changed(lambda m: m.weights[1].assign(np.full(8, np.nan))), "bias.*NaN"),
    "float16 weights": (lambda: around(layers.Dense(2, dtype="float16")), "stored as float16"),
    "dropout forced on": (
        lambda: around(problems.always_training(layers.Dropout)(0.5, name="culprit")),
        "random or stateful.*'culprit'",
    ),
    "noise": (lambda: around(lambda h: h + tf.random.normal(tf.shape(h))), "random.*'culprit'"),
    "stateful": (stateful, "stateful.*'culprit'"),
    "batch statistics": (
        lambda: around(problems.always_training(layers.BatchNormalization)(name="culprit")),
        "mixes rows.*'culprit'",
    ),
    "stop_gradient": (
        lambda: around(lambda h: h + ops.stop_gradient(h)),
        "derivative through the layer 'culprit'",
    ),
    "NaN outputs": (lambda: around(lambda h: ops.log(h)), "NaN.*'culprit'"),
    "home-made softmax": (
        lambda: problems.mlp(
            3, layers.Dense(3), layers.Lambda(lambda z: ops.exp(z) / ops.sum(ops.exp(z), -1, True))
        ),
        "looks like probabilities",
    ),
    "part of a softmax": (
        lambda: problems.mlp(3, layers.Dense(3, "softmax"), layers.Lambda(lambda p: p[:, 1:])),
        "looks like probabilities",
    ),
}


@pytest.mark.parametrize("name", UNSUITABLE)
def test_unsuitable_models(name):
    build, message = UNSUITABLE[name]
    model = build()
    with pytest.raises(ValueError, match=message):
        ctk.connectivity_sharpness(model, X)


def test_a_wrong_forward_derivative_is_refused_and_reverse_mode_still_works():
    model = around(bypassed_resize)
    assert ctk.connectivity_sharpness(model, X, estimator="reverse", rtol=0.1).value > 0
    with pytest.raises(ValueError, match="derivative through the layer 'culprit'"):
        ctk.connectivity_sharpness(model, X, estimator="forward")


def test_xla_on_demand_is_xla_or_an_error():
    case = zoo.get("integer_lookup")
    with pytest.raises(ValueError, match="XLA cannot compile"):
        ctk.connectivity_sharpness(case.model, case.x, jit_compile=True)


def test_a_jacobian_that_is_often_zero_is_warned_of():
    model = problems.mlp(3, layers.Dense(1, "relu"))
    model.set_weights([np.full((3, 1), 2.0), np.array([-1.0])])
    with pytest.warns(ctk.ReliabilityWarning, match="Jacobian is zero"):
        ctk.connectivity_sharpness(model, X)
    with pytest.warns(ctk.ReliabilityWarning, match="Jacobian is zero"):
        problems.fit(ctk.ConnectivityLaplace(model, noise_scale=1.0), X, Y)


def own_loss(y, f):
    return ops.square(y - f)


@pytest.mark.parametrize(
    ("units", "activation", "loss", "y", "want"),
    [
        (3, "softmax", None, Y, "categorical"),
        (3, "log_softmax", None, Y, "categorical"),
        (3, None, None, Y, "categorical"),
        (
            3,
            "softmax",
            keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
            np.eye(3)[Y],
            "categorical",
        ),
        (3, "softmax", "categorical_focal_crossentropy", np.full((20, 3), 1 / 3), "categorical"),
        (3, "softmax", "mse", np.eye(3)[Y], "gaussian"),
        (1, "sigmoid", None, Y > 0, "bernoulli"),
        (1, None, keras.losses.BinaryCrossentropy(from_logits=True), Y > 0, "bernoulli"),
        (1, None, own_loss, X[:, 0], "gaussian"),
        (1, None, None, Y > 0, "Cannot tell.*classes or quantities"),
        (3, None, None, np.eye(3)[Y], "Cannot tell"),
        (1, None, "hinge", Y, "Cannot tell.*hinge"),
        (2, "softmax", "binary_crossentropy", np.eye(2)[Y % 2], "does not suit.*ends in a softmax"),
        (1, "sigmoid", "binary_crossentropy", Y, "out of range"),
    ],
)
def test_the_likelihood_is_read_or_refused(units, activation, loss, y, want):
    bayes = ctk.ConnectivityLaplace(
        problems.mlp(3, layers.Dense(units, activation), loss=loss), jit_compile=False
    )
    if " " in want:
        with pytest.raises(ValueError, match=want):
            problems.fit(bayes, X, y)
    else:
        assert problems.fit(bayes, X, y).report.likelihood == want


@pytest.mark.parametrize("loss", ["mae", keras.losses.Huber(), "log_cosh"])
def test_robust_losses_are_gaussian_with_a_warning(loss):
    bayes = ctk.ConnectivityLaplace(problems.mlp(3, layers.Dense(1), loss=loss), jit_compile=False)
    with pytest.warns(ctk.ReliabilityWarning, match="outliers inflate"):
        assert problems.fit(bayes, X, X[:, 0]).report.likelihood == "gaussian"


def test_a_softmax_over_another_axis_is_not_read_as_classes():
    stack = layers.Dense(6), layers.Reshape((2, 3)), layers.Softmax(axis=1)
    with pytest.raises(ValueError, match="not over the last axis"):
        problems.fit(
            ctk.ConnectivityLaplace(problems.mlp(3, *stack, loss=zoo.SPARSE)), X, np.zeros((20, 2))
        )


def test_a_layer_behind_weights_of_zero_is_checked_too():
    model = around(lambda h: h + ops.stop_gradient(h))
    model.layers[-1].kernel.assign(np.zeros((8, 2)))
    with pytest.raises(ValueError, match="derivative through the layer 'culprit'"):
        ctk.connectivity_sharpness(model, X)


def test_the_checks_run_again_at_new_weights():
    model = around(lambda h: h + ops.stop_gradient(h))
    model.layers[-1].set_weights([np.full((8, 2), 1e-4), np.ones(2)])  # The fault is negligible.
    model.compile(keras.optimizers.Adam(0.1), "mse")
    with pytest.warns(ctk.ReliabilityWarning, match="'cs' cannot be trusted.*'culprit'"):
        model.fit(X, X[:, :2], epochs=10, verbose=0, callbacks=[ctk.CSCallback()])
    with pytest.raises(ValueError, match="derivative through the layer 'culprit'"):
        ctk.connectivity_sharpness(model, X)


def test_a_wrong_derivative_is_seen_under_a_large_offset():
    model = around(lambda h: h + ops.stop_gradient(3 * h))
    with pytest.raises(ValueError, match="derivative through the layer 'culprit'"):
        ctk.connectivity_sharpness(
            keras.Sequential([keras.Input((3,)), model, layers.Rescaling(1, 1e5)]), X
        )


@pytest.mark.parametrize("size", [1e-3, 0.02])
def test_small_positive_outputs_are_not_taken_for_probabilities(size):
    model = problems.mlp(3, layers.Dense(8, "relu"), layers.Dense(1, "relu"))
    model.layers[-1].set_weights([np.full((8, 1), size), np.full(1, size)])
    assert ctk.connectivity_sharpness(model, X, estimator="exact").value > 0


def test_nested_labels_are_matched_by_their_keys():
    start = keras.Input((3,))
    u, v, q = (layers.Dense(1)(start) for _ in range(3))
    model = keras.Model(start, {"p": {"u": u, "v": v}, "q": q})
    bayes, inner = ctk.ConnectivityLaplace(model, likelihood="gaussian"), {"v": 100 * Y, "u": Y}
    noise = problems.fit(bayes, X, {"q": 10 * Y, "p": inner}).report.noise_scale
    assert noise["p"]["u"] < noise["q"] < noise["p"]["v"]
    with pytest.raises(ValueError, match="one entry for each of the model's outputs"):
        problems.fit(bayes, X, {"q": Y, "z": inner})
