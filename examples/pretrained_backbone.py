"""Uncertainty for a new head on a pretrained ResNet-18, saved and served."""

import sys
import tempfile
from pathlib import Path

import command_line
import image_sets
import keras
import matplotlib.pyplot as plt
import numpy as np
import resnet18
import tensorflow as tf

import keras_ctk as ctk

args = command_line.parse(__doc__, __file__, dataset="cifar10")
splits = image_sets.load(args.dataset, args.data_dir, most=2400)
(x, y), unseen = ((np.broadcast_to(x, (*x.shape[:3], 3)), y) for x, y in splits)
validation, (x_test, y_test) = image_sets.split(unseen, len(unseen[1]) // 3)
scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)

keras.utils.set_random_seed(0)
if args.quick or args.offline:
    print("A small backbone with random weights stands in for the pretrained one.")
    backbone = resnet18.backbone(x.shape[1:], 32, widths=(16, 32), blocks=1)
else:
    try:
        backbone = resnet18.pretrained(x.shape[1:], size=64)
    except OSError:
        sys.exit("Cannot download the backbone's weights. Pass --offline to do without them.")

# [start:train]
head = keras.Sequential([keras.layers.Dense(int(y.max()) + 1, "softmax")], name="head")
head.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
head.fit(backbone.predict(x, verbose=0), y, batch_size=128, epochs=30, verbose=0)
model = keras.Model(backbone.input, head(backbone.output))

bayes = ctk.ConnectivityLaplace(model, subset="last_layer")
bayes.fit(x, y, validation_data=validation, verbose=0)
print(f"{bayes.report.num_weights:,} of {model.count_params():,} weights are uncertain")
# [end:train]

# [start:serve]
bayes.save(folder / "posterior.keras")
loaded = keras.saving.load_model(folder / "posterior.keras")
loaded.export(folder / "served", verbose=False)

# From here on only TensorFlow is needed.
served = tf.saved_model.load(folder / "served")
answers = {name: value.numpy() for name, value in served.serve(x_test).items()}
print("The server returns", ", ".join(sorted(answers)))
# [end:serve]

# [start:use]
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for name, p in (
    ("network", model.predict(x_test, verbose=0)),
    ("served", answers["probabilities"]),
):
    print(f"{name:<8} test NLL {ctk.metrics.NegativeLogLikelihood()(y_test, p):.3f}")
    ctk.plots.reliability(p, y_test, num_bins=10, label=name, ax=left)

correct = (answers["probabilities"].argmax(1) == y_test)[answers["total"].argsort()]
surer = correct[: len(correct) // 2]
print(f"Accuracy: {correct.mean():.1%} on all, {surer.mean():.1%} on the surer half")
# [end:use]

answered = np.arange(1, len(correct) + 1)
right.plot(answered / len(correct), correct.cumsum() / answered)
right.set(xlabel="share answered, surest first", ylabel="accuracy")
figure.savefig(args.figure, dpi=100)
scratch.cleanup()
