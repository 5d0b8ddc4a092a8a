"""LiteRT and ONNX files, run without TensorFlow and compared with Python."""

import functools
import subprocess
import sys

import keras
import numpy as np
import problems
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

import keras_ctk as ctk
from keras_ctk._saving.formats.converting import _agrees, convert
from keras_ctk._saving.formats.lowering import Lowering
from keras_ctk._saving.formats.runtimes import require

pytestmark = pytest.mark.xdist_group("formats")
pytest.importorskip("tf2onnx")
FORMATS = "litert", "onnx"
X = problems.regression_data(900)[0]
TRAIN, VALIDATION, HELD = slice(200), slice(200, 400), slice(400, 899)
# For each likelihood, the units and the activation of its output, and its argument.
OUTPUTS = {
    "gaussian": (2, None, "gaussian"),
    "student_t": (1, None, "student_t"),
    "poisson": (1, "exponential", "poisson"),
    "negative_binomial": (1, "exponential", "negative_binomial"),
    "heteroscedastic": (
        2,
        None,
        ctk.likelihoods.Heteroscedastic(layout="interleaved", link="softplus_stddev"),
    ),
    "custom": (1, None, ctk.likelihoods.Custom(lambda f: tfp.distributions.Laplace(f, 0.5))),
    "categorical": (3, "softmax", "categorical"),
    "bernoulli": (2, "sigmoid", "bernoulli"),
    "one_hot": (3, None, "one_hot"),
}
WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(tensorflow=None, keras=None, keras_ctk=None)
import numpy as np, onnxruntime
from ai_edge_litert.interpreter import Interpreter

litert = Interpreter("model.litert").get_signature_runner()
session = onnxruntime.InferenceSession("model.onnx")
names = [each.name for each in session.get_outputs()]
runs = {"litert": lambda x: litert(**x), "onnx": lambda x: dict(zip(names, session.run(names, x)))}
x = dict(np.load("x.npz"))
for name, run in runs.items():
    np.savez(f"{name}_1.npz", **run({key: value[:1] for key, value in x.items()}))
    np.savez(f"{name}_all.npz", **run(x))
"""


def served(model, folder, x, **options):
    """Yields each runtime's answers for the first input, and for all of them."""
    for format in FORMATS:
        model.export(folder / f"model.{format}", format, verbose=False, **options)
    np.savez(folder / "x.npz", **x)
    subprocess.run([sys.executable, "-c", WITHOUT_TENSORFLOW], cwd=folder, check=True)
    for format in FORMATS:
        for rows, ending in ((slice(1), "1"), (slice(None), "all")):
            yield rows, dict(np.load(folder / f"{format}_{ending}.npz"))


@functools.cache
def task(names):
    """A network with an output for each of these likelihoods, and labels that are drawn from it."""
    problems.reseed()
    inputs, rng = keras.Input((3,), name="x"), np.random.default_rng(0)
    hidden = layers.Dense(6, "relu")(inputs)
    outputs = {name: layers.Dense(*OUTPUTS[name][:2], name=name)(hidden) for name in names}
    model = keras.Model(inputs, outputs)
    draw = {
        "gaussian": lambda f: rng.normal(f, 0.1 + 0.3 * (X[:, :1] > 0)),
        "student_t": lambda f: f + 0.3 * rng.standard_t(4, f.shape),
        "poisson": rng.poisson,
        "negative_binomial": lambda f: rng.poisson(rng.gamma(2, f / 2)),
        "heteroscedastic": lambda f: rng.normal(f[:, :1], np.logaddexp(0, f[:, 1:])),
        "custom": lambda f: rng.laplace(f, 0.5),
        "categorical": lambda p: (30 * np.log(p) + rng.gumbel(size=p.shape)).argmax(1),
        "bernoulli": lambda p: 1.0 * (rng.normal(p, 0.01) > 0.5),
        "one_hot": lambda f: rng.normal(f, 0.05).argmax(1),
    }
    y = {name: draw[name](f) for name, f in model.predict(X, 1000, 0).items()}
    return model, [(X[p], {n: e[p] for n, e in y.items()}) for p in (TRAIN, VALIDATION, HELD)]


def fitted(names, **options):
    model, (train, validation, _) = task(names)
    likelihood = {name: OUTPUTS[name][2] for name in names}
    bayes = ctk.ConnectivityLaplace(model, likelihood=likelihood, jit_compile=False, **options)
    return problems.fit(bayes, *train, validation_data=validation)


