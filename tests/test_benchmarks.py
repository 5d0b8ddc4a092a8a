"""The benchmarks' entry point. The benchmarks themselves take hours, and are not run here."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(
    path.stem
    for path in ROOT.glob("benchmarks/**/[!_]*.py")
    if re.search(r"^def main\(", path.read_text("utf-8"), re.MULTILINE)
)
# Lists the benchmarks, and imports what the peers' modules do, where TensorFlow is missing.
WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules.update(tensorflow=None, keras=None)
import benchmarks.performance, benchmarks.predictions, benchmarks.shared.timing
runpy.run_module("benchmarks", run_name="__main__")
"""


@pytest.fixture
def run(monkeypatch):
    """Runs `python -m benchmarks` in this process, and returns its exit code."""
    monkeypatch.syspath_prepend(ROOT)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_module("benchmarks", run_name="__main__")
        return stopped.value.code

    return run


def test_every_script_is_listed_without_tensorflow():
    listing = subprocess.check_output([sys.executable, "-c", WITHOUT_TENSORFLOW], cwd=ROOT)
    assert sorted(re.findall(r"^  (\w+)  +\S", listing.decode(), re.MULTILINE)) == SCRIPTS


def test_the_docs_give_the_command_of_every_script_and_no_other():
    page = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    assert sorted(set(re.findall(r"python -m benchmarks ([a-z_]+)", page))) == SCRIPTS


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_imports_and_shows_its_help(name, run, capsys):
    assert run(name, "--help") == 0
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name} ")


def test_an_unknown_name_is_refused_with_the_choices(run):
    assert re.match(r"There is no benchmark named 'timing'.* speed", run("timing"))
