"""The default posterior of fine-tuned KerasHub models, beside its alternatives. Linux only.

It needs KerasHub and a model hub. Besides the images, the data folder needs `text/labelled.csv`,
with the columns `text` and `label`, and a `text/NAME.txt` of sentences for each foreign source.
The parts `cost`, `answers` and `vocabulary` need an idle machine. `quality` reads the files that
`cost` leaves, and each part resumes where it stopped.
"""

import importlib
import itertools
import json

from benchmarks.shared import images
from benchmarks.shared.timing import in_new_process

PARTS = ("cost", "quality", "answers", "vocabulary")


def call(module, function, *args):
    """Imports in the new process, so that `--help` works without KerasHub."""
    return getattr(importlib.import_module(f"{__package__}._{module}"), function)(*args)


def jobs(args):
    """Yields each row's name, and the arguments of `call` that measure it."""
    for seed, task in itertools.product(range(args.seeds), args.tasks):
        for step in ["fine_tuning", "fit"] * ("cost" in args.only):
            yield f"{task}, seed {seed}, {step}", ("pretrained_runs", step, args.data, task, seed)
        if "quality" in args.only:
            given = "pretrained_runs", "quality", args.data, task, seed
            yield f"{task}, seed {seed}, quality", given
    if "answers" in args.only:
        yield "four answers", ("language_models", "four_answers")
    if "vocabulary" in args.only:
        for classes in (12_500, 50_000):
            yield f"{classes} classes", ("language_models", "vocabulary", classes)


def main():
    parser = images.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tasks", nargs="+", default=["text", "images"])
    parser.add_argument("--seeds", type=int, default=3)
    path = images.RESULTS / "pretrained.json"

    def rows():
        return json.loads(path.read_text())["rows"] if path.exists() else {}

    for name, arguments in jobs(parser.parse_args()):
        if name not in rows():
            row = {name: in_new_process(call, *arguments)}
            print(row, flush=True)
            images.record("pretrained", {"rows": rows() | row}, show=False)
