"""Keep a deployed classifier's coverage while its inputs drift, with an alarm and late labels."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="fashion_mnist")

# [start:train]
(x, y), unseen = image_sets.load(args.dataset, args.data_dir, most=20_000)
validation, rest = image_sets.split(unseen, len(unseen[1]) // 5)
calibration, (x_new, y_new) = image_sets.split(rest, len(rest[1]) // 4)

keras.utils.set_random_seed(0)
hidden, head = keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")
model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Flatten(), hidden, head])
model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=64, epochs=15, verbose=0)

bayes = ctk.ConnectivityLaplace(model, method="kronecker")
bayes.fit(x, y, validation_data=validation, verbose=0)
bayes.conformalize(*calibration, verbose=0)
# [end:train]

# [start:watch]
monitor = ctk.Monitor(bayes, coverage=0.9)
days = np.array_split(np.arange(len(y_new)), 30)
rng, statuses, fixed, right = np.random.default_rng(0), [], [], []
for day, ids in enumerate(days):
    glare = 0.04 * np.clip(day - 9, 0, 10)  # From the 11th day to the 20th, the camera gets worse.
    images = np.clip(x_new[ids] + glare * rng.random(x_new[ids].shape), 0, 1)

    issued = monitor.predict(images, ids, verbose=0)  # `issued.set` is the answer to serve.
    if day > 0:  # Yesterday's labels arrive.
        monitor.observe(days[day - 1], y_new[days[day - 1]])
    statuses.append(monitor.status())

    # These two are only for comparison.
    fixed.append(bayes.predict_set(images, 0.9)[np.arange(len(ids)), y_new[ids]].mean())
    right.append(np.mean(issued.prediction.argmax(1) == y_new[ids]))
# [end:watch]

for name in ("input_alarm", "error_alarm"):
    raised = [day for day, status in enumerate(statuses, 1) if getattr(status, name)]
    print(f"{name}: " + (f"raised on day {raised[0]}" if raised else "not raised"))
for day in (10, 20, 30):
    status = statuses[day - 1]
    print(
        f"Day {day}: coverage {status.recent_coverage:.0%} with {status.recent_width:.1f} classes "
        f"in a set, and {fixed[day - 1]:.0%} without the monitor; "
        f"accuracy {right[day - 1]:.0%}, estimated as {status.estimated_accuracy:.0%}"
    )

figure, axes = plt.subplots(3, figsize=(8, 5.5), sharex=True, layout="constrained")
ctk.plots.monitor(monitor, axes=axes)
axes[0].plot([each.predicted for each in statuses], fixed, "C3.", label="without the monitor")
axes[0].legend(fontsize="small")
figure.savefig(args.figure, dpi=100)
