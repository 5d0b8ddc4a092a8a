"""What the package relies on in TensorFlow and Keras, so that an upgrade fails here first."""

import re

import keras
import numpy as np
import oracle
import problems
import pytest
import scipy.stats
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._base import seeds
from keras_ctk._base.devices import crashes_on_broadcasts
from keras_ctk._data.pipelines import never_ends
from keras_ctk._data.step import Step
from keras_ctk._data.traced import Traced
from keras_ctk._jacobian import routes
from keras_ctk._jacobian.cache import structure_of
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._linalg import cg, low_rank
from keras_ctk._network import internals
from keras_ctk._network.call import PureModel
from keras_ctk._network.network import Reading
from keras_ctk._network.resize import resizing_by_matrices


def linearised(model, x):
    options = {
        "subset": None,
        "readings": [Reading(True)],
        "space": "connectivity",
        "jit_compile": "auto",
    }
    return Linearisation(structure_of(model, x), x, **options)


def test_sublayers_of_custom_layers_are_found():
    inner = layers.Dense(2)
    assert inner in internals.all_layers(keras.Sequential([zoo.TiedOutput(inner)]))


def test_masks_travel_on_the_tensor():
    embedded = layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert internals.mask_of(embedded).numpy().tolist() == [[True, False]]
    values = tf.constant([[[1.0], [5.0]]])
    internals.attach_mask(values, tf.constant([[True, False]]))
    assert layers.GlobalAveragePooling1D()(values).numpy().item() == 1


def test_a_repeat_is_seen_through_other_steps():
    hidden = tf.data.Dataset.range(3).repeat().filter(lambda i: i > 0)
    assert never_ends(hidden.batch(2))
    assert not never_ends(hidden.take(4).batch(2))
    assert not never_ends(hidden.take_while(lambda i: i < 2))
    assert not never_ends(tf.data.Dataset.zip(hidden, tf.data.Dataset.range(3)))


