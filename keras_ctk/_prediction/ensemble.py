"""Running one or more predictors on batches, on tensors and in an export, all by one graph."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._data.batch import Batch, example_shapes, rebatch
from keras_ctk._data.run import SMALL_WORK, Feed, each
from keras_ctk._data.step import Step
from keras_ctk._likelihoods.base import Likelihood, domains
from keras_ctk._likelihoods.mixture import mixture_of
from keras_ctk._likelihoods.predictive import Prediction
from keras_ctk._likelihoods.scores import Scored
from keras_ctk._network.network import ALTERED
from keras_ctk._prediction.predictor import Predictor, Request
from keras_ctk._prediction.summaries import Result, Summary

_BYTES_WITH_DRAWS = 96
"""For each output: the sums over the draws, the results, the labels and the making of a set."""

Member = TypeVar("Member", bound=Predictor, covariant=True)
Results = list[list[Result]]
"""One result for each member of an ensemble, and within that for each head."""


class Ensemble(Generic[Member]):
    """Predictors for one task, with equal weights. A single posterior is an ensemble of one.

    Attributes:
        signature: The inputs and outputs, which all the members share.
        likelihoods: Each head's likelihood, for reading labels, which all members read alike.
        families: For each head, the family of the predictions that `mix` returns.
    """

    def __init__(self, *members: Member) -> None:
        self.members, self.signature = members, members[0].signature
        self.likelihoods = members[0].likelihoods
        heads = zip(*(member.likelihoods for member in members), strict=True)
        self.families = list(map(mixture_of, heads))

    def check_unchanged(self) -> None:
        for member in self.members:
            member.signature.check_unchanged()

    def check_memory(self, summary: Summary[Any], count: int) -> None:
        """Refuses this many examples if their results cannot be held together."""
        outputs = self.signature.output_size(self.signature.probe)
        for member in self.members:
            total = count * len(self.members)
            summary.check_memory(total, outputs, member.root_width, member.memory_budget)

    def check_kept(self, x: Nest, count: int, bytes_for_a_class: int) -> None:
        """Refuses to keep something for each of many classes, for `count` examples like `x`."""
        if not any(each.many_classes for each in self.likelihoods):
            return
        pairs = zip(self.likelihoods, self.signature.output_shapes(x), strict=True)
        numbers = count * sum(math.prod(shape) for each, shape in pairs if each.many_classes)
        arguments.within_budget(
            f"A result for every class of {count:,} inputs",
            numbers * bytes_for_a_class,
            max(self.members[0].memory_budget, SMALL_WORK),
            "Use `predict_top_k`, pass fewer inputs at a time",
        )

    def tensors(self) -> list[Nest]:
        """Returns, for each member, all the tensors that its graph reads."""
        return [(member.tensors(), list(member.calibrations)) for member in self.members]

    def stream(
        self,
        summary: Summary[Result],
        batches: Iterable[Batch],
        max_size: int,
        *,
        exact: bool = True,
        before_batch: Callable[[Batch], Batch] = lambda batch: batch,
    ) -> Iterator[tuple[Batch, Results[Result]]]:
        """Yields batches of up to `max_size` examples, with their results as NumPy arrays.

        `exact` is the field of `Request`. Each batch goes through `before_batch` just before it is
        computed on.
        """
        request = summary.request()._replace(exact=exact)
        steps = [_step(member, summary, request) for member in self.members]
        (first_step, first_tensors), *others = zip(steps, self.tensors(), strict=True)
        for _, alike in itertools.groupby(batches, lambda batch: example_shapes(batch.x)):
            first = next(alike)
            size = self._batch_size(summary, request, first.x, max_size)
            pieces = map(before_batch, rebatch(itertools.chain([first], alike), size))  # noqa: B031
            for batch, result in each(first_step, pieces, size, *first_tensors):
                rest = (r for step, own in others for _, r in each(step, [batch], size, *own))
                yield batch, self._checked([result, *rest])

    def in_graph(
        self, summary: Summary[Result], x: Nest, tensors: list[Nest] | None = None
    ) -> Results[Result]:
        """Returns the results for one batch of tensors, inside or outside a `tf.function`.

        They are differentiable in `x`. An export passes its variables in place of `self.tensors()`.
        """
        steps = (_step(member, summary, summary.request()) for member in self.members)
        pairs = zip(steps, tensors or self.tensors(), strict=True)
        return [step.without_xla(Feed(x), *own) for step, own in pairs]

    def on_tensors(self, summary: Summary[Result], x: Nest, max_size: int) -> Results[Result]:
        """Returns what `in_graph` does for any number of eager tensors, and checks the results."""
        pieces = in_pieces(x, self._batch_size(summary, summary.request(), x, max_size))
        return concatenate([self._checked(self.in_graph(summary, piece)) for piece in pieces])

    def mix(self, results: Results[Prediction]) -> list[Prediction]:
        """Returns each head's prediction, from the predictions of the members."""
        if len(results) == 1:
            return results[0]
        return [
            likelihood.mix(own)._replace(mask=own[0].mask, features=own[0].features, members=own)
            for likelihood, own in zip(self.likelihoods, zip(*results, strict=True), strict=True)
        ]

    def scored(self, labelled: Batch, predictions: Sequence[Prediction]) -> list[Scored]:
        """Returns each head's prediction as NumPy arrays of (B, T, K), beside its labels."""
        found = []
        heads = zip(self.families, predictions, labelled.y, labelled.weight, strict=True)
        for family, prediction, y, weight in heads:
            arranged = tf.nest.map_structure(functools.partial(_like_labels, y), prediction)
            found.append(Scored(family, arranged, y, weight * arranged.mask))
        return found

    def _batch_size(self, summary: Summary[Any], request: Request, x: Nest, max_size: int) -> int:
        """Refuses inputs that the model cannot take, or that the memory budget cannot hold."""
        for member in self.members:
            heads = member.likelihoods, member.signature.output_shapes(x)
            needed = prediction_bytes(summary, *heads, member.root_width, member.gives_draws)
            check_one_prediction(needed, member.memory_budget)
            max_size = member.batch_size(x, request, needed, max_size)
        return max_size

    def _checked(self, results: Results[Result]) -> Results[Result]:
        for member in self.members:
            member.signature.check_if_traced()
        if not all(_is_finite(head) for heads in results for head in heads):
            raise ValueError(
                "The model's outputs or gradients are NaN or infinite on some of these inputs. "
                "Check that they are scaled as they were in training. "
                f"{domains(self.likelihoods)}{ALTERED}"
            )
        return results


