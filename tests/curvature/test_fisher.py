import keras
import numpy as np
import oracle
import problems
import pytest
import zoo
from keras import layers

import keras_ctk as ctk


def flat(*args, **options):
    return np.concatenate([part.ravel() for part in ctk.fisher_diagonal(*args, **options)])


@pytest.mark.parametrize("name", ["regression_mlp", "softmax_cnn"])
def test_trace_matches_the_reference(name):
    model, known = problems.reference(name)
    noise = float(known["noise_scale"]) if name == "regression_mlp" else "auto"
    found = ctk.fisher_diagonal(model, known["x"], known["y"], noise_scale=noise)
    assert [part.shape for part in found] == [v.shape for v in model.trainable_variables]
    trace = len(known["x"]) * sum(part.sum() for part in found)
    assert trace == pytest.approx(float(known["ggn_trace"]), rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 9, 128])
def test_true_and_empirical_whatever_the_batch_size(batch_size):
    trained, weight = problems.classifier(), np.arange(70) % 3
    [(f, jacobian)] = oracle.linearise(trained.reader, trained.x, connectivity=False)
    options = {"batch_size": batch_size, "sample_weight": weight}
    true = np.diag(oracle.curvature("categorical", f, jacobian, 1, weight[:, None])) / weight.sum()
    assert oracle.relative_error(flat(trained.model, trained.x, **options), true) < 1e-4
    score = oracle.score("categorical", f, np.eye(3)[trained.y][:, None], 1)
    empirical = np.average(np.einsum("ntk,ntkp->np", score, jacobian) ** 2, 0, weight)
    found = flat(trained.model, trained.x, trained.y, kind="empirical", **options)
    assert oracle.relative_error(found, empirical) < 1e-4


@pytest.mark.parametrize("name", ["outputs_as_dict", "unet_per_pixel"])
def test_exact_and_sampled_in_connectivity(name):
    case = zoo.get(name)
    want = np.diag(case.curvature(1.0)) / zoo.N
    found = flat(case.model, case.x, case.y, kind="exact", space="connectivity")
    assert oracle.relative_error(found, want) < 1e-4
    many = np.tile(np.arange(zoo.N), 1000)
    y = {k: v[many] for k, v in case.y.items()} if isinstance(case.y, dict) else case.y[many]
    found = flat(case.model, case.x[many], y, kind="sampled", space="connectivity")
    assert 1e-4 < oracle.relative_error(found, want) < 0.05


def test_missing_labels():
    with pytest.raises(ValueError, match="empirical Fisher needs labels"):
        ctk.fisher_diagonal(problems.classifier().model, zoo.normal(3), kind="empirical")
    with pytest.raises(ValueError, match="Cannot tell the likelihood"):
        ctk.fisher_diagonal(problems.mlp(3, layers.Dense(2), loss=None), zoo.normal(3))


@pytest.mark.filterwarnings("ignore:.*far less confident")
def test_the_diagonal_method():
    trained = problems.regression()
    bayes = ctk.ConnectivityLaplace(
        trained.model,
        method="diagonal",
        num_samples=1000,
        shift_mean=True,
        rtol=1e-3,
        prior_scale=1.0,
    )
    found = problems.fit(bayes, trained.x, trained.y).function_distribution(trained.x_test)
    y, sigma, (f, jacobian) = trained.y[:, None, None], bayes.report.noise_scale, trained.test
    assert sigma == pytest.approx(oracle.noise_scale(*trained.train, y, 1.0), rel=0.03)
    precision = 1 + np.diag(oracle.curvature("gaussian", *trained.train, sigma))
    assert oracle.relative_error(found.variance(), jacobian**2 @ (1 / precision)) < 0.1
    shift = jacobian @ oracle.mode("gaussian", *trained.train, y, 1.0, sigma)
    assert oracle.relative_error(found.mean() - f[:, 0], shift) < 0.01


def test_data_that_gives_nothing_is_refused_with_its_cause():
    case = problems.classifier()
    with pytest.raises(ValueError, match="weight 0"):
        ctk.fisher_diagonal(case.model, case.x, sample_weight=np.zeros(len(case.x)))
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=9)
    model = problems.mlp(3, layers.Dense(3, "softmax"), loss=loss)
    with pytest.raises(ValueError, match="No label counts"):
        ctk.fisher_diagonal(model, case.x, 0 * case.y + 9, jit_compile=False)
