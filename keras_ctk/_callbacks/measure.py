"""The callback that logs any of the other measures."""

import math
from collections.abc import Callable
from typing import Any

from keras_ctk._callbacks.sampling import SamplingCallback
from keras_ctk._data.batch import Batch
from keras_ctk._data.preprocessing import Preprocessed
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._sharpness.searches import CannotSearch


class Callback(SamplingCallback):
    """Logs a measure of `ctk.sharpness` and its standard error after every epoch.

    It samples the data and works beside other callbacks as `CSCallback` does. The standard error
    is that of the measure on the kept examples, and does not include the choice of those examples.
    A measure that needs the training error to be under a threshold is logged as NaN until it is.

    Args:
        measure: One of the functions of `ctk.sharpness`, such as `fisher_trace`.
        data: Examples with labels, in any form that `validation_data` takes. By default, a random
            sample of what each `fit` feeds the model in its first epoch.
        name: The keys in the logs are `name` and `name + "_stderr"`. By default it is the
            function's name.
        max_examples: The most examples to keep.
        steps: How many batches to read, if `data` is endless or can be read only once.
        **options: Keyword arguments for `measure`.

    Raises:
        TypeError: If `measure` is not a function.
        ValueError: From `fit`, at the first batch, if `measure` refuses the model or its options.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x = np.ones((8, 2))
        >>> callback = ctk.sharpness.Callback(ctk.sharpness.fisher_trace, jit_compile=False)
        >>> sorted(model.fit(x, x[:, 0], verbose=0, callbacks=[callback]).history)
        ['fisher_trace', 'fisher_trace_stderr', 'loss']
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

    def _measure(self, batches: list[Batch], is_all_data: bool) -> Estimate:
        parts = Preprocessed(batch.parts for batch in batches)
        try:
            return self._function(self.model, parts, steps=len(batches), **self._options)
        except CannotSearch:
            return Estimate(math.nan, math.nan)
