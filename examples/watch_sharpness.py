"""Watch Connectivity Sharpness while a network trains, and then train it for a flatter minimum."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="fashion_mnist")
(x, y), test = image_sets.load(args.dataset, args.data_dir, most=5000)
epochs = 3 if args.quick else 30


# [start:train]
def train(name, epochs, is_flat=False):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            keras.layers.Flatten(),
            keras.layers.Dense(128, "relu", name="first"),
            keras.layers.Dense(64, "relu", name="second"),
            keras.layers.Dense(int(y.max()) + 1, "softmax", name="head"),
        ]
    )
    trainer = ctk.SharpnessAware(model) if is_flat else model
    rate = keras.optimizers.schedules.CosineDecay(0.003, epochs * len(x) // 64)
    optimizer = keras.optimizers.Adam(rate)
    trainer.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [ctk.CSCallback(by_layer=True), keras.callbacks.TensorBoard(f"logs/{name}")]
    history = trainer.fit(x, y, 64, epochs, verbose=0, callbacks=callbacks, validation_data=test)

    last = {key: values[-1] for key, values in history.history.items()}
    print(f"{name}: CS {last['cs']:.0f}, test loss {last['val_loss']:.2f}", end=", ")
    print(f"accuracy {last['accuracy']:.1%} in training and {last['val_accuracy']:.1%} in test")
    return history


plain = train("plain", 2 * epochs)
# [end:train]

# [start:flatten]
flat = train("flat", epochs, is_flat=True)
# [end:flatten]

# [start:read]
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
ctk.plots.sharpness_by_layer(plain, ax=left)
for name, history in (("plain", plain), ("flat", flat)):
    ctk.plots.sharpness_curve(history, label=name, ax=middle)
    right.plot(range(1, len(history.epoch) + 1), history.history["val_accuracy"])
# [end:read]

left.set_title("plain")
right.set(xlabel="epoch", ylabel="test accuracy")
figure.savefig(args.figure, dpi=100)
