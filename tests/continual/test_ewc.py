"""Elastic Weight Consolidation, against Fisher diagonals from the oracle."""

import pickle

import h5py
import keras
import numpy as np
import oracle
import problems
import pytest
import tensorflow as tf
from keras import layers

import keras_ctk as ctk

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
GRAPH = {"jit_compile": False}


def flat(variables):
    return np.concatenate([np.ravel(each) for each in variables]).astype(float)


def on_body(body, classes, name="head"):
    inputs = keras.Input((3,))
    return keras.Model(inputs, layers.Dense(classes, name=name)(body(inputs)))


def nudge(model, seed):
    rng = np.random.default_rng(seed)
    model.set_weights([w + rng.normal(0, 0.3, w.shape) for w in model.get_weights()])


@pytest.mark.parametrize(("decay", "damping"), [(None, None), (None, 2.0), (0.5, 2.0)])
def test_the_penalty_and_its_gradient_over_three_tasks_and_a_replaced_head(decay, damping):
    body = layers.Dense(4, "tanh")
    model, tasks = on_body(body, 3), []
    ewc = ctk.EWC(model, strength=7.0, decay=decay, damping=damping)
    for task in range(3):
        if task == 2:  # The new head has the old one's name and shape, and none of its penalty.
            model = on_body(body, 3)
            ewc = ewc.transfer(model)
            for fisher, _ in tasks:
                fisher[16:] = 0
        ewc.compile(loss=LOSS)
        nudge(model, task)
        x, y = problems.class_data(10, seed=task)
        ewc.consolidate(x, y, **GRAPH)
        g = oracle.curvature("categorical", *oracle.linearise(model, x, connectivity=False)[0])
        tasks.append((np.diag(g) / 10, flat(model.weights)))
    latest = tasks[-1][1]
    if decay:
        tasks = [(sum(decay ** (2 - t) * fisher for t, (fisher, _) in enumerate(tasks)), latest)]
    if damping:
        tasks.append((1 / (10 * (damping * latest) ** 2), latest))
    nudge(model, 9)
    with tf.GradientTape() as tape:
        penalty = ewc.penalty()
    theta = flat(model.weights)
    assert float(penalty) == pytest.approx(3.5 * sum(f @ (theta - c) ** 2 for f, c in tasks), 1e-4)
    want = 7 * sum(f * (theta - c) for f, c in tasks)
    np.testing.assert_allclose(flat(tape.gradient(penalty, model.weights)), want, 1e-3, 1e-5)
    assert ewc.num_tasks == 3


@pytest.mark.parametrize("xla", [False, True])
def test_fit_descends_the_loss_plus_the_penalty_with_named_losses_and_an_added_head(xla):
    body, (x, y) = layers.Dense(4, "tanh"), problems.class_data(16)
    first = on_body(body, 3, "old")
    ewc = ctk.EWC(first, strength=5.0)
    ewc.consolidate(x, likelihood="categorical", **GRAPH)
    model = keras.Model(first.input, [first.output, layers.Dense(1, name="new")(body.output)])
    ewc = ewc.transfer(model)
    losses, labels = {"new": "mse", "old": LOSS}, {"new": x[:, :1], "old": y}
    ewc.compile(keras.optimizers.SGD(0.1), losses, metrics={"old": "accuracy"}, jit_compile=xla)
    nudge(model, 0)
    with tf.GradientTape() as tape:
        old, new = model(x)
        plain = LOSS(y, old) + tf.reduce_mean((new - x[:, :1]) ** 2)
        loss = plain + ewc.penalty()
    want = flat(model.weights) - 0.1 * flat(tape.gradient(loss, model.weights))
    assert ewc.evaluate(x, labels, verbose=0)[0] == pytest.approx(float(plain), 1e-5)
    logs = ewc.fit(x, labels, batch_size=16, verbose=0).history
    np.testing.assert_allclose(flat(model.weights), want, atol=1e-5)
    assert logs["ewc_penalty"] == pytest.approx([float(ewc.penalty())], 1e-5)
    assert logs["ewc_penalty"][0] > 0
    assert "old_accuracy" in logs


