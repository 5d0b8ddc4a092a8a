"""The thresholds and the alarms, on streams of scores."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from keras_ctk._monitoring.alarm import Alarm
from keras_ctk._monitoring.overlap import Overlap, largest_rises
from keras_ctk._monitoring.tracker import Tracker

NONE = np.zeros(0)


def thresholds(score_at, count, delay, batch):
    """Returns what was issued and the scores. `score_at` sees the time and the threshold."""
    first = np.abs(np.random.default_rng(0).normal(size=300))
    tracker, sent = Tracker.start(np.quantile(first, 0.9), first, 0.9), []
    for start in range(0, count, batch):
        scores = np.array([score_at(start + n, tracker.issued[0]) for n in range(batch)])
        sent.append((scores, np.tile(tracker.issued, (batch, 1)), np.full(batch, tracker.seen)))
        if start >= delay:
            tracker = tracker.after(*sent[(start - delay) // batch], 0.9, (0.0, np.inf))
    scores, issued, _ = map(np.concatenate, zip(*sent, strict=True))
    return issued[:, 0], scores


@pytest.mark.parametrize(("delay", "batch"), [(0, 5), (30, 5), (500, 250)])
@pytest.mark.parametrize("factor", [1 / 3, 3])
def test_the_threshold_settles_on_the_new_quantile_after_a_jump(factor, delay, batch):
    count = 3000 + 60 * delay
    scale = np.where(np.arange(count) < 1000, 1, factor)
    noise = np.abs(np.random.default_rng(1).normal(size=count)) * scale
    issued, scores = thresholds(lambda t, _: noise[t], count, delay, batch)
    chances = 2 * scipy.special.ndtr(issued / scale) - 1
    assert abs(np.mean(scores <= issued) - 0.9) < 0.015
    assert abs(chances[1200 + 4 * delay :][:500].mean() - 0.9) < 0.05


@pytest.mark.parametrize("delay", [0, 30])
def test_an_opponent_with_bounded_scores_cannot_lower_the_coverage(delay):
    issued, scores = thresholds(lambda _, q: q + 1e-3 if q < 2 else 0.0, 30_000, delay, 10)
    assert np.mean(scores <= issued) > 0.885
    assert np.isfinite(issued).all()


def test_tied_scores_do_not_save_up_misses_without_end():
    issued, scores = thresholds(lambda t, _: (t >= 20_000) * (1 + t * 0.618 % 1), 24_000, 0, 100)
    assert np.sum(scores > issued) < 0.1 * 4000 + 250


@pytest.mark.parametrize("values", [3, 10**6])
def test_false_alarms_are_rare_with_and_without_ties(values):
    rng = np.random.default_rng(0)
    scores = rng.integers(values, size=(200, 1100)) / values
    peaks = [Alarm.start(each[:100]).after(each[100:], rng, 1).peak for each in scores]
    assert 0 < np.mean(np.array(peaks) > np.log(5)) <= 1 / 5


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_long_quiet_spell_does_not_slow_the_alarm(factor):
    rng = np.random.default_rng(0)
    alarm = Alarm.start(NONE).after(np.abs(rng.normal(size=50_000)), rng, 1)
    assert (
        alarm.peak < np.log(100) < alarm.after(factor * np.abs(rng.normal(size=200)), rng, 1).peak
    )


@pytest.mark.parametrize(("noise", "overlap"), [(0, 1), (1, 24)])
def test_scores_of_overlapping_windows_raise_few_alarms(noise, overlap):
    rng, peaks = np.random.default_rng(0), []
    for _ in range(100):
        scores = np.convolve(rng.normal(size=1500), np.full(24, 24**-0.5), "valid")
        scores += noise * rng.normal(size=len(scores))
        peaks.append(Alarm.start(NONE).after(scores, rng, overlap).peak)
    assert np.mean(np.array(peaks) > np.log(10)) <= 0.1


@given(st.integers(12, 60), st.integers(1, 3), st.integers(1, 3), st.integers(1, 50))
def test_standardised_windows_are_recognised_in_any_batches(length, step, channels, batch):
    rng = np.random.default_rng(length)
    series = rng.normal(size=(length + 150 * step, channels)).cumsum(0)
    windows = np.lib.stride_tricks.sliding_window_view(series, length, 0)[::step].swapaxes(1, 2)
    windows = (windows - windows.mean(1, keepdims=True)) / windows.std((1, 2), keepdims=True)
    for x, want in ((windows, length / step), (rng.permutation(windows), 1)):
        overlap = Overlap.start()
        for start in range(0, len(x), batch):
            overlap = overlap.after(*largest_rises(x[start : start + batch]))
        assert overlap.windows_over(overlap.length) == want
