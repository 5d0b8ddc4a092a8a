"""A function of one batch, compiled by XLA wherever XLA gets it right."""

import copy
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
class XlaUse:
    """Whether all the steps that were given this record have run under XLA."""

    always: bool = True


@dataclass
class _History:
    """The shapes of arguments that XLA has compiled for, and whether it has ever failed."""

    shapes: set[Any] = field(default_factory=set)
    example_shapes: Any = None
    failed: bool = False


@dataclass
class Compiled:
    """What steps that compute the same thing can share. It refers to no model and no data."""

    graphs: Graphs = field(default_factory=dict)
    xla_graphs: Graphs = field(default_factory=dict)
    failures: dict[Any, str] = field(default_factory=dict)
    """Why XLA is unfit for arguments of each shape; empty where it has passed."""
    tried: set[Any] = field(default_factory=set)
    """The shapes of the feeds that it has run on without an error."""
    histories: dict[Any, _History] = field(default_factory=dict)
    """Those of the steps that read only inputs, by the shapes of their other arguments."""


class Step:
    """A compiled function of `(feed, *args)`.

    XLA compiles anew for each shape, and on a CPU has been seen to get some shapes silently wrong.
    So its first result for each shape is compared with the plain graph's. With `jit_compile="auto"`
    the graph takes over if they differ or if XLA refuses. It also takes the batch sizes after the
    first few, and examples of any shape but the first, so that sequences of many lengths do not
    compile once for each.

    Attributes:
        jit_compile: The mode that was given, until XLA has failed, and then False.
        replicas: Those that share the batches of a pass, if there are several.
        inputs_only: Whether it reads nothing of a feed but `x`. One graph then serves every batch
            size, with labels or without, unless there are replicas. Such a step is made anew for
            each prediction, so it shares the limit on compiled shapes with the earlier ones.
        reads_extra: Whether such a step is given the feed's `extra` too.
    """

    reads_extra = False

    def __init__(
        self,
        function: Callable[..., Nest],
        jit_compile: JitCompile,
        shared: Compiled | None = None,
        replicas: Replicas | None = None,
        recover: Callable[[Exception, Any], tuple[JitCompile, Compiled] | None] | None = None,
        inputs_only: bool = False,
        xla_use: XlaUse | None = None,
    ) -> None:
        self.inputs_only, self._xla_use = inputs_only, xla_use or XlaUse()
        self.replicas, self._function, self._recover = replicas, function, recover
        self._configure(jit_compile, shared or Compiled())

    def _configure(self, jit_compile: JitCompile, shared: Compiled) -> None:
        self.jit_compile = self._mode = jit_compile
        self._shared = shared
        self._xla_use.always &= bool(jit_compile)
        free_axes = (1,) if self.inputs_only else ()
        self._graph = Traced(self._function, free_axes, graphs=shared.graphs, fixed_after=1)
        self._compiled = Traced(self._graph, xla=True, graphs=shared.xla_graphs, fixed_after=1)
        self._histories = shared.histories if self.inputs_only else {}

    def on_this_worker(self) -> "Step":
        """Returns a copy that shares its batches with no other process."""
        own = copy.copy(self)
        own.replicas = self.replicas and self.replicas.of_this_worker()
        return own

    def __call__(self, *args: Nest) -> Nest:
        return self._recovering(lambda: self.choose(*args), args)

    def without_xla(self, *args: Nest) -> Nest:
        """Runs the plain graph, which can be differentiated and called inside another graph."""
        return self._recovering(lambda: self._graph, args)

    def _recovering(self, choose: Callable[[], Traced], args: tuple[Nest, ...]) -> Nest:
        """After a failure, `recover` may say how to set the step up for another try."""
        while True:
            try:
                return choose()(*args)
            except XLA_ERRORS as error:
                again = self._recover and self._recover(error, args[0])
                if not again:
                    raise
                self._configure(*again)

    def choose_tried(self, *args: Nest) -> Traced:
        """Returns what `choose` does after a trial run, for a caller that could not recover."""
        shapes = tuple(np.shape(leaf) for leaf in tf.nest.flatten(args[0]))
        if self._recover and shapes not in self._shared.tried:
            self(*args)
            self._shared.tried.add(shapes)
        return self.choose(*args)

    def choose(self, *args: Nest) -> Traced:
        """Returns the function that serves arguments like these."""
        if not self._mode:
            return self._graph
        shapes, failures = _shapes_of(args), self._shared.failures
        history = self._histories.setdefault(self.inputs_only and _shapes_of(args[1:]), _History())
        if shapes in history.shapes:
            return self._compiled
        has_room = len(history.shapes) < _MOST_COMPILED_SHAPES and not history.failed
        has_room &= history.example_shapes in (None, example_shapes(args[0]))
        if self._mode is True or has_room:
            if shapes not in failures:
                failure = self._try_xla(args)
                if failure is None:
                    return self._graph
                failures[shapes] = failure
            if not failures[shapes]:
                history.shapes.add(shapes)
                history.example_shapes = example_shapes(args[0])
                return self._compiled
            if self._mode is True:
                raise xla_refused(failures[shapes])
            history.failed = True
        if history.failed:
            self.jit_compile = self._xla_use.always = False
        return self._graph

    def _try_xla(self, args: Nest) -> str | None:
        """Returns why XLA is unfit, "" if it passed, or None if zeros or NaN show nothing."""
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


def _shapes_of(args: Nest) -> tuple[Any, ...]:
    return tuple((tuple(leaf.shape), str(leaf.dtype)) for leaf in tf.nest.flatten(args))


def _norm(tensor: Tensor) -> float:
    return float(tf.norm(tf.cast(tensor, tf.float64)))


def xla_refused(reason: str) -> ValueError:
    return ValueError(
        "`jit_compile=True`, and XLA cannot compile this model's derivatives: "
        f"{' '.join(reason.split())[:400]}\n"
        'Use `jit_compile="auto"`, which falls back to a plain graph.'
    )
