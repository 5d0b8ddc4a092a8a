"""What release 0.1.0 made public still works."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import released
import saved_cases

RELEASE = Path(__file__).parents[1] / "saved" / "release_0.1.0"
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
pytestmark = pytest.mark.xdist_group("saving")


@saved_cases.NEEDS_THEIR_KERAS
@pytest.mark.parametrize("name", ANSWERS)
def test_its_pickles_open_with_the_same_answers(name):
    found = pickle.loads((RELEASE / f"{name}.pickle").read_bytes())
    if name in saved_cases.CASES:
        np.testing.assert_allclose(saved_cases.answers(name, found), ANSWERS[name], 1e-4, 1e-6)
    elif hasattr(found, "sample"):
        np.testing.assert_allclose(released.described(found), ANSWERS[name], atol=2e-5)
    else:
        assert released.described(found) == ANSWERS[name]


def test_a_pickle_opens_before_the_package_is_imported():
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    command = [sys.executable, "-c", code, RELEASE / "uncertainty.pickle"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "Uncertainty\n"


def test_its_calls_are_still_valid():
    """A parameter keeps its kind, default and place. New ones are optional."""
    present = released.signatures()
    for name, parameters in json.loads((RELEASE / "signatures.json").read_text()).items():
        # The wrappers' `**more` took only `prior_mean`, which is now listed by name.
        parameters = [each for each in parameters if not each.startswith("more VAR_KEYWORD")]
        positional = [each for each in parameters if "POSITIONAL_OR_KEYWORD" in each]
        assert present[name][: len(positional)] == positional, name
        assert set(parameters) <= set(present[name]), name
        new = set(present[name]) - set(parameters)
        assert not [p for p in new if "_empty" in p and "VAR_KEYWORD" not in p], name
