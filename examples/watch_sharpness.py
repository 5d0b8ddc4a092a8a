"""Watch Connectivity Sharpness while two networks train, in TensorBoard too."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="fashion_mnist")
(x, y), test = image_sets.load(args.dataset, args.data_dir, most=5000)
epochs = 3 if args.quick else 40


# [start:train]
def train(name, weight_decay):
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
    optimizer = keras.optimizers.AdamW(0.002, weight_decay=weight_decay)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [ctk.CSCallback(), keras.callbacks.TensorBoard(f"logs/{name}")]
    history = model.fit(x, y, 64, epochs, verbose=0, callbacks=callbacks, validation_data=test)
    return model, history


runs = {name: train(name, decay) for name, decay in (("plain", 0.0), ("decayed", 1.0))}
# [end:train]

# [start:read]
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
for name, (model, history) in runs.items():
    cs = ctk.connectivity_sharpness(model, x)
    seen, unseen = (model.evaluate(*data, verbose=0)[1] for data in ((x, y), test))
    print(f"{name}: CS {cs.value:.0f} ± {cs.stderr:.1f}")
    print(
        f"  accuracy {seen:.1%} in training and {unseen:.1%} in test, a gap of {seen - unseen:.1%}"
    )
    ctk.plots.sharpness_curve(history, label=name, ax=left)
    middle.plot(range(1, epochs + 1), history.history["val_accuracy"])
ctk.plots.sharpness_by_layer(cs, ax=right)
# [end:read]

middle.set(xlabel="epoch", ylabel="test accuracy")
right.set_title(name)
figure.savefig(args.figure, dpi=100)
