"""Several predictors as one, with equal weights."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Nest
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._likelihoods.mixture import joined, mixture_of, of_member
from keras_ctk._posterior.predictor import Answer, Predictor, Query, concatenate


class MixturePredictor:
    """It answers as a `Predictor` does. An answer holds each member's, and the mixed prediction.

    Attributes:
        linear: The first member's, for the inputs and outputs that all of them share.
    """

    def __init__(self, members: Sequence[Predictor]) -> None:
        self.members, self.linear = members, members[0].linear
        heads = zip(*(each.likelihoods for each in members), strict=True)
        self.likelihoods = list(map(mixture_of, heads))

    def check_routes(self) -> None:
        for each in self.members:
            each.check_routes()

    def check_unchanged(self) -> None:
        for each in self.members:
            each.check_unchanged()

    def check_memory(self, query: Query, count: int) -> None:
        for each in self.members:
            each.check_memory(query, count * len(self.members))

    def stream(
        self, query: Query, batches: Iterable[Batch], most: int
    ) -> Iterator[tuple[Batch, Answer]]:
        """In the pieces that the member who needs the most memory can take."""
        for large in rebatch(batches, most):
            size = min(each.batch_size(query, large.x, most) for each in self.members)
            for batch in rebatch([large], size):
                streams = (each.stream(query, [batch], size) for each in self.members)
                answers = [concatenate([answer for _, answer in each]) for each in streams]
                yield batch, tf.nest.map_structure(np.asarray, self._mixed(answers))

    def __call__(self, query: Query, x: Nest, most: int) -> Answer:
        return self._mixed([each(query, x, most) for each in self.members])

    def state(self) -> tuple[Any, ...]:
        return tuple(each.state() for each in self.members)

    def answer(self, query: Query, x: Nest, *states: Any) -> Answer:
        pairs = zip(self.members, states, strict=True)
        return self._mixed([each.answer(query, x, *state) for each, state in pairs])

    def split(self, answer: Answer) -> list[Answer]:
        return [[of_member(head, m) for head in answer] for m in range(len(self.members))]

    def _mixed(self, answers: list[Answer]) -> Answer:
        found = []
        for likelihood, *members in zip(self.members[0].likelihoods, *answers, strict=True):
            mixed = likelihood.mix(members) if "prediction" in members[0] else {}
            found.append(joined(members) | mixed | {"mask": members[0]["mask"]})
        return found


AnyPredictor = Predictor | MixturePredictor
