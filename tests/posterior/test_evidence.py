"""`LinearizedLaplace` with a prior centred on zero."""

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import tensorflow as tf
import zoo
from keras import layers, regularizers

import keras_ctk as ctk

pytestmark = pytest.mark.filterwarnings("ignore:.*far less confident")


def weights_of(model):
    return np.concatenate([w.numpy().ravel() for w in model.trainable_weights]).astype(float)


@pytest.mark.parametrize("name", ["regression_mlp", "softmax_cnn"])
def test_evidence_matches_the_reference(name):
    model, known = problems.reference(name)
    noise = float(known["noise_scale"]) if name == "regression_mlp" else "auto"
    scales = {"prior_scale": float(known["prior_scale"]), "noise_scale": noise}
    bayes = problems.fit(
        ctk.LinearizedLaplace(model, prior_mean="zero", **scales), known["x"], known["y"]
    )
    assert bayes.log_marginal_likelihood() == pytest.approx(
        float(known["linearized_log_evidence"]), rel=1e-4
    )


@pytest.mark.parametrize("name", ["regression", "classifier"])
@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-3), ("rto", 0.05)])
def test_evidence_is_maximised(name, method, tolerance):
    trained, regression = getattr(problems, name)(), name == "regression"
    [(f, jacobian)] = oracle.linearise(trained.reader, trained.x, connectivity=False)
    likelihood, theta = "gaussian" if regression else "categorical", weights_of(trained.model)

    def evidence(alpha, sigma=1.0):
        if regression:
            fit = scipy.stats.norm(f.ravel(), sigma).logpdf(trained.y).sum()
        else:
            fit = scipy.special.log_softmax(f[:, 0], axis=1)[range(70), trained.y].sum()
        g = oracle.curvature(likelihood, f, jacobian, sigma)
        return (
            fit
            - theta @ theta / 2 / alpha**2
            - np.linalg.slogdet(np.eye(len(g)) + alpha**2 * g)[1] / 2
        )

    best = scipy.optimize.minimize(lambda logs: -evidence(*np.exp(logs)), np.zeros(1 + regression))
    bayes = ctk.LinearizedLaplace(
        trained.model, prior_scale="evidence", method=method, num_samples=256
    )
    report = problems.fit(bayes, trained.x, trained.y).report
    found = [report.prior_scale, report.noise_scale][: 1 + regression]
    assert found == pytest.approx(np.exp(best.x), rel=tolerance)
    covariance = oracle.covariance(oracle.curvature(likelihood, f, jacobian, *found[1:]), found[0])
    want = np.einsum("ntkk->nk", oracle.output_covariance(jacobian, covariance))
    assert oracle.relative_error(problems.variance(bayes, trained.x), want) < 4 * tolerance
    if method == "exact":
        assert bayes.log_marginal_likelihood() == pytest.approx(-best.fun, rel=1e-4)
    else:
        with pytest.raises(ValueError, match='needs `method="exact"`'):
            bayes.log_marginal_likelihood()


@problems.shared
def penalised(units, activation, loss):
    penalties = {
        "kernel_regularizer": regularizers.L2(0.05),
        "bias_regularizer": regularizers.L2(0.2),
    }
    model = problems.mlp(3, layers.Dense(units, activation, **penalties))
    model.compile(keras.optimizers.SGD(0.3), loss)
    return model


@pytest.mark.xdist_group("weight decay")
@pytest.mark.parametrize(
    ("units", "activation", "loss", "labels"),
    [
        (2, None, "mse", lambda x, y: np.stack([x[:, 0] + y, y], 1)),
        (3, "softmax", zoo.SPARSE, lambda x, y: y),
        (3, "sigmoid", zoo.BINARY, lambda x, y: np.eye(3)[y]),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_weight_decay_has_the_mode_that_keras_trains_to(units, activation, loss, labels, weighted):
    """A linear model is its own linearisation, so the shifted mean minimises Keras's loss."""
    model = penalised(units, activation, loss)
    x, y = problems.class_data(30)
    y, weight = labels(x, y), np.arange(30) % 3 * 1.0 if weighted else None
    bayes = ctk.LinearizedLaplace(model, prior_scale="weight_decay", shift_mean=True)
    mean = problems.fit(bayes, x, y, sample_weight=weight).function_distribution(x).mean()
    for _ in range(400):
        model.train_on_batch(x, y, weight)
    kernel, bias = model.get_weights()
    assert oracle.relative_error(mean, x @ kernel + bias) < 1e-3


def test_weight_decay_under_squared_error_follows_the_noise():
    model = problems.mlp(3, layers.Dense(1, kernel_regularizer=regularizers.L2(0.5)))
    x, y = problems.regression_data(12)
    bayes = problems.fit(ctk.LinearizedLaplace(model, prior_scale="weight_decay"), x, y)
    design = np.hstack([x, np.ones((12, 1))])
    hat = design @ np.linalg.solve(0.5 * 12 * np.eye(4) + design.T @ design, design.T)
    noise = np.sum((y - model(x).numpy()[:, 0]) ** 2) / (12 - np.trace(hat))
    assert bayes.report.noise_scale**2 == pytest.approx(noise, rel=1e-4)
    assert bayes.report.prior_scale**2 == pytest.approx(noise / 6, rel=1e-4)
    assert oracle.relative_error(problems.variance(bayes, x), noise * np.diag(hat)) < 1e-4


@pytest.mark.parametrize("form", [float, lambda weight: [weight]], ids=["number", "list"])
def test_weight_decay_is_weighed_against_the_loss_weight(form, tmp_path):
    """Keras's own loss, at the shifted mean of a linear model, must have no gradient."""
    model = problems.mlp(3, layers.Dense(1, use_bias=False, kernel_regularizer="l2"))
    model.compile(loss="mse", loss_weights=form(0.02))
    x, y = problems.regression_data(12)
    options = {"prior_scale": "weight_decay", "shift_mean": True, "jit_compile": False}
    bayes = problems.fit(ctk.LinearizedLaplace(model, **options), x, y)
    want = bayes.report.prior_scale
    bayes.save(tmp_path / "bayes.keras")
    loaded = keras.saving.load_model(tmp_path / "bayes.keras")
    assert problems.fit(loaded, x, y).report.prior_scale == pytest.approx(want)
    model.set_weights([bayes.predict(np.eye(3), verbose=0)])
    with tf.GradientTape() as tape:
        loss = model.compute_loss(x, y[:, None], model(x))
    assert np.abs(tape.gradient(loss, model.trainable_weights)).max() < 1e-6


def test_refusals():
    x, y = problems.regression_data(12)
    for regulariser, loss, message in (
        (None, "mse", "AdamW"),
        ("l1", "mse", "not plain L2"),
        ("l2", "mae", "squared error"),
    ):
        model = problems.mlp(3, layers.Dense(1, kernel_regularizer=regulariser), loss=loss)
        bayes = ctk.LinearizedLaplace(model, prior_scale="weight_decay", likelihood="gaussian")
        with pytest.raises(ValueError, match=message):
            problems.fit(bayes, x, y)
    with pytest.raises(ValueError, match="Use `LinearizedLaplace`"):
        ctk.ConnectivityLaplace(model, prior_scale="evidence")
    with pytest.raises(TypeError, match="prior_mean"):
        ctk.ConnectivityLaplace(model, prior_mean="zero")
    with pytest.raises(ValueError, match='`prior_mean="zero"`'):
        problems.fit(
            ctk.LinearizedLaplace(problems.regression().model), x, y
        ).log_marginal_likelihood()
