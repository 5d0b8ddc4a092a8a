"""The two signs of dependent examples that can be seen in the data."""

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._data.examples import Examples
from keras_ctk._data.fingerprint import hashes

# Inputs of few possible values repeat by chance, so these are warnings and not errors.
_MOST_REPEATED = 0.01


def warn_if_repeated(unseen: Examples) -> None:
    """For data that was cut off by `steps`, which may have gone round more than once."""
    distinct = len(np.unique(_inputs(unseen)))
    if distinct < (1 - _MOST_REPEATED) * unseen.count:
        warn(
            f"Only {distinct:,} of the {unseen.count:,} held-out inputs differ. If the data "
            "repeats, the bounds are invalid: leave out `repeat()`, or lower `steps`."
        )


def warn_if_seen(unseen: Examples, seen: Examples) -> None:
    share = np.isin(_inputs(unseen), _inputs(seen)).mean()
    if share > _MOST_REPEATED:
        warn(
            f"{share:.0%} of the held-out inputs are in `prior_data` too. If the model was trained "
            "on those examples, the bounds are invalid: pass ones that it has never seen."
        )


def _inputs(examples: Examples) -> Array:
    return np.concatenate([hashes(batch.x) for batch in examples])
