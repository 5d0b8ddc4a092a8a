"""Sharpness, a posterior and a certificate, with the work shared between machines.

Start this script on every worker, with `TF_CONFIG` set. Without it there is one worker.
"""

import keras
import numpy as np
import tensorflow as tf

import keras_ctk as ctk


def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 4)).astype("float32")
    return x, (3 * x[:, :3] + rng.gumbel(size=(1500, 3))).argmax(1)


def network():
    layers = [keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(3, "softmax")]
    return keras.Sequential(layers)


def trained_weights(x, y):
    """In practice they come from a file. Keras's own `fit` does not run on several workers."""
    keras.utils.set_random_seed(0)
    model = network()
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=5, verbose=0)
    return model.get_weights()


def shards(strategy, x, y):
    """Each worker reads its own part. Real data would be a list of files that is sharded."""

    def own_part(context):
        dataset = tf.data.Dataset.from_tensor_slices((x, y))
        return dataset.shard(context.num_input_pipelines, context.input_pipeline_id).batch(128)

    return strategy.distribute_datasets_from_function(own_part)


def analyse(strategy):
    x, y = data()
    training, held_out = shards(strategy, x[:700], y[:700]), shards(strategy, x[700:], y[700:])
    weights = trained_weights(x[:700], y[:700])
    with strategy.scope():
        model = network()
        model.set_weights(weights)
        bayes = ctk.ConnectivityLaplace(model, method="rto", prior_scale=0.5, num_samples=8)

    # Every worker makes the same calls, and gets the same results.
    sharpness = ctk.connectivity_sharpness(model, training, rtol=0.03)
    bayes.fit(training, verbose=0)
    bound = ctk.pac_bayes_bound(model, held_out, prior_scale=0.1, verbose=0)
    probabilities = bayes.predict(x[700:], batch_size=128, verbose=0)  # These are not shards.
    return model, {
        "sharpness": sharpness.value,
        "confidence": float(probabilities.max(1).mean()),
        "kl": bound.kl,
        "bound": bound.bound,
    }


if __name__ == "__main__":
    print(analyse(tf.distribute.MultiWorkerMirroredStrategy())[1])
