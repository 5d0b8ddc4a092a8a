"""A trained network as a linear map from a perturbation to its outputs."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import JitCompile, Nest, Outputs, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._data.batch import Batch, example_shapes, example_size, repeat_rows
from keras_ctk._data.fingerprint import digest
from keras_ctk._data.replicas import replicas_for
from keras_ctk._data.run import Feed, batch_size_within
from keras_ctk._data.step import Compiled, Step
from keras_ctk._data.traced import Traced
from keras_ctk._jacobian.cache import structure_of, traces_of
from keras_ctk._jacobian.checks import move, typical_size
from keras_ctk._jacobian.forward_difference import forward_differences
from keras_ctk._jacobian.products import Products, Traces
from keras_ctk._jacobian.routes import Point
from keras_ctk._network.features import are_features
from keras_ctk._network.identity import attributes
from keras_ctk._network.internals import MODEL_LOCK
from keras_ctk._network.model_structure import (
    ModelStructure,
    expected_inputs,
    first_rows,
    plain_outputs,
)
from keras_ctk._network.network import Forward, Network, Reading, check_logits
from keras_ctk._network.subset import Subset, resolve_subset
from keras_ctk._network.suitability import check_finite_weights

Space = Literal["connectivity", "weights"]
SMALL_WORK = 2**26
"""Bytes that a step may always take. They are part of the constant above `memory_budget`."""
_ROW_BYTES = 128 * 2**20
_MOST_COLUMNS = 4096


class Linearisation:
    """J at a snapshot of the weights: ∂f/∂θ·diag(θ) for connectivity, ∂f/∂θ for weights.

    The products take the point as an argument, so that steps need no new trace for new weights.
    `routes` gives their shapes.

    Args:
        structure: The model, from `structure_of`.
        x: A few inputs for the self-checks.
        readings: How to read each head.
        values: A stored snapshot, in place of the model's present one.
        trusted: The routes that passed the self-checks at that snapshot.
        wrapper: A model whose strategy comes before that of the model itself.
        use_prefix: Whether to look for a frozen prefix.

    Attributes:
        factors: Those of `scaled_by_variable`, if that made this one.
        dense_uses: The product that `dense` is made of.
        prefix: The frozen prefix, if most of the network is one.
        flow: Of the part of the network that a product has to run.
    """

    def __init__(
        self,
        structure: ModelStructure,
        x: Nest,
        *,
        subset: Subset,
        readings: Sequence[Reading],
        space: Space,
        jit_compile: JitCompile,
        values: list[Tensor] | None = None,
        trusted: Any = None,
        wrapper: keras.Model | None = None,
        use_prefix: bool = True,
    ) -> None:
        pairs = list(zip(structure.heads, readings, strict=True))
        for head, reading in pairs:
            if reading.logits:
                check_logits(head)
        self.model = structure.pure.model
        check_finite_weights(structure.pure, values or structure.pure.snapshot())
        self.structure = structure
        self.space = space
        indices, values = resolve_subset(structure, subset), values or structure.pure.snapshot()
        reads = tuple(each._replace(logits=each.logits and bool(h.activation)) for h, each in pairs)
        known = traces_of(self.model)
        if (indices, reads) not in known:
            known[indices, reads] = Traces(Network(structure, indices, reads))
        self._traces = known[indices, reads]
        self.products = Products(self._traces, jit_compile, values, x, trusted)
        self.prefix = self._traces.prefix(values) if use_prefix else None
        self.flow = (self.prefix or structure).flow
        self._replicas = replicas_for(self.model if wrapper is None else wrapper, self.model)
        if self._replicas is not None:
            self._replicas.check_alike(digest(values), "the same weights. Load them on each one")
        self.network = self.products.network
        self.size, self.dtype = self.network.size, self.network.dtype
        self.point = self._point(values)
        self.probe = first_rows(x, max(len(tf.nest.flatten(structure.example)[0]), 1))
        self.factors: list[float] | None = None
        shallow = set(indices) <= structure.last_layers() < structure.flow.reaching
        self.dense_uses = "jvp" if shallow and self.size <= _MOST_COLUMNS else "rows"
        self._difference_step, self._growth = 0.0, 1.0
        self._steps: list[Step] = []
        self._verified: list[Any] = [None, None]  # Shared with its copies.
        self._output_shapes = {
            example_shapes(structure.example): [h.shape for h in structure.heads]
        }

    def now(self) -> Self:
        """The same linearisation at the model's present weights."""
        return self._with(point=self._point(self.structure.pure.snapshot()))

    def scaled(self, factors: Tensor) -> Self:
        """With each column of J multiplied by its factor."""
        return self._with(point=self.point._replace(scale=self.point.scale * factors))

    def scaled_by_variable(self, factors: list[float]) -> Self:
        sizes = [math.prod(variable.shape) for variable in self.network.variables]
        return self.scaled(np.repeat(factors, sizes))._with(factors=factors)

    def with_scale(self, scale: Tensor) -> Self:
        """With J = ∂f/∂θ·diag(`scale`)."""
        return self._with(point=self.point._replace(scale=tf.cast(scale, self.dtype)))

    def for_few_passes(self) -> Self:
        return self._with(products=self.products.for_few_passes())

    def by_differences(self, step: float) -> Self:
        """With `jvp` as a forward difference of this step."""
        return self._with(_difference_step=step)

    def checked_on(self, x: Nest) -> Self:
        """With these inputs for the self-checks that have not been run yet."""
        given = self.products.jit_compile, self.point.values, x, self.products.passed()
        return self._with(products=Products(self._traces, *given))

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def has_features(self, x: Nest) -> bool:
        """Whether there is a prefix, and `x` has the shapes that it was checked on."""
        return bool(self.prefix) and example_shapes(x) == example_shapes(self.structure.example)

    def features(self, point: Point, x: Nest) -> Nest:
        """What the products take in place of `x`, which may be `x` itself."""
        return self.prefix.features(point.values, x) if self.prefix and self.has_features(x) else x

    def forward(self, point: Point, x: Nest) -> Forward:
        return self.products.forward(point.values, x)

    def with_last_hidden(self, point: Point, x: Nest) -> tuple[Forward, list[Tensor]]:
        return self._traces.last_hidden(point.values, x)

    def masks(self, x: Nest) -> list[Tensor]:
        """Those of `forward`, from a graph that leaves out what they do not need."""
        masks = self.traced(lambda x, point: self.forward(point, x).masks, key="masks")
        return masks(x, self.point)

    def jvp(self, point: Point, x: Nest, vectors: Tensor) -> list[Tensor]:
        if self._difference_step:
            return forward_differences(self.products, point, x, vectors, self._difference_step)
        return self.products.route("jvp").function(point, x, tf.cast(vectors, self.dtype))

    def vjp(self, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
        return self.products.route("vjp").function(point, x, cotangents)

    def rows(self, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
        return self.products.route("rows").function(point, x, cotangents)

    def norms(self, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
        return self.products.route("norms").function(point, x, cotangents)

    def squares(self, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
        return self.products.route("squares").function(point, x, cotangents)

    def dense(self, point: Point, x: Nest) -> list[Tensor]:
        """All of J, for each head as (B, T, K, P)."""
        if self.dense_uses == "jvp":  # Column by column, the layers before are run only once.
            columns = self.jvp(point, x, tf.eye(self.size))
            shape = [None, None, None, self.size]
            return [tf.ensure_shape(tf.transpose(each, [1, 2, 3, 0]), shape) for each in columns]
        outputs = self.forward(point, x).outputs
        sizes = [tf.shape(output)[1] * tf.shape(output)[2] for output in outputs]
        count, size = tf.shape(outputs[0])[0], sum(sizes)
        places = tf.range(count * size)
        copies, like = tf.nest.map_structure(lambda t: tf.gather(t, places // size), (x, outputs))
        rows = self.rows(point, copies, unit_cotangents(places % size, like))
        parts = tf.split(tf.reshape(rows, [count, size, self.size]), tf.stack(sizes), axis=1)
        return [
            tf.ensure_shape(
                tf.reshape(part, tf.concat([tf.shape(output), [self.size]], 0)),
                [*output.shape, self.size],
            )
            for part, output in zip(parts, outputs, strict=True)
        ]

    def step(
        self,
        function: Callable[..., Nest],
        *uses: str,
        key: Hashable = None,
        inputs_only: bool = False,
    ) -> Step:
        """Compile a function that uses these products, with XLA if all of them allow it.

        `key` must name the function and everything that it reads besides its arguments and this
        network. Later steps with the same key are then neither traced nor compiled again.
        """

        def configuration() -> tuple[JitCompile, Compiled]:
            routes = [self.products.route(product) for product in uses]
            mode = all(route.xla for route in routes) and self.products.jit_compile
            return mode, self._shared(key and (key, *(route.name for route in routes)))

        def recover(error: Exception, feed: Feed) -> tuple[JitCompile, Compiled] | None:
            return configuration() if self.fall_back(uses, feed.x, error) else None

        self._steps.append(Step(function, *configuration(), self._replicas, recover, inputs_only))
        return self._steps[-1]

    def fall_back(self, uses: Sequence[str], x: Nest, error: Exception) -> bool:
        """Whether a product that has failed on `x` now has another route."""
        try:
            self.forward(self.point, x)
        except tf.errors.OpError as cause:
            raise ValueError(
                "The model cannot be called on some of `x`. Check its shape and its range, such "
                f"as that of an embedding's indices. TensorFlow says: {cause.message[-400:]}"
            ) from cause
        return self.products.fall_back(uses, error)

    def plain_step(self, function: Callable[..., Nest], key: Hashable) -> Step:
        """A step without XLA: a single forward pass is over before it would have compiled."""
        return Step(function, False, self._shared(key), self._replicas)

    def traced(self, function: Callable[..., Nest], *uses: str, key: Hashable) -> Traced:
        """A plain graph of `(x, *args)` for any number of inputs, shared by key with the steps."""
        shared = self._shared((key, *(self.products.route(each).name for each in uses)))
        return Traced(function, (1,), graphs=shared.graphs, fixed_after=1)

    def _shared(self, key: Hashable) -> Compiled:
        return self._traces.steps.setdefault(key, Compiled()) if key else Compiled()

    @property
    def uses_xla(self) -> bool:
        """Whether every step so far runs under XLA."""
        return all(step.jit_compile for step in self._steps)

    def output_shapes(self, x: Nest) -> list[tuple[int, ...]]:
        """The outputs' shapes for one example of `x`. Refuses inputs that the model cannot take."""
        x = self.structure.example if are_features(x) else x
        layout = example_shapes(x)
        if layout not in self._output_shapes:
            first = tf.nest.map_structure(lambda leaf: leaf[:1], x)
            # An untraced call words the error, and takes long for each length of a sequence.
            if expected_inputs(self.model).accepts(first):
                outputs = self.forward(self.point, first).native
            else:
                outputs = plain_outputs(self.structure.pure, self.point.values, first)
            self._output_shapes[layout] = [tuple(output.shape[1:]) for output in outputs]
        return self._output_shapes[layout]

    def output_size(self, x: Nest) -> int:
        """How many numbers the model gives for one example of `x`."""
        return sum(map(math.prod, self.output_shapes(x)))

    def each_output(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each example once for each of its outputs, whose number is in `extra`."""
        for batch in batches:
            counts = np.full(batch.size, self.output_size(batch.x))
            size = batch_size_within(SMALL_WORK, 8 * example_size(batch), max(256, batch.size))
            for piece, numbers in repeat_rows(batch, counts, size):
                yield piece._replace(extra=numbers)

    def product_batch_size(
        self, vectors: int, budget: float, most: int, features: bool = False
    ) -> int:
        """A batch size at which products with this many vectors stay well inside the budget."""
        numbers = self.flow.activations * (vectors + 2) + self._prefix_activations(features)
        return self._batch_size(budget, budget / 8, numbers, most)

    def batch_size_for(self, product: str, budget: float, most: int, features: bool = False) -> int:
        """The same for per-example gradients. They are slower once they outgrow the caches."""
        numbers = self.size + 3 * self.flow.activations + self._prefix_activations(features)
        whole = self.flow.reaching <= set(self.network.indices)
        if product != "rows" and whole and self.products.route(product).name == "vectorised":
            numbers -= self.flow.factored
        return self._batch_size(budget, min(budget / 8, _ROW_BYTES), numbers, most)

    def for_inputs_of(self, size: int) -> Self:
        """With batch sizes for examples of this many numbers. Attention grows with its square."""
        ratio = max(size / max(example_size(self.structure.example), 1), 1)
        return self._with(_growth=ratio ** (2 if self.structure.flow.attention else 1))

    def _batch_size(self, budget: float, share: float, numbers: float, most: int) -> int:
        needed = numbers * self._growth * self.dtype.size
        remedy = "Lower `num_samples`, use shorter or smaller inputs"
        arguments.within_budget("A single example", needed, max(budget, SMALL_WORK), remedy)
        return batch_size_within(share, needed, most)

    def _prefix_activations(self, features: bool) -> float:
        return 0.0 if features or self.prefix is None else self.structure.flow.activations

    def warn_if_flat(self) -> None:
        """Warn if the outputs ignore the weights on many inputs."""
        rng = np.random.default_rng(0)
        size = typical_size(self.network, self.point.values) * (self.point.scale.numpy() != 0)
        step = (0.01 * size * rng.choice([-1, 1], self.size)).astype(size.dtype)
        moved = self.point._replace(values=move(self.network, self.point.values, step))
        before, after = (self.forward(point, self.probe).outputs for point in (self.point, moved))
        flat = np.all([np.all(a == b, axis=(1, 2)) for a, b in zip(before, after, strict=True)], 0)
        if flat.mean() >= 0.25:
            warn(
                f"The Jacobian is zero on {flat.sum()} of {len(flat)} inputs that were checked, so "
                "they get no sharpness and no uncertainty from the weights. A dead or saturated "
                "final activation does this, and so do weights that are exactly zero, which have "
                "no connectivity. Use a model that ends before that activation, or a wider "
                "`subset`."
            )

    def check_if_traced(self) -> None:
        """A new trace shows the model as it is now, with any change to a global that it reads."""
        if self._verified[0] != self.structure.pure.calls:
            self.check_unchanged()

    def check_unchanged(self) -> None:
        """Refuse to go on if the model, given the snapshot's weights, is another function."""
        with MODEL_LOCK, tf.init_scope():
            if self._verified == [self.structure.pure.calls, attributes(self.model)]:
                return
            if self.structure.is_same_function():
                self._verified[:] = self.structure.pure.calls, attributes(self.model)
                return
        raise RuntimeError(
            f"The model {self.model.name!r} has changed since `fit` in more than its weights, "
            "for instance by a new `adapt`. The posterior belongs to the old function: call "
            "`fit` again."
        )

    def _point(self, values: list[Tensor]) -> Point:
        theta = self.network.flatten(self.network.chosen(values))
        return Point(values, theta if self.space == "connectivity" else tf.ones_like(theta))


def linearise(
    model: keras.Model,
    x: Nest,
    subset: Subset,
    outputs: Outputs,
    space: Space,
    jit_compile: JitCompile,
    use_prefix: bool = False,
) -> Linearisation:
    """Linearise a model that has no likelihood: at its logits, unless `outputs` is "raw"."""
    arguments.one_of("space", space, ("connectivity", "weights"))
    structure = structure_of(model, x)
    readings = [Reading(logits=outputs != "raw")] * len(structure.heads)
    options: dict[str, Any] = {"space": space, "jit_compile": jit_compile, "use_prefix": use_prefix}
    return Linearisation(structure, x, subset=subset, readings=readings, **options)


def unit_cotangents(numbers: Tensor, outputs: list[Tensor]) -> list[Tensor]:
    """For each example, 1 at the output with its number and 0 elsewhere, counting through heads."""
    cotangents, start = [], 0
    for output in outputs:
        size = tf.shape(output)[1] * tf.shape(output)[2]
        unit = tf.one_hot(numbers - start, size, dtype=output.dtype)
        cotangents.append(tf.ensure_shape(tf.reshape(unit, tf.shape(output)), output.shape))
        start += size
    return cotangents
