"""Automate the cases that are safe at a 1% risk, send the rest to a person, and serve that."""

import tempfile

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="fashion_mnist")
# Showing a risk of 1% takes 597 examples without an error, and the small sets have fewer.
risk = 0.1 if args.quick or args.dataset is None else 0.01

# [start:train]
(x, y), unseen = image_sets.load(args.dataset, args.data_dir, most=30_000)
(x, y), validation = image_sets.split((x, y), len(y) * 9 // 10)
calibration, (x_new, y_new) = image_sets.split(unseen, len(unseen[1]) // 2)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input(x.shape[1:]),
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

# [start:decide]
bayes.conformalize(*calibration, verbose=0)

probabilities = bayes.predict(x_new, verbose=0)
wrong = probabilities.argmax(1) != y_new
automatic = bayes.accept(x_new, risk, verbose=0)
print(f"All {len(y_new):,} new cases: {wrong.mean():.1%} wrong")
share, error = automatic.mean(), wrong[automatic].mean()
print(f"Automated at a risk of {risk:.0%}: {share:.0%} of them, {error:.1%} wrong")

sets = bayes.predict_set(x_new, 0.95, verbose=0)
held = sets[np.arange(len(y_new)), y_new]
for name, rows in (("All", slice(None)), ("For a person", ~automatic)):
    size = sets[rows].sum(1).mean()
    print(f"{name}: {size:.1f} classes in a 95% set, right in {held[rows].mean():.1%}")
# [end:decide]

# [start:serve]
with tempfile.TemporaryDirectory() as folder:
    bayes.export(folder, verbose=False, coverage=0.95, risk=risk)
    served = tf.saved_model.load(folder)
    answers = served.serve(x_new[:256])
print("Served:", sorted(answers))
# [end:serve]

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
ctk.plots.risk_coverage(probabilities, y_new, label="new cases", ax=left)
left.axhline(risk, color="black", linestyle=":", label="the risk asked for")
left.axvline(automatic.mean(), color="gray", linestyle="--", label="the share automated")
left.legend(fontsize="small")
ctk.plots.coverage(bayes, x_new, y_new, label="sets", ax=right)
figure.savefig(args.figure, dpi=100)