def test_statistics_stay_after_a_task_and_drift_is_reported():
    norm, (x, y) = layers.BatchNormalization(), problems.regression_data(16)
    model = problems.mlp(3, layers.Dense(2), norm, layers.Dense(1))
    ewc = ctk.EWC(model, strength=1.0, damping=1.0)
    ewc.compile("adam", "mse")
    ewc.consolidate(x, y, **GRAPH)  # The biases are zero, where the damping has its cap.
    statistics, gamma = norm.moving_mean.numpy(), norm.gamma.numpy()
    assert np.isfinite(ewc.fit(x + 5, y, epochs=2, verbose=0).history["loss"]).all()
    np.testing.assert_equal(norm.moving_mean.numpy(), statistics)
    assert not np.array_equal(norm.gamma.numpy(), gamma)
    model(x + 5, training=True)
    with pytest.warns(ctk.ReliabilityWarning, match="statistics drift"):
        ewc.consolidate(x, y, **GRAPH)


def test_a_model_with_its_own_train_step_adds_the_penalty():
    class Own(keras.Sequential):
        def train_step(self, data):
            return {"penalty": ewc.penalty()}

    model, (x, y) = Own([keras.Input((3,)), layers.Dense(1)]), problems.regression_data(8)
    ewc = ctk.EWC(model, strength=2.0)
    with pytest.raises(ValueError, match=r"Add `ewc.penalty\(\)`"):
        ewc.compile(loss="mse")
    model.compile(loss="mse")
    assert model.fit(x, y, verbose=0).history["penalty"] == [0]
    ewc.consolidate(x, **GRAPH)
    model.layers[0].bias.assign_add([3.0])
    assert model.fit(x, y, verbose=0).history["penalty"] == pytest.approx([9.0])


def test_a_changed_body_and_missing_labels_are_refused():
    x, _ = problems.class_data(8)
    ewc = ctk.EWC(on_body(layers.Dense(4, name="body"), 3), strength=1.0)
    ewc.compile(loss=LOSS)
    with pytest.raises(ValueError, match="needs labels"):
        ewc.consolidate(x, kind="empirical")
    assert ewc.num_tasks == 0
    ewc.consolidate(x, **GRAPH)
    with pytest.raises(ValueError, match=r"changed shape: 'body/kernel' was \(3, 4\)"):
        ewc.transfer(on_body(layers.Dense(5, name="body"), 3))
    with pytest.raises(ValueError, match="none of the variables"):
        ewc.transfer(on_body(layers.Dense(5), 3))
    assert ewc.transfer(on_body(layers.Dense(4, name="body"), 7)).penalty() > 0
    twin = on_body(layers.Dense(4, name="body"), 3)
    twin.set_weights(ewc.model.get_weights())
    moved = ewc.transfer(twin)
    nudge(twin, 0)
    nudge(ewc.model, 0)
    assert float(moved.penalty()) == float(ewc.penalty())


def after_two_tasks(model, **options):
    ewc = ctk.EWC(model, strength=3.0, **options)
    ewc.compile(keras.optimizers.Adam(0.05), "mse", **GRAPH)
    for task in range(2):
        nudge(model, task)
        ewc.consolidate(problems.regression_data(8, seed=task)[0], **GRAPH)
    return ewc


@problems.shared
def line():
    return problems.mlp(3, layers.Dense(1))


