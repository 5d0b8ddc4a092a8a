"""By default no file, pickle or export holds one example's input, features, output or hash."""

import functools
import io
import itertools
import pickle
import pickletools
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import problems
import pytest
import saved_cases
import scipy.spatial
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers
from tensorflow.core.protobuf import saved_model_pb2

import keras_ctk as ctk
from keras_ctk._data.fingerprint import hashes

pytestmark = [
    pytest.mark.xdist_group("saving"),
    pytest.mark.filterwarnings("ignore:.*far less confident"),
]
X, Y = problems.regression_data(900)
TRAIN, VALIDATION, HELD, NEW = slice(400), slice(400, 600), slice(600, 800), slice(800, None)
RELEASE = Path(__file__).parents[1] / "saved" / "release_0.2.0"


@functools.cache
def network():
    model = problems.mlp(3, layers.Dense(32, "relu"), layers.Dense(1))
    model.fit(X[TRAIN], Y[TRAIN], epochs=3, verbose=0)
    return model


@functools.cache
def fitted(method="low_rank"):
    """With everything that is made from examples."""
    options = {"method": method, "rank": 50, "num_samples": 4, "noise_scale": "varying"}
    bayes = ctk.ConnectivityLaplace(network(), jit_compile=False, **options)
    problems.fit(bayes, X[TRAIN], Y[TRAIN], validation_data=(X[VALIDATION], Y[VALIDATION]))
    bayes.conformalize(X[HELD], Y[HELD], verbose=0)
    return bayes


def features(x):
    """The hidden units and the output."""
    kernel, bias, last, offset = network().get_weights()
    hidden = np.maximum(x @ kernel + bias, 0)
    return np.c_[hidden, hidden @ last + offset]


def in_archive(content):
    found = {}
    with h5py.File(io.BytesIO(zipfile.ZipFile(io.BytesIO(content)).read("model.weights.h5"))) as h5:
        h5.visititems(lambda n, e: found.update({n: e[()]}) if hasattr(e, "shape") else None)
    return found


def in_file(model, folder, **options):
    model.save(folder / "a.keras", **options)
    return in_archive((folder / "a.keras").read_bytes())


