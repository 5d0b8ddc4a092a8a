import datetime
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk

pytestmark = [
    pytest.mark.xdist_group("monitor"),
    pytest.mark.filterwarnings("ignore::keras_ctk.ReliabilityWarning"),
]
SAVED = Path(__file__).parents[1] / "saved" / "monitor_3"


def fitted(model, data, **options):
    bayes = ctk.ConnectivityLaplace(model, prior_scale=0.3, jit_compile=False, **options)
    bayes.fit(*data(100, 0), validation_data=data(100, 1), verbose=0)
    bayes.conformalize(*data(299, 2), verbose=0)
    return bayes


def steps(count, seed, noise=1.0):
    """The labels are for `forecaster`, whose three steps have noise of different sizes."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3)).astype("float32")
    return x, x + noise * rng.normal(size=x.shape) * [0.1, 0.2, 0.4]


def identity(*more):
    model = problems.mlp(3, layers.Dense(3), *more)
    model.set_weights([np.eye(3), np.zeros(3)])
    return model


@functools.cache
def forecaster():
    return fitted(identity(), steps, noise_scale=0.2)


def classes(count, seed, size=3.0):
    rng = np.random.default_rng(seed)
    x = size * rng.normal(size=(count, 3)).astype("float32")
    return x, np.argmax(x + rng.gumbel(size=x.shape), 1)


@functools.cache
def classifier():
    return fitted(identity(), classes, likelihood="categorical")


def inside(issued, y):
    return (issued.lower <= y) & (y <= issued.upper)


def test_it_starts_from_the_conformal_intervals_and_follows_each_step():
    bayes, (x, y) = forecaster(), steps(3000, 3, np.array([3, 1, 0.3]))
    before, monitor = bayes.predict_interval(x[:50], 0.9), ctk.Monitor(bayes)
    sent = []
    for start in range(0, 3150, 50):
        if start < 3000:
            sent.append(monitor.predict(x[start : start + 50]))
        for step in range(3):  # Each step's labels come a batch later, in falling order.
            if 0 <= (first := start - 50 * step) < 3000:
                rows = np.arange(first, first + 50)[::-1]
                monitor.observe(rows, np.where(np.arange(3) <= step, y[rows], np.nan))
    np.testing.assert_allclose([sent[0].lower, sent[0].upper], before)
    np.testing.assert_array_equal(bayes.predict_interval(x[:50], 0.9), before)
    covered, status = np.concatenate(list(map(inside, sent, np.split(y, 60)))), monitor.status()
    np.testing.assert_allclose(covered.mean(0), 0.9, atol=0.015)
    assert status.coverage == pytest.approx(covered.mean())
    assert status.width == pytest.approx(np.mean([each.upper - each.lower for each in sent]))
    assert (status.pending, status.error_alarm, status.input_alarm) == (0, True, False)
    assert json.loads(json.dumps(status.to_dict()))["estimated_accuracy"] is None
    assert "error_alarm         True" in str(status)

    reach = status.thresholds * bayes(x[:5]).stddev().numpy()
    np.testing.assert_allclose(monitor.predict(x[:5]).upper, x[:5] + reach, atol=1e-5)
    top, _, bottom = ctk.plots.monitor(monitor)
    assert top.lines[0].get_xydata()[-1].tolist() == [3005, status.recent_coverage]
    assert bottom.lines[0].get_ydata().max() < 100 < bottom.lines[1].get_ydata().max()
    plt.close(top.figure)


def test_a_classifiers_sets_accuracy_and_input_alarm():
    bayes, monitor = classifier(), ctk.Monitor(classifier())
    for size, alarm in ((3.0, False), (1.0, True)):
        (x, y), covered = classes(1500, 3, size), []
        for rows in np.split(np.arange(1500), 15):
            threshold, issued = monitor.status().thresholds, monitor.predict(x[rows])
            np.testing.assert_array_equal(issued.set, issued.prediction >= np.exp(-threshold))
            monitor.observe(issued.ids, np.eye(3)[y[rows]] if alarm else y[rows].tolist())
            covered += issued.set[range(100), y[rows]].tolist()
        status, right = monitor.status(), bayes.predict(x, verbose=0).argmax(1) == y
        assert np.mean(covered) == pytest.approx(0.9, abs=0.02)
        assert status.estimated_accuracy == pytest.approx(right.mean(), abs=0.08)
        assert status.input_alarm == status.error_alarm == alarm


def test_a_sure_answer_to_an_unfamiliar_input_counts_as_a_guess():
    def positive(count, seed):
        x, y = classes(count, seed)
        return x + np.float32(20), y

    bayes = fitted(identity(), positive, likelihood="categorical")
    x, monitor = positive(300, 3)[0] * np.float32([1, -1, -1]), ctk.Monitor(bayes)
    assert monitor.predict(x).prediction.max(1).mean() > 0.9
    assert monitor.status().estimated_accuracy == pytest.approx(1 / 3, abs=0.01)


def test_a_bad_call_changes_nothing():
    monitor, (x, y) = ctk.Monitor(forecaster(), max_pending=4), steps(6, 3)
    monitor.predict(x)
    monitor.observe([2, 3], [y[2], [y[3, 0], None, None]])
    before, observe = monitor.status().to_dict(), monitor.observe
    assert (before["pending"], before["expired"]) == (3, 2)
    for call, message in (
        (lambda: observe([4, 9], y[:2]), "id 9 is not waiting"),
        (lambda: observe([4, 2], y[:2]), "id 2 is not waiting"),
        (lambda: observe([0], y[:1]), "one of the 2 that were dropped"),
        (lambda: observe([4, 4.0], y[:2]), "id 4 is in `ids` 2 times"),
        (lambda: observe([4, 3], [y[4], [0, np.nan, np.nan]]), "id 3 has had all of these"),
        (lambda: observe([4, 5], y[:2, :2]), r"shape \(2,\)"),
        (lambda: observe([4, 5], y[:1]), "lengths differ"),
        (lambda: observe([4], [[0, np.inf, 0]]), "infinity"),
        (lambda: observe([4], [["a", "b", "c"]]), "must be numbers"),
        (lambda: observe(4, y[:1]), "a list of one"),
        (lambda: monitor.predict(x[:2], ["a", 5]), "id 5 is still waiting"),
        (lambda: monitor.predict(x[:2], ["a"]), "1 `ids` for 2"),
        (lambda: monitor.predict(x[:2], ["a", pd.NaT]), "missing entry"),
        (lambda: monitor.predict(x * np.nan), "NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
        assert monitor.status().to_dict() == before


def test_models_that_cannot_be_monitored():
    with pytest.raises(TypeError, match="got a Sequential"):
        ctk.Monitor(identity())
    with pytest.raises(ValueError, match="at least 999 examples"):
        ctk.Monitor(forecaster(), 0.999)


def test_ids_of_other_types_are_the_same_ids():
    monitor, (x, y) = ctk.Monitor(forecaster()), steps(2, 3)
    days = pd.date_range("2026-01-01", periods=2)
    for given, later in (
        (days, [datetime.date(2026, 1, 1), np.datetime64("2026-01-02")]),
        (days.to_numpy("datetime64[ns]"), pd.Series(days.tz_localize("UTC"), [7, 3])),
        (tf.constant(["a", "é"]), np.array(["a", "é"])),
        ([("shop", 1), ("shop", 2)], pd.MultiIndex.from_product([["shop"], [1.0, 2.0]])),
        ([1, "1"], [np.float32(1), b"1"]),
    ):
        monitor.predict(x, given)
        monitor.observe(later, y)
    assert (monitor.status().predicted, monitor.status().pending) == (10, 0)


def start(monitor):
    x, y = steps(300, 3)
    monitor.predict(x[:200], [f"day {n}" for n in range(200)])
    monitor.observe([f"day {n}" for n in range(150)], np.where([1, 1, 0], 2 * y[:150], np.nan))
    return monitor


def go_on(monitor):
    x, y = steps(300, 3)
    monitor.observe([f"day {n}" for n in range(100, 200)], y[100:200])
    issued = monitor.predict(x[200:])
    monitor.observe(issued.ids, y[200:])
    return {"upper": issued.upper[:3].tolist(), **monitor.status().to_dict()}


def test_a_restart_changes_no_later_answer(tmp_path, monkeypatch):
    monitor, path = start(ctk.Monitor(forecaster(), 0.8, stride=2, seed=3)), tmp_path / "state"
    monitor.save(path)
    forecaster().save(tmp_path / "bayes.keras")
    content = path.read_bytes()
    loaded = ctk.Monitor.load(path, keras.saving.load_model(tmp_path / "bayes.keras"))
    assert go_on(loaded) == go_on(monitor)
    with pytest.raises(ValueError, match="another model"):
        ctk.Monitor.load(path, classifier())
    monkeypatch.setattr(np, "savez", lambda file, **_: file.write(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        monitor.save(path)
    assert path.read_bytes() == content
    for damaged in (b"", content[:-200], content[:900] + b"\1" * 99 + content[999:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            ctk.Monitor.load(path, forecaster())


def test_a_file_of_format_3_goes_on_as_it_did():
    monitor = ctk.Monitor.load(
        SAVED / "monitor.npz", keras.saving.load_model(SAVED / "bayes.keras")
    )
    want, got = json.loads((SAVED / "answers.json").read_text("utf-8")), go_on(monitor)
    for name, value in want.items():
        np.testing.assert_allclose(np.array(got[name], float), np.array(value, float), rtol=1e-3)


def test_threads_lose_nothing():
    monitor, (x, y) = ctk.Monitor(forecaster()), steps(400, 3)

    def serve(rows):
        issued = monitor.predict(x[rows])
        monitor.observe(issued.ids, y[rows])
        return issued.ids, inside(issued, y[rows])

    with ThreadPoolExecutor(4) as pool:
        ids, covered = zip(*pool.map(serve, np.split(np.arange(400), 40)), strict=True)
    assert sorted(np.ravel(ids)) == list(range(400))
    assert monitor.status().coverage == pytest.approx(np.mean(covered))


def test_the_state_stops_growing(tmp_path):
    monitor, sizes = ctk.Monitor(forecaster(), max_pending=500), []
    for seed in range(12):
        x, y = steps(2000, seed + 3)
        monitor.observe(monitor.predict(x).ids[-400:], y[-400:])
        monitor.save(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
    assert sizes[-1] < 1.02 * sizes[5]


def tokens(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(1, 4, (count, 4)) * (np.arange(4) <= rng.integers(4, size=(count, 1)))
    tags = np.where(x > 0, rng.integers(2, size=x.shape), -1)
    return x, {"tags": tags, "level": rng.normal(size=(count, 4, 1)) * [[1], [1], [1], [3]]}


def test_masked_tokens_of_any_length_and_several_outputs():
    x = keras.Input((None,), dtype="int32")
    h = layers.Embedding(4, 2, mask_zero=True)(x)
    outputs = {"tags": layers.Dense(2, "softmax")(h), "level": layers.Dense(1)(h)}
    model = keras.Model(x, outputs)
    model.compile(loss={"tags": zoo.SPARSE, "level": "mse"})
    monitor, (x, y) = ctk.Monitor(fitted(model, tokens)), tokens(100, 3)
    issued, _ = monitor.predict(x), monitor.predict(x[:, :2])
    monitor.observe(issued.ids, y | {"level": np.nan * y["level"]})
    tags = np.take_along_axis(issued.set["tags"], y["tags"][..., None], -1)[x > 0]
    assert (monitor.status().coverage, monitor.status().pending) == (tags.mean(), 200)
    monitor.observe(issued.ids, y)
    levels = ((issued.lower["level"] <= y["level"]) & (y["level"] <= issued.upper["level"]))[x > 0]
    assert monitor.status().coverage == pytest.approx(np.mean([tags, levels]))
    assert monitor.status().pending == 100


def counts(count, seed, factor=1):
    x = steps(count, seed)[0]
    return x, np.random.default_rng(seed).poisson(factor * np.exp(x))


def kind_of(name):
    """Returns a model, and data to which it is unsuited."""
    if name == "counts":
        model = identity(layers.Activation("exponential"))
        return fitted(model, counts, likelihood="poisson"), counts(2000, 3, 3)
    if name == "sigmoids":
        labelled = lambda *given: (steps(*given)[0], steps(*given)[1] > 0)  # noqa: E731
        return fitted(
            identity(layers.Activation("sigmoid")), labelled, likelihood="bernoulli"
        ), labelled(2000, 3, 5)
    if name == "steps on an axis":
        return fitted(identity(layers.Reshape((3, 1))), steps), steps(2000, 3, 2)
    bayes = forecaster()
    bayes = ctk.Mixture([bayes, bayes]) if name == "mixture" else bayes.distill(steps(300, 4)[0])
    bayes.conformalize(*steps(299, 2), verbose=0)
    return bayes, steps(2000, 3, 8)


@pytest.mark.ci_cases("mixture", "steps on an axis")
@pytest.mark.parametrize("name", ["counts", "sigmoids", "steps on an axis", "mixture", "distilled"])
def test_other_kinds_of_model(name):
    bayes, (x, y) = kind_of(name)
    monitor, covered = ctk.Monitor(bayes), []
    for rows in np.split(np.arange(2000), 20):
        issued = monitor.predict(x[rows])
        monitor.observe(issued.ids, y[rows])
        if issued.set is None:
            assert np.isfinite(issued.upper).all()
            covered.append(inside(issued, y[rows].reshape(issued.lower.shape)).reshape(100, 3))
        else:
            covered.append(np.all(issued.set | ~y[rows], 1, keepdims=True))
    assert monitor.status().coverage == pytest.approx(np.mean(covered))
    np.testing.assert_allclose(np.mean(covered[8:], (0, 1)), 0.9, atol=0.05)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["bernoulli", "student_t", "heteroscedastic", "one_hot"])
def test_a_service_gets_the_same_answers_from_the_thresholds(name):
    model, data, likelihood = identity(), steps, name
    if name == "heteroscedastic":
        model = problems.mlp(3, layers.Dense(6))
        likelihood = ctk.likelihoods.Heteroscedastic(layout="concatenated", link="log_variance")
    elif name == "bernoulli":
        model = identity(layers.Activation("sigmoid"))
        data = lambda *given: (steps(*given)[0], steps(*given)[1] > 0)  # noqa: E731
    elif name == "one_hot":
        data = classes
    bayes, (x, y) = fitted(model, data, likelihood=likelihood), data(200, 3)
    monitor = ctk.Monitor(bayes)
    monitor.observe(monitor.predict(x).ids, y[::-1])
    threshold, issued = np.array(monitor.status().to_dict()["thresholds"]), monitor.predict(x)
    served = {key: value.numpy() for key, value in bayes.as_layer()(x).items()}
    if issued.set is None:
        reach = threshold * served["scale" if name == "student_t" else "stddev"]
        np.testing.assert_allclose(issued.upper, served["mean"] + reach, atol=1e-4, rtol=1e-4)
    else:
        least = 1 / (1 + np.exp(threshold)) if name == "bernoulli" else np.exp(-threshold)
        assert 0 < issued.set.mean() < 1
        np.testing.assert_array_equal(issued.set, served["probabilities"] >= least)


def test_labels_beyond_any_probability_are_misses_and_leave_the_intervals_finite():
    mixture, (x, y) = ctk.Mixture([forecaster()] * 2), steps(200, 3)
    with pytest.raises(RuntimeError, match="conformalize"):
        ctk.Monitor(mixture)
    mixture.conformalize(*steps(299, 2), verbose=0)
    monitor = ctk.Monitor(mixture)
    for _ in range(3):
        monitor.observe((issued := monitor.predict(x)).ids, y + 1e6)
    assert np.isfinite([issued.lower, issued.upper]).all()
    assert monitor.status().coverage == 0


def test_each_group_has_its_own_threshold_also_after_loading(tmp_path):
    bayes, names = forecaster()._frozen(), ["north\n", 7, ("west", 1)] * 99 + ["rare"] * 9
    sizes = np.r_[[1, 2, 5] * 99, [1] * 9][:, None]
    (x, y), (new, _) = steps(306, 5, sizes), steps(4, 6)
    weight = np.arange(306) != 1
    with pytest.raises(RuntimeError, match="had no groups"):
        bayes.predict_interval(new, groups=[7] * 4)
    bayes.conformalize(x, y, groups=names, sample_weight=weight, batch_size=64, verbose=0)
    bayes.save(tmp_path / "a.keras")
    scores = np.abs(y - x) / bayes(x).stddev().numpy()
    own = [scores[n:297:3][weight[n:297:3]] for n in (2, 1, 0)]
    asked = pd.Series([("west", 1), 7.0, "north\n", "rare"])
    for joint, model in ((False, bayes), (True, keras.saving.load_model(tmp_path / "a.keras"))):
        ranked = [np.sort(each.max(1, keepdims=True) if joint else each, 0)[89] for each in own]
        with pytest.warns(ctk.ReliabilityWarning, match='infinite .* groups "rare":'):
            upper = model.predict_interval(new, 0.9, joint=joint, groups=asked)[1]
        want = new[:3] + np.array(ranked) * bayes(new[:3]).stddev().numpy()
        np.testing.assert_allclose(upper[:3], want, rtol=1e-4)
        assert np.isinf(upper[3]).all()
    for given, message in (
        ({"x": tf.data.Dataset.from_tensors((x, y)), "groups": names}, "needs `x` as arrays"),
        ({"x": x, "y": y, "groups": names[1:]}, "305 names for 306"),
        ({"x": x, "y": y, "groups": range(306)}, "No group has 10"),
        ({"x": x, "y": y, "groups": [np.nan] * 306}, "missing entry"),
    ):
        with pytest.raises(ValueError, match=message):
            bayes.conformalize(**given)


def test_sets_by_group():
    bayes, (x, y), groups = classifier()._frozen(), classes(198, 5), np.arange(198) % 2
    y = np.where(groups, y, np.roll(y, 1))
    bayes.conformalize(x, y, groups=groups, verbose=0)
    p = bayes.predict(x, verbose=0)
    least = np.array([np.sort(p[range(198), y][n::2])[9] for n in range(2)])
    np.testing.assert_array_equal(
        bayes.predict_set(x, 0.9, groups=groups), p >= least[groups, None]
    )
    with pytest.raises(ValueError, match="one of the two"):
        bayes.predict_set(x, groups=groups, by_class=True)
