"""Intervals of `Custom` distributions that have invalid parameters nearby, or an atom."""

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import keras_ctk as ctk
from keras_ctk._likelihoods.base import calibration_at
from keras_ctk._likelihoods.families.custom import FromDistribution

tfd = tfp.distributions


def predicted(make, mean, deviation):
    likelihood = FromDistribution.of(ctk.likelihoods.Custom(make))
    likelihood = likelihood.for_outputs("output", np.full((4, 1), mean, "float32"), 1)
    moments = tf.fill([1, 1, 1], mean), tf.fill([1, 1, 1, 1], deviation)
    return likelihood, likelihood.predictive(*moments, calibration_at(1.0))


def interval(likelihood, prediction):
    region = likelihood.likely_region(prediction, tf.constant(0.9, tf.float64), 1)
    return [region[end].numpy().item() for end in ("lower", "upper")]


@pytest.mark.ci_cases("gamma", "moving support")
@pytest.mark.parametrize(
    ("make", "oracle"),
    [
        pytest.param(lambda f: tfd.Gamma(f, 1.0), scipy.stats.gamma, id="gamma"),
        pytest.param(lambda f: tfd.Beta(f, 3.0), lambda f: scipy.stats.beta(f, 3), id="beta"),
        pytest.param(
            lambda f: tfd.NegativeBinomial(f, probs=0.75),
            lambda f: scipy.stats.nbinom(f, 0.25),
            id="negative binomial",
        ),
        pytest.param(
            lambda f: tfp.bijectors.Shift(f)(tfd.LogNormal(0 * f, 0.5)),
            lambda f: scipy.stats.lognorm(0.5, f),
            id="moving support",
        ),
    ],
)
@pytest.mark.ci_cases("gamma")
def test_outputs_far_out_in_the_posterior_do_not_collapse_an_interval(make, oracle):
    """The output is 2 ± 0.3, so only far nodes have a negative shape or miss a label."""
    rng = np.random.default_rng(0)
    draws = oracle(rng.normal(2.0, 0.3, 400_000)).rvs(random_state=rng)
    want = np.quantile(draws, [0.05, 0.95])
    np.testing.assert_allclose(interval(*predicted(make, 2.0, 0.3)), want, rtol=0.02)


@pytest.mark.ci_cases("0.0")
@pytest.mark.parametrize("atom", [0.0, 0.3, 20.7])
def test_an_atom_at_the_end_of_an_interval_is_inside_it(atom):
    def make(f):
        rest = tfd.LogNormal(f, 0.5)
        return tfd.Inflated(rest, inflated_loc_probs=0.4 + 0 * f, inflated_loc=atom + 0 * f)

    likelihood, prediction = predicted(make, 1.0, 0.01)
    lower, upper = interval(likelihood, prediction)
    assert lower <= atom <= upper
    assert (upper if atom > 1 else lower) == pytest.approx(atom, rel=1e-6, abs=0)
    y = tf.constant([[[atom]]], tf.float64)
    tails = likelihood.at_most(prediction, y) + likelihood.at_least(prediction, y)
    assert tails.numpy().item() == pytest.approx(1.4, abs=1e-4)
