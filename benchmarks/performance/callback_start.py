"""What `CSCallback()` adds to a first `fit`, over the time of Keras's own first training step.

Each model runs in a new process, for two epochs of 512 examples. Keras's time includes tracing. The
callback's time is all that it takes in the whole `fit`. Its start is that time without two warm
measurements, which leaves tracing and the self-checks. The tiny BERT needs KerasHub.
"""

import json
import subprocess
import sys
import time

import keras
import numpy as np

from benchmarks.performance import _workloads
from benchmarks.performance._callback_cost import Timed
from benchmarks.shared import images

EXAMPLES = 512


def bert(args):
    import keras_hub

    backbone = keras_hub.models.BertBackbone(1000, 2, 2, 32, 64, max_sequence_length=32)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=None)
    tokens = np.random.default_rng(0).integers(1, 1000, (EXAMPLES, 32), "int32")
    x = {"token_ids": tokens, "segment_ids": 0 * tokens, "padding_mask": tokens > 0}
    return _workloads.Workload(model, (x, tokens[:, 0] % 2), (), (), 32)


WORKLOADS = {**_workloads.WORKLOADS, "bert": bert}


def measure(work):
    data = keras.tree.map_structure(lambda each: each[:EXAMPLES], work.train)
    first = keras.tree.map_structure(lambda each: each[: work.batch_size], data)
    start = time.perf_counter()
    work.model.fit(*first, batch_size=work.batch_size, verbose=0)
    own, callback = time.perf_counter() - start, Timed()
    work.model.fit(*data, batch_size=work.batch_size, epochs=2, verbose=0, callbacks=[callback])
    whole, warm = sum(map(sum, callback.seconds.values())), callback.seconds["on_epoch_end"][-1]
    figures = {"keras": own, "callback": whole, "warm": warm, "start": (whole - 2 * warm) / own}
    return {name: round(value, 2) for name, value in figures.items()}


def main():
    parser = images.parser(__doc__)
    parser.add_argument("resnet20", help="a Keras file of a ResNet-20 for CIFAR-10")
    parser.add_argument("--only", choices=WORKLOADS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(WORKLOADS[args.only](args))))
        return
    command = [sys.executable, "-m", "benchmarks", "callback_start", *sys.argv[1:], "--only"]
    figures = {name: json.loads(subprocess.check_output([*command, name])) for name in WORKLOADS}
    images.record("callback_start", figures)