def check_agreement(model, names, folder, **options):
    """Returns the share of the calibration labels that each runtime's regions hold."""
    x, y = task(names)[1][2]
    means, splits, wanted = model.predict(x, verbose=0), model.uncertainty(x), {}
    classifiers = [name for name in names if name in ("categorical", "bernoulli", "one_hot")]
    for name in names:
        wanted[f"{name}_{'probabilities' if name in classifiers else 'mean'}"] = means[name]
        wanted |= {f"{name}_{part}": value for part, value in vars(splits[name]).items()}
    if classifiers:
        sets = model.predict_set(x, 0.9)
        wanted |= {f"{name}_set": sets[name] for name in classifiers}
    if len(classifiers) < len(names):
        for end, found in zip(("lower", "upper"), model.predict_interval(x, 0.9), strict=True):
            wanted |= {f"{name}_{end}": found[name] for name in set(names) - set(classifiers)}
    if len(names) == 1:  # The name of a single output is left out.
        wanted = {key.removeprefix(f"{names[0]}_"): value for key, value in wanted.items()}
    if "risk" in options:
        wanted["accept"] = model.accept(x, options["risk"])
        assert 0 < wanted["accept"].mean() < 1
    shares = []
    given = {"x": np.r_[x, [[0, np.nan, 0]]].astype("float32")}
    for rows, got in served(model, folder, given, coverage=0.9, familiarity=True, **options):
        if rows.stop is None:
            assert not any(np.nan_to_num(each[-1]).any() for each in got.values())
            got = {name: each[:-1] for name, each in got.items()}
        assert {each.dtype for each in got.values()} <= {np.dtype("float32"), np.dtype(bool)}
        for name, value in wanted.items():
            np.testing.assert_allclose(got[name], value[rows], 1e-4, 1e-4, err_msg=name)
        # A p-value is a rank, and rounding can move it past a neighbour.
        errors = np.abs(got["familiarity"] - model.familiarity(x)[rows])
        assert errors.max() < 0.02
        assert np.sum(errors > 1e-4) <= 0.02 * len(x)
        shares += [_covered(name, got, y[name]) for name in names if rows.stop is None]
    return shares


def _covered(name, got, y):
    if name == "bernoulli":
        return np.mean(np.all(got[f"{name}_set"] | (y == 0), 1))
    if f"{name}_set" in got:
        return got[f"{name}_set"][np.arange(len(y)), y].mean()
    lower, upper = (got.get(f"{name}_{end}", got.get(end)) for end in ("lower", "upper"))
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize(
    "names",
    [
        ("gaussian", "student_t", "heteroscedastic", "categorical", "bernoulli", "one_hot"),
        ("poisson",),
        ("negative_binomial",),
        ("custom",),
    ],
    ids=["closed forms", "poisson", "negative_binomial", "custom"],
)
@pytest.mark.ci_cases("closed forms")
def test_every_likelihood_agrees_with_python_and_keeps_its_guarantee(names, tmp_path):
    train, validation, held = task(names)[1]
    bayes = fitted(names, method="exact", prior_scale=1.0)
    fast = bayes.distill(train[0], validation_data=validation, verbose=0)
    fast.conformalize(*held, verbose=0)
    options = {"risk": 0.22} if "bernoulli" in names else {}
    shares = check_agreement(fast, names, tmp_path, **options)
    assert min(shares) >= 450 / 499
    assert np.median(shares) < 0.98


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["exact", "kronecker"])
def test_a_last_layer_posterior_is_exported_as_it_is_and_without_scores(method, tmp_path):
    names = "gaussian", "categorical", "bernoulli", *["student_t"] * (method == "kronecker")
    check_agreement(fitted(names, method=method, subset="last_layer"), names, tmp_path)


def test_a_recurrent_tagger_with_padding_and_named_inputs(tmp_path):
    rng = np.random.default_rng(0)
    x = {"tokens": rng.integers(1, 9, (60, 5)) * (np.arange(5) < rng.integers(2, 6, (60, 1)))}
    x["tokens"] = x["tokens"].astype("int32")
    inputs = {"tokens": keras.Input((5,), dtype="int32")}
    steps = layers.GRU(3, return_sequences=True)(
        layers.Embedding(9, 3, mask_zero=True)(inputs["tokens"])
    )
    model = keras.Model(inputs, layers.Dense(3, "softmax")(layers.Dense(4, "gelu")(steps)))
    bayes = ctk.ConnectivityLaplace(model, method="kronecker", subset="last_layer", prior_scale=1.0)
    fast = problems.fit(bayes, x, x["tokens"] % 3).distill(x, verbose=0)
    wanted = fast.predict(x, verbose=0)
    np.testing.assert_allclose(wanted, bayes.predict(x, verbose=0), atol=0.01)
    for rows, got in served(fast, tmp_path, x):
        np.testing.assert_allclose(got["probabilities"], wanted[rows], atol=1e-4)


