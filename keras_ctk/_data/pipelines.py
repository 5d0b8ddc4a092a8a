"""`tf.data` datasets: batching them, naming their parts, and telling whether they end."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_ctk._data.preprocessing import Preprocessing
from keras_ctk._data.workers import ALONE, Workers

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Expected:
    """What is known of a model's inputs, in the order of `tf.nest.flatten`.

    The shapes and names are those of the inputs after any `preprocessing`. Each of the `workers`
    may have a shard of the data.
    """

    shapes: tuple[Shape, ...] | None = None
    names: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    workers: Workers = ALONE

    @property
    def count(self) -> int | None:
        return None if self.shapes is None else len(self.shapes)

    def count_in(self, x: Any) -> int | None:
        """Returns how many inputs `x` should hold. A tuple of texts has one for each segment."""
        if self.preprocessing is None or not isinstance(x, list | tuple) or not x:
            return self.count
        if isinstance(x[0], str | bytes):
            return 1
        return len(x) if isinstance(x, tuple) else self.count

    def accepts(self, x: Any) -> bool:
        """Whether the model declares numeric inputs of these shapes."""
        leaves = tf.nest.flatten(x)
        if not self.names or len(leaves) != self.count:
            return False
        return all(
            tf.as_dtype(leaf.dtype) != tf.string
            and tf.TensorShape(shape[1:]).is_compatible_with(leaf.shape[1:])
            for leaf, shape in zip(leaves, self.shapes or (), strict=True)
        )


def as_keras_batches(dataset: tf.data.Dataset, expected: Expected) -> tf.data.Dataset:
    """A dataset of batched `x` or `(x, y[, weight])`, also from what `tfds.load` returns."""
    spec = dataset.element_spec
    if isinstance(spec, Mapping) and "label" in spec and "label" not in expected.names:
        dataset = _supervised(dataset, expected)
    spec = dataset.element_spec
    inputs = tf.nest.flatten(spec[0] if isinstance(spec, tuple) else spec)
    unbatched = any(leaf.shape.rank == 0 for leaf in tf.nest.flatten(spec))
    if expected.shapes is not None and len(inputs) == len(expected.shapes):
        unbatched |= all(map(_is_one_example, inputs, expected.shapes))
    if not unbatched:
        return dataset
    if not all(leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(spec)):
        raise ValueError(
            "The dataset is not batched, and its examples may differ in shape. Call "
            "`.padded_batch(32)` on it, or resize them and call `.batch(32)`."
        )
    return dataset.batch(32)


def never_ends(dataset: tf.data.Dataset) -> bool:
    """Whether the dataset is endless, or is drawn without limit from one that is."""
    cardinality = dataset.cardinality()
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        return bool(cardinality == tf.data.INFINITE_CARDINALITY)
    # `filter` and `unbatch` hide an earlier `repeat()`. No public API leads back to it.
    if type(dataset).__name__ in ("_TakeDataset", "_TakeWhileDataset"):
        return False
    sources: list[tf.data.Dataset] = getattr(dataset, "_inputs", list)()
    return bool(sources) and all(map(never_ends, sources))


def _is_one_example(spec: tf.TensorSpec, shape: Shape) -> bool:
    if spec.shape.rank != len(shape) - 1 or not spec.shape.is_compatible_with(shape[1:]):
        return False
    # Keras adds a missing last axis of length 1, so (None, ...) could still be a batch.
    return shape[-1] != 1 or spec.shape[0] is not None


def _supervised(dataset: tf.data.Dataset, expected: Expected) -> tf.data.Dataset:
    features = [name for name in dataset.element_spec if name != "label"]
    if expected.names and set(expected.names) <= set(features):
        return dataset.map(lambda row: ({name: row[name] for name in expected.names}, row["label"]))
    if len(features) > 1:
        features = [name for name in features if name in ("image", "text")]
    if len(features) != 1 or (expected.preprocessing is None and (expected.count or 1) > 1):
        raise ValueError(
            f"The dataset yields dicts with the keys {sorted(dataset.element_spec)}, and it is not "
            "clear which is the input. Load it with `as_supervised=True`, or map it to `(x, y)`."
        )

    def pair(row: dict[str, Any]) -> tuple[Any, Any]:
        return row[features[0]], row["label"]

    return dataset.map(pair)
