"""Saving, loading and exporting."""

import functools
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import problems
import pytest
import saved_cases
import tensorflow as tf
from keras import layers
from saved_cases import CASES, GRAPH, LABELS, X, Y, answers

import keras_ctk as ctk

pytestmark = [
    pytest.mark.xdist_group("saving"),
    pytest.mark.filterwarnings("ignore:.*far less confident"),
]
FORMAT_1 = Path(__file__).parents[1] / "saved" / "format_1"
FILES = sorted(FORMAT_1.parent.glob("format_*/*.keras"))


@functools.cache
def made(name):
    return CASES[name]()


def run(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


MAIN_KINDS = ["exact", "rto", "kronecker", "as_layer", "distilled"]


@pytest.mark.parametrize(
    "names", [MAIN_KINDS, [name for name in CASES if name not in MAIN_KINDS]], ids=["main", "rest"]
)
@pytest.mark.ci_cases("main")
def test_every_kind_comes_back_identical_in_a_new_process(names, tmp_path):
    for name in names:
        made(name).save(tmp_path / f"{name}.keras")
    run(
        "import sys, keras, numpy, saved_cases\n"
        f"for name in {names}:\n"
        "    model = keras.saving.load_model(f'{sys.argv[1]}/{name}.keras', safe_mode=True)\n"
        "    numpy.save(f'{sys.argv[1]}/{name}.npy', saved_cases.answers(name, model))",
        tmp_path,
    )
    for name in names:
        got, want = np.load(tmp_path / f"{name}.npy"), answers(name, made(name))
        np.testing.assert_array_equal(got, want, name)


@saved_cases.NEEDS_THEIR_KERAS
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_files_of_every_format_open(path):
    found = answers(path.stem, keras.saving.load_model(path))
    np.testing.assert_allclose(found, np.load(path.with_suffix(".npy")), 1e-4, 1e-6)


def test_a_pickled_posterior_goes_on_as_the_original_does():
    bayes = saved_cases.exact()
    copy = pickle.loads(pickle.dumps(bayes))
    assert str(copy.report) == str(bayes.report)
    for each in (bayes, copy):
        each.update(X[:4] + 1, Y[:4], verbose=0)
    np.testing.assert_allclose(answers("", copy), answers("", bayes), 1e-4)


@pytest.mark.exhaustive
def test_low_rank_saved_with_its_examples_goes_on_as_the_original_does(tmp_path):
    bayes = saved_cases.low_rank()
    bayes.save(tmp_path / "a.keras", include_examples=True)
    copy = keras.saving.load_model(tmp_path / "a.keras")
    for each in (bayes, copy):
        each.update(X[:4] + 1, LABELS[:4], verbose=0)
    np.testing.assert_allclose(answers("", copy), answers("", bayes), 1e-4)


def test_load_weights_fills_an_unfitted_wrapper_and_leaves_the_users_model_alone(tmp_path):
    made("rto").save_weights(tmp_path / "a.weights.h5")
    model = saved_cases.classifier()
    model.set_weights([w + 1 for w in model.get_weights()])
    weights, bayes = model.get_weights(), ctk.ConnectivityLaplace(model, **GRAPH)
    bayes.load_weights(tmp_path / "a.weights.h5")
    np.testing.assert_array_equal(answers("", bayes), answers("", made("rto")))
    np.testing.assert_equal(model.get_weights(), weights)

    model.save_weights(tmp_path / "plain.weights.h5")
    ctk.ConnectivityLaplace(model).save_weights(tmp_path / "unfitted.weights.h5")
    other = problems.mlp(3, layers.Dense(4, "relu"), layers.Dense(3, "softmax"))
    for wrapper, name, message in [
        (bayes, "plain", "holds no ConnectivityLaplace"),
        (bayes, "unfitted", "holds no posterior"),
        (ctk.LinearizedLaplace(model), "a", "holds a ConnectivityLaplace"),
        (ctk.ConnectivityLaplace(other), "a", "not the function"),
        (ctk.ConnectivityLaplace(problems.mlp(3, layers.Dense(3))), "a", "differ in number"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapper.load_weights(tmp_path / f"{name}.weights.h5")
    np.testing.assert_array_equal(answers("", bayes), answers("", made("rto")))


def test_the_file_holds_the_snapshot_once_and_no_optimizer_or_training_input(tmp_path):
    bayes = saved_cases.exact()
    model, want = bayes._setup.model, answers("", bayes)
    kernel = model.layers[1].kernel.numpy()
    model.fit(X, Y, verbose=0)
    model.trainable = False
    bayes.save(tmp_path / "a.keras")
    content = (tmp_path / "a.keras").read_bytes()
    assert content.count(kernel.tobytes()) == 1
    assert not any(row.tobytes() in content for row in X)
    assert b"adam" not in content.lower()
    assert (model.compiled, type(model.optimizer)) == (True, keras.optimizers.Adam)
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_array_equal(answers("", loaded), want)
    problems.fit(loaded, X[:32], Y[:32], validation_data=(X[32:], Y[32:]))
    np.testing.assert_allclose(answers("", loaded), want, 1e-4)


def rewritten(name, path, member, change):
    with zipfile.ZipFile(FORMAT_1 / f"{name}.keras") as old, zipfile.ZipFile(path, "w") as new:
        for each in old.namelist():
            new.writestr(each, change(old.read(each)) if each == member else old.read(each))
    return path


@pytest.mark.parametrize("name", ["exact", "connectivity", "ewc"])
def test_a_newer_file_is_refused(name, tmp_path):
    def newer(config):
        return config.replace(b'"keras_ctk_format": 1', b'"keras_ctk_format": 4')

    with pytest.raises((ValueError, TypeError), match=r"format 4.*Upgrade keras-ctk"):
        keras.saving.load_model(rewritten(name, tmp_path / "a.keras", "config.json", newer))


@saved_cases.NEEDS_THEIR_KERAS
def test_a_damaged_file_is_refused(tmp_path):
    def altered(content):
        with h5py.File(buffer := io.BytesIO(content), "r+") as file:
            file["vars/posterior.basis"][0, 0] += 1
        return buffer.getvalue()

    with pytest.raises(ValueError, match=r"damaged.*posterior.basis"):
        keras.saving.load_model(
            rewritten("exact", tmp_path / "a.keras", "model.weights.h5", altered)
        )
    bayes = ctk.ConnectivityLaplace(saved_cases.classifier())
    (tmp_path / "cut.keras").write_bytes((FORMAT_1 / "rto.keras").read_bytes()[:5000])
    (tmp_path / "cut.weights.h5").write_text(json.dumps("not a posterior"))
    for name in ("cut.keras", "cut.weights.h5"):
        with pytest.raises(ValueError, match="truncated"):
            bayes.load_weights(tmp_path / name)


@pytest.mark.parametrize("name", ["exact", "ewc"])
def test_an_interrupted_save_leaves_the_previous_file(name, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = made(name)
    monkeypatch.setattr(type(model), "save_own_variables", interrupt)
    for file, save in (("a.keras", model.save), ("a.weights.h5", model.save_weights)):
        (tmp_path / file).write_text("previous")
        with pytest.raises(KeyboardInterrupt):
            save(tmp_path / file)
        assert (tmp_path / file).read_text() == "previous"
    assert len(list(tmp_path.iterdir())) == 2


def test_ewc_resumes_as_an_unbroken_run(tmp_path):
    ewc = saved_cases.ewc()
    ewc.save(tmp_path / "a.keras")
    resumed = keras.saving.load_model(tmp_path / "a.keras")
    for each in (ewc, resumed):
        each.fit(X[32:], Y[32:], batch_size=4, shuffle=False, verbose=0)
        each.consolidate(X[32:], **GRAPH)
    np.testing.assert_array_equal(answers("ewc", resumed), answers("ewc", ewc))


@keras.saving.register_keras_serializable("tests")
class Reader(keras.Model):
    """Subclassed, with a vocabulary, and not built by its config."""

    def __init__(self, **options):
        super().__init__(**options)
        self.words, self.dense = layers.StringLookup(max_tokens=4), layers.Dense(1, "sigmoid")
        self.embed = layers.Embedding(4, 2)

    def call(self, x):
        return self.dense(self.embed(self.words(x)))


def test_exports_run_without_the_package(tmp_path):
    words, text = np.array(["café", "b", "c", "b"], object), Reader()
    text.words.adapt(tf.constant(words))
    text(tf.constant(words))
    options = {"subset": "last_layer", "likelihood": "bernoulli"}
    reader = problems.fit(ctk.ConnectivityLaplace(text, **options), words, [0, 1, 0, 1])
    reader.save(tmp_path / "text.keras")
    loaded = keras.saving.load_model(tmp_path / "text.keras")
    inputs = keras.Input((), dtype="string")
    models = {"text": loaded, "text_layer": keras.Model(inputs, reader.as_layer()(inputs))}
    models |= {name: made(name) for name in ("exact", "rto", "diagonal", "kronecker", "as_layer")}
    for name, model in models.items():
        model.export(tmp_path / name, verbose=False)
        assert (
            b"_XlaMustCompile\x12\x02(\x01" not in (tmp_path / name / "saved_model.pb").read_bytes()
        )
    made("exact").export(tmp_path / "xla", verbose=False, jit_compile=True)
    assert b"_XlaMustCompile\x12\x02(\x01" in (tmp_path / "xla" / "saved_model.pb").read_bytes()
    given = {name: words if "text" in name else X[:7] for name in [*models, "xla"]}
    (tmp_path / "in").write_bytes(pickle.dumps(given))
    run(
        "import sys, pickle, pathlib\n"
        "sys.modules['keras_ctk'] = sys.modules['tensorflow_probability'] = None\n"
        "import tensorflow as tf\n"
        "folder, found = pathlib.Path(sys.argv[1]), {}\n"
        "for name, x in pickle.loads((folder / 'in').read_bytes()).items():\n"
        "    loaded = tf.saved_model.load(folder / name)\n"
        "    serve = loaded.signatures['serving_default']\n"
        "    serve(tf.constant(x[:1]))\n"
        "    found[name] = {key: value.numpy() for key, value in serve(tf.constant(x)).items()}\n"
        "(folder / 'out').write_bytes(pickle.dumps(found))",
        tmp_path,
    )
    found, x = pickle.loads((tmp_path / "out").read_bytes()), X[:7]
    normal, split = made("exact")(x), made("rto").uncertainty(x)
    assert sorted(found["exact"]) == ["aleatoric", "epistemic", "mean", "stddev", "total"]
    for got, want in [
        (found["exact"]["mean"], normal.mean()),
        (found["xla"]["stddev"], normal.stddev()),
        (found["as_layer"]["stddev"], 10 * normal.stddev()),
        (found["rto"]["probabilities"], made("rto").predict(x, verbose=0)),
        (found["rto"]["epistemic"], split.epistemic),
        (found["rto"]["total"], split.total),
        (found["kronecker"]["probabilities"], made("kronecker").predict(x, verbose=0)),
        (found["diagonal"]["noisy_stddev"], made("diagonal")({"v": x})["noisy"].stddev()),
        (found["text"]["epistemic"], reader.uncertainty(words).epistemic),
        (found["text_layer"]["probabilities"], reader.predict(words, verbose=0)),
    ]:
        np.testing.assert_allclose(got, want, 1e-5, 1e-6)


def test_a_strict_vocabulary_saves_and_another_vocabulary_is_refused(tmp_path):
    def network(*tokens):
        stack = layers.StringLookup(vocabulary=tokens, num_oov_indices=0), layers.Embedding(2, 2)
        return keras.Sequential(
            [keras.Input((), dtype="string"), *stack, layers.Dense(1, "sigmoid")]
        )

    x = np.array(["red", "green"] * 4, object)
    bayes = problems.fit(ctk.ConnectivityLaplace(network("red", "green")), x, x == "red")
    bayes.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_array_equal(loaded.predict(x, verbose=0), bayes.predict(x, verbose=0))
    with pytest.raises(ValueError, match="another vocabulary"):
        ctk.ConnectivityLaplace(network("green", "red")).load_weights(tmp_path / "a.keras")

    inputs = keras.Input((), dtype="string")
    wrapped = keras.Model(inputs, ctk.layers.Connectivity(network("red", "green"))(inputs))
    wrapped.export(tmp_path / "export", verbose=False)
    served = tf.saved_model.load(tmp_path / "export")
    np.testing.assert_allclose(served.serve(tf.constant(x)), wrapped(tf.constant(x)), 1e-6)


def test_other_statistics_are_refused():
    scale = layers.Normalization()
    scale.adapt(X[:40])
    model = problems.mlp(3, scale, layers.Dense(4, "tanh"), layers.Dense(1))
    with pytest.raises(ValueError, match="other statistics"):
        ctk.ConnectivityLaplace(model).load_weights(FORMAT_1 / "exact.keras")


def test_ewc_keeps_the_inner_models_loss():
    ewc = ctk.EWC(problems.mlp(3, layers.Dense(1, "sigmoid"), loss="mse"), strength=1.0)
    penalties = []
    for each in (pickle.loads(pickle.dumps(ewc)), ewc):
        each.consolidate(X, **GRAPH)
        each.model.set_weights([w + 1 for w in each.model.get_weights()])
        penalties.append(float(each.penalty()))
    assert penalties[0] == penalties[1] > 0


def test_an_input_that_is_declared_as_floats_is_served_so_after_a_fit_on_booleans(tmp_path):
    bayes = ctk.ConnectivityLaplace(problems.regression().model, noise_scale=1.0, prior_scale=1.0)
    x = problems.regression().x
    problems.fit(bayes, x > 0, x[:, 0]).export(tmp_path, verbose=False)
    module = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(module.serve(x)["mean"], bayes.predict(x, verbose=0), atol=1e-5)