def in_pickle(thing):
    """The arrays of the models inside, and all other bytes as floats."""
    found = {}
    for n, (_, value, _) in enumerate(pickletools.genops(pickle.dumps(thing))):
        if isinstance(value, bytes | bytearray) and value.startswith(b"PK"):
            found |= {f"{n}/{name}": each for name, each in in_archive(value).items()}
        elif isinstance(value, bytes | bytearray):
            found[str(n)] = np.frombuffer(value, np.float32, len(value) // 4)
    return found


def in_export(model, folder, **options):
    """The variables, and the constants of every graph."""
    model.export(folder, verbose=False, **options)
    reader = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
    found = [reader.get_tensor(name) for name in reader.get_variable_to_shape_map()]
    [saved] = saved_model_pb2.SavedModel.FromString(
        (folder / "saved_model.pb").read_bytes()
    ).meta_graphs
    functions = (each.node_def for each in saved.graph_def.library.function)
    nodes = itertools.chain(saved.graph_def.node, *functions)
    found += [tf.make_ndarray(node.attr["value"].tensor) for node in nodes if node.op == "Const"]
    return dict(enumerate(found))


def numbers(arrays, kinds="f"):
    arrays = {name: np.asarray(each) for name, each in arrays.items()}
    return {name: each for name, each in arrays.items() if each.dtype.kind in kinds and each.size}


def with_example_values(arrays):
    """The arrays that have a hash, three values in a row of one example, or features' extremes."""
    own = np.c_[X, features(X)]
    triples = np.lib.stride_tricks.sliding_window_view(own, 3, 1).reshape(-1, 3)
    tree = scipy.spatial.KDTree(triples[triples.all(1)])
    extremes = np.concatenate([features(X[part]).max(0) for part in (TRAIN, VALIDATION)])
    keys = hashes(X) >> np.uint64(24)
    found = [
        n for n, e in numbers(arrays, "u").items() if np.isin(e.astype("u8") >> 24, keys).any()
    ]
    for name, array in numbers(arrays).items():
        flat = np.nan_to_num(array.ravel()).clip(-1e4, 1e4)
        near = tree.query(np.c_[flat[:-2], flat[1:-1], flat[2:]], distance_upper_bound=1e-5)[0]
        matched = np.isclose(flat[:100, None], extremes[extremes > 0], 1e-6, 0).any(0)
        if np.isfinite(near).any() or matched.sum() > 2:
            found.append(name)
    return found


def recovered_by_least_squares(arrays):
    """How many examples come back from taking rows, times any stored scale, for hidden units."""
    kernel, bias = network().get_weights()[:2]
    arrays = [each.astype(float) for each in numbers(arrays).values()]
    scales = {each.tobytes(): each for each in arrays if each.shape == (33,)}
    tables = [t for each in arrays if each.ndim == 2 for t in (each, each.T) if t.shape[1] == 33]
    guesses = [np.zeros(3)]
    for table, scale in itertools.product(tables, [1.0, *scales.values()]):
        for row in (table * scale)[:, :32]:
            # The last unknown is a factor on the row, which may have been normalised.
            if (active := row > 1e-20).sum() > 5:
                design = np.c_[kernel.T, -row][active]
                guesses.append(np.linalg.lstsq(design, -bias[active], rcond=None)[0][:3])
    distances = scipy.spatial.KDTree(guesses).query(X)[0]
    return int(np.sum(distances < 0.005))


def assert_no_examples(arrays):
    assert numbers(arrays)
    assert not with_example_values(arrays)
    assert recovered_by_least_squares(arrays) == 0


def test_a_distilled_model_holds_none(tmp_path):
    fast = fitted().distill(X[TRAIN], validation_data=(X[VALIDATION], Y[VALIDATION]), verbose=0)
    fast.conformalize(X[HELD], Y[HELD], verbose=0)
    assert_no_examples(in_file(fast, tmp_path))
    assert_no_examples(in_export(fast, tmp_path / "served", coverage=0.9, familiarity=True))


def test_the_scans_find_what_format_2_held():
    own = features(X[VALIDATION])
    largest = np.abs(own).max(0) + 1e-30
    old = {"features": (own / largest).astype("float16"), "largest": largest, "seen": hashes(X)}
    assert recovered_by_least_squares(old) > 190
    assert with_example_values(old | {"one": X[7]}) == ["seen", "largest", "one"]


@pytest.mark.parametrize("method", ["low_rank", "exact", "kronecker", "rto", "diagonal"])
@pytest.mark.ci_cases("low_rank")
def test_a_file_a_pickle_and_an_export_hold_no_example(method, tmp_path):
    bayes = fitted(method)
    assert_no_examples(in_file(bayes, tmp_path))
    assert_no_examples(in_pickle(bayes))
    assert_no_examples(in_export(bayes, tmp_path / "served", familiarity=True, coverage=0.9))


@pytest.mark.exhaustive
def test_mixtures_layers_and_results_hold_no_example(tmp_path):
    inputs = keras.Input((3,))
    layered = keras.Model(inputs, fitted().as_layer(familiarity=True, coverage=0.9)(inputs))
    mixture, ewc = ctk.Mixture([fitted(), fitted("kronecker")]), ctk.EWC(network(), strength=1.0)
    mixture.conformalize(X[HELD], Y[HELD], verbose=0)
    ewc.consolidate(X[TRAIN])
    for model in (layered, mixture, ewc):
        assert_no_examples(in_file(model, tmp_path) | in_pickle(model))
    assert_no_examples(in_export(layered, tmp_path / "layered"))
    assert_no_examples(in_export(mixture, tmp_path / "mixture", familiarity=True))
    options = {"posterior_kwargs": {"method": "low_rank"}, "fit_kwargs": {"epochs": 0}}
    regressor = ctk.sklearn.LaplaceRegressor(build_network, **options).fit(X, Y)
    options = {"method": "low_rank", "certified": False, "prior_scale": 0.1, "verbose": 0}
    bound = ctk.pac_bayes_bound(problems.binary().model, X, Y > 0, **options)
    assert_no_examples(in_pickle([regressor, bound]))


def build_network(x, y):
    return network()


def test_only_a_file_with_examples_lets_low_rank_be_updated(tmp_path):
    bayes = fitted()
    assert with_example_values(in_file(bayes, tmp_path, include_examples=True))
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert loaded.report.stored_inputs == bayes.report.stored_inputs > 0
    loaded.save_weights(tmp_path / "a.weights.h5")
    loaded.load_weights(tmp_path / "a.weights.h5")
    assert loaded.report.stored_inputs == 0
    with pytest.raises(ValueError, match="include_examples=True"):
        loaded.update(X[NEW], Y[NEW], verbose=0)
    with pytest.raises(ValueError, match="fitted or tuned"):
        loaded.conformalize(X[VALIDATION], Y[VALIDATION], verbose=0)
    with pytest.raises(ValueError, match="include_examples"):
        bayes.save(tmp_path / "a.keras", include_examples="no")


def test_saved_scores_are_sorted_and_tied_to_nothing(tmp_path):
    arrays = {n.removeprefix("vars/"): e for n, e in in_file(fitted(), tmp_path).items()}
    scores = [e for n, e in arrays.items() if n.startswith(("conformal.", "familiarity.scores"))]
    assert sum(len(each) == 200 for each in scores) >= 3
    assert all(np.all(np.diff(each, axis=0) >= 0) for each in scores)


def test_a_callback_does_not_pickle_the_examples_that_it_sampled():
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            raise KeyboardInterrupt

    model = problems.mlp(3, layers.BatchNormalization(), layers.Dense(1))
    callbacks = [ctk.CSCallback(jit_compile=False), ctk.AveragingCallback((1 - X, Y))]
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, 450, verbose=0, callbacks=[*callbacks, Interrupt()])
    assert not with_example_values(in_pickle(callbacks))
    copy = pickle.loads(pickle.dumps(callbacks[0]))
    assert model.fit(X, Y, 450, verbose=0, callbacks=[copy]).history["cs"][0] > 0


