"""Fine-tunes a pretrained text encoder with LoRA, and serves its guaranteed answers for strings.

It needs KerasHub, and a CSV file with the columns `text` and `label`.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import keras_hub
import numpy as np
import pandas as pd
import tensorflow as tf

import keras_ctk as ctk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", type=Path, help="a file with the columns text and label")
parser.add_argument(
    "--preset",
    default="hf://sentence-transformers/all-MiniLM-L6-v2",
    help="a name on a model hub, or a folder",
)
parser.add_argument("--count", type=int, default=300, help="the examples in each of four parts")
parser.add_argument("--length", type=int, default=40, help="the most tokens in a text")
args = parser.parse_args()
keras.utils.set_random_seed(0)

table = pd.read_csv(args.csv, usecols=["text", "label"]).dropna().drop_duplicates("text")
if len(table) < 4 * args.count:
    parser.error(f"The file has {len(table)} distinct texts. Pass a --count of a quarter of that.")
table = table.sample(4 * args.count, random_state=0)
labels, names = pd.factorize(table["label"], sort=True)
parts = np.split(np.arange(len(table)), 4)
train, validation, calibration, test = ((list(table["text"].iloc[n]), labels[n]) for n in parts)

# [start:tune]
task = keras_hub.models.TextClassifier.from_preset(args.preset, num_classes=len(names))
task.preprocessor.sequence_length = args.length
task.backbone.enable_lora(4)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
task.compile(keras.optimizers.Adam(5e-3), loss, jit_compile=False)
task.fit(*train, batch_size=32, epochs=5, verbose=0)
# [end:tune]

# [start:fit]
bayes = ctk.ConnectivityLaplace(task)
bayes.fit(*train, validation_data=validation, verbose=0)
print(f"{bayes.report.num_weights:,} of {task.count_params():,} weights are uncertain")
fast = bayes.distill(train[0], validation_data=validation, verbose=0)
print(f"The network's test NLL is {loss(test[1], task.predict(test[0], verbose=0)):.3f}")
print(f"The distilled posterior's is {fast.evaluate(*test, verbose=0):.3f}")
# [end:fit]

with tempfile.TemporaryDirectory() as folder:
    # [start:serve]
    fast.conformalize(*calibration, verbose=0)
    fast.export(folder, coverage=0.9, familiarity=True, verbose=False)

    served = tf.saved_model.load(folder)
    answers = served.serve(tf.constant(test[0]))
    sets = answers["set"].numpy()
    print(f"The set has the right class for {sets[np.arange(len(sets)), test[1]].mean():.0%}")
    print(f"It has exactly one class for {np.mean(sets.sum(1) == 1):.0%}")

    texts = ["a warm , funny and moving film .", "Le serveur ne répond pas à la requête."]
    for text, p in zip(texts, served.serve(tf.constant(texts))["familiarity"], strict=True):
        print(f"Familiarity {p:.3f}: {text}")
    # [end:serve]