def test_an_aligned_array_becomes_a_tensor_without_a_copy():
    raw = np.zeros(80, "float32")
    array = raw[-raw.ctypes.data % 64 // 4 :][:8]
    tensor = tf.identity(tf.experimental.dlpack.from_dlpack(array.__dlpack__()))
    array[0] = 1
    assert float(tensor[0]) == 1


def test_noise_is_the_same_under_xla():
    def draw(seed):
        return [
            kind([[50, 41]], seed, "float32")[0] for kind in (seeds.normal_like, seeds.signs_like)
        ]

    normal, signs = draw(tf.constant([1, 2]))
    compiled = tf.function(draw, jit_compile=True, autograph=False)(tf.constant([1, 2]))
    np.testing.assert_allclose(compiled, [normal, signs], atol=1e-4)
    assert scipy.stats.kstest(np.ravel(normal), "norm").pvalue > 1e-3


def test_a_step_that_xla_gets_wrong_is_not_used():
    def step(x):  # The default generator is one thing that XLA is known to compute differently.
        return tf.random.stateless_normal([9], [1, 2], dtype="float64") * x

    x = tf.ones(9, "float64")
    automatic = Step(step, "auto")
    automatic(0 * x), automatic(np.nan * x)  # These agree, and prove nothing.
    for _ in range(2):
        np.testing.assert_array_equal(automatic(x), step(x))
    with pytest.raises(ValueError, match="differs from the plain graph"):
        Step(step, True)(x)


def test_every_hot_step_lowers_to_xla_from_shapes_alone_and_calls_no_host(monkeypatch):
    """A step that took data for a constant would be compiled again for every batch."""
    calls, original = {}, Step.choose

    def record(step, *args):
        calls[step] = args
        return original(step, *args)

    monkeypatch.setattr(Step, "choose", record)
    trained = problems.classifier()
    ctk.connectivity_sharpness(trained.model, trained.x)
    for method in ("rto", "exact", "kronecker"):
        bayes = problems.fit(
            ctk.ConnectivityLaplace(trained.model, method=method, jit_compile=True),
            trained.x,
            trained.y,
        )
        bayes.predict(trained.x, verbose=0)
    compiled = {step: args for step, args in calls.items() if step.jit_compile}
    assert len(compiled) >= 8
    for step, args in compiled.items():
        assert stays_on_device(lower(step, args))
    shaped_by_data = Step(lambda n: tf.zeros(n), True)
    with pytest.raises(ValueError, match=r"(?i)constant"):
        lower(shaped_by_data, (np.array([3]),))


def stays_on_device(program):
    """XLA reaches the host only through these operations."""
    ways_out = r"\b(custom-call|infeed|outfeed|send|recv)\("
    return "ENTRY" in program and not re.search(ways_out, program)


def test_the_solver_and_preconditioner_compile_and_send_only_scalars_to_the_host(monkeypatch):
    programs, sizes = {}, []

    def recording(name, function):
        def call(*args):
            if name not in programs:
                programs[name] = function.experimental_get_compiler_ir(*args)("hlo")
            return function(*args)

        return call

    updates = [recording(f"update {n}", each) for n, each in enumerate(cg._COMPILED[True])]
    monkeypatch.setitem(cg._COMPILED, True, updates)
    for plain, each in low_rank._XLA.items():
        monkeypatch.setitem(low_rank._XLA, plain, recording(plain, each))

    def watch_reads(owner, name):
        original = getattr(owner, name)

        def read(value, *args, **kwargs):
            if tf.is_tensor(value):
                sizes.append(value.shape.num_elements())
            return original(value, *args, **kwargs)

        monkeypatch.setattr(owner, name, read)

    class Watch(keras.callbacks.Callback):
        """The first iterations compile, and compare XLA with the graph."""

        def on_epoch_end(self, epoch, logs=None):
            if epoch == 2:
                watch_reads(type(tf.constant(0)), "_numpy")
                for name in ("array", "asarray", "isfinite"):
                    watch_reads(np, name)
                assert tf.ones(5).numpy().size == sizes.pop()
            if epoch == 4:
                self.seen, self.model.stop_training = sizes.copy(), True

    trained, watch = problems.classifier(), Watch()
    options = {"method": "rto", "rank": 6, "num_samples": 4, "rtol": 1e-6, "jit_compile": True}
    bayes = ctk.ConnectivityLaplace(trained.model, prior_scale=0.7, **options)
    with pytest.warns(ctk.ReliabilityWarning, match="did not converge"):
        problems.fit(bayes, trained.x, trained.y, callbacks=[watch])
    assert set(watch.seen) == {1}
    assert len(programs) == 7
    assert all(map(stays_on_device, programs.values()))


def test_recurrent_layers_are_linearised_without_cudnn_and_left_as_they_were():
    layer = layers.Bidirectional(layers.LSTM(2))
    layer.forward_layer.use_cudnn = layer.backward_layer.use_cudnn = True
    model, x = keras.Sequential([keras.Input((3, 2)), layer]), zoo.normal(3, 2)
    with pytest.raises(ValueError, match="cuDNN"):  # There is none here, so any use of it fails.
        model(x)
    pure = PureModel(model)
    assert pure(pure.snapshot(), x).outputs.shape == (len(x), 4)
    assert layer.forward_layer.use_cudnn is layer.backward_layer.use_cudnn is True


@pytest.mark.skipif(int(keras.__version__.split(".")[1]) < 16, reason="Keras 3.10 is right")
def test_keras_still_takes_the_batch_size_for_an_unknown_number_of_steps():
    """When this fails, `_network/time_distributed.py` may no longer be needed."""
    layer, x = layers.TimeDistributed(layers.Identity()), tf.ones((2, 3, 1))
    assert layer(x).shape == (2, 3, 1)
    traced = tf.function(layer.call, [tf.TensorSpec([None, None, 1])], autograph=False)
    assert traced(x).shape == (2, 2, 1)


def test_vectorising_a_convolution_logs_nothing(caplog):
    def gradient(image):
        return tf.compat.v1.nn.conv2d_backprop_filter(image, [1, 1, 1, 1], image, [1] * 4, "SAME")

    tf.get_logger().addHandler(caplog.handler)
    try:
        for over, expected in ((routes._vectorised, False), (tf.vectorized_map, True)):
            Traced(lambda x, over=over: over(gradient, x, None))(tf.ones((2, 1, 3, 3, 1)))
            assert ("Conv2DBackpropFilter" in caplog.text) == expected
    finally:
        tf.get_logger().removeHandler(caplog.handler)


def lower(step, args):
    def flat(*leaves):
        return step._graph(*tf.nest.pack_sequence_as(args, leaves))

    specs = [tf.TensorSpec(np.shape(a), tf.constant(a).dtype) for a in tf.nest.flatten(args)]
    compiled = tf.function(flat, jit_compile=True, autograph=False)
    return compiled.experimental_get_compiler_ir(*specs)("hlo")


def jvp(function, x):
    with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
        y = function(x)
    return accumulator.jvp(y, "zero")


def test_tensorflow_still_gets_bilinear_resizing_wrong():
    """When this fails, `_network/resize.py` may no longer be needed."""
    x, layer = tf.constant(zoo.normal(3, 3, 1)), layers.UpSampling2D(interpolation="bilinear")
    assert oracle.relative_error(jvp(layer, x), layer(x)) > 0.5


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos3", "area", "nearest"])
@pytest.mark.parametrize(("size", "antialias"), [((7, 9), False), ((2, 3), True)])
def test_resizing_by_matrices_is_the_same_map(method, size, antialias):
    x, original = tf.constant(zoo.normal(4, 5, 2)), tf.image.resize

    def resize(x):
        return tf.image.resize(x, size, method, antialias=antialias)

    want = resize(x)
    with resizing_by_matrices():
        dynamic = tf.function(resize, input_signature=[tf.TensorSpec([None, None, None, 2])])
        assert oracle.relative_error(resize(x), want) < 1e-5
        assert oracle.relative_error(dynamic(x), want) < 1e-5
        if method != "nearest":
            assert oracle.relative_error(jvp(resize, x), want) < 1e-5
    assert tf.image.resize is original


@pytest.mark.parametrize(
    ("name", "route", "xla"),
    [
        ("sequential_regression", "forward mode, vectorised", True),
        ("masked_attention", "forward mode, vectorised", True),
        ("unet_per_pixel", "forward mode, vectorised", False),
        ("integer_lookup", "forward mode, vectorised", False),
        pytest.param(
            "lstm",
            "two tapes, vectorised",
            False,
            marks=[pytest.mark.xdist_group("lstm"), pytest.mark.exhaustive],
        ),
    ],
)
def test_routes_are_those_in_the_docs(name, route, xla):
    case = zoo.get(name)
    chosen = linearised(case.model, case.x).products.route("jvp")
    if crashes_on_broadcasts() and structure_of(case.model, case.x).flow.broadcasts:
        route = route.replace("vectorised", "loop")
    assert (chosen.name, chosen.xla) == (route, xla)


@pytest.mark.xdist_group("strides_and_dilation")
def test_per_example_gradients_of_convolutions_need_no_loop():
    case = zoo.get("strides_and_dilation")
    products = linearised(case.model, case.x).products
    assert {products.route(each).name for each in ("rows", "norms", "squares")} == {"vectorised"}


@pytest.mark.parametrize("family", ["MobileNetV3Small", "ResNet50V2", "VGG16"])
@pytest.mark.exhaustive
def test_applications_pass_the_self_checks(family):
    problems.reseed()
    options = {"weights": None, "input_shape": (32, 32, 3), "include_top": False, "pooling": "avg"}
    body = getattr(keras.applications, family)(**options)
    model = keras.Model(body.input, layers.Dense(2, "softmax")(body.output))
    x = 100 * np.abs(zoo.normal(32, 32, 3))[:4]
    # One training step's worth of statistics, or the activations of a new network die out.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(100 * np.abs(zoo.normal(32, 32, 3)), training=True)
    assert ctk.connectivity_sharpness(model, x, estimator="exact").value > 0
    # Forward mode takes minutes to trace through all the blocks, and the first have every kind.
    last = {"MobileNetV3Small": "expanded_conv_2_add", "VGG16": "block2_pool"}.get(family)
    if last is None:
        return  # It is here for its many kinks.
    features = layers.GlobalAveragePooling2D()(body.get_layer(last).output)
    model = keras.Model(body.input, layers.Dense(2, "softmax")(features))
    bayes = ctk.ConnectivityLaplace(model, method="low_rank", num_samples=2, rank=4)
    bayes.fit(x, np.arange(4) % 2, verbose=0)
    # A new VGG16 is so sure of itself that float32 cannot resolve its epistemic entropy.
    assert problems.variance(bayes, x).min() > 0
