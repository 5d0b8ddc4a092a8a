"""Checked examples as a dataset for Keras's own `evaluate`."""

from typing import Any

import keras
import tensorflow as tf

from keras_ctk._data.batch import Batch, absent, rebatch
from keras_ctk._data.examples import open_examples
from keras_ctk._data.pipelines import Expected, as_keras_batches


def evaluation_data(data: Any, expected: Expected, steps: int | None, size: int) -> tf.data.Dataset:
    """From an argument like `validation_data`. The result can be used any number of times."""
    examples = open_examples(data, expected, steps, size)
    if examples.arrays is not None:
        return tf.data.Dataset.from_tensor_slices(_parts(examples.arrays)).batch(size)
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


def _parts(batch: Batch) -> Any:
    given = (None if absent(part) else keras.tree.lists_to_tuples(part) for part in batch[:3])
    x, y, weight = given
    return (
        (x,) if y is None and weight is None else keras.utils.pack_x_y_sample_weight(x, y, weight)
    )
