"""Labels and weights, matched to a model's outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest
from keras_ctk._data.batch import Batch, absent
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.labels import blanked
from keras_ctk._network.heads import Head
from keras_ctk._network.masks import unmarked_padding
from keras_ctk._network.signature import Signature


@dataclass(frozen=True)
class Labeller:
    """Gives a batch, for each head, labels as (B, T, K) and weights as (B, T, 1)."""

    signature: Signature
    likelihoods: Sequence[Likelihood]
    class_weight: Mapping[int, float] | None = None
    optional: bool = False
    """Whether data without labels is taken, for computations that do not read them."""
    factors: Sequence[Array] | None = None
    """For each head, a factor on the weight of each of its units."""

    def __post_init__(self) -> None:
        if self.class_weight is None:
            return
        if len(self.likelihoods) > 1:
            raise ValueError(
                "`class_weight` is for models with one output. Pass `sample_weight`, with an "
                "array for each output."
            )
        classes = range(max(self.signature.heads[0].width, 2))
        if not isinstance(self.class_weight, Mapping) or not all(
            index in classes and 0 <= weight < np.inf for index, weight in self.class_weight.items()
        ):
            raise ValueError(
                f"`class_weight` must be a dict from classes in {classes} to weights of 0 or more; "
                f"got {self.class_weight!r}."
            )

    def __call__(self, batch: Batch) -> Batch:
        heads, dtype = self.signature.heads, self.signature.dtype.name
        weights, shapes = weights_by_head(batch, heads), self.signature.output_shapes(batch.x)
        labelled = Batch(batch.x, [], [])
        unlabelled = self.optional and absent(batch.y)
        for n, y in enumerate([None] * len(heads) if unlabelled else labels_by_head(batch, heads)):
            likelihood = self.likelihoods[n]
            width = 1 if heads[n].positions_last or not shapes[n] else shapes[n][-1]
            if y is None:
                present = np.ones((batch.size, math.prod(shapes[n]) // width, 1))
                targets = 0 * present
            else:
                positions = math.prod(shapes[n]) // width
                _require_marked_padding(heads[n], likelihood, weights[n], positions)
                targets, present = self._targets(n, batch.x, y, weights[n], shapes[n], width)
            weight = present * _positions(weights[n], present.shape)
            if self.class_weight is not None:
                table = np.array([self.class_weight.get(k, 1.0) for k in range(max(width, 2))])
                weight = weight * table[likelihood.classes(targets)]
            if self.factors is not None:
                weight = weight * self.factors[n]
            # Labels such as timestamps have digits that the network's float32 would lose.
            labelled.y.append(targets.astype(dtype if likelihood.classifies else np.float64))
            labelled.weight.append(weight.astype(dtype))
        return labelled

    def _targets(
        self, head: int, x: Nest, y: Array, weight: Array | None, *form: Any
    ) -> tuple[Array, Array]:
        """A label under a zero weight or the model's mask may be anything."""
        targets = self.likelihoods[head].targets
        y = y if weight is None else blanked(y, weight > 0)
        try:
            return targets(y, *form)
        except ValueError:
            return targets(blanked(y, self.signature.masks(x)[head].numpy() > 0), *form)


def _require_marked_padding(
    head: Head, likelihood: Likelihood, weight: Array | None, positions: int
) -> None:
    by_weight = weight is not None and weight.ndim > 1 and weight[0].size == positions
    if head.lost_mask and not by_weight and likelihood.ignore_class is None:
        remedy = "For a posterior that an earlier release saved, a new `fit` may be enough."
        raise unmarked_padding(f"the output {head.name!r}", head.lost_mask, remedy)


def require_labels(batch: Batch) -> None:
    if absent(batch.y):
        raise ValueError("There are no labels. Pass `y`, or data that yields `(x, y)`.")


def labels_by_head(batch: Batch, heads: Sequence[Head]) -> list[Array]:
    require_labels(batch)
    return for_each_head("y", batch.y, heads, shared=False)


def weights_by_head(batch: Batch, heads: Sequence[Head]) -> list[Any]:
    """Returns each head's sample weights, or None for a head that has none."""
    given = None if absent(batch.weight) else batch.weight
    return for_each_head("sample_weight", given, heads, shared=True)


def counted_labels(batch: Batch, heads: Sequence[Head]) -> list[Array]:
    """Returns each head's labels, with 0 in place of those whose weight is 0."""
    pairs = zip(labels_by_head(batch, heads), weights_by_head(batch, heads), strict=True)
    return [y if weight is None else blanked(y, weight > 0) for y, weight in pairs]


def for_each_head(name: str, value: Nest, heads: Sequence[Head], *, shared: bool) -> list[Any]:
    """Match a dict to the heads by name and a list by position. `shared` lets one serve all."""
    names = [head.name for head in heads]
    if isinstance(value, Mapping) and set(names) <= set(value):
        return [value[head] for head in names]
    if shared and not tf.nest.is_nested(value):
        return [value] * len(heads)
    leaves = tf.nest.flatten(value)
    paths = {path for path, _ in keras.tree.flatten_with_path(value)}
    keyed = any(isinstance(key, str) for path in paths for key in path)
    misnamed = keyed and len(heads) > 1 and paths != {head.path for head in heads}
    if len(leaves) != len(heads) or misnamed:
        raise ValueError(
            f"`{name}` needs one entry for each of the model's outputs, {names}, in their "
            f"structure; got {sorted(map(str, paths)) if keyed else len(leaves)}. If an output was "
            "not trained on, pass a `keras.Model` of the same inputs without it."
        )
    return leaves


def _positions(weight: Array | None, shape: tuple[int, ...]) -> Array:
    if weight is None:
        return np.ones(())
    if weight[0].size not in (1, shape[1]):
        raise ValueError(
            f"`sample_weight` has {weight[0].size} numbers for each example. Pass one for each "
            f"example, or one for each of its {shape[1]} positions."
        )
    return weight.reshape(len(weight), -1, 1).astype(np.float64)


def compiled_losses(model: keras.Model, heads: list[Head]) -> list[Any]:
    """Returns each head's loss, or None. Without one, `model.loss` is a method of the class."""
    loss = vars(model).get("loss")
    if isinstance(loss, Mapping) and set(loss) < {head.name for head in heads}:
        loss = {head.name: loss.get(head.name) for head in heads}
    return list(map(_loss_object, for_each_head("loss", loss, heads, shared=True), heads))


def _loss_object(loss: Any, head: Head) -> Any:
    if isinstance(loss, str) and loss.lower() in ("crossentropy", "ce"):  # As `compile` reads them.
        loss = "binary_crossentropy" if head.width == 1 else "categorical_crossentropy"
    return None if loss is None else keras.losses.get(loss)
