"""Learn a second task without forgetting the first, by Elastic Weight Consolidation."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="mnist")
epochs, strengths = (6, [0, 100]) if args.quick else (15, [0, 10, 100, 1000, 10_000])

# [start:first]
train, unseen = image_sets.load(args.dataset, args.data_dir, most=8000)
validation, test = image_sets.split(unseen, len(unseen[1]) // 3)


def turned(data):
    """The second task: the same classes, in images that are turned by a quarter."""
    return np.rot90(data[0], axes=(1, 2)), data[1]


keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input(train[0].shape[1:]),
        keras.layers.Flatten(),
        keras.layers.Dense(256, "relu"),
        keras.layers.Dense(int(train[1].max()) + 1, "softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(*train, batch_size=64, epochs=epochs, verbose=0)
first_weights = model.get_weights()
# [end:first]


def accuracies(data):
    """On the first task and on the second."""
    return [np.mean(model(x).numpy().argmax(1) == y) for x, y in (data, turned(data))]


print("After the first task: {:.1%} on it, {:.1%} on the second\n".format(*accuracies(test)))

# [start:second]
scores, results = {}, {}
for strength in strengths:
    model.set_weights(first_weights)
    ewc = ctk.EWC(model, strength=strength)
    ewc.compile("adam", "sparse_categorical_crossentropy")
    ewc.consolidate(*train)  # The last time that the first task's data is needed.
    ewc.fit(*turned(train), batch_size=64, epochs=epochs, verbose=0)
    scores[strength], results[strength] = np.mean(accuracies(validation)), accuracies(test)
best = max(scores, key=scores.get)
# [end:second]

print("strength   first  second")
for strength, (first, second) in results.items():
    note = "  chosen on validation data" if strength == best else ""
    print(f"{strength:>8}{first:>8.1%}{second:>8.1%}{note}")
figure, ax = plt.subplots(figsize=(6, 3.2), layout="constrained")
ax.plot(list(map(str, results)), list(results.values()), "o-", label=["first task", "second task"])
ax.set(xlabel="strength (0 is plain training)", ylabel="test accuracy after both")
ax.legend()
figure.savefig(args.figure, dpi=100)