@pytest.mark.exhaustive
def test_a_custom_likelihood_keeps_no_examples_output():
    likelihood = ctk.likelihoods.Custom(lambda out: tfp.distributions.Normal(out, 0.3))
    bayes = ctk.ConnectivityLaplace(network(), likelihood=likelihood, subset="last_layer")
    [fitted_likelihood] = problems.fit(bayes, X[:40], Y[:40])._fitted().ensemble.likelihoods
    [[output], _, _] = fitted_likelihood.get_config()["own"]["sample"]
    assert np.abs(features(X[:40])[:, -1] - output).min() > 1e-5


@keras.saving.register_keras_serializable("tests")
class Strict(keras.Layer):
    """Gives NaN unless the second feature is twice the first."""

    def call(self, x):
        return x + keras.ops.where(x[:, 1:2] == 2 * x[:, :1], 0.0, np.nan)


def test_a_model_that_takes_no_made_up_input_is_saved_only_with_examples(tmp_path):
    x, model = X[:40, [0, 0, 1]] * [1, 2, 1], problems.mlp(3, Strict(), layers.Dense(1))
    bayes = problems.fit(ctk.ConnectivityLaplace(model, jit_compile=False), x, Y[:40])
    with pytest.raises(ValueError, match="include_examples=True"):
        bayes.save(tmp_path / "a.keras")
    assert not list(tmp_path.iterdir())
    bayes.save(tmp_path / "a.keras", include_examples=True)
    assert keras.saving.load_model(tmp_path / "a.keras").report.method == "exact"


@saved_cases.NEEDS_THEIR_KERAS
@pytest.mark.parametrize("name", ["exact", "mixture"])
@pytest.mark.ci_cases("exact")
def test_an_old_file_loses_its_examples_when_it_is_saved_again(name, tmp_path):
    old, x = pickle.loads((RELEASE / f"{name}.pickle").read_bytes()), 1.5 * X[NEW]
    want, count = old.familiarity(x), old.report.stored_features
    assert count == {"exact": 16, "mixture": 48}[name]
    assert not [each for each in in_file(old, tmp_path) if each.endswith(("features", "hashes"))]
    new = keras.saving.load_model(tmp_path / "a.keras")
    assert new.report.stored_features == 0
    assert scipy.stats.spearmanr(new.familiarity(x), want).statistic > 0.6
    assert old.as_layer(familiarity=True).wrapper._fitted().familiarity.stored == 0
    old.save(tmp_path / "a.keras", include_examples=True)
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "a.keras").familiarity(x), want
    )
