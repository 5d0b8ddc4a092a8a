"""Padding counts for nothing, also behind the layers and operations that drop its mask."""

import functools
from pathlib import Path

import keras
import numpy as np
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers, ops

import keras_ctk as ctk
from keras_ctk._data.traced import Traced
from keras_ctk._network.model_structure import ModelStructure
from keras_ctk._network.network import Network, Reading

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

TOKENS = zoo.tokens(4)[:6]
SLOW = pytest.mark.exhaustive


class WithoutMask(layers.Layer):
    def call(self, x):
        return tf.identity(x)

    def compute_mask(self, inputs, mask=None):
        return None


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = layers.Conv1D(4, 2, padding="causal"), layers.LayerNormalization()

    def call(self, x):
        return self.norm(x + self.mix(x))


def rnn(**options):
    return layers.SimpleRNN(4, **{"return_sequences": True, **options})


def dropped(x):
    return x * 2.0


def attending(query, value):
    return layers.MultiHeadAttention(1, 2)(query, value)


def unmasked_sequence(x):
    return layers.RepeatVector(4)(layers.GlobalAveragePooling1D()(x))


# Every axis but the batch's has length 4, so that no case can be told from another by its shape.
RECOVERED = {
    "lstm": lambda x: layers.LSTM(4, return_sequences=True)(x),
    "bidirectional": lambda x: layers.Bidirectional(rnn(unroll=True), "sum")(x),
    "with states": lambda x: rnn(return_state=True, unroll=True)(x)[0],
    "time distributed": lambda x: layers.TimeDistributed(layers.Dense(4))(x),
    "convolutions": lambda x: layers.SeparableConv1D(4, 1)(
        layers.Conv1D(4, 2, padding="same", dilation_rate=2)(x)
    ),
    "added positions": lambda x: attending(*[x + np.eye(4, dtype="float32")] * 2),
    "custom block": lambda x: Block()(x),
    "joined to no mask": lambda x: layers.Dense(4)(layers.concatenate([x, unmasked_sequence(x)])),
    "slices of units": lambda x: ops.concatenate([x[..., :1], x[:, :, 2:]], -1),
    "einsum": lambda x: layers.EinsumDense("abc,cde->abde", (None, 2, 3))(x),
    "one output a token": lambda x: layers.Flatten()(layers.Dense(1)(dropped(x))),
}
LOST = {
    "valid convolution": lambda x: layers.ZeroPadding1D()(layers.Conv1D(4, 3)(x)),
    "down and up": lambda x: layers.UpSampling1D()(layers.MaxPool1D()(x)),
    "transposed": lambda x: layers.Permute((2, 1))(x),
    "reversed": lambda x: x[:, ::-1],
    "shifted": lambda x: ops.concatenate([x[:, 1:], x[:, :1]], 1),
    "backwards": lambda x: rnn(go_backwards=True, unroll=True)(dropped(x)),
}
WITHOUT_POSITIONS = {
    "last step": lambda x: rnn(return_sequences=False, unroll=True)(x),
    "mean over positions": lambda x: ops.mean(x, 1),
    "first token": lambda x: x[:, 0],
    "forecast": lambda x: layers.Reshape((4, 4))(layers.Dense(16)(layers.Flatten()(x))),
    "decoder": lambda x: attending(unmasked_sequence(x), x),
    "removed on purpose": lambda x: WithoutMask()(dropped(x)),
    "softmax over positions": lambda x: ops.softmax(layers.Dense(1)(x)[..., 0]),
}


def model_of(body, length=4):
    start = keras.Input((length,), dtype="int32")
    return keras.Model(start, body(layers.Embedding(7, 4, mask_zero=True)(start)))


def read(model, x=TOKENS):
    """The head, and its mask as (B, T) from a trace for any batch size and length."""
    structure = ModelStructure(model, x)
    network = Network(structure, (0,), [Reading(False)])
    free = 1 + (tf.nest.flatten(model.inputs)[0].shape[1] is None)
    forward = Traced(network, (0, free))(structure.pure.snapshot(), x)
    own = model(tf.nest.map_structure(tf.constant, x))
    np.testing.assert_allclose(forward.native[0], own, atol=1e-5)  # It is still the same function.
    return structure.heads[0], forward.masks[0].numpy()[..., 0]


