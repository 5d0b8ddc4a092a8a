"""The table of small models that every entry point is checked on."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
import oracle
import problems
import tensorflow as tf
from keras import layers, ops

N, N_TEST = 10, 3
SPARSE = "sparse_categorical_crossentropy"
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
BINARY = "binary_crossentropy"
BUILDERS = {}


@dataclasses.dataclass
class Case:
    """`reader` gives what the likelihood reads, and `sharp` what sharpness reads, if not that."""

    model: keras.Model
    reader: keras.Model
    inputs: Any
    loss: Any
    likelihoods: tuple = ("categorical",)
    sharp: keras.Model | None = None
    mask: Any = 1.0
    ignored: int | None = None
    variables: list | None = None

    @property
    def x(self):
        return tf.nest.map_structure(lambda a: a[:N], self.inputs)

    @property
    def x_test(self):
        return tf.nest.map_structure(lambda a: a[N:], self.inputs)

    @functools.cached_property
    def linear(self):
        return oracle.linearise(self.reader, self.inputs, self.variables)

    @property
    def train(self):
        return [(f[:N], jacobian[:N]) for f, jacobian in self.linear]

    @property
    def test(self):
        return [(f[N:], jacobian[N:]) for f, jacobian in self.linear]

    @functools.cached_property
    def labels(self):
        """For each output: as the user gives them, as (N, T, K), and their weights (N, T)."""
        rng, found = np.random.default_rng(5), []
        shapes = [
            f.shape
            for f in tf.nest.flatten(self.reader(tf.nest.map_structure(tf.constant, self.x)))
        ]
        for likelihood, (f, _), shape in zip(self.likelihoods, self.train, shapes, strict=True):
            weight = np.ones(f.shape[:2]) * self.mask
            if likelihood == "categorical":
                given = rng.integers(f.shape[-1], size=f.shape[:2])
                dense = np.eye(f.shape[-1])[given]
                if self.ignored is not None:
                    hidden = rng.random(given.shape) < 0.3
                    given, weight = np.where(hidden, self.ignored, given), weight * ~hidden
                given = given.reshape(shape[:-1])
            else:
                noise = rng.normal(size=f.shape)
                dense = (noise > 0) * 1.0 if likelihood == "bernoulli" else f + 0.3 * noise
                given = dense.reshape(shape)
            found.append((given, dense, weight))
        return found

    @property
    def y(self):
        given = [labels[0] for labels in self.labels]
        if isinstance(self.loss, dict):
            return dict(zip(sorted(self.loss), given, strict=True))
        return given if len(given) > 1 else given[0]

    def sharpness(self):
        parts = self.train if self.sharp is None else oracle.linearise(self.sharp, self.x)
        return sum(((j**2).sum((2, 3)) * self.mask).sum() for _, j in parts) / N

    def curvature(self, sigma):
        parts = zip(self.likelihoods, self.train, self.labels, strict=True)
        return sum(oracle.curvature(name, f, j, sigma, w) for name, (f, j), (_, _, w) in parts)


@functools.cache
def get(name):
    problems.reseed()
    case = BUILDERS[name]()
    case.model(tf.nest.map_structure(tf.constant, case.x))
    if case.model.name != "prepared":
        shake(case.model)
    case.model.compile("adam", case.loss)
    return case


def shake(model):
    """Move weights and statistics off their initial zeros and ones."""
    rng = np.random.default_rng(1)
    for v in model.weights:
        if v.trainable or "moving" in v.name:
            noise = 0.2 * rng.normal(size=v.shape)
            v.assign(v.numpy() * np.exp(noise) if "variance" in v.name else v.numpy() + noise)


def register(builder):
    BUILDERS[builder.__name__] = builder
    return builder


def normal(*shape):
    return np.random.default_rng(2).normal(size=(N + N_TEST, *shape)).astype("float32")


def tokens(length=5):
    ids = np.random.default_rng(3).integers(1, 7, size=(N + N_TEST, length))
    return ids * (np.arange(length) < 2 + np.arange(N + N_TEST)[:, None] % (length - 1))


def chain(x, *stack):
    for layer in stack:
        x = layer(x)
    return x


def stacked(inputs, body, head=(), loss=SPARSE, likelihood="categorical", **more):
    """A functional model of `body` and then `head`; the oracle reads it after `body`."""
    dtype = "string" if inputs.dtype == object else str(inputs.dtype)
    start = keras.Input(inputs.shape[1:], dtype=dtype)
    logits = chain(start, *body)
    model = keras.Model(start, chain(logits, *head))
    return Case(model, keras.Model(start, logits), inputs, loss, (likelihood,), **more)


def classifier(inputs, *body, **more):
    return stacked(inputs, [*body, layers.Dense(3)], [layers.Softmax()], **more)


def hidden():
    return layers.Dense(5, activation="tanh")


def twin(model, inputs, build):
    """A second model with the same weights, for heads that cannot be cut off."""
    model(inputs), shake(model)
    model.name = "prepared"
    reader = build()
    reader(inputs)
    reader.set_weights(model.get_weights())
    return reader


# Ways of building a model.


@register
def sequential_regression():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "relu"), layers.Dense(2)])
    return Case(model, model, normal(4), "mse", ("gaussian",))


@register
def two_inputs():
    start = {"a": keras.Input((3,)), "b": keras.Input((2,))}
    out = chain(layers.concatenate([start["a"], start["b"]]), hidden(), layers.Dense(1))
    model = keras.Model(start, out)
    return Case(model, model, {"a": normal(3), "b": normal(2)[::-1]}, "mse", ("gaussian",))


class Subclassed(keras.Model):
    """With its own training step, a variable that is never used, and a head of plain TensorFlow."""

    def __init__(self, squash=True):
        super().__init__()
        self.squash = squash
        self.last, self.first = layers.Dense(3), hidden()
        self.unused = self.add_weight(shape=(2,), initializer="ones")

    def call(self, x):
        logits = self.last(self.first(x))
        return tf.nn.softmax(logits) if self.squash else logits

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x))
        used = self.first.weights + self.last.weights
        self.optimizer.apply(tape.gradient(loss, used), used)
        return {"loss": loss}


@register
def subclassed():
    model = Subclassed()
    return Case(model, twin(model, normal(4), lambda: Subclassed(False)), normal(4), SPARSE)


@register
def nested_with_activation_argument():
    def build(activation=None):
        inner = keras.Sequential([hidden(), layers.Dense(3, activation)])
        start = keras.Input((4,))
        return keras.Model(start, inner(keras.Sequential([hidden()])(start)))

    model = build("softmax")
    return Case(model, twin(model, normal(4), build), normal(4), SPARSE)


class TiedOutput(layers.Layer):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.source.kernel))


@register
def shared_and_tied():
    first, shared = hidden(), hidden()
    return stacked(normal(4), [first, shared, shared, TiedOutput(first)], (), "mse", "gaussian")


@register
def frozen_backbone():
    backbone = keras.Sequential([hidden(), layers.BatchNormalization()])
    case = classifier(normal(4), backbone, hidden())
    shake(backbone)
    backbone.trainable = False
    return case


@register
def lora():
    adapted = hidden()
    case = classifier(normal(4), adapted)
    adapted.enable_lora(2)
    return case


@register
def lora_inside_attention():
    """As in KerasHub: the attention layer is frozen, but for two projections with adapters."""
    start, attention = keras.Input((3, 2)), layers.MultiHeadAttention(1, 2)
    model = keras.Model(start, chain(attention(start, start), layers.Flatten(), layers.Dense(3)))
    attention.trainable = False
    for projection in (attention.query_dense, attention.value_dense):
        projection.trainable = True
        projection.enable_lora(1, lora_alpha=3)
    return Case(model, model, normal(3, 2), LOGITS)


# Layers.


@register
def normalisation_and_dropout():
    return classifier(
        normal(4),
        layers.Dense(6),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Dense(6, "gelu"),
        layers.LayerNormalization(),
        layers.Dense(6),
        layers.GroupNormalization(2),
    )


@register
def convolution():
    stack = [layers.Conv2D(3, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()]
    return classifier(normal(6, 6, 2), *stack, layers.Flatten())


@register
def max_pooling():
    """The windows overlap, and their elements differ by less than a step of bfloat16."""
    stack = [layers.Conv2D(2, 2), layers.Rescaling(1, 50), layers.MaxPool2D(3, 2, "same")]
    return classifier(normal(5, 5, 1), *stack, layers.Rescaling(1, -50), layers.Flatten())


@register
def strides_and_dilation():
    """A dilated convolution makes several images of one example."""
    return classifier(
        normal(8, 7, 2),
        layers.Conv2D(2, (3, 2), dilation_rate=2, padding="same", activation="tanh"),
        layers.Conv2D(2, (3, 4), strides=(2, 1), padding="same", activation="tanh"),
        layers.Conv2D(2, (1, 2), strides=(2, 3)),
        layers.Flatten(),
    )


@register
def special_convolutions():
    return classifier(
        normal(6, 6, 2),
        layers.DepthwiseConv2D(3, activation="tanh"),
        layers.SeparableConv2D(3, 3, activation="tanh"),
        layers.Conv2DTranspose(2, 2, strides=2),
        layers.GlobalAveragePooling2D(),
    )


@register
def unet_per_pixel():
    start = keras.Input((4, 4, 1))
    skip = layers.Conv2D(2, 3, padding="same", activation="tanh")(start)
    low = chain(skip, layers.AveragePooling2D(2), layers.Conv2D(2, 1, activation="tanh"))
    up = layers.UpSampling2D(interpolation="bilinear")(low)
    logits = layers.Conv2D(3, 1)(layers.concatenate([skip, up]))
    model = keras.Model(start, layers.Activation("softmax")(logits))
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=255)
    return Case(model, keras.Model(start, logits), normal(4, 4, 1), loss, ignored=255)


@register
def masked_attention():
    start = keras.Input((5,), dtype="int32")
    embedded = layers.Embedding(7, 4, mask_zero=True)(start)
    attended = layers.MultiHeadAttention(2, 2)(embedded, embedded)
    model = keras.Model(start, chain(attended, layers.GlobalAveragePooling1D(), layers.Dense(3)))
    return Case(model, model, tokens(), keras.losses.SparseCategoricalCrossentropy(True))


@register
def masked_tokens():
    body = [layers.Embedding(7, 4, mask_zero=True), hidden(), layers.Dense(3)]
    return stacked(tokens(), body, [layers.Activation("softmax")], mask=tokens()[:N] != 0)


@register
def lstm():
    return classifier(tokens(), layers.Embedding(7, 3, mask_zero=True), layers.LSTM(3))


@register
def tagger():
    """Keras 3.16 drops the mask at the LSTM, and the oracle is told of the padding."""
    body = [layers.Embedding(7, 3, mask_zero=True), layers.LSTM(3, return_sequences=True)]
    return classifier(tokens(), *body, mask=tokens()[:N] != 0)


@register
def convolutional_tagger():
    body = [layers.Embedding(7, 3, mask_zero=True), layers.Conv1D(2, 3, padding="same")]
    return classifier(tokens(), *body, mask=tokens()[:N] != 0)


@register
def bidirectional_gru():
    return classifier(normal(4, 2), layers.Bidirectional(layers.GRU(2)))


@register
def preprocessing_and_augmentation():
    scaler = layers.Normalization()
    scaler.adapt(3 * normal(4, 4, 1) + 1)
    stack = [scaler, layers.RandomFlip(), layers.RandomRotation(0.2), layers.GaussianNoise(1.0)]
    return classifier(normal(4, 4, 1), *stack, layers.Resizing(3, 3), layers.Flatten(), hidden())


@register
def strings():
    words = np.array(["", "a", "bb", "c", "dd", "e", "ff"])
    text = np.array([" ".join(row).strip() for row in words[tokens()]], dtype=object)
    vectorise = layers.TextVectorization(vocabulary=list(words[1:]))
    embed = layers.Embedding(8, 3, mask_zero=True)
    return classifier(text, vectorise, embed, layers.GlobalAveragePooling1D())


@register
def integer_lookup():
    lookup = layers.IntegerLookup(vocabulary=[10, 20, 30, 40], output_mode="multi_hot")
    return classifier(10 * tokens(), lookup, hidden())


# Heads.


@register
def softmax_then_reshape():
    body = [hidden(), layers.Dense(3)]
    case = stacked(normal(4), body, [layers.Softmax(), layers.Reshape((1, 3))])
    case.reader = keras.Model(case.reader.input, layers.Reshape((1, 3))(case.reader.output))
    return case


@register
def time_distributed():
    def build(activation=None):
        head = layers.TimeDistributed(layers.Dense(3, activation))
        return keras.Sequential([keras.Input((2, 4)), hidden(), head])

    model = build("softmax")
    return Case(model, twin(model, normal(2, 4), build), normal(2, 4), SPARSE)


def sigmoid(units, loss, likelihood):
    body = [hidden(), layers.Dense(units)]
    return stacked(normal(4), body, [layers.Activation("sigmoid")], loss, likelihood)


@register
def one_sigmoid():
    return sigmoid(1, BINARY, "bernoulli")


@register
def multi_label():
    return sigmoid(3, keras.losses.BinaryFocalCrossentropy(), "bernoulli")


@register
def sigmoid_with_mse():
    case = sigmoid(2, "mse", "gaussian")
    case.sharp, case.reader = case.reader, case.model
    return case


def several(pack, loss):
    start = keras.Input((4,))
    body = hidden()(start)
    logits, value = layers.Dense(3)(body), layers.Dense(1, name="value")(body)
    model = keras.Model(start, pack(layers.Softmax(name="kind")(logits), value))
    reader = keras.Model(start, [logits, value])
    return Case(model, reader, normal(4), loss, ("categorical", "gaussian"))


@register
def outputs_as_list():
    return several(lambda kind, value: [kind, value], [SPARSE, "mse"])


@register
def outputs_as_dict():
    return several(
        lambda kind, value: {"value": value, "kind": kind}, {"value": "mse", "kind": SPARSE}
    )


# Precision.


def with_policy(policy):
    def build(dtype="float32", head=()):
        stack = [layers.Dense(5, "tanh", dtype=dtype), layers.BatchNormalization(dtype=dtype)]
        return keras.Sequential([keras.Input((4,)), *stack, layers.Dense(3, dtype=dtype), *head])

    model = build(policy, [layers.Softmax(dtype=policy), layers.Identity(dtype="float32")])
    return Case(model, twin(model, normal(4), build), normal(4), SPARSE)


@register
def mixed_float16():
    return with_policy("mixed_float16")


@register
def mixed_bfloat16():
    return with_policy("mixed_bfloat16")


@register
def float64():
    body = [layers.Dense(5, "tanh", dtype="float64"), layers.Dense(2, dtype="float64")]
    return stacked(normal(4).astype("float64"), body, (), "mse", "gaussian")


@register
def large_targets():
    last = layers.Dense(1, bias_initializer=keras.initializers.Constant(1e5))
    return stacked(normal(4), [hidden(), last], (), "mse", "gaussian")