def test_the_default_is_online_and_a_file_keeps_its_own_variant(tmp_path):
    path = tmp_path / "a.weights.h5"
    assert after_two_tasks(line()).penalty() == 0  # It is centred on the latest weights.
    separate = after_two_tasks(line(), decay=None)
    separate.save_weights(path)
    loaded = ctk.EWC(problems.mlp(3, layers.Dense(1)), strength=3.0)
    assert loaded.get_config()["decay"] == 0.9
    loaded.load_weights(path)
    assert loaded.get_config()["decay"] is None
    assert loaded.penalty() == separate.penalty() > 0


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_run_resumes_from_a_backup_and_the_next_task_gets_all_its_epochs(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def train(ewc, *callbacks):
        return ewc.fit(
            *problems.regression_data(8, seed=5), 8, 4, 0, list(callbacks), shuffle=False
        )

    unbroken = after_two_tasks(line())
    train(unbroken)
    want = flat(unbroken.model.weights), float(unbroken.penalty())
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(after_two_tasks(line()), keras.callbacks.BackupAndRestore(tmp_path / "backup"), stop)
    resumed = ctk.EWC(line(), strength=3.0)
    resumed.compile(keras.optimizers.Adam(0.05), "mse", **GRAPH)
    assert train(resumed, keras.callbacks.BackupAndRestore(tmp_path / "backup")).epoch == [2, 3]
    np.testing.assert_array_equal(flat(resumed.model.weights), want[0])
    assert resumed.penalty() == want[1] > 0
    assert train(resumed).epoch == [0, 1, 2, 3]


def test_a_callback_may_end_a_task():
    ewc, (x, y) = ctk.EWC(line(), strength=3.0), problems.regression_data(8)
    ewc.compile("sgd", "mse", **GRAPH)
    end = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ewc.consolidate(x, **GRAPH))
    first, second = ewc.fit(x, y, 8, 2, 0, [end]).history["ewc_penalty"]
    assert first == 0 < second


def with_lora():
    inputs, attention = keras.Input((3,)), layers.MultiHeadAttention(1, 2)
    dense = layers.Dense(4)
    steps = layers.Reshape((2, 2))(dense(inputs))
    model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(attention(steps, steps))))
    dense.enable_lora(2)
    attention.query_dense.enable_lora(1)
    return model


def test_lora_comes_back_unmerged_from_every_kind_of_file(tmp_path):
    ewc = ctk.EWC(with_lora(), strength=3.0)
    ewc.compile("adam", "mse")
    ewc.optimizer.build(ewc.trainable_variables)
    nudge(ewc.model, 0)
    ewc.consolidate(problems.regression_data(8)[0], **GRAPH)
    nudge(ewc.model, 1)
    ewc.save(tmp_path / "a.keras")
    ewc.save_weights(tmp_path / "a.weights.h5")
    rebuilt = ctk.EWC(with_lora(), strength=3.0)
    rebuilt.load_weights(tmp_path / "a.weights.h5")
    whole = keras.saving.load_model(tmp_path / "a.keras"), pickle.loads(pickle.dumps(ewc))
    for loaded in (rebuilt, *whole):
        np.testing.assert_array_equal(flat(loaded.weights), flat(ewc.weights))
        assert [w.trainable for w in loaded.weights] == [w.trainable for w in ewc.weights]
        assert loaded.penalty() == ewc.penalty() > 0
        assert loaded.layers == [loaded.model]


def test_a_file_whose_adapters_were_merged_keeps_its_predictions_and_says_so(tmp_path):
    path, (x, _) = tmp_path / "a.weights.h5", problems.regression_data(8)
    model = problems.mlp(3, layers.Dense(1))
    model.layers[0].enable_lora(1)
    ewc = after_two_tasks(model)
    want = model(x)
    ewc.save_weights(path)
    with h5py.File(path, "r+") as file:
        del file["unmerged_lora"]  # Earlier releases did not write it.
    with pytest.warns(ctk.ReliabilityWarning, match="merged its LoRA adapters"):
        ewc.load_weights(path)
    np.testing.assert_allclose(model(x), want, 1e-5, 1e-6)


def test_lora_that_is_enabled_after_a_task_is_not_left_without_a_penalty():
    model = problems.mlp(3, layers.Dense(1))
    ewc, (x, y) = after_two_tasks(model), problems.regression_data(8)
    model.layers[0].enable_lora(1)
    ewc.compile("adam", "mse")
    with pytest.raises(ValueError, match="LoRA was enabled on"):
        ewc.fit(x, y, verbose=0)
    ewc.consolidate(x, **GRAPH)
    model.layers[0].lora_kernel_b.assign_add([[1.0]])
    assert ewc.penalty() > 0