def prediction_bytes(
    summary: Summary[Any],
    likelihoods: Sequence[Likelihood],
    shapes: Sequence[tuple[int, ...]],
    root_width: int,
    gives_draws: bool,
) -> int:
    """Returns the memory for one example with outputs of these shapes, besides the network's."""
    sizes, draws = list(map(math.prod, shapes)), max(each.num_draws for each in likelihoods)
    whole = 24 * (root_width + summary.working_numbers(draws, sum(sizes)))
    with_draws = _BYTES_WITH_DRAWS if gives_draws and summary.takes_draws else whole
    pairs = zip(likelihoods, sizes, strict=True)
    return sum(size * (with_draws if each.many_classes else whole) for each, size in pairs)


def check_one_prediction(needed: float, budget: float) -> None:
    remedy = "Lower `num_samples`, use shorter or smaller inputs"
    arguments.within_budget("One prediction", needed, max(budget, SMALL_WORK), remedy)


def _step(member: Predictor, summary: Summary[Any], request: Request) -> Step:
    def summarise(feed: Feed, tensors: Nest, calibrations: Nest) -> list[Any]:
        moments = member.moments(feed.x, tensors, request)
        if request.classes:
            pairs = zip(moments, feed.extra, strict=True)
            moments = [each._replace(classes=classes) for each, classes in pairs]
        return list(map(summary, moments, member.signature.heads, member.likelihoods, calibrations))

    step = member.compile(summarise, request, (summary, *member.likelihoods))
    step.reads_extra = request.classes
    return step


def _like_labels(y: Array, tensor: Tensor) -> Array:
    return np.reshape(np.asarray(tensor, y.dtype), (*y.shape[:2], -1))


def _is_finite(result: Any) -> bool:
    """A distribution with heavy tails may have an infinite variance, but nothing may be NaN."""
    for name, field in result._asdict().items():
        for array in map(np.asarray, tf.nest.flatten(field)):
            if (np.isnan(array) if name in ("stddev", "aleatoric") else ~np.isfinite(array)).any():
                return False
    return True


def in_pieces(x: Nest, size: int) -> Iterator[Nest]:
    """Yields eager tensors `size` examples at a time."""
    for start in range(0, len(tf.nest.flatten(x)[0]), size):
        yield tf.nest.map_structure(lambda leaf, i=start: leaf[i : i + size], x)


def concatenate(batches: Sequence[Result]) -> Result:
    """Joins the results for several batches into tensors."""

    def join(*parts: Tensor) -> Tensor:
        if len({tuple(part.shape[1:]) for part in parts}) > 1:
            raise ValueError(
                "The outputs differ in length from batch to batch, so they cannot be returned as "
                "one array. Pad the inputs to one length, or predict one batch at a time."
            )
        return tf.concat(parts, 0)

    return tf.nest.map_structure(join, *batches)
