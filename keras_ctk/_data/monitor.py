"""What long computations report as they go."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from keras_ctk._data.batch import Batch

Item = TypeVar("Item")


class Monitor:
    """Counts the passes over the data. A subclass shows progress."""

    passes = 0

    def begin_phase(self, name: str, rounds: float = 1, rtol: float = 0.0) -> None:
        """Work starts that should take so many rounds, or as many as a solver needs for `rtol`."""

    def on_progress(self, share: float) -> None:
        """That share of the present round is done, and at 1 the next begins."""

    def on_pass(self) -> None:
        self.passes += 1

    def on_residual(self, residual: float) -> bool:
        """A solver has made a step. Returns whether it should stop."""
        return False

    def track(self, items: Iterable[Item], count: float) -> Iterator[Item]:
        """One round over batches of `count` examples in all, or over pairs that start with one."""
        done = 0
        for item in items:
            yield item
            given: Any = item
            done += (given if isinstance(given, Batch) else given[0]).size
            self.on_progress(min(done / count, 0.999))
        self.on_progress(1.0)