@pytest.mark.parametrize("format", FORMATS)
def test_what_a_format_cannot_hold_is_refused_by_name_and_the_file_stays(
    format, tmp_path, monkeypatch
):
    (path := tmp_path / "model").write_bytes(b"earlier")
    odd = layers.Activation(tf.math.bessel_i0e, name="odd_one")
    model = problems.mlp(3, layers.Dense(2), odd, layers.Dense(1))
    options = {"prior_scale": 1.0, "noise_scale": 1.0, "jit_compile": False}
    whole, last = (
        problems.fit(ctk.ConnectivityLaplace(model, subset=subset, **options), X[:30], X[:30, 0])
        for subset in (None, "last_layer")
    )
    with pytest.raises(ValueError, match=r"network's derivative.*`distill\(x\)`"):
        whole.export(path, format)
    with pytest.raises(ValueError, match=r"no built-in BesselI0e, which is needed at '.*odd_one"):
        last.export(path, format)
    inputs = keras.Input((3,))
    larger = keras.Model(inputs, last.as_layer("posterior")(inputs)["stddev"])
    with pytest.raises(ValueError, match="cannot hold the layer 'posterior'"):
        larger.export(tmp_path / "model.tflite", format, False, [tf.TensorSpec([None, 3])])
    monkeypatch.setitem(sys.modules, {"litert": "ai_edge_litert", "onnx": "tf2onnx"}[format], None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{format}\]"'):
        last.export(path, format)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize("likelihood", ["categorical", "poisson"])
@pytest.mark.ci_cases("categorical")
@pytest.mark.filterwarnings("ignore:.*far less confident")
def test_examples_that_tie_with_the_threshold_stay_covered(likelihood, tmp_path):
    model, (_, _, (x, y)) = task((likelihood,))
    rng = np.random.default_rng(0)
    x, y = x[rng.integers(3, size=499)], rng.integers(3, size=(499, 1))
    bayes = ctk.ConnectivityLaplace(
        model, likelihood=likelihood, subset="last_layer", prior_scale=1.0
    )
    problems.fit(bayes, X[TRAIN], task((likelihood,))[1][0][1]).conformalize(x, y, verbose=0)
    bayes.export(tmp_path / "model", "litert", verbose=False, coverage=0.7)
    got = require("litert").load((tmp_path / "model").read_bytes())({"x": x})
    named = {f"{likelihood}_{name}": each for name, each in got.items()}
    assert _covered(likelihood, named, y[:, 0] if likelihood == "categorical" else y) >= 0.7


def test_the_check_notices_sets_that_are_wrong_in_one_class_of_many():
    sets = np.eye(100, dtype=bool)[:4]
    assert _agrees("set", {"set": sets}, sets)
    assert not _agrees("set", {"set": sets}, np.zeros_like(sets))


def test_targets_that_float32_cannot_hold_are_refused(tmp_path):
    model = problems.mlp(3, layers.Dense(1))
    model.layers[0].bias.assign([1.7e9])
    bayes = ctk.ConnectivityLaplace(model, prior_scale=1.0, noise_scale=60.0, jit_compile=False)
    problems.fit(bayes, X[:30], np.full(30, 1.7e9))
    with pytest.raises(ValueError, match=r"'lower' differs from its value in Python.*Standardise"):
        bayes.export(tmp_path / "model", "litert", coverage=0.9)
    assert not list(tmp_path.iterdir())


def lowered(function, *arrays):
    """The function's result after lowering, and the types of the operations that it then has."""
    specs = [tf.TensorSpec([None, *each.shape[1:]]) for each in arrays]
    source = tf.function(function).get_concrete_function(*specs)
    result = tf.function(lambda *x: Lowering(True)(source, x)[0], autograph=False)
    graph = result.get_concrete_function(*specs).graph
    assert not [t for op in graph.get_operations() for t in op.outputs if t.dtype == tf.float64]
    return result(*(each.astype("float32") for each in arrays)), {
        op.type for op in graph.get_operations()
    }


