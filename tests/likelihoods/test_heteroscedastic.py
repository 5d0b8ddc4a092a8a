import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.optimize
import scipy.stats
import zoo
from keras import layers, ops

import keras_ctk as ctk

Heteroscedastic = ctk.likelihoods.Heteroscedastic
FORMS = {
    Heteroscedastic(layout="concatenated", link="log_variance"): lambda z: z,
    Heteroscedastic(layout="interleaved", link="softplus_stddev", floor=0.1): lambda z: (
        ops.concatenate([z[:, ::2], ops.log((ops.softplus(z[:, 1::2]) + 0.1) ** 2)], -1)
    ),
}


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.link)
@pytest.mark.ci_cases("softplus_stddev")
def test_against_the_oracle(form):
    model = problems.mlp(3, layers.Dense(4, "tanh"), layers.Dense(4), loss=None)
    zoo.shake(model)
    x = problems.regression_data(40)[0]
    reader = keras.Model(model.inputs[0], FORMS[form](model.outputs[0]))
    [(f, jacobian)] = oracle.linearise(reader, x)
    f, jacobian = f[:, 0], jacobian[:, 0]
    y = f[:, :2] + np.random.default_rng(0).normal(size=(40, 2))
    fisher = np.hstack([np.exp(-f[:, 2:]), np.full((40, 2), 0.5)])
    covariance = oracle.covariance(np.einsum("nkp,nk,nkq->pq", jacobian, fisher, jacobian), 1.0)
    variance = np.einsum("nkp,pq,nkq->nk", jacobian, covariance, jacobian)
    want = scipy.stats.norm(f[:, :2], np.sqrt(variance[:, :2] + np.exp(f[:, 2:])))

    bayes = problems.fit(ctk.ConnectivityLaplace(model, likelihood=form), x, y)
    assert oracle.relative_error(problems.variance(bayes, x), variance) < 1e-3
    assert oracle.relative_error(bayes.predict_interval(x), want.interval(0.95)) < 1e-4
    loss = bayes.evaluate(x, y, verbose=0)
    assert loss == pytest.approx(-want.logpdf(y).sum(1).mean(), rel=1e-4)
    tuned = problems.fit(bayes, x, y, validation_data=(x, y))
    assert tuned.evaluate(x, y, verbose=0) < loss + scipy.stats.sem(want.logpdf(y).sum(1))
    assert np.all(problems.variance(tuned, x) > variance)

    def energy(c):
        moved = f + jacobian @ c
        return c @ c / 2 - scipy.stats.norm(moved[:, :2], np.exp(moved[:, 2:] / 2)).logpdf(y).sum()

    shift = jacobian @ scipy.optimize.minimize(energy, np.zeros(len(covariance)), tol=1e-7).x
    bayes = problems.fit(ctk.ConnectivityLaplace(model, likelihood=form, shift_mean=True), x, y)
    assert oracle.relative_error(bayes.function_distribution(x).mean() - f, shift) < 1e-3


def test_refusals():
    with pytest.raises(ValueError, match="Unknown link"):
        Heteroscedastic(layout="concatenated", link="exp")
    bayes = ctk.ConnectivityLaplace(problems.mlp(3, layers.Dense(3)), likelihood=next(iter(FORMS)))
    with pytest.raises(ValueError, match="odd length"):
        problems.fit(bayes, *problems.regression_data(9))
