"""Arrays, tensors, layers and exports are predicted by the same code, from any `Predictor`."""

import dataclasses

import keras
import numpy as np
import problems
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers

import keras_ctk as ctk
from keras_ctk._data.step import Step
from keras_ctk._likelihoods.base import calibration_at
from keras_ctk._likelihoods.families.gaussian import Gaussian
from keras_ctk._network.model_structure import ModelStructure
from keras_ctk._network.network import Network, Reading
from keras_ctk._network.signature import Signature
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.predictor import Moments
from keras_ctk._wrappers.deciding import Deciding


def test_python_and_the_export_decide_alike_where_arrays_could_take_differences(tmp_path):
    """Each threshold is the score of one of these examples, so the least change would show."""
    problems.reseed()
    inputs = keras.Input((32, 2))
    hidden = layers.Conv1D(48, 5, activation="tanh")(
        layers.Conv1D(24, 5, activation="relu")(inputs)
    )
    hidden = layers.GlobalAveragePooling1D()(hidden)
    model = keras.Model(inputs, [layers.Dense(3, "softmax")(hidden), layers.Dense(1)(hidden)])
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 32, 2)).astype("float32") * rng.uniform(1, 5, (400, 1, 1)).astype("f")
    classes, values = (each.numpy() for each in model(x))
    classes = (4 * np.log(classes) + rng.gumbel(size=classes.shape)).argmax(1)
    values = values + 0.1 * rng.normal(size=values.shape)
    train, validation, held = (
        (x[s], [classes[s], values[s]]) for s in np.split(np.r_[:400], [50, 100])
    )
    options = {"likelihood": ["categorical", "gaussian"], "prior_scale": 0.3, "num_samples": 4}
    bayes = ctk.ConnectivityLaplace(model, method="kronecker", **options)
    problems.fit(bayes, *train, validation_data=validation).conformalize(*held, verbose=0)
    assert bayes._fitted().predictor.difference_step
    # The most confident examples can prove the overall error rate, and all of them cannot.
    risk = float(np.mean(bayes.predict(held[0], verbose=0)[0].argmax(1) != held[1][0]))
    bayes.export(tmp_path, coverage=0.8, risk=risk, familiarity=True, verbose=False)
    module, (x, (_, y)) = tf.saved_model.load(tmp_path), held
    pieces = [module.serve(each) for each in np.split(x, [1, 8])]
    served = {k.split("_")[-1]: np.concatenate([each[k] for each in pieces]) for k in pieces[0]}
    lower, upper = (end[1] for end in bayes.predict_interval(x, 0.8))
    np.testing.assert_allclose([served["lower"], served["upper"]], [lower, upper], atol=2e-6)
    np.testing.assert_array_equal(
        (served["lower"] <= y) & (y <= served["upper"]), (lower <= y) & (y <= upper)
    )
    np.testing.assert_array_equal(served["set"], bayes.predict_set(x, 0.8)[0])
    np.testing.assert_array_equal(served["accept"], bayes.accept(x, risk))
    np.testing.assert_array_equal(served["familiarity"], bayes.familiarity(x))
    assert 0 < served["accept"].mean() < 1


@dataclasses.dataclass
class ProportionalSpread:
    """A predictor without a Jacobian: the standard deviation of an output is its size."""

    network: Network
    signature: Signature
    values: list
    likelihoods = (Gaussian(),)
    calibrations = (calibration_at(0.3),)
    correlations = (None,)
    memory_budget, root_width, gives_draws = 2**30, 1, False

    def tensors(self):
        return self.values

    def moments(self, x, tensors, request):
        [mean], [mask], [native] = self.network(tensors, x)
        return [Moments(mean, tf.abs(mean)[..., None], mask, (), mean, native)]

    def compile(self, function, request, key):
        return Step(function, False, inputs_only=True)

    def batch_size(self, x, request, caller_bytes, max_size):
        return max_size


def test_a_predictor_without_a_linearisation_decides_evaluates_and_exports(tmp_path):
    case = problems.regression()
    structure = ModelStructure(case.model, case.x)
    network, values = Network(structure, (0,), [Reading(False)]), structure.pure.snapshot()
    predictor = ProportionalSpread(
        network, Signature(structure, None, values, case.x, tf.float32), values
    )
    model = Deciding("plain", 0)
    model._state.fitted, model.built = Fitted(Ensemble(predictor), None), True
    x, y, mean = case.x_test, case.y_test, case.model(case.x_test).numpy()
    normal = scipy.stats.norm(mean, np.hypot(mean, 0.3))
    np.testing.assert_allclose(model.predict_interval(x, 0.9), normal.interval(0.9), atol=1e-5)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(-normal.logpdf(y[:, None]).mean(), 1e-5)
    model.export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(x)["stddev"], normal.std(), rtol=1e-5)


@pytest.mark.parametrize("mode", ["predict", "test"])
def test_a_batch_begins_before_it_is_computed_and_ends_after(mode, monkeypatch):
    case, events, call = problems.regression(), [], Step.__call__
    bayes = problems.fit(ctk.ConnectivityLaplace(case.model, prior_scale=1.0), case.x, case.y)
    monkeypatch.setattr(Step, "__call__", lambda *args: events.append("work") or call(*args))
    listener = keras.callbacks.Callback()
    for edge in ("begin", "end"):
        setattr(listener, f"on_{mode}_batch_{edge}", lambda n, logs, e=edge: events.append((e, n)))
    run = bayes.predict if mode == "predict" else lambda x, **o: bayes.evaluate(x, case.y, **o)
    run(case.x, batch_size=32, callbacks=[listener], verbose=0)
    assert events == [each for n in range(3) for each in (("begin", n), "work", ("end", n))]
