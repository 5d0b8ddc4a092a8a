"""Certify a classifier's error, from examples that it has never seen."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="mnist")
epochs, passes = (10, 4) if args.quick else (20, 100)

# [start:train]
given, (x_test, y_test) = image_sets.load(args.dataset, args.data_dir, most=12_000)
# Split before anything is trained or chosen.
(x, y), held = image_sets.split(given, len(given[1]) // 2)


def trained(count):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            keras.layers.AveragePooling2D(2),
            keras.layers.Flatten(),
            keras.layers.Dense(32, "relu"),
            keras.layers.Dense(int(y.max()) + 1, "softmax"),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(0.01, epochs * count // 32)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(x[:count], y[:count], batch_size=32, epochs=epochs, verbose=0)
    return model


# [end:train]

figure, panels = plt.subplots(1, 2, figsize=(10, 2.8), layout="constrained")
# [start:certify]
for count, ax in zip((len(x), 200), panels, strict=True):
    model = trained(count)
    result = ctk.pac_bayes_bound(model, *held, delta=0.05, max_iterations=passes, verbose=0)
    print(f"Trained on {count:,} examples\n\n{result}\n")
    ctk.plots.bound_terms(result, ax=ax)

    # The test data has played no part, so it can check the result.
    result.posterior.compile(metrics=[ctk.metrics.GibbsError()])
    draw = result.posterior.evaluate(x_test, y_test, verbose=0)[1]
    network = (model.predict(x_test, verbose=0).argmax(1) != y_test).mean()
    print(f"Test error: {draw:.2%} for a draw, {network:.2%} for the network\n")
    # [end:certify]
    ax.set_title(f"trained on {count:,} examples")

figure.savefig(args.figure, dpi=100)