@pytest.mark.parametrize("name", RECOVERED)
def test_a_dropped_mask_is_recovered(name):
    head, mask = read(model_of(RECOVERED[name]))
    assert not head.lost_mask
    np.testing.assert_array_equal(mask, np.repeat(TOKENS != 0, mask.shape[1] // 4, 1))


@pytest.mark.parametrize(
    "name",
    [
        "time distributed",
        *(pytest.param(n, marks=SLOW) for n in ("lstm", "convolutions", "one output a token")),
    ],
)
def test_also_for_sequences_of_any_length(name):
    body = RECOVERED[name]
    if name == "one output a token":
        body = lambda x: ops.squeeze(layers.Dense(1)(dropped(x)), -1)  # noqa: E731
    np.testing.assert_array_equal(read(model_of(body, None))[1], TOKENS != 0)


@pytest.mark.parametrize("name", LOST)
def test_moved_positions_are_never_guessed(name):
    assert ModelStructure(model_of(LOST[name]), TOKENS).heads[0].lost_mask


@pytest.mark.parametrize("name", WITHOUT_POSITIONS)
def test_an_output_without_the_masked_positions_counts_whole(name):
    structure = ModelStructure(model_of(WITHOUT_POSITIONS[name]), TOKENS)
    assert not structure.heads[0].lost_mask
    assert not structure.heads[0].positions_last
    assert not structure.recovered


def test_logits_over_positions_are_classes_under_a_cross_entropy():
    model = model_of(RECOVERED["one output a token"])
    structure = ModelStructure(model, TOKENS)
    model.compile(loss=zoo.LOGITS)
    assert not structure.describes(model)
    assert ModelStructure(model, TOKENS).heads[0].width == 4


def test_a_decoder_has_its_own_mask_and_not_the_encoders():
    starts = [keras.Input((4,), dtype="int32") for _ in range(2)]
    source, target = map(layers.Embedding(7, 4, mask_zero=True), starts)
    encoded, state = rnn(return_state=True, unroll=True)(source)
    decoded = attending(rnn(unroll=True)(target, initial_state=state), encoded)
    mask = read(keras.Model(starts, decoded), [TOKENS, TOKENS[::-1]])[1]
    np.testing.assert_array_equal(mask, TOKENS[::-1] != 0)


def test_a_mask_that_is_passed_by_hand_is_followed():
    start = keras.Input((4,), dtype="int32")
    output = rnn(unroll=True)(layers.Embedding(7, 4)(start), mask=ops.not_equal(start, 0))
    np.testing.assert_array_equal(read(keras.Model(start, output))[1], TOKENS != 0)


def test_a_word_is_padding_if_all_its_characters_are():
    start = keras.Input((4, 2), dtype="int32")
    embedded = layers.Embedding(7, 4, mask_zero=True)(start)
    model = keras.Model(start, layers.TimeDistributed(layers.Flatten())(embedded))
    np.testing.assert_array_equal(read(model, np.stack([TOKENS, 0 * TOKENS], -1))[1], TOKENS != 0)


def tagged(count, seed):
    """Short sentences whose tags are noisy, and whose padding has the easy label 0."""
    rng = np.random.default_rng(seed)
    x = rng.integers(1, 7, (count, 8)) * (np.arange(8) < rng.integers(1, 4, (count, 1)))
    return x, np.where(rng.random(x.shape) < 0.25, rng.integers(3, size=x.shape), x % 3) * (x > 0)


@functools.cache
def tagger(name):
    problems.reseed()
    model = model_of(lambda x: layers.Dense(3, "softmax")(RECOVERED[name](x)), 8)
    model.compile(keras.optimizers.Adam(0.05), zoo.SPARSE, jit_compile=False)
    model.fit(*tagged(300, 0), epochs=5, verbose=0)
    return model


@pytest.mark.parametrize("name", ["convolutions", pytest.param("lstm", marks=SLOW)])
def test_sets_cover_the_real_tokens_also_after_saving(name, tmp_path):
    bayes = ctk.ConnectivityLaplace(tagger(name), subset="last_layer", prior_scale=0.01)
    problems.fit(bayes, *tagged(300, 0)).save(tmp_path / "a.keras")
    loaded, (x, y) = keras.saving.load_model(tmp_path / "a.keras"), tagged(2000, 2)
    loaded.conformalize(*tagged(1000, 1), verbose=0)
    inside = np.take_along_axis(loaded.predict_set(x, 0.9, verbose=0), y[..., None], -1)[..., 0]
    shares = np.sum(inside & (x > 0), 1) / np.sum(x > 0, 1)  # The guarantee's unit is the example.
    assert shares.mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("convolutions", {"jit_compile": False}),
        pytest.param("convolutions", {"run_eagerly": True}, marks=SLOW),
        pytest.param("lstm", {"jit_compile": True}, marks=SLOW),
    ],
)
def test_the_metrics_of_a_plain_model_count_the_real_tokens(name, options):
    model, (x, y) = tagger(name), tagged(500, 1)
    metrics = [ctk.metrics.HoldoutBound(), ctk.metrics.NegativeLogLikelihood(name="nll")]
    model.compile(loss=zoo.SPARSE, metrics=metrics, **options)
    logs, p = model.evaluate(x, y, batch_size=200, return_dict=True, verbose=0), model(x).numpy()
    chance = np.take_along_axis(p, y[..., None], -1)[..., 0]
    assert logs["nll"] == pytest.approx(-np.log(chance[x > 0]).mean(), rel=1e-4)
    error = np.mean(np.sum((p.argmax(-1) != y) & (x > 0), 1) / np.sum(x > 0, 1))
    assert error < logs["holdout_bound"] < error + 0.06


