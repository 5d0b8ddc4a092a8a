"""The networks of the image benchmarks. All end at the logits."""

import keras
from keras import layers, ops

MEMBERS = 4


class AlwaysDropout(layers.Dropout):
    """For MC dropout, which leaves batch normalisation in inference mode."""

    def call(self, inputs, training=False):
        return super().call(inputs, training=True)


class MemberScale(layers.Layer):
    """A batch ensemble's rank-one factor (Wen et al., 2020). Row i belongs to member i mod 4."""

    def build(self, shape):
        signs = keras.random.normal((MEMBERS, *[1] * (len(shape) - 2), shape[-1]))
        self.factor = self.add_weight(shape=signs.shape, initializer=lambda *_, **__: signs)
        self.factor.assign(ops.sign(signs))

    def call(self, x):
        return x * ops.take(self.factor, ops.arange(ops.shape(x)[0]) % MEMBERS, axis=0)


class _Parts:
    """The pieces of a "plain", "dropout" or "batch ensemble" network."""

    def __init__(self, variant):
        self.variant = variant

    def linear(self, layer, x):
        if self.variant == "batch ensemble":
            return MemberScale()(layer(MemberScale()(x)))
        return layer(x)

    def conv(self, x, width, size=3, stride=1):
        layer = layers.Conv2D(width, size, stride, "same", use_bias=False)
        return layers.BatchNormalization(momentum=0.9)(self.linear(layer, x))

    def hidden(self, x):
        x = layers.ReLU()(x)
        return AlwaysDropout(0.2)(x) if self.variant == "dropout" else x

    def head(self, inputs, x, classes):
        x = layers.GlobalAveragePooling2D()(x) if x.ndim == 4 else x
        return keras.Model(inputs, self.linear(layers.Dense(classes), x))


def perceptron(shape, classes, variant="plain", widths=(100, 100)):
    parts, inputs = _Parts(variant), keras.Input(shape)
    x = layers.Flatten()(inputs)
    for width in widths:
        x = parts.hidden(parts.linear(layers.Dense(width), x))
    return parts.head(inputs, x, classes)


def resnet(shape, classes, variant="plain", widths=(16, 32, 64), blocks=1, stem_stride=2):
    parts, inputs = _Parts(variant), keras.Input(shape)
    x = layers.ReLU()(parts.conv(inputs, widths[0], stride=stem_stride))
    for stage, width in enumerate(widths):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            branch = parts.conv(parts.hidden(parts.conv(x, width, stride=stride)), width)
            shortcut = x if stride == 1 else parts.conv(x, width, 1, stride)
            x = layers.ReLU()(layers.Add()([branch, shortcut]))
    return parts.head(inputs, x, classes)


def vgg(shape, classes, variant="plain", widths=(64, 128, 256, 512, 512), depth=2, stem_stride=1):
    parts, inputs = _Parts(variant), keras.Input(shape)
    x = inputs
    for width in widths:
        for _ in range(depth):
            x = parts.hidden(parts.conv(x, width, stride=stem_stride if x is inputs else 1))
        x = layers.MaxPool2D()(x)
    return parts.head(inputs, x, classes)


def resnet18(shape, classes, variant="plain"):
    return resnet(shape, classes, variant, (64, 128, 256, 512), blocks=2, stem_stride=1)


NETWORKS = {"mlp": perceptron, "resnet": resnet, "resnet18": resnet18, "vgg13": vgg}
