"""The linearised network is the user's network where Keras runs cuDNN, which is imitated here."""

import contextlib
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._network import internals
from keras_ctk._network.call import PureModel

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

TOKENS = zoo.tokens(3)


def cudnn(input, input_h, input_c, params, rnn_mode, sequence_lengths, **_):
    """`CudnnRNNV3` for one layer, with the batch first. Past a sequence's end it writes zeros."""
    gates, width, units = 4 if rnn_mode == "lstm" else 3, input.shape[-1], input_h.shape[-1]
    w, r, b, rb = tf.split(params, [gates * units * n for n in (width, units, 1, 1)])
    h, c, outputs = input_h[:, 0], input_c[:, 0] if gates == 4 else input_h[:, 0], []
    for t, x in enumerate(tf.unstack(input, axis=1)):
        new = tf.split(x @ tf.transpose(tf.reshape(w, [-1, width])) + b, gates, 1)
        old = tf.split(h @ tf.transpose(tf.reshape(r, [-1, units])) + rb, gates, 1)
        opened = [tf.sigmoid(p + q) for p, q in zip(new, old, strict=True)]
        if gates == 4:
            next_c = opened[1] * c + opened[0] * tf.tanh(new[2] + old[2])
            next_h = opened[3] * tf.tanh(next_c)
        else:
            reset, keep = opened[:2][:: 1 if tf.sysconfig.get_build_info()["is_cuda_build"] else -1]
            next_h = next_c = keep * h + (1 - keep) * tf.tanh(new[2] + reset * old[2])
        inside = (t < sequence_lengths)[:, None]
        h, c = tf.where(inside, next_h, h), tf.where(inside, next_c, c)
        outputs.append(tf.where(inside, h, 0.0))
    return tf.stack(outputs, 1), h[:, None], c[:, None], None, None


@contextlib.contextmanager
def on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules[internals.cudnn_ok.__module__], "_is_gpu_available", lambda: True)
        patch.setattr(tf.raw_ops, "CudnnRNNV3", cudnn)
        yield


def reading_every_step(layer):
    stack = layers.Embedding(7, 2, mask_zero=True), layer, layers.Flatten(), layers.Dense(3)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
    zoo.shake(model)
    return model


@pytest.mark.parametrize(
    ("make", "differs"),
    [
        (lambda: layers.LSTM(2, return_sequences=True), True),
        (lambda: layers.GRU(2, return_sequences=True), True),
        (lambda: layers.LSTM(2, return_sequences=True, use_cudnn=False), False),
        (lambda: layers.GRU(2, return_sequences=True, reset_after=False), False),
        (lambda: layers.LSTM(2, return_sequences=True, recurrent_dropout=0.1), False),
        (lambda: layers.LSTM(2, return_sequences=True, go_backwards=True), False),
        (lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)), False),
    ],
)
def test_our_function_is_the_models_own_on_each_device(make, differs):
    model, found = reading_every_step(make()), []
    for device in (contextlib.nullcontext, on_a_gpu):
        with device():
            pure = PureModel(model)
            found.append(model(TOKENS))
            np.testing.assert_allclose(pure(pure.snapshot(), TOKENS).outputs, found[-1], atol=1e-5)
    assert np.allclose(*found, atol=1e-5) != differs


@on_a_gpu()
def test_and_so_is_that_of_a_connectivity_layer():
    model = reading_every_step(layers.LSTM(2, return_sequences=True))
    layer = ctk.layers.Connectivity(model, linearize=False)
    np.testing.assert_allclose(layer(tf.constant(TOKENS, "int32")), model(TOKENS), atol=1e-5)


def test_a_function_that_differs_from_the_models_own_is_refused(monkeypatch):
    monkeypatch.setattr(internals, "runs_on_cudnn", lambda layer: False)
    model = reading_every_step(layers.LSTM(2, return_sequences=True, name="reader"))
    with on_a_gpu(), pytest.raises(ValueError, match=r"'reader'.*model\(x\).*use_cudnn=False"):
        ctk.connectivity_sharpness(model, TOKENS, subset="last_layer")


@pytest.mark.exhaustive
def test_a_posterior_stays_the_function_that_it_was_fitted_to_on_another_device(tmp_path):
    with on_a_gpu():
        model = reading_every_step(layers.LSTM(2, return_sequences=True))
        model.compile(loss=zoo.LOGITS)
        bayes = ctk.ConnectivityLaplace(model, subset="last_layer", method="exact")
        bayes.fit(TOKENS, TOKENS[:, 0] % 3, verbose=0)
        bayes.save(tmp_path / "a.keras")
        want = model(TOKENS)
    found = keras.saving.load_model(tmp_path / "a.keras").function_distribution(TOKENS).mean()
    np.testing.assert_allclose(found, want, atol=1e-5)
    assert not np.allclose(found, model(TOKENS), atol=1e-2)
