"""The callback that logs Connectivity Sharpness."""

import math
from typing import Any

from keras_ctk._base import arguments
from keras_ctk._base.types import JitCompile, Outputs
from keras_ctk._base.warnings import warn
from keras_ctk._callbacks.sampling import SamplingCallback
from keras_ctk._data.batch import Batch, rebatch
from keras_ctk._data.examples import in_memory
from keras_ctk._jacobian.linearisation import Linearisation, Space
from keras_ctk._linalg.estimate import Estimate
from keras_ctk._network.subset import Subset
from keras_ctk._network.suitability import weights_are_finite
from keras_ctk._sharpness.connectivity import Options, sum_by_layer
from keras_ctk._sharpness.estimators import Estimator, EstimatorName
from keras_ctk._sharpness.rounds import Rounds


class CSCallback(SamplingCallback):
    """Logs Connectivity Sharpness and its standard error after every epoch.

    Every other callback can read them, in any order of the list. `EarlyStopping`,
    `ModelCheckpoint` and `ReduceLROnPlateau` need `mode="min"`. Each epoch reuses the same examples
    and random probes, so the curve shows only the change in the weights. Training is unchanged.
    Weights that have gone to NaN are logged as NaN.

    Args:
        data: The inputs to measure on, in any form that `validation_data` takes. By default, a
            random sample of what each `fit` feeds the model in its first epoch.
        estimator: `"per_example"`, `"forward"`, `"reverse"` or `"exact"`. `"auto"` is
            `"per_example"`, or `"forward"` if the model cannot be vectorised.
        rtol: The standard error to aim for, as a fraction of the value.
        max_examples: The most examples to keep. It takes precedence over `rtol`.
        name: The keys in the logs are `name` and `name + "_stderr"`.
        by_layer: Whether to log each layer's part too, under `name + "/" + layer_name`. The parts
            add up to the whole, and `ctk.plots.sharpness_by_layer` draws them.
        subset: Which variables count: None for all trainable ones, `"last_layer"`, a list of
            layers or variables, or a predicate on a variable.
        outputs: `"logits"` or `"auto"` reads the model before its final softmax or sigmoid, and
            `"raw"` reads it as it is.
        space: `"connectivity"` perturbs each weight in proportion to its size. `"weights"`
            perturbs all alike, which gives the trace of the neural tangent kernel.
        batch_size: The most examples to compute on at once.
        steps: How many batches to read, if `data` is endless or can be read only once.
        seed: Seeds the sample and the probes.
        jit_compile: True for XLA or an error, False for a plain graph, or `"auto"`. On a CPU,
            `"auto"` is a plain graph, because compiling would take longer than it saves.
        memory_budget: In bytes. It limits the batch size.

    Raises:
        ValueError: If an argument is out of range. Also from `fit`, at the first batch, if the
            model cannot be measured, for example because it is random in inference mode.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x = np.ones((8, 2))
        >>> history = model.fit(x, x[:, 0], epochs=2, verbose=0, callbacks=[ctk.CSCallback()])
        >>> sorted(history.history)
        ['cs', 'cs_stderr', 'loss']
    """

    _by_layer = False  # For a pickle that lacks it.

    def __init__(
        self,
        data: Any = None,
        *,
        estimator: EstimatorName = "auto",
        rtol: float = 0.02,
        max_examples: int = 2048,
        name: str = "cs",
        by_layer: bool = False,
        subset: Subset = None,
        outputs: Outputs = "auto",
        space: Space = "connectivity",
        batch_size: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        jit_compile: JitCompile = "auto",
        memory_budget: float = arguments.DEFAULT_MEMORY_BUDGET,
    ) -> None:
        super().__init__(data, name, max_examples, steps, batch_size, seed)
        self._by_layer = by_layer
        self._options = Options(
            estimator, rtol, subset, outputs, space, batch_size, seed, jit_compile, memory_budget
        )

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._prepared: tuple[Linearisation, Estimator] | None = None
        self._rounds: Rounds | None = None
        self._parts: dict[str, float] = {}

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        prepared, self._prepared, self._rounds = self._prepared, None, None
        if prepared is not None and weights_are_finite(self.model):
            try:
                linear, _ = self._linearise()
            except ValueError as error:  # Raising now would cost the user the History.
                warn(f"The logged {self._name!r} cannot be trusted. {error}")
            else:
                linear.warn_if_flat()

    def _prepare(self, batch: Batch) -> None:
        self._probe = batch.x
        self._prepared = linear, _ = self._linearise()
        self._parts = sum_by_layer(linear, [math.nan] * len(linear.network.indices))

    def _linearise(self) -> tuple[Linearisation, Estimator]:
        return self._options.prepare(self.model, self._probe, few_passes=True)

    def _figures(self) -> dict[str, float]:
        self._parts = dict.fromkeys(self._parts, math.nan)
        whole = super()._figures()
        parts = self._parts.items() if self._by_layer else ()
        return whole | {f"{self._name}/{layer}": part for layer, part in parts}

    def _measure(self, batches: list[Batch], is_all_data: bool) -> Estimate:
        # The final weights may be measured after `on_train_end`, and then nothing is cached.
        linear, estimator = self._prepared or self._linearise()
        rounds = self._rounds or self._plan(estimator, batches, is_all_data)
        self._rounds = rounds if self._prepared else None
        estimate = rounds(linear.now().point)
        self._parts = sum_by_layer(linear, estimate.terms.tolist())
        return Estimate(estimate.value, math.sqrt(estimate.variance))

    def _plan(self, estimator: Estimator, batches: list[Batch], is_all_data: bool) -> Rounds:
        if is_all_data:
            batches = list(rebatch(batches, self._max_examples))
        else:
            rows = [batch.take(slice(i, i + 1)) for batch in batches for i in range(batch.size)]
            order = self._rng.permutation(len(rows))
            batches = list(rebatch((rows[i] for i in order), self._max_examples))
        return Rounds(
            estimator,
            in_memory(batches),
            rtol=self._options.rtol,
            seed=self._options.seed,
            sample=None if is_all_data else batches,
        )
