"""Rescale a network without changing its function, and see which measures move."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="fashion_mnist")
(x, y), _ = image_sets.load(args.dataset, args.data_dir, most=1000)
epochs, nodes = (2, 16) if args.quick else (20, 256)

# [start:rescale]
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input(x.shape[1:]),
        keras.layers.Flatten(),
        keras.layers.Dense(32),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.ReLU(),
        keras.layers.Dense(int(y.max()) + 1, "softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, epochs=epochs, verbose=0)

twin = ctk.rescale.before_normalization(model, 0.1)
change = np.abs(twin.predict(x, verbose=0) - model.predict(x, verbose=0)).max()
print(f"No probability moves by more than {change:.0e}\n")
# [end:rescale]

# [start:measure]
measures = {
    "Trace of the Hessian": lambda each: ctk.sharpness.hessian_trace(each, x, y, rtol=0.05),
    "Trace of the NTK": lambda each: ctk.sharpness.ntk_trace(each, x),
    "Fisher-Rao norm": lambda each: ctk.sharpness.fisher_rao(each, x, y),
    "Connectivity Sharpness": lambda each: ctk.connectivity_sharpness(each, x),
}
print(f"{'':<24}{'original':>12}{'twin':>14}{'ratio':>8}")
for name, measure in measures.items():
    before, after = measure(model).value, measure(twin).value
    print(f"{name:<24}{before:>12,.1f}{after:>14,.1f}{after / before:>8.2f}")
# [end:measure]

# [start:spectra]
figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
for space, ax in zip(("weights", "connectivity"), panels, strict=True):
    for name, each in (("original", model), ("twin", twin)):
        spectrum = ctk.kernel_spectrum(each, x[:200], space=space, num_nodes=nodes)
        ctk.plots.spectral_density(spectrum, label=name, ax=ax)
    # [end:spectra]
    ax.lines[-1].set_linestyle("--")
    ax.set_title(f'space="{space}"')
    ax.legend()

figure.savefig(args.figure, dpi=100)
