"""Error bars for a regression model, across a gap in its data."""

import command_line
import keras
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__)
epochs = 100 if args.quick else 1000

# [start:train]
heights = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]
metres = heights[len(heights) // 2].astype("float32")
x = np.linspace(-2, 2, len(metres), dtype="float32")[:, None]
y = (metres - 500) / 200

gap = np.abs(x[:, 0]) < 0.5
part = np.arange(len(x)) % 4
train, validation, test = (~gap & each for each in (part % 2 == 0, part == 1, part == 3))

keras.utils.set_random_seed(0)
hidden = [keras.layers.Dense(24, "tanh") for _ in range(2)]
model = keras.Sequential([keras.Input((1,)), *hidden, keras.layers.Dense(1)])
model.compile(
    keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 5 * epochs)), "mse"
)
model.fit(x[train].repeat(epochs, 0), y[train].repeat(epochs), verbose=0)
# [end:train]

# [start:predict]
bayes = ctk.ConnectivityLaplace(model)
bayes.fit(x[train], y[train], validation_data=(x[validation], y[validation]), verbose=0)
print(f"Prior scale {bayes.report.prior_scale:.1f}, {bayes.report.noise} noise")

mean = model.predict(x, verbose=0)[:, 0]
reach = 1.96 * np.sqrt(np.mean((y - mean)[validation] ** 2))
bands = {
    "The network ± its validation error": (mean - reach, mean + reach),
    "Connectivity Laplace": [end[:, 0] for end in bayes.predict_interval(x, coverage=0.95)],
}
for title, (lower, upper) in bands.items():
    print(title)
    for name, rows in (("near the data", test), ("in the gap", gap)):
        width, covered = 200 * (upper - lower)[rows], ((lower <= y) & (y <= upper))[rows]
        print(f"  {name}: {width.mean():.0f} m wide, covers {covered.mean():.0%}")

parts = bayes.uncertainty(x)
share = (parts.epistemic / parts.total)[:, 0]
print(f"Epistemic: {share[test].mean():.0%} near the data, {share[gap].mean():.0%} in the gap")
# [end:predict]

figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
for (title, (lower, upper)), ax in zip(bands.items(), panels, strict=True):
    along, missed = x[:, 0], gap & ((y < lower) | (y > upper))
    ax.axvspan(-0.5, 0.5, color="gray", alpha=0.1, linewidth=0)
    ax.fill_between(along, 500 + 200 * lower, 500 + 200 * upper, alpha=0.3, label="95% interval")
    ax.plot(along, 500 + 200 * mean, label="the network")
    ax.scatter(along[train], metres[train], 5, "black", label="training data")
    ax.scatter(along[gap], metres[gap], 5, "tab:green", label="unseen, covered")
    ax.scatter(along[missed], metres[missed], 7, "tab:red", label="unseen, missed")
    ax.set(title=title, xlabel="west to east", ylabel="height, m", xlim=(-2, 2), xticks=[])
    ax.label_outer()
panels[0].legend(fontsize="small", loc="upper right")
figure.savefig(args.figure, dpi=100)
