"""Spend a budget of labels on the examples that teach a classifier most."""

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="mnist")
rounds, size = (2, 40) if args.quick or args.dataset is None else (7, 100)

# [start:train]
(pool, answers), test = image_sets.load(args.dataset, args.data_dir, most=10_000)

keras.utils.set_random_seed(0)
hidden, head = keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")
model = keras.Sequential([keras.Input(pool.shape[1:]), keras.layers.Flatten(), hidden, head])
model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["acc"])
initial = model.get_weights()


def train(labelled):
    model.set_weights(initial)
    model.fit(pool[labelled], answers[labelled], epochs=25, verbose=0)
    return model.evaluate(*test, verbose=0)[1]
    # [end:train]


# [start:loop]
labelled = np.arange(size)
chosen = [train(labelled)]
for _ in range(rounds):
    bayes = ctk.ConnectivityLaplace(model, method="kronecker", prior_scale=0.3)
    bayes.fit(pool[labelled], answers[labelled], verbose=0)

    rest = np.setdiff1d(np.arange(len(pool)), labelled)
    picks = rest[bayes.select(pool[rest], size, verbose=0)]  # A person would now label these.

    labelled = np.concatenate([labelled, picks])
    chosen.append(train(labelled))
# [end:loop]

counts = size * np.arange(1, rounds + 2)
at_random = chosen[:1] + [train(np.arange(count)) for count in counts[1:]]
for count, ours, theirs in zip(counts, chosen, at_random, strict=True):
    print(f"{count} labels: {ours:.1%} right if selected, {theirs:.1%} if random")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
left.plot(counts, chosen, "o-", label="select")
left.plot(counts, at_random, "o-", label="random")
left.set(xlabel="labels", ylabel="test accuracy")
left.legend()
right.imshow(np.block([list(row) for row in np.split(pool[picks[:24], ..., 0], 4)]), "gray_r")
right.set(xlabel="the last round's first picks", xticks=[], yticks=[])
figure.savefig(args.figure, dpi=100)
