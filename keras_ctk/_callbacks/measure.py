"""The callback that logs any of the other measures."""

import math
from collections.abc import Callable
from typing import Any

from keras_ctk._callbacks.sampling import SamplingCallback
from keras_ctk._data.batch import Batch, absent
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._sharpness.searches import CannotSearch


class Callback(SamplingCallback):
    """Logs a measure and its standard error after every epoch, as `CSCallback` does CS.

    While a search cannot start, because the error is still above its threshold, it logs NaN. The
    standard error is that on the kept examples, and does not cover their choice.

    Args:
        measure: One of the functions of `ctk.sharpness`.
        data: Examples with labels. Without it, a sample of what `fit` feeds the model.
        name: The key in the logs. The default is the function's name.
        max_examples: The most examples to keep.
        steps: How many batches of `data` to read.
        **options: For the measure.
    """

    _labelled = True

    def __init__(
        self,
        measure: Callable[..., Estimate],
        data: Any = None,
        *,
        name: str | None = None,
        max_examples: int = 512,
        steps: int | None = None,
        **options: Any,
    ) -> None:
        if not callable(measure):
            raise TypeError(
                f"Pass a function such as `ctk.sharpness.fisher_trace`; got {measure!r}."
            )
        name = name or getattr(measure, "__name__", "sharpness")
        shared = options.get("batch_size"), options.get("seed", 0)
        super().__init__(data, str(name), max_examples, steps, *shared)
        self._function, self._options = measure, options

    def _prepare(self, batch: Batch) -> None:
        self._measure([batch], True)

    def _measure(self, batches: list[Batch], whole: bool) -> Estimate:
        parts = (tuple(None if absent(part) else part for part in batch[:3]) for batch in batches)
        try:
            return self._function(self.model, parts, steps=len(batches), **self._options)
        except CannotSearch:
            return Estimate(math.nan, math.nan)
