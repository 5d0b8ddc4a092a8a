"""The thresholds against slow oracles, and their guarantees over many splits.

The predictions are wrong on purpose. No network is needed for that, so the splits can be many.
"""

import types
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from keras_ctk._decisions.rules import Decisions
from keras_ctk._decisions.scores import collect
from keras_ctk._decisions.thresholds import (
    acceptance_threshold,
    conformal_threshold,
    examples_for,
    examples_for_risk,
)
from keras_ctk._likelihoods.families.bernoulli import Bernoulli
from keras_ctk._likelihoods.families.categorical import Categorical
from keras_ctk._likelihoods.families.gaussian import Gaussian
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network.heads import Head

SPLITS, N = 600, 39


@given(st.lists(st.integers(1, 6), min_size=1, max_size=25), st.integers(1, 99))
def test_the_rank_is_the_least_that_would_cover_enough_of_one_more(scores, percent):
    enough = [
        t
        for t in scores
        if Fraction(sum(s <= t for s in scores), len(scores) + 1) >= Fraction(percent, 100)
    ]
    found = conformal_threshold(np.array(scores, float)[:, None], percent / 100)
    assert found == pytest.approx(min(enough, default=np.inf), rel=2e-5)
    assert np.isfinite(found) == (len(scores) >= examples_for(percent / 100))


def decisions_of(scored, several=False):
    signature = types.SimpleNamespace(heads=[Head("output", (), scored.y.shape[-1:])])
    ensemble = types.SimpleNamespace(families=[scored.family], signature=signature)
    return Decisions(ensemble, collect([[scored]], [several], 0))


def regression(rng, count, positions=1, columns=2):
    """Heavy tails that an example's outputs share, under a σ that is far too small."""
    shape = count, positions, columns
    y = rng.standard_t(2, (count, 1, 1)) * rng.normal(size=shape) * (1 + np.arange(columns))
    prediction = Prediction(np.zeros(shape), stddev=rng.uniform(0.1, 0.3, shape))
    weight = 1.0 * (np.arange(positions) < rng.integers(1, positions + 1, (count, 1)))
    return Scored(Gaussian(), prediction, y, weight[..., None])


def classes(rng, count, tied=False):
    """Unbalanced, and overconfident."""
    y = np.eye(3)[rng.choice(3, (count, 1), p=[0.7, 0.2, 0.1])]
    logits = 3 * (y + rng.normal(size=y.shape))
    logits = scipy.special.log_softmax(np.round(logits / 3) if tied else logits, -1)
    return Scored(Categorical(), Prediction((), logits=logits), y, np.ones((count, 1, 1)))


def labels(rng, count):
    y = 1.0 * (rng.random((count, 1, 3)) < 0.6)
    logits = 3 * (y - 0.2 + rng.normal(size=y.shape))
    return Scored(Bernoulli(), Prediction((), logits=logits), y, np.ones((count, 1, 1)))


def assert_covers(found, level, counts=(N,), ties=False):
    error = 3.5 * np.std(found, 0) / np.sqrt(len(found))
    assert np.all(np.mean(found, 0) >= level - error)
    assert ties or np.all(
        np.mean(found, 0) <= level + np.mean(1 / (np.asarray(counts) + 1), 0) + error
    )


@pytest.mark.parametrize(("positions", "joint"), [(1, False), (1, True), (7, False), (7, True)])
def test_intervals_cover(positions, joint):
    rng, found = np.random.default_rng(0), []
    for _ in range(SPLITS):
        rule = decisions_of(regression(rng, N, positions), positions > 1).regions(0.88, joint=joint)
        new = regression(rng, 100, positions)
        [region] = rule([new.prediction])
        inside = (region["lower"].numpy() <= new.y) & (new.y <= region["upper"].numpy())
        if joint:
            found.append(np.all(inside | (new.weight == 0), (1, 2)).mean())
        else:
            found.append(np.mean((inside * new.weight).sum(1) / new.weight.sum(1), 0))
    assert_covers(found, 0.88)


@pytest.mark.parametrize("kind", ["classes", "tied", "labels"])
def test_sets_cover_overall_and_for_each_class(kind):
    make = {"classes": classes, "tied": partial(classes, tied=True), "labels": labels}[kind]
    rng, overall, each, counts = np.random.default_rng(0), [], [], []
    for _ in range(SPLITS // 2):
        held, new = make(rng, 200), make(rng, 300)
        decisions = decisions_of(held)
        plain, by_class = (
            decisions.regions(0.8, by_class=b)([new.prediction])[0]["set"].numpy()
            for b in (False, True)
        )
        overall.append(np.all(plain >= new.y, -1).mean())
        each.append((by_class * new.y).sum((0, 1)) / new.y.sum((0, 1)))
        counts.append(held.y.sum((0, 1)))
    assert_covers(overall, 0.8, [200], kind == "tied")
    assert_covers(each, 0.8, counts, kind == "tied")


@pytest.mark.parametrize("levels", [4, 10**6], ids=["tied", "continuous"])
def test_acceptance_exceeds_its_risk_in_at_most_delta_of_the_splits(levels):
    """Confidence is uniform, and an example at c is wrong with probability 0.4(1 − c)."""
    rng, risks, shares = np.random.default_rng(0), [], []
    for _ in range(SPLITS):
        sure = (rng.integers(levels, size=1500) + 0.5) / levels
        threshold = acceptance_threshold(sure, rng.random(1500) < 0.4 * (1 - sure), 0.095, 0.1)
        shares.append(1 - np.clip(np.floor(threshold * levels + 0.5) / levels, 0, 1))
        risks.append(0.2 * shares[-1])
    assert np.mean(np.array(risks) > 0.095) <= 0.1
    assert np.mean(shares) > 0.15


def test_acceptance_against_a_slow_oracle():
    rng = np.random.default_rng(0)
    sure = rng.random(400)
    wrong, fewest = rng.random(400) < 0.3 * (1 - sure) ** 2, examples_for_risk(0.1, 0.05)
    assert 0.9**fewest <= 0.05 / 20 < 0.9 ** (fewest - 1)
    ranked = sorted(zip(sure, wrong, strict=True), reverse=True)
    passing = [
        count
        for count in np.linspace(fewest, 400, 20).astype(int)
        if scipy.stats.binomtest(int(sum(w for _, w in ranked[:count])), count, alternative="less")
        .proportion_ci(1 - 0.05 / 20)
        .high
        <= 0.1
    ]
    assert np.sum(sure > acceptance_threshold(sure, wrong, 0.1, 0.05)) == max(passing) < 400