@SLOW
@pytest.mark.parametrize("own_step", [False, True])
def test_each_of_several_outputs_gets_its_own_mask_in_a_metric(own_step):
    class Custom(keras.Model):
        def test_step(self, batch):
            metric.update_state(batch[1][0], self(batch[0])[0])
            return {"nll": metric.result()}

    def heads(x):
        masked = layers.Dense(3, "softmax")(dropped(x))
        return [masked, layers.Dense(3 + own_step, "softmax")(unmasked_sequence(x))]

    start, y = keras.Input((4,), dtype="int32"), TOKENS % 3
    outputs = heads(layers.Embedding(7, 4, mask_zero=True)(start))
    model = (Custom if own_step else keras.Model)(start, outputs)
    metric, other = (ctk.metrics.NegativeLogLikelihood() for _ in range(2))
    model.compile(loss=[zoo.SPARSE] * 2, metrics=None if own_step else [[metric], [other]])
    model.evaluate(TOKENS, (y, y), verbose=0)
    losses = [-np.log(np.take_along_axis(p.numpy(), y[..., None], -1)) for p in model(TOKENS)]
    assert float(metric.result()) == pytest.approx(losses[0][TOKENS > 0].mean(), rel=1e-4)
    assert own_step or float(other.result()) == pytest.approx(losses[1].mean(), rel=1e-4)


@SLOW
def test_a_metric_of_one_binary_label_for_each_token():
    model, y = model_of(lambda x: ops.sigmoid(layers.Dense(1)(dropped(x))[..., 0])), TOKENS % 2
    metric = ctk.metrics.NegativeLogLikelihood(multi_label=True)
    model.compile(loss=zoo.BINARY, metrics=[metric], jit_compile=False)
    model.evaluate(TOKENS, y, verbose=0)
    chance = np.where(y, model(TOKENS), 1 - model(TOKENS))
    assert float(metric.result()) == pytest.approx(-np.log(chance[TOKENS > 0]).mean(), rel=1e-4)


def test_a_lost_mask_is_refused_until_the_positions_are_given():
    model = model_of(lambda x: layers.Dense(3, "softmax")(layers.Cropping1D((1, 0))(x)))
    model.compile(loss=zoo.SPARSE, weighted_metrics=[ctk.metrics.HoldoutBound()], jit_compile=False)
    x, y, real = zoo.tokens(4), zoo.tokens(4)[:, 1:] % 3, zoo.tokens(4)[:, 1:] > 0
    bayes = ctk.ConnectivityLaplace(model, method="exact", subset="last_layer", prior_scale=0.1)
    for call in (bayes.fit, model.evaluate):
        with pytest.raises(ValueError, match=r"(?s)cropping1d.*sample_weight.*ignore_class"):
            call(x, y, verbose=0)
        call(x, y, sample_weight=real * 1.0, verbose=0)
    with pytest.raises(ValueError, match="which positions count"):
        bayes.conformalize(x[:, ::-1], y, sample_weight=np.ones(len(x)), verbose=0)


@pytest.mark.skipif(int(keras.__version__.split(".")[1]) < 16, reason="Keras 3.16 wrote the file")
def test_a_tagger_of_an_earlier_release_opens_with_its_answers_and_a_warning():
    """It has one output for each token, which that release took for the columns of a regression."""
    folder = Path(__file__).parents[1] / "saved" / "tagger_0.2.0"
    with pytest.warns(ctk.ReliabilityWarning, match="did not see the mask"):
        loaded = keras.saving.load_model(folder / "tagger.keras")
    with np.load(folder / "answers.npz") as saved:
        x, y, mean, ends = (saved[name] for name in ("x", "y", "predict", "ends"))
    np.testing.assert_allclose(loaded.predict(x, verbose=0), mean, atol=1e-5)
    np.testing.assert_allclose(loaded.predict_interval(x, 0.8, verbose=0), ends, atol=1e-4)
    with pytest.raises(ValueError, match="a new `fit`"):
        loaded.conformalize(x, y, verbose=0)
