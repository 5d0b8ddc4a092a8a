"""What a fit must share with an interrupted one in order to resume from its backup."""

import dataclasses
import os
from collections.abc import Iterator

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.backup import FolderBackup
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.fingerprint import digest, hashes
from keras_ctk._data.replicas import workers_of
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._posterior.prior import Prior

_MAY_CHANGE = ("memory_budget", "given_batch_size")
"""They do not change the result, and a fit that ran out of memory needs lower ones."""
_WITNESS_NUMBERS = 64


def backup_of(
    folder: str | os.PathLike[str],
    curvature: Curvature,
    options: PosteriorOptions,
    prior: Prior,
    method: str,
) -> FolderBackup:
    """Opens or starts the backup of a fit. That takes a pass over all of the data."""
    linear, (checksum, example) = curvature.linear, _checksum_and_example(curvature)
    settings = dataclasses.asdict(curvature.settings)
    named = {f"`{name}`": repr(each) for name, each in settings.items() if name not in _MAY_CHANGE}
    # The other variables are the states of random generators, which differ in each process.
    pure, known = linear.structure.pure, set(map(id, linear.model.weights))
    pairs = zip(pure.variables, linear.point.values, strict=True)
    weights = [value for variable, value in pairs if id(variable) in known]
    # A custom likelihood's "sample" depends on the order of the data.
    likelihoods = [(e.name, repr(e.get_config() | {"sample": 0})) for e in curvature.likelihoods]
    description = named | {
        "weights": digest([weights, linear.point.scale]),
        "data, labels or sample weights": checksum,
        "`subset`": list(map(int, linear.network.indices)),
        "`likelihood`": likelihoods,
        "`prior_scale` or `validation_data`": repr(prior),
        "`method`": options.method,
        'method under "auto", which depends on `memory_budget`': method,
        "`shift_mean`": options.shift_mean,
    }
    # Models with equal weights can differ in their layers, which their outputs show.
    outputs = np.concatenate([np.ravel(f) for f in linear.forward(linear.point, example.x).outputs])
    witness = np.array([each.sum() for each in np.array_split(outputs, _WITNESS_NUMBERS)])
    return FolderBackup(folder, workers_of(linear.replicas), description, witness)


def _checksum_and_example(curvature: Curvature) -> tuple[int, Batch]:
    """The example is the one with the least hash, so neither depends on the order of the data."""
    examples, size = curvature.examples, curvature.sizer.for_products()

    def summaries() -> Iterator[tuple[int, int, Batch]]:
        checksum, least = 0, None
        for batch in rebatch(examples.own(), size):
            found: Array = hashes(curvature.labeller(batch))
            checksum, row = checksum + int(found.sum(dtype=np.uint64)), int(found.argmin())
            if least is None or found[row] < least[0]:
                least = int(found[row]), batch.take(slice(row, row + 1))
        if least:
            yield checksum, *least

    parts = list(examples.workers.merged(summaries()))
    return sum(each[0] for each in parts) % 2**64, min(parts, key=lambda each: each[1])[2]
