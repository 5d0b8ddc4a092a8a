"""Results in logs and notebooks."""

import dataclasses
import html.parser
import json

import keras
import numpy as np
import problems
import pytest
from keras import layers

import keras_ctk as ctk
from keras_ctk._distillation.fidelity import NearAndFar

NAME = '<img src=x onerror="a&b">'


class Page(html.parser.HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def fitted():
    inputs, (x, y) = keras.Input((3,)), problems.regression_data(90)
    model = keras.Model(inputs, {NAME: layers.Dense(2)(inputs)})
    data = [(x[rows], {NAME: np.c_[y, x[:, 0]][rows]}) for rows in np.split(np.arange(90), 3)]
    bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian", prior_scale=1.0)
    problems.fit(bayes, *data[0], validation_data=data[1])
    return bayes, data


@pytest.mark.xdist_group("results")
def test_every_result_gives_strict_json_and_html_in_which_names_stay_text(fitted):
    bayes, data = fitted
    estimate = ctk.Estimate(np.float32(2.5), np.inf)
    runs = {"width": [1, 2, 3], NAME: [1.0, 3.0, 2.0], "gap": [0.1, 0.2, 0.3]}
    named = [
        bayes.report,
        ctk.Sharpness(1.0, 0.1, 4, {NAME: 1.0}, "exact"),
        ctk.sharpness.correlate(runs, ["width"], num_resamples=5),
        ctk.Status(*[0] * 3, *[np.nan] * 4, *[False, 1.0] * 2, np.nan, {NAME: np.ones(2)}),
    ]
    bound = ctk.Bound(0.3, True, 0.1, 0.1, 1.0, 2.0, 0.0, 99, 100, 4, 0.5, 0.1, 0.2, 0.5, bayes)
    others = [
        estimate,
        bound,
        ctk.TopClasses(np.array([[7, 2]]), np.float32([[0.6, 0.3]]), np.array([4])),
        ctk.Issued([NAME], np.ones(1), -np.full(1, np.inf), np.full(1, np.inf), None),
        ctk.Fidelity(*[NearAndFar(1.0, np.nan)] * 3),
        bayes.plan(*data[0]),
        bayes.uncertainty(data[2][0])[NAME],
        ctk.Spectrum(np.ones(3), estimate, 9, np.ones(2), np.ones(2)),
    ]
    public = [getattr(module, name) for module in (ctk, ctk.sharpness) for name in module.__all__]
    assert set(map(type, named + others)) == set(filter(dataclasses.is_dataclass, public))
    for result in named + others:
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
        assert Page(result).tags <= {"table", "caption", "tr", "th", "td", "pre"}
    assert all(NAME in Page(result).text for result in named)
    assert estimate.to_dict() == {"value": 2.5, "stderr": None}
    assert (bound.to_dict()["kl"], named[1].to_dict()["total"]) == (3, 4)
    assert bayes.report.to_dict()["noise_scale"] == {NAME: bayes.report.noise_scale[NAME].tolist()}


@pytest.mark.xdist_group("results")
def test_summary(fitted, capsys):
    bayes, data = fitted
    ctk.ConnectivityLaplace(bayes._setup.model).summary()
    assert "Not fitted" in capsys.readouterr().out
    bayes.summary()
    printed = " ".join(capsys.readouterr().out.split())
    for part in (
        "Method exact",
        "gaussian",
        "weights 8",
        "Prior scale 1",
        "Noise scale",
        "no guarantee",
    ):
        assert part in printed
    bayes.conformalize(*data[2])
    lines = []
    bayes.summary(print_fn=lines.append)
    ctk.Mixture([bayes, bayes]).summary(print_fn=lines.append)
    alone, mixed = (" ".join(each.split()) for each in lines)
    assert "Tuned on validation data Conformal scores 30 examples Familiarity from 30" in alone
    assert "Method exact, exact" in mixed
