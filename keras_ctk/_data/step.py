"""A function of one batch, compiled by XLA wherever XLA gets it right."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import JitCompile, Nest, Tensor
from keras_ctk._data.batch import example_shapes
from keras_ctk._data.replicas import Replicas
from keras_ctk._data.traced import Graphs, Traced

XLA_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
    tf.errors.UnknownError,
    tf.errors.FailedPreconditionError,
)
_MOST_COMPILED_SHAPES = 8
_XLA_TOLERANCE = 1e-2


@dataclass
class Compiled:
    """What steps that compute the same thing can share. It refers to no model and no data."""

    graphs: Graphs = field(default_factory=dict)
    xla_graphs: Graphs = field(default_factory=dict)
    failures: dict[Any, str] = field(default_factory=dict)
    """Why XLA is unfit for arguments of each shape; empty where it has passed."""


class Step:
    """A compiled function of `(feed, *args)`.

    XLA compiles anew for each shape, and on a CPU has been seen to get some shapes silently wrong.
    So its first result for each shape is compared with the plain graph's. With `jit_compile="auto"`
    the graph takes over if they differ or if XLA refuses. It also takes the batch sizes after the
    first few, and examples of any shape but the first, so that sequences of many lengths do not
    compile once for each.

    Attributes:
        jit_compile: As given, until XLA has failed; then False.
        replicas: Those that share the batches of a pass, if there are several.
        inputs_only: Whether it reads nothing of a feed but `x`. One graph then serves every batch
            size, with labels or without.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        jit_compile: JitCompile,
        shared: Compiled | None = None,
        replicas: Replicas | None = None,
        recover: Callable[[Exception, Any], tuple[JitCompile, Compiled] | None] | None = None,
        inputs_only: bool = False,
    ) -> None:
        self.inputs_only = inputs_only
        self.replicas, self._function, self._recover = replicas, function, recover
        self._configure(jit_compile, shared or Compiled())

    def _configure(self, jit_compile: JitCompile, shared: Compiled) -> None:
        self.jit_compile = jit_compile
        free_axes = (1,) if self.inputs_only else ()
        self._graph = Traced(self._function, free_axes, graphs=shared.graphs, fixed_after=1)
        self._compiled = Traced(self._graph, xla=True, graphs=shared.xla_graphs, fixed_after=1)
        self._failures = shared.failures
        self._shapes: set[Any] = set()
        self._example_shapes: Any = None
        self._tried: set[Any] = set()

    def __call__(self, *args: Nest) -> Nest:
        """If it fails, `recover` may say how to set it up again."""
        while True:
            try:
                return self.choose(*args)(*args)
            except XLA_ERRORS as error:
                again = self._recover and self._recover(error, args[0])
                if not again:
                    raise
                self._configure(*again)

    def choose_tried(self, *args: Nest) -> Traced:
        """As `choose`, for a caller that runs it elsewhere and so cannot recover."""
        shapes = tuple(np.shape(leaf) for leaf in tf.nest.flatten(args[0]))
        if self._recover and shapes not in self._tried:
            self(*args)
            self._tried.add(shapes)
        return self.choose(*args)

    def choose(self, *args: Nest) -> Traced:
        """The function that serves arguments like these."""
        if not self.jit_compile and not self._shapes:
            return self._graph
        shapes = tuple((tuple(leaf.shape), str(leaf.dtype)) for leaf in tf.nest.flatten(args))
        if shapes in self._shapes:
            return self._compiled
        room = len(self._shapes) < _MOST_COMPILED_SHAPES
        room &= self._example_shapes in (None, example_shapes(args[0]))
        if self.jit_compile is True or (self.jit_compile and room):
            if shapes not in self._failures:
                failure = self._try_xla(args)
                if failure is None:
                    return self._graph
                self._failures[shapes] = failure
            if not self._failures[shapes]:
                self._shapes.add(shapes)
                self._example_shapes = example_shapes(args[0])
                return self._compiled
            if self.jit_compile is True:
                raise xla_refused(self._failures[shapes])
            self.jit_compile = False
        return self._graph

    def _try_xla(self, args: Nest) -> str | None:
        """Why XLA is unfit; empty if it passed; None if a result of zeros or NaN shows nothing."""
        wanted = self._graph(*args)
        try:
            got = self._compiled(*args)
        except XLA_ERRORS as error:
            return error.message or type(error).__name__
        pairs = zip(tf.nest.flatten(got), tf.nest.flatten(wanted), strict=True)
        norms = np.array(
            [(_norm(b), _norm(tf.cast(a, "float64") - tf.cast(b, "float64"))) for a, b in pairs]
        )
        sizes, errors = norms.T
        if not np.isfinite(sizes).all() or not norms.any():
            return None
        agree = np.all(errors <= _XLA_TOLERANCE * sizes + 1e-5 * sizes.max())
        return "" if agree else "its result differs from the plain graph's"


def _norm(tensor: Tensor) -> float:
    return float(tf.norm(tf.cast(tensor, tf.float64)))


def xla_refused(reason: str) -> ValueError:
    return ValueError(
        "`jit_compile=True`, and XLA cannot compile this model's derivatives: "
        f"{' '.join(reason.split())[:400]}\n"
        'Use `jit_compile="auto"`, which falls back to a plain graph.'
    )
