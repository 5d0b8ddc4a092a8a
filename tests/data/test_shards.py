"""Two worker processes with a shard each give what one process gives on the union."""

import re

import numpy as np
import oracle
import pytest
import sharded_jobs as jobs
import tensorflow as tf
import workers

from keras_ctk._data.batch import Batch
from keras_ctk._data.shards import Reading, are_shards


def results(name, folder):
    if not workers.can_isolate():
        pytest.skip("No network namespace can be made here.")
    first, second = workers.on_two_workers(jobs.__file__, name, folder)
    refusals = [each.pop("refusals", {}) for each in (first, second)]
    assert first == second
    return first, refusals


def true_variances():
    model = jobs.network()
    [(f, jacobian)], [(_, new)] = (oracle.linearise(model, x) for x in (jobs.X, jobs.NEW))
    covariance = oracle.covariance(oracle.curvature("categorical", f, jacobian), jobs.SCALE)
    return np.einsum("ntkk->nk", oracle.output_covariance(new, covariance)), jacobian


def test_posteriors_sets_sharpness_and_refusals(tmp_path):
    (found, refusals), (wanted, jacobian) = results("common", tmp_path), true_variances()
    for form, variances in found["exact"].items():
        np.testing.assert_allclose(variances, wanted, rtol=1e-3, err_msg=form)
    assert (found["count"], found["conformal"]) == (300, 200)
    assert oracle.relative_error(found["rto"], wanted) < 2 * np.sqrt(2 / 256)
    weights, (value, stderr, count) = 1 + 5.0 * (jobs.X[:, 0] < -1), found["sharpness"]
    squares = np.square(jacobian).sum((1, 2, 3))
    assert value == pytest.approx(np.average(squares, weights=weights), abs=3 * stderr)
    assert count == weights.sum()
    alone = jobs.laplace(jobs.network(), "exact")
    alone.fit(jobs.X, jobs.Y, verbose=0)
    alone.conformalize(*jobs.sorted_data(200, 1), verbose=0)
    assert found["sets"] == alone.predict_set(jobs.NEW, 0.7).tolist()
    assert "fitted or tuned on" in found["seen"]
    causes = {
        "overlap": r"33% of the examples of worker 1.*count twice",
        "augmented": "same labels with different inputs",
        "one bad shard": "NaN",
        "one bad label": "class",
        "predictions": "take no shards",
        "weights": "same weights",
    }
    for each in refusals:
        for name, cause in causes.items():
            assert re.search(cause, each[name]), (name, each[name])
    assert refusals[0]["one bad shard"].startswith("Worker 1 has failed")


@pytest.mark.exhaustive
def test_the_other_methods_tuning_files_backups_and_the_bound(tmp_path):
    found, _ = results("others", tmp_path)
    alone = jobs.others(tf.distribute.get_strategy(), None, tmp_path)
    equal = ("diagonal", "default width", "tuned", "loss", "mean", "fisher", "noise", "files", "kl")
    tolerances = dict.fromkeys(equal, 2e-3) | {"kronecker": 0.1, "low_rank": 2e-3}
    tolerances |= {"bound": 0.01, "confidence": 0.01, "sharpness": 3 * 0.03 * np.sqrt(2)}
    tolerances["negligible"] = 3 * np.sqrt(2 / 256)  # The error of a variance from 256 samples.
    for name, tolerance in tolerances.items():
        assert oracle.relative_error(found[name], alone[name]) < tolerance, name
    assert not (tmp_path / "backup").exists()


def readings(*shards):
    return [Reading.of([Batch(x)], hashed=True, compared=True) for x in shards]


def test_rows_that_recur_by_chance_are_not_taken_for_an_overlap():
    rng = np.random.default_rng(0)
    for values in (3, 30, 300):
        x = rng.integers(values, size=(60_000, 2)).astype("float32")
        assert are_shards(readings(x[:20_000], x[20_000:50_000], x[50_000:]), False)
    x = rng.normal(size=(60_000, 2))
    assert not are_shards(readings(x, x[::-1]), False)
    with pytest.raises(ValueError, match=r"About \d% of the examples of worker 2"):
        are_shards(readings(x[:20_000], x[20_000:40_000], x[39_000:]), False)
