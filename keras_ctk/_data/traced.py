"""Tracing a function once for arguments of many shapes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Nest

Graphs = dict[Any, tuple[list[tf.TensorShape], Any]]


class Traced:
    """A graph function that is traced again only to free an axis whose length has changed.

    Args:
        function: Takes nests of tensors and returns one.
        free_axes: For each argument, how many of its first axes have any length from the start.
        xla: Whether to compile with XLA.
        graphs: Where to keep the traces, so that an equivalent function can use them too.
        fixed_after: The arguments after this many always keep their shapes.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        free_axes: tuple[int, ...] = (),
        *,
        xla: bool = False,
        graphs: Graphs | None = None,
        fixed_after: int | None = None,
    ) -> None:
        self._function = function
        self._free_axes = free_axes
        self._xla = xla
        self._graphs = {} if graphs is None else graphs
        self._fixed_after = fixed_after

    @full_float32()
    def __call__(self, *args: Nest) -> Nest:
        leaves = _tensors(args)
        return self._graph(args, leaves)(*leaves)

    def concrete(self, *args: Nest) -> Any:
        """The graph for arguments like these. It takes their leaves."""
        return self._graph(args, _tensors(args))

    def _graph(self, args: tuple[Nest, ...], leaves: list[Any]) -> Any:
        structure = tf.nest.pack_sequence_as(args, [0] * len(leaves))
        fixed = leaves[len(tf.nest.flatten(args[: self._fixed_after])) :]
        kind = (
            repr(structure),
            tuple((leaf.dtype, leaf.shape.rank) for leaf in leaves),
            tuple(tuple(leaf.shape) for leaf in fixed),
        )
        if kind in self._graphs:
            shapes, graph = self._graphs[kind]
            pairs = list(zip(leaves, shapes, strict=True))
            if all(leaf.shape.is_subtype_of(shape) for leaf, shape in pairs):
                return graph
            shapes = [leaf.shape.most_specific_compatible_shape(shape) for leaf, shape in pairs]
        else:
            counts = (*self._free_axes, *[0] * len(args))
            free = [n for n, arg in zip(counts, args, strict=False) for _ in tf.nest.flatten(arg)]
            shapes = [
                tf.TensorShape([None] * n + leaf.shape.as_list()[n:])
                for n, leaf in zip(free, leaves, strict=True)
            ]
        specs = [tf.TensorSpec(s, leaf.dtype) for s, leaf in zip(shapes, leaves, strict=True)]
        function = self._function

        def flat(*tensors: Any) -> Nest:
            # A `tf.map_fn` that raises leaves a caching device behind, in a scope that all graphs
            # share. No `tf.distribute` scope could then be entered.
            scope = tf.compat.v1.get_variable_scope()
            device = scope.caching_device
            try:
                return function(*tf.nest.pack_sequence_as(structure, list(tensors)))
            finally:
                scope.set_caching_device(device)

        graph = tf.function(flat, jit_compile=self._xla, autograph=False).get_concrete_function(
            *specs
        )
        self._graphs[kind] = shapes, graph
        return graph


def _tensors(args: Nest) -> list[Any]:
    leaves = tf.nest.flatten(args)
    return [leaf if isinstance(leaf, tf.Tensor) else tf.convert_to_tensor(leaf) for leaf in leaves]
