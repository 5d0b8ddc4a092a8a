"""From a trained classifier to a .tflite file with guaranteed sets, which LiteRT runs by itself."""

import subprocess
import sys
import tempfile
from pathlib import Path

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="fashion_mnist")

# [start:train]
(x, y), unseen = image_sets.load(args.dataset, args.data_dir, most=30_000)
(x, y), validation = image_sets.split((x, y), len(y) * 9 // 10)
calibration, (x_new, y_new) = image_sets.split(unseen, len(unseen[1]) // 2)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input(x.shape[1:], name="image"),
        keras.layers.Flatten(),
        keras.layers.Dense(16 if args.quick else 128, "relu"),
        keras.layers.Dense(int(y.max()) + 1, "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=64, epochs=20, verbose=0)

bayes = ctk.ConnectivityLaplace(model, method="kronecker")
bayes.fit(x, y, validation_data=validation, verbose=0)
# [end:train]

# [start:distil]
fast = bayes.distill(x, validation_data=validation, verbose=0)

print(f"Rank correlation with the posterior: {fast.fidelity.rank_correlation.near:.2f}")
for name, each in (("Network", model), ("Posterior", bayes), ("Distilled", fast)):
    print(f"{name}: test NLL {each.evaluate(x_new, y_new, verbose=0):.3f}")
# [end:distil]

with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    # [start:export]
    fast.conformalize(*calibration, verbose=0)
    fast.export(folder / "model.tflite", format="litert", coverage=0.95, verbose=False)

    size = (folder / "model.tflite").stat().st_size
    print(
        f"The file has {size / 1e3:.0f} kB, and the weights {4 * model.count_params() / 1e3:.0f} kB"
    )
    # [end:export]
    np.savez(folder / "new.npz", x=x_new, y=y_new)
    device = [sys.executable, Path(__file__).with_name("phone.py")]
    print(subprocess.check_output(device, cwd=folder, text=True), end="")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
left.loglog(*(each.uncertainty(x_new[:1000]).epistemic + 1e-4 for each in (bayes, fast)), ".", ms=2)
left.axline((0.01, 0.01), (0.1, 0.1), color="black", linestyle=":")
left.set(xlabel="epistemic uncertainty of the posterior", ylabel="of the distilled model")
ctk.plots.coverage(fast, x_new, y_new, label="sets", ax=right)
figure.savefig(args.figure, dpi=100)
