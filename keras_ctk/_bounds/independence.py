"""The two signs, which the data itself can show, that held-out examples are not independent.

Inputs of few possible values also repeat by chance. So a sign is refused only where chance cannot
explain it, and is otherwise a warning.
"""

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._data.examples import Examples
from keras_ctk._data.fingerprint import hashes
from keras_ctk._data.seen import Seen

_TOLERATED_SHARE, _MIN_DISTINCT = 0.01, 16


def check_not_repeated(keys: Array) -> None:
    """Checks the hashes of data that was cut off by `steps`, and may have gone round twice."""
    distinct = np.unique(keys)
    if len(distinct) < (1 - _TOLERATED_SHARE) * len(keys):
        record = Seen.of([keys]).recent
        is_tiled = len(distinct) >= _MIN_DISTINCT and record.size < int(
            np.sum(keys <= record.limit)
        )
        _refuse_or_warn(
            is_tiled,
            f"Only {len(distinct):,} of the {len(keys):,} held-out examples differ. Data that "
            "repeats gives no valid bound or guarantee: leave out `repeat()`, or lower `steps`.",
        )


def check_not_seen(unseen: Array, seen: Array) -> None:
    """Checks the hashes of the held-out inputs against those of `prior_data`."""
    if (share := np.isin(unseen, seen).mean()) > _TOLERATED_SHARE:
        _refuse_or_warn(
            Seen.of([seen]).share_of(Seen.of([unseen])) > 0,
            f"{share:.0%} of the held-out inputs are in `prior_data` too. Examples that the model "
            "was trained on give no valid bound: pass ones that it has never seen.",
        )


def input_hashes(examples: Examples) -> Array:
    return np.concatenate([hashes(batch.x) for batch in examples])


def _refuse_or_warn(is_certain: bool, message: str) -> None:
    if is_certain:
        raise ValueError(message)
    warn(message)
