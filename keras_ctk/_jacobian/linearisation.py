"""A trained network as a linear map from a perturbation to its outputs."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import JitCompile, Nest, Outputs, Tensor
from keras_ctk._base.warnings import warn
from keras_ctk._data.batch import example_shapes
from keras_ctk._data.fingerprint import digest
from keras_ctk._data.replicas import replicas_for
from keras_ctk._data.step import XlaUse
from keras_ctk._jacobian.cache import structure_of, traces_of
from keras_ctk._jacobian.checks import check_same_function, move, typical_size
from keras_ctk._jacobian.forward_difference import forward_differences, one_difference
from keras_ctk._jacobian.products import Products
from keras_ctk._jacobian.routes import Point
from keras_ctk._network.model_structure import (
    ModelStructure,
)
from keras_ctk._network.network import Forward, Reading, check_logits
from keras_ctk._network.signature import Signature
from keras_ctk._network.subset import Subset, resolve_subset
from keras_ctk._network.suitability import check_adapters, check_finite_weights

Space = Literal["connectivity", "weights"]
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
        signature: The model's inputs and outputs.
        size: P, the number of weights that are perturbed.
        factors: The factors on the variables, if `scaled_by_variable` made this linearisation.
        dense_uses: The product that `dense` is computed from.
        prefix: The frozen prefix, if most of the network is one.
        flow: The data flow of the part of the network that a product has to run.
        xla_use: Whether the steps of this linearisation and its copies have all run under XLA.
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
        is_stored = values is not None
        indices, values = resolve_subset(structure, subset), values or structure.pure.snapshot()
        reads = tuple(each._replace(logits=each.logits and bool(h.activation)) for h, each in pairs)
        self.traces = traces_of(structure, indices, reads)
        self.products = Products(self.traces, jit_compile, values, x, trusted)
        if not is_stored:
            check_adapters(self.model, self.products.network.variables)
            check_same_function(structure.pure, values, x)
        self.prefix = self.traces.prefix(values) if use_prefix else None
        self.flow = (self.prefix or structure).flow
        self.replicas = replicas_for(self.model if wrapper is None else wrapper, self.model)
        if self.replicas is not None:
            self.replicas.check_alike(digest(values), "the same weights. Load them on each one")
        self.network = self.products.network
        self.size, self.dtype = self.network.size, self.network.dtype
        self.point = self._point(values)
        self.signature = Signature(structure, self.traces.forward, values, x, self.dtype)
        self.factors: list[float] | None = None
        shallow = set(indices) <= structure.last_layers() < structure.flow.reaching
        self.dense_uses = "jvp" if shallow and self.size <= _MOST_COLUMNS else "rows"
        self._difference_step, self._by_rows, self.xla_use = 0.0, False, XlaUse()

    def now(self) -> Self:
        """Returns the same linearisation at the model's present weights."""
        return self._with(point=self._point(self.structure.pure.snapshot()))

    def scaled(self, factors: Tensor) -> Self:
        """Returns a copy in which each column of J is multiplied by its factor."""
        return self._with(point=self.point._replace(scale=self.point.scale * factors))

    def scaled_by_variable(self, factors: list[float]) -> Self:
        sizes = [math.prod(variable.shape) for variable in self.network.variables]
        return self.scaled(np.repeat(factors, sizes))._with(factors=factors)

    def with_scale(self, scale: Tensor) -> Self:
        """Returns a copy in which J = ∂f/∂θ·diag(`scale`)."""
        return self._with(point=self.point._replace(scale=tf.cast(scale, self.dtype)))

    def for_few_passes(self) -> Self:
        return self._with(products=self.products.for_few_passes())

    def by_differences(self, step: float) -> Self:
        """Returns a copy whose `jvp` is a forward difference with this step, unless that is 0."""
        return self._with(_difference_step=step)

    def by_rows(self) -> Self:
        """Returns a copy whose `jvp` multiplies the vectors by all of J."""
        return self._with(_by_rows=True)

    def checked_on(self, x: Nest) -> Self:
        """Returns a copy that uses these inputs for the self-checks that are still to run."""
        given = self.products.jit_compile, self.point.values, x, self.products.passed()
        return self._with(products=Products(self.traces, *given))

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def has_features(self, x: Nest) -> bool:
        """Whether there is a prefix, and `x` has the shapes that it was checked on."""
        return bool(self.prefix) and example_shapes(x) == example_shapes(self.structure.example)

    def features(self, point: Point, x: Nest) -> Nest:
        """Returns the frozen prefix's features of `x`, or `x` itself. The products take either."""
        return self.prefix.features(point.values, x) if self.prefix and self.has_features(x) else x

    def forward(self, point: Point, x: Nest) -> Forward:
        return self.products.forward(point.values, x)

    def jvp(self, point: Point, x: Nest, vectors: Tensor) -> list[Tensor]:
        if self._by_rows:
            vectors = tf.cast(vectors, self.dtype)
            return [tf.einsum("btkp,sp->sbtk", each, vectors) for each in self.dense(point, x)]
        if self._difference_step:
            return forward_differences(self.products, point, x, vectors, self._difference_step)
        return self.products.route("jvp").function(point, x, tf.cast(vectors, self.dtype))

    def one_jvp(self, point: Point, x: Nest, vectors: Tensor) -> Callable[[Tensor], list[Tensor]]:
        """Returns the function from a vector's number to its part of `jvp`."""
        if self._difference_step:
            return one_difference(self.products, point, x, vectors, self._difference_step)
        return lambda number: [each[0] for each in self.jvp(point, x, vectors[number][None])]

    def vjp(self, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
        return self.products.route("vjp").function(point, x, cotangents)

    def rows(self, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
        return self.products.route("rows").function(point, x, cotangents)

    def norms(self, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
        return self.products.route("norms").function(point, x, cotangents)

    def squares(self, point: Point, x: Nest, cotangents: list[Tensor]) -> Tensor:
        return self.products.route("squares").function(point, x, cotangents)

    def dense(self, point: Point, x: Nest) -> list[Tensor]:
        """Returns all of J, for each head as (B, T, K, P)."""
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

    def warn_if_flat(self) -> None:
        """Warn if the outputs ignore the weights on many inputs."""
        rng = np.random.default_rng(0)
        size = typical_size(self.network, self.point.values) * (self.point.scale.numpy() != 0)
        step = (0.01 * size * rng.choice([-1, 1], self.size)).astype(size.dtype)
        moved = self.point._replace(values=move(self.network, self.point.values, step))
        before, after = (
            self.forward(point, self.signature.probe).outputs for point in (self.point, moved)
        )
        flat = np.all([np.all(a == b, axis=(1, 2)) for a, b in zip(before, after, strict=True)], 0)
        if flat.mean() >= 0.25:
            warn(
                f"The Jacobian is zero on {flat.sum()} of {len(flat)} inputs that were checked, so "
                "they get no sharpness and no uncertainty from the weights. A dead or saturated "
                "final activation does this, and so do weights that are exactly zero, which have "
                "no connectivity. Use a model that ends before that activation, or a wider "
                "`subset`."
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
