"""Watch a deployed classifier's inputs, and raise an alarm without labels when they drift."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np
import scipy.stats

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="fashion_mnist")

# [start:train]
(x, y), unseen = image_sets.load(args.dataset, args.data_dir, most=20_000)
validation, (x_new, y_new) = image_sets.split(unseen, len(unseen[1]) * 2 // 5)

keras.utils.set_random_seed(0)
hidden, head = keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")
model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Flatten(), hidden, head])
model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=64, epochs=15, verbose=0)

bayes = ctk.ConnectivityLaplace(model, method="kronecker")
bayes.fit(x, y, validation_data=validation, verbose=0)
# [end:train]

# [start:watch]
rng, rows = np.random.default_rng(0), []
for day, cases in enumerate(np.array_split(np.arange(len(y_new)), 20), 1):
    glare = 0.04 * max(day - 10, 0)  # After day 10, the camera slowly fails.
    images = np.clip(x_new[cases] + glare * rng.random(x_new[cases].shape), 0, 1)

    flagged = bayes.familiarity(images, verbose=0) < 0.05
    limit = scipy.stats.binom.ppf(0.999, len(cases), 0.05) / len(cases)

    right = bayes.predict(images, verbose=0).argmax(1) == y_new[cases]  # Unknown in practice.
    rows.append((day, flagged.mean(), limit, right.mean()))
# [end:watch]

days, shares, limits, accuracies = np.transpose(rows)
print(f"Days 1 to 10: {shares[:10].mean():.1%} flagged, {accuracies[:10].mean():.1%} right")
for day, share, limit, accuracy in [row for row in rows if row[1] > row[2]][:1] + rows[-1:]:
    print(f"Day {day}: {share:.1%} flagged, against a limit of {limit:.1%}; {accuracy:.1%} right")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
left.plot(days, shares, "o-", label="p < 0.05")
left.plot(days, limits, ":", color="black", label="alarm above this")
left.set(xlabel="day", ylabel="share of the inputs flagged", xticks=days[1::2])
left.legend()
right.plot(days, accuracies, "o-", color="gray")
right.set(xlabel="day", ylabel="accuracy, which needs labels", xticks=days[1::2])
figure.savefig(args.figure, dpi=100)