WIDE = np.r_[-np.geomspace(1e-9, 80, 30), np.geomspace(1e-9, 80, 30)]
# Each function with its reference, its inputs and its absolute error.
FUNCTIONS = {
    "log1p": (tf.math.log1p, np.log1p, np.maximum(WIDE, -0.9), 0),
    "expm1": (tf.math.expm1, np.expm1, np.minimum(WIDE**7 + WIDE, 80), 0),
    "softplus": (tf.nn.softplus, lambda x: np.logaddexp(0, x), 2 * WIDE, 1e-37),
    "sinh": (tf.sinh, np.sinh, WIDE, 0),
    "asinh": (tf.asinh, np.arcsinh, WIDE**15 + WIDE, 0),
    "erfc": (tf.math.erfc, scipy.special.erfc, WIDE, 1e-6),
    "ndtri": (tf.math.ndtri, scipy.special.ndtri, np.linspace(1e-4, 1 - 1e-4, 60), 2e-4),
    "lgamma": (tf.math.lgamma, scipy.special.gammaln, np.geomspace(1e-3, 1e4, 60), 1e-5),
}


@pytest.mark.parametrize("format", FORMATS)
def test_the_replaced_functions_in_each_runtime_against_scipy(format):
    """For some of these inputs, the branch that a replacement does not take is NaN or infinite."""
    x = {name: each[2].astype("float32") for name, each in FUNCTIONS.items()}
    specs = [{name: tf.TensorSpec([None]) for name in x}]
    to = require(format)
    content = convert(lambda x: {f"of_{n}": FUNCTIONS[n][0](x[n]) for n in x}, specs, x, to)
    got = to.load(content)(x)
    for name, (_, reference, _, atol) in FUNCTIONS.items():
        wanted = reference(x[name].astype(float))
        np.testing.assert_allclose(got[f"of_{name}"], wanted, 1e-5, atol, err_msg=name)


def test_the_replaced_tails_of_beta_and_gamma_against_scipy():
    rng = np.random.default_rng(0)
    (a, b), level = np.exp(rng.uniform(-1.5, 7, (2, 500))), rng.uniform(0.001, 0.999, 500)
    for function, shapes, known in (
        (tf.math.betainc, (a, b), scipy.stats.beta(a, b)),
        (tf.math.igamma, (a,), scipy.stats.gamma(a)),
    ):
        x = known.ppf(level).astype("float32").astype(float)
        np.testing.assert_allclose(lowered(function, *shapes, x)[0], known.cdf(x), atol=1e-4)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...d,dk->...k", [(2, 3, 4), (4, 5)]),
        ("aecd,abcd->acbe", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("abcd,cde->abe", [(2, 3, 4, 5), (4, 5, 6)]),
    ],
)
def test_a_replaced_einsum_against_numpy(equation, shapes):
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    got, kinds = lowered(functools.partial(tf.einsum, equation), *arrays)
    np.testing.assert_allclose(got, np.einsum(equation, *arrays), atol=1e-5)
    assert "Einsum" not in kinds


def test_the_replaced_cholesky_factor_of_a_singular_matrix_and_ranks_with_ties():
    root = np.random.default_rng(0).normal(size=(7, 4, 9))
    root -= root.mean(1, keepdims=True)
    covariance = root @ root.swapaxes(1, 2)
    got = lowered(tf.linalg.cholesky, covariance)[0]
    np.testing.assert_allclose(got, np.linalg.cholesky(covariance + 1e-12 * np.eye(4)), atol=1e-4)
    for count in (1, 16, 24):
        ordered, x = np.arange(count, dtype="float32") // 2, np.arange(-2, 30) / 2
        got = lowered(functools.partial(tf.searchsorted, ordered), x)[0]
        np.testing.assert_array_equal(got, np.searchsorted(ordered, x))


@pytest.mark.exhaustive
def test_a_last_layer_behind_max_pooling_is_exported(tmp_path):
    problems.reseed()
    stack = layers.Conv2D(2, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten()
    model = keras.Sequential([keras.Input((7, 7, 1), name="x"), *stack, layers.Dense(3, "softmax")])
    x, y = np.random.default_rng(0).normal(size=(60, 7, 7, 1)).astype("float32"), np.arange(60) % 3
    bayes = ctk.ConnectivityLaplace(model, subset="last_layer", likelihood="categorical")
    wanted = problems.fit(bayes, x, y).predict(x, verbose=0)
    for rows, got in served(bayes, tmp_path, {"x": x}):
        np.testing.assert_allclose(got["probabilities"], wanted[rows], 1e-4, 1e-4)
