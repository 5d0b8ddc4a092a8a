"""Calibrate an overconfident image classifier, and flag unfamiliar inputs."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="fashion_mnist", unfamiliar="mnist")
epochs = 30 if args.quick else 60

# [start:train]
(x, y), unseen = image_sets.load(args.dataset, args.data_dir, most=6000)
validation, (x_test, y_test) = image_sets.split(unseen, len(unseen[1]) // 3)
_, (strange, _) = image_sets.load(args.unfamiliar, args.data_dir, most=1000)
if args.unfamiliar == args.dataset:
    strange = strange.swapaxes(1, 2)  # With only one set, lay its images on their side.

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input(x.shape[1:]),
        keras.layers.Flatten(),
        keras.layers.Dense(64, "relu"),
        keras.layers.Dense(64, "relu"),
        keras.layers.Dense(int(y.max()) + 1, "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)
# [end:train]

# [start:calibrate]
bayes = ctk.ConnectivityLaplace(model)
bayes.fit(x, y, validation_data=validation, verbose=0)
report = bayes.report
print(f"Method {report.method}, temperature {report.temperature:.2f}")
print("Class bias", np.round(report.class_bias, 1))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for name, scored in (("network", model), ("posterior", bayes)):
    p = scored.predict(x_test, verbose=0)
    print(
        f"{name:<9}  accuracy {np.mean(p.argmax(1) == y_test):.1%}"
        f"  NLL {ctk.metrics.NegativeLogLikelihood()(y_test, p):.3f}"
        f"  ECE {ctk.metrics.ExpectedCalibrationError()(y_test, p):.3f}"
        f"  AUROC {ctk.metrics.unfamiliar_auroc(scored, x_test, strange):.3f}"
    )
    ctk.plots.reliability(p, y_test, num_bins=10, label=name, ax=left)
# [end:calibrate]

# [start:flag]
for name, images in (("familiar", x_test), ("unfamiliar", strange)):
    p = bayes.familiarity(images, verbose=0)
    print(f"Flagged {np.mean(p < 0.05):.0%} of the {name} images")
    # [end:flag]
    right.hist(p, np.linspace(0, 1, 21), density=True, alpha=0.6, label=name)

right.axvline(0.05, color="black", linestyle=":", label="threshold")
right.set(xlabel="familiarity, a p-value", ylabel="density")
right.legend()
figure.savefig(args.figure, dpi=100)
