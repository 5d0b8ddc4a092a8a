"""Training and validation data from the arguments of `fit`."""

import math
from typing import Any

from keras_ctk._base import arguments
from keras_ctk._data.batch import Batch
from keras_ctk._data.examples import Examples, open_examples
from keras_ctk._data.iterables import is_list_of_batches
from keras_ctk._data.pipelines import Expected
from keras_ctk._data.sources import from_arrays


def training_and_validation(
    data: tuple[Any, Any, Any],
    validation_data: Any,
    validation_split: float,
    expected: Expected,
    batch_size: int | None,
    steps: int | None,
    validation_steps: int | None,
) -> tuple[Examples, Examples | None]:
    """`data` is `(x, y, sample_weight)`. A split holds out the same examples as Keras's does."""
    examples = open_examples(data, expected, steps, batch_size, "steps_per_epoch")
    if not validation_split:
        return examples, open_validation(validation_data, expected, validation_steps, batch_size)
    if validation_data is not None or steps is not None or examples.given is None:
        raise ValueError(
            "`validation_split` is for arrays that are not shards, without `validation_data` or "
            "`steps_per_epoch`. Leave it out, and pass `validation_data`."
        )
    parts = split_arrays(examples.given, validation_split)
    first, last = (Examples(from_arrays(part, expected.preprocessing)) for part in parts)
    return first, last


def split_arrays(arrays: Batch, validation_split: float) -> tuple[Batch, Batch]:
    """Returns the examples that Keras trains on with this argument, and those it holds out."""
    count = arrays.size
    cut = math.floor(count * (1.0 - arguments.positive("validation_split", validation_split)))
    if not 0 < cut < count:
        raise ValueError(
            f"validation_split={validation_split} leaves no examples on one side, of {count}. "
            "Pass a fraction such as 0.1."
        )
    return arrays.take(slice(cut)), arrays.take(slice(cut, None))


def open_validation(
    data: Any, expected: Expected, steps: int | None, batch_size: int | None
) -> Examples | None:
    """Opens the argument `validation_data`, in which Keras reads a list as it does a tuple."""
    if isinstance(data, list) and not is_list_of_batches(data, expected):
        data = tuple(data)
    if data is None:
        return None
    return open_examples(data, expected, steps, batch_size, "validation_steps")
