"""A kept trace never outlives the model that it describes, and threads see none of our set-up."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
import zoo
from keras import layers

import keras_ctk as ctk
from keras_ctk._jacobian.cache import structure_of
from keras_ctk._network.call import PureModel

X, Y = problems.class_data(300)
GRAPH = {"jit_compile": False}
LIMIT = [5.0]
pytestmark = pytest.mark.filterwarnings("ignore:.*far less confident")


class Clip(layers.Layer):
    """Only rare rows depend on its limit, which it keeps in the given way."""

    def __init__(self, way):
        super().__init__()
        self.way, self.limits, self.array = way, (-5.0, 5.0), np.array(5.0, "float32")
        self.settings = types.SimpleNamespace(limit=5.0, variable=tf.Variable(5.0))

    def call(self, x):
        ways = {"tuple": self.limits[1], "array": self.array, "global": LIMIT[0]}
        ways |= {"object": self.settings.limit, "variable": self.settings.variable}
        return tf.minimum(x, ways[self.way])

    def widen(self, monkeypatch):
        {
            "tuple": lambda: setattr(self, "limits", (-500.0, 500.0)),
            "array": lambda: self.array.fill(500),
            "global": lambda: monkeypatch.setitem(globals(), "LIMIT", [500.0]),
            "object": lambda: setattr(self.settings, "limit", 500.0),
            "variable": lambda: self.settings.variable.assign(500.0),
        }[self.way]()


@pytest.mark.parametrize("way", ["tuple", "array", "object", "variable", "global"])
def test_a_change_that_only_rare_rows_show(way, monkeypatch):
    model, x = problems.mlp(1, Clip(way), layers.Dense(1, use_bias=False)), np.ones((300, 1), "f")
    model.set_weights([np.ones((1, 1))])
    x[[101, 202]] = 100
    bayes = problems.fit(ctk.ConnectivityLaplace(model, noise_scale=1.0, **GRAPH), x, x)
    assert bayes.predict(x, verbose=0).max() == 5
    assert ctk.fisher_diagonal(model, x, **GRAPH)[0] == pytest.approx((298 + 2 * 25) / 300)
    bayes.predict(x, verbose=0)
    model.layers[0].widen(monkeypatch)
    if way == "global":  # No attribute shows it, and the wrapper goes on as it was fitted.
        assert bayes.predict(x, verbose=0).max() == 5
    else:
        with pytest.raises(RuntimeError, match="has changed since `fit`"):
            bayes.predict(x)
    assert ctk.fisher_diagonal(model, x, **GRAPH)[0] == pytest.approx((298 + 2e4) / 300)


def test_a_new_vocabulary_of_the_same_size():
    lookup = layers.StringLookup(vocabulary=["a", "rare"])
    table = layers.Embedding(3, 1)
    model = keras.Sequential([keras.Input((), dtype="string"), lookup, table])
    table.set_weights([np.array([[0.5], [1.0], [100.0]])])
    x = np.array(["a"] * 200, object)
    x[101] = "new"
    totals = []
    for words in (["a", "rare"], ["a", "rare"], ["a", "new"]):
        lookup.set_vocabulary(words)
        totals.append(ctk.connectivity_sharpness(model, x, estimator="exact").total)
    assert totals == pytest.approx([199.25, 199.25, 10_199])


def test_the_connectivity_layer_follows_its_layers_attributes(monkeypatch):
    inner = problems.mlp(1, Clip("tuple"), layers.Dense(1, kernel_initializer="ones"))
    layer, x = ctk.layers.Connectivity(inner), np.full((1, 1), 100, "float32")
    before = float(layer(x)[0, 0])
    inner.layers[0].widen(monkeypatch)
    assert float(layer(x)[0, 0]) == pytest.approx(20 * before)


def test_other_threads_see_the_model_as_it_is_even_while_it_is_traced():
    inside, leave = threading.Event(), threading.Event()

    class Pause(layers.Identity):
        def call(self, x):
            if threading.current_thread().name == "ours":
                inside.set()
                leave.wait(30)
            return x

    rnn = layers.GRU(2, dtype="mixed_bfloat16")
    model, x = keras.Sequential([keras.Input((3, 2)), Pause(), rnn]), zoo.normal(3, 2)
    pure, found = PureModel(model), []
    ours = threading.Thread(target=lambda: found.append(pure(pure.snapshot(), x)), name="ours")
    ours.start()
    assert inside.wait(30)
    try:
        assert (model(x).dtype, rnn.use_cudnn) == (tf.bfloat16, "auto")
    finally:
        leave.set()
        ours.join()
    assert found[0].outputs.dtype == tf.float32
    assert type(rnn.dtype_policy) is keras.DTypePolicy


def test_many_threads_predict_at_once_from_the_first_call_on():
    model = problems.mlp(3, layers.Dense(3, dtype="mixed_bfloat16"), loss=zoo.LOGITS)
    bayes = problems.fit(ctk.ConnectivityLaplace(model), X, Y, validation_split=0.3)

    def work(n):
        ours = bayes.predict(X[:n], verbose=0) if n % 2 else bayes(X[:n]).probs_parameter()
        return ours, model(X).dtype

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(1, 61)))
    want = bayes.predict(X, verbose=0)
    for got, dtype in results:
        np.testing.assert_allclose(got, want[: len(got)], atol=1e-5)
        assert dtype == tf.bfloat16


def test_a_route_that_fails_at_other_shapes_gives_way_to_the_next():
    stack = layers.Conv2D(4, 3, groups=2), layers.Flatten(), layers.Dense(2)
    model, x = keras.Sequential([keras.Input((5, 5, 4)), *stack]), zoo.normal(5, 5, 4)
    [(_, jacobian)] = oracle.linearise(model, x)
    found = ctk.connectivity_sharpness(model, x, estimator="exact")
    assert found.total == pytest.approx(np.sum(jacobian**2), rel=1e-4)
    kernel = ctk.connectivity_kernel(model, x).reshape(26, 26)
    assert (
        oracle.relative_error(kernel, jacobian.reshape(26, -1) @ jacobian.reshape(26, -1).T) < 1e-4
    )


def test_inputs_that_the_model_refuses_are_no_fault_of_a_route():
    stack = layers.Embedding(5, 2), layers.Dense(1)
    model = keras.Sequential([keras.Input((), dtype="int32"), *stack])
    x = np.ones(300, int)
    x[101] = 9
    with pytest.raises(ValueError, match=r"cannot be called on some of `x`.*embedding"):
        ctk.connectivity_sharpness(model, x, estimator="exact", **GRAPH)


def test_a_recurrent_layers_cost_counts_its_steps():
    model = keras.Sequential([keras.Input((50, 2)), layers.LSTM(8)])
    flow = structure_of(model, zoo.normal(50, 2)).flow
    assert flow.multiplications == pytest.approx(50 * model.count_params(), rel=0.1)


def test_an_example_that_the_budget_cannot_hold_is_refused():
    model = keras.Sequential([keras.Input((256,), dtype="int32"), layers.Embedding(9, 4000)])
    x = np.ones((2, 256), int)
    options = {"likelihood": "categorical", "method": "rto"}
    with pytest.raises(MemoryError, match=r"Checking a model with 1,024,000 outputs.*shorter"):
        ctk.ConnectivityLaplace(model, memory_budget=2**26, **options).fit(x, x, verbose=0)
    bayes = ctk.ConnectivityLaplace(model, memory_budget=160 * 2**20, **options)
    with pytest.raises(MemoryError, match=r"A single example needs about.*num_samples"):
        problems.fit(bayes, x, x)
