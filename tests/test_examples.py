"""Every example runs in its quick mode, on real digits that are read through `tfds.load`."""

import re
import runpy
import sys
import urllib.error
import urllib.request
from pathlib import Path

import local_tfds
import matplotlib.pyplot as plt
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
pytestmark = [
    pytest.mark.xdist_group("examples"),
]


@pytest.fixture(scope="module")
def local_set(tmp_path_factory):
    folder, splits = tmp_path_factory.mktemp("tfds"), {}
    digits = runpy.run_path(EXAMPLES / "image_sets.py")["digits"]()
    for name, (x, y) in zip(("train", "test"), digits, strict=True):
        splits[name] = np.round(255 * x[:600]).astype("uint8"), y[:600]
    local_tfds.write(folder, "local_digits", splits)
    return "--dataset", "local_digits", "--data-dir", str(folder)


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs a script with no network, and returns its variables and what it printed."""

    def unreachable(*args, **kwargs):
        raise urllib.error.URLError("no route")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--quick", *arguments])
        variables = runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return variables, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(urllib.request, "urlopen", unreachable)
    local_tfds.stay_offline(monkeypatch)
    yield run
    plt.close("all")


def test_every_script_has_a_test_and_every_tutorial_a_script():
    helpers = {"command_line", "image_sets", "phone", "resnet18"}
    scripts = {path.stem for path in EXAMPLES.glob("*.py")} - helpers
    elsewhere = {"multi_worker", "text_classifier"}  # In `test_shards.py` and `test_keras_hub.py`.
    assert {name for name in scripts if f"test_{name}" not in globals()} == elsewhere
    tutorials = {path.stem for path in ROOT.glob("docs/tutorials/*.md")}
    assert tutorials == scripts - {"quickstart", "multi_worker"}
    for name in tutorials:
        page = (ROOT / f"docs/tutorials/{name}.md").read_text()
        sections = re.findall(r"\[start:(\w+)\]", (EXAMPLES / f"{name}.py").read_text())
        assert re.findall(rf"<!-- examples/{name}.py:(\w+) -->", page) == sections
    filled = runpy.run_path(ROOT / "docs/include.py")["filled"]
    for page in ROOT.glob("docs/**/*.md"):
        assert filled(page.read_text()) == page.read_text(), "Run `python docs/include.py`."


def test_without_a_network_one_line_names_the_offline_option(run, tmp_path):
    with pytest.raises(SystemExit, match=r"^Cannot load 'mnist' .*no network.*--offline.*$"):
        run("certify", "--data-dir", str(tmp_path))


def test_quickstart(run):
    _, printed = run("quickstart", "--dataset", "mnist", "--offline")
    assert re.search(r"method +rto.*converged +True.*xla +True", printed, re.DOTALL)
    assert float(re.search(r"Connectivity Laplace +\S+ +(\S+)", printed)[1]) > 0.8


@pytest.mark.exhaustive
def test_watch_sharpness(run, local_set, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found, _ = run("watch_sharpness", *local_set)
    assert len(found["x"]) == 600
    events = EventAccumulator(str(tmp_path / "logs/plain/train")).Reload()
    assert len(events.Tensors("epoch_cs")) == 2 * found["epochs"]
    plain, flat = (found[name].history["cs"][-1] for name in ("plain", "flat"))
    assert flat < plain


@pytest.mark.exhaustive
def test_error_bars(run):
    _, printed = run("error_bars")
    near, gap = map(int, re.findall(r"(\d+) m wide", printed)[2:])
    assert gap > near


def test_forecast(run):
    found, _ = run("forecast")
    (day_low, day_high), (week_low, week_high) = found["bands"].values()
    assert np.mean(week_high - week_low) > np.mean(day_high - day_low)
    assert np.all(found["reaches"]["correlated days"] > found["reaches"]["independent days"])
    assert found["status"].pending == 4
    assert found["status"].coverage == pytest.approx(0.9, abs=0.04)


def test_calibrate(run, local_set):
    found, printed = run("calibrate", *local_set, "--unfamiliar", "local_digits")
    x, y = found["validation"]
    network, posterior = (found[each].evaluate(x, y, verbose=0) for each in ("model", "bayes"))
    assert posterior < network
    assert 0 < int(re.search(r"Flagged (\d+)% of the familiar", printed)[1]) < 15


@pytest.mark.exhaustive
def test_certify(run, local_set):
    found, _ = run("certify", *local_set)
    assert found["draw"] < found["result"].bound < found["result"].guess_error


@pytest.mark.exhaustive
def test_why_scale_matters(run, local_set):
    _, printed = run("why_scale_matters", *local_set)
    hessian, ntk, *invariant = map(float, re.findall(r" (\d+\.\d\d)$", printed, re.MULTILINE))
    assert min(hessian, ntk) > 10
    assert invariant == [1, 1]


@pytest.mark.exhaustive
def test_pretrained_backbone(run, local_set):
    found, _ = run("pretrained_backbone", *local_set)
    direct = found["bayes"].predict(found["x_test"], verbose=0)
    np.testing.assert_allclose(found["answers"]["probabilities"], direct, atol=1e-4)


@pytest.mark.exhaustive
def test_second_task(run, local_set):
    found, _ = run("second_task", *local_set)
    plain, consolidated = found["results"].values()
    assert consolidated[0] > plain[0] + 0.05


@pytest.mark.exhaustive
def test_automate(run, local_set):
    found, _ = run("automate", *local_set)
    assert found["wrong"][found["automatic"]].mean() < found["risk"]
    np.testing.assert_array_equal(found["answers"]["accept"], found["automatic"][:256])


def test_on_a_phone(run, local_set):
    found, printed = run("on_a_phone", *local_set)
    sets = found["fast"].predict_set(found["x_new"], 0.95)
    right = sets[np.arange(len(sets)), found["y_new"]].mean()
    assert f"{sets.sum(1).mean():.2f} classes in a set, right in {right:.1%}" in printed
    assert right > 0.9


def test_drift(run, local_set):
    found, _ = run("drift", *local_set)
    before, after = found["statuses"][9], found["statuses"][-1]
    assert (before.input_alarm, before.error_alarm, after.input_alarm) == (False, False, True)
    assert after.recent_width > before.recent_width


@pytest.mark.filterwarnings("ignore:.*far less confident")  # Of 40 labels.
@pytest.mark.exhaustive
def test_labelling(run, local_set):
    found, _ = run("labelling", *local_set)
    assert len(set(found["labelled"])) == 120
    assert found["chosen"][-1] > found["chosen"][0] + 0.05
