"""Averages over stretches of a sequence of arrays, in bounded memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_ctk._base.types import Array


class Block(NamedTuple):
    """The mean of the items with these numbers."""

    numbers: list[int]
    mean: list[Array]


class Blocks:
    """Holds the means of at most `capacity` consecutive blocks, of about equal lengths."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: list[Block] = []

    def add(self, number: int, arrays: list[Array]) -> None:
        self._blocks.append(Block([number], arrays))
        if len(self._blocks) > self._capacity:
            lengths = np.array([len(each.numbers) for each in self._blocks])
            first = int(np.argmin(lengths[:-1] + lengths[1:]))
            self._blocks[first : first + 2] = [self._joined(first, first + 1)]

    def search(self, loss: Callable[[Block], float]) -> None:
        """Call `loss` on stretches, moving either end for as long as that lowers it."""
        last, tried = len(self._blocks) - 1, dict[tuple[int, int], float]()

        def around(start: int, end: int) -> Iterator[tuple[int, int]]:
            moves = (start, end), (start - 1, end), (start + 1, end), (start, end - 1)
            return (each for each in (*moves, (start, end + 1)) if 0 <= each[0] <= each[1] <= last)

        def loss_of(ends: tuple[int, int]) -> float:
            if ends not in tried:
                tried[ends] = loss(self._joined(*ends))
            return tried[ends]

        best, earlier = (last // 2, last), None
        while self._blocks and best != earlier:
            better = (each for each in around(*best) if loss_of(each) < loss_of(best))
            earlier, best = best, next(better, best)

    def _joined(self, start: int, end: int) -> Block:
        blocks = self._blocks[start : end + 1]
        numbers = [number for each in blocks for number in each.numbers]
        shares = [len(each.numbers) / len(numbers) for each in blocks]
        columns = zip(*(each.mean for each in blocks), strict=True)
        means = [sum(s * a for s, a in zip(shares, arrays, strict=True)) for arrays in columns]
        return Block(numbers, list(map(np.asarray, means)))
