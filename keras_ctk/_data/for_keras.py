"""Data as a dataset for Keras's own `fit`, `evaluate` and `predict`."""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._data.arrays import as_batch
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.examples import open_examples
from keras_ctk._data.pipelines import Expected, as_keras_batches
from keras_ctk._data.sources import is_stream


def evaluation_data(data: Any, expected: Expected, steps: int | None, size: int) -> tf.data.Dataset:
    """From an argument like `validation_data`. The result can be used any number of times."""
    if expected.preprocessing:  # The model's own `evaluate` applies it.
        unchanged = replace(expected.preprocessing, function=keras.utils.pack_x_y_sample_weight)
        expected = replace(expected, preprocessing=unchanged)
    examples = open_examples(data, expected, steps, size)
    if examples.given is not None:
        return tf.data.Dataset.from_tensor_slices(_parts(examples.given)).batch(size)
    if isinstance(data, tf.data.Dataset) and steps is None:
        return as_keras_batches(data, expected)
    # The last resort, since `from_generator` changes how the whole process allocates memory.
    like, count = _parts(examples.probe), 0
    specs = [tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype) for leaf in tf.nest.flatten(like)]
    for batch in rebatch(examples, size):
        pairs = zip(specs, tf.nest.flatten(_parts(batch)), strict=True)
        specs = [
            tf.TensorSpec(a.shape.most_specific_compatible_shape(b.shape), a.dtype)
            for a, b in pairs
        ]
        count += 1
    dataset = tf.data.Dataset.from_generator(
        lambda: map(_parts, rebatch(examples, size)),
        output_signature=tf.nest.pack_sequence_as(like, specs),
    )
    return dataset.apply(tf.data.experimental.assert_cardinality(count))


def preprocessed_data(
    data: tuple[Any, Any, Any], expected: Expected, size: int | None, shuffle: bool
) -> tf.data.Dataset | None:
    """Returns `(x, y, sample_weight)` as a preprocessed dataset, or None if it needs nothing."""
    x, preprocessing = data[0], expected.preprocessing
    if preprocessing is None:
        return None
    if isinstance(x, tf.data.Dataset):
        if data[1] is not None or data[2] is not None:
            raise ValueError(
                "`x` is a dataset, so labels and weights cannot be passed beside it. Have it yield "
                "`(x, y)` or `(x, y, sample_weight)`."
            )
        is_raw = preprocessing.applies_to(keras.utils.unpack_x_y_sample_weight(x.element_spec)[0])
        return x.map(preprocessing.function).prefetch(2) if is_raw else None
    if is_stream(x, expected, labelled=data[1] is not None):
        if preprocessing.reads_text:  # It may yield tokens, and the model itself refuses strings.
            return None
        raise ValueError(
            f"The model has a preprocessor, which cannot be applied to a {type(x).__name__}. Pass "
            "arrays or a `tf.data.Dataset`, or preprocess the inputs yourself and set "
            "`model.preprocessor = None`."
        )
    arrays = as_batch(*data, expected.count_in(x))
    if not preprocessing.applies_to(arrays.x):
        return None
    examples = tf.data.Dataset.from_tensor_slices(_parts(arrays))
    examples = examples.shuffle(arrays.size) if shuffle else examples
    return examples.batch(size or 32).map(preprocessing.function).prefetch(2)


def as_parts(batch: Batch) -> tuple[Any, Any, Any]:
    """Returns `(x, y, sample_weight)` as Keras takes them."""
    return keras.tree.lists_to_tuples(batch.parts)


def _parts(batch: Batch) -> Any:
    x, y, weight = as_parts(batch)
    return (
        (x,) if y is None and weight is None else keras.utils.pack_x_y_sample_weight(x, y, weight)
    )
