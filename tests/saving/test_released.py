"""What each release made public still works."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import released
import saved_cases

RELEASES = sorted((Path(__file__).parents[1] / "saved").glob("release_*"))
USUAL = ("regressor", "plan", "averaging_callback", "student_t", "classes", "functions", "metrics")
"""Of the releases after the first, the pickles that every run opens."""
PICKLES = [
    pytest.param(
        folder / f"{name}.pickle",
        answer,
        id=name if folder == RELEASES[0] else f"{folder.name}-{name}",
        marks=() if folder == RELEASES[0] or name in USUAL else pytest.mark.exhaustive,
    )
    for folder in RELEASES
    for name, answer in json.loads((folder / "answers.json").read_text()).items()
]
pytestmark = pytest.mark.xdist_group("saving")


@saved_cases.NEEDS_THEIR_KERAS
@pytest.mark.parametrize(("path", "answer"), PICKLES)
def test_its_pickles_open_with_the_same_answers(path, answer):
    found = pickle.loads(path.read_bytes())
    if path.stem in saved_cases.CASES:
        np.testing.assert_allclose(saved_cases.answers(path.stem, found), answer, 1e-4, 1e-6)
    elif hasattr(found, "sample") or hasattr(found, "posterior_"):
        np.testing.assert_allclose(released.described(found), answer, atol=2e-5)
    else:
        assert released.described(found) == answer


def test_a_pickle_opens_before_the_package_is_imported():
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    command = [sys.executable, "-c", code, RELEASES[0] / "uncertainty.pickle"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "Uncertainty\n"


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_its_calls_are_still_valid(folder):
    """A parameter keeps its kind, default and place. New ones are optional."""
    present = released.signatures()
    for name, parameters in json.loads((folder / "signatures.json").read_text()).items():
        # The wrappers' `**more` took only `prior_mean`, which is now listed by name.
        parameters = [each for each in parameters if not each.startswith("more VAR_KEYWORD")]
        if name == "EWC":  # The changelog has the upgrade step for this default.
            parameters = [
                p.replace("decay KEYWORD_ONLY None", "decay KEYWORD_ONLY 0.9") for p in parameters
            ]
        positional = [each for each in parameters if "POSITIONAL_OR_KEYWORD" in each]
        assert present[name][: len(positional)] == positional, name
        assert set(parameters) <= set(present[name]), name
        new = set(present[name]) - set(parameters)
        assert not [p for p in new if "_empty" in p and "VAR_KEYWORD" not in p], name
