"""Tracing a graph again in float32, with only the operations that LiteRT and ONNX have.

The graph is evaluated node by node, inside a new trace:

- Whatever depends on no input is computed now, in its own precision, and becomes a constant.
- Shapes are computed now too, apart from the lengths that are unknown. A runtime optimises little
  of a graph whose shapes it must compute.
- Called functions are inlined, and on request so are loops of a known length. LiteRT has no tensor
  lists, which the loop of a recurrent layer uses.
- The operations in `REPLACEMENTS` are written in terms of others.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor
from keras_ctk._network import internals
from keras_ctk._saving.formats.replacements import REPLACEMENTS

_COPIES = ("Identity", "IdentityN", "StopGradient", "EnsureShape", "CheckNumerics")
_MOVES = ("StridedSlice", "Slice", "Pack", "Unpack", "ConcatV2", "Reshape", "ExpandDims", "Squeeze")
_FIRST_UNKNOWN = -(2**30)
_MOST_STEPS = 1024
_LIST_OPERATIONS: dict[str, Callable[..., Any]] = {
    "TensorListReserve": lambda shape, size: (None,) * int(size),
    "TensorListGetItem": lambda items, index, shape: items[int(index)],
    "TensorListSetItem": lambda items, n, item: (*items[: int(n)], item, *items[int(n) + 1 :]),
}


class Unsupported(Exception):
    """Its arguments are the type of an operation that cannot be lowered, and its node's name."""


class _Shape(NamedTuple):
    """Lengths of axes. `_FIRST_UNKNOWN + n` stands for the unknown length with the number n."""

    codes: Array


Value = Any
"""A tensor of the new trace, an eager tensor, a `_Shape`, or a tensor list as a tuple of values."""


class Lowering:
    """Evaluates concrete functions in the present trace.

    Attributes:
        origins: For each type of operation in the new trace, the name of a node that it came from.
    """

    def __init__(self, unroll: bool) -> None:
        self._unroll = unroll
        self._library: dict[str, Any] = {}
        self._constants: dict[Any, Tensor] = {}
        self._unknown: list[Tensor] = []
        self.origins: dict[str, str] = {}

    def __call__(self, function: Any, inputs: Sequence[Value]) -> list[Tensor]:
        """Returns the flattened outputs of a concrete function."""
        graph = function.graph.as_graph_def(add_shapes=True)
        self._library |= {each.signature.name: each for each in graph.library.function}
        given = zip(function.inputs, [*inputs, *function.captured_inputs], strict=True)
        known = {placeholder.op.name: [value] for placeholder, value in given}
        outputs = self._evaluate(graph.node, known, [each.name for each in function.outputs])
        return list(map(self._tensor, outputs))

    def _call(self, node: Any, attribute: str, inputs: Sequence[Value]) -> list[Value]:
        function = self._library[node.attr[attribute].func.name]
        given = zip(function.signature.input_arg, inputs, strict=True)
        wanted = [function.ret[each.name] for each in function.signature.output_arg]
        return self._evaluate(function.node_def, {arg.name: [v] for arg, v in given}, wanted)

    def _evaluate(
        self, nodes: Any, known: dict[str, list[Value]], wanted: list[str]
    ) -> list[Value]:
        """Evaluates only what the wanted tensors need, which leaves out assertions."""
        by_name = {node.name: node for node in nodes}

        def value(reference: str) -> Value:
            name, *place = reference.split(":")
            start = _first_output(by_name[name], place[0]) if len(place) == 2 else 0
            return known[name][start + int(place[-1] if place else 0)]

        pending = [reference.split(":")[0] for reference in wanted]
        while pending:
            if pending[-1] in known:
                pending.pop()
                continue
            node = by_name[pending[-1]]
            inputs = [each for each in node.input if not each.startswith("^")]
            if missing := [n for each in inputs if (n := each.split(":")[0]) not in known]:
                pending += missing
            else:
                known[node.name] = self._apply(node, list(map(value, inputs)))
                shapes = zip(known[node.name], node.attr["_output_shapes"].list.shape, strict=False)
                for output, shape in shapes:
                    if tf.is_symbolic_tensor(output):
                        output.set_shape(tf.TensorShape(shape))
        return list(map(value, wanted))

    def _apply(self, node: Any, inputs: list[Value]) -> list[Value]:
        kind = node.op.removeprefix("Stateless").removeprefix("Stateful")
        if kind == "Const":
            with tf.init_scope():
                return [tf.constant(tf.make_ndarray(node.attr["value"].tensor))]
        if kind in _COPIES:
            return inputs
        if kind == "PartitionedCall":
            return self._call(node, "f", inputs)
        if kind == "If":
            return self._branch(node, inputs[0], inputs[1:])
        if kind == "While":
            return self._loop(node, inputs)
        if kind.startswith("TensorList") and self._unroll:
            return [self._on_list(node, inputs)]
        if (
            kind == "Shape"
            and tf.is_symbolic_tensor(inputs[0])
            and inputs[0].shape.rank is not None
        ):
            return [self._shape_of(inputs[0], node.attr["out_type"].type)]
        is_static = [_is_constant(each) or isinstance(each, _Shape) for each in inputs]
        has_variants = kind.startswith(("TensorList", "Optional"))
        if all(map(_is_constant, inputs)) and not has_variants:
            with tf.init_scope():
                return _run(node, inputs)
        if kind in ("BroadcastArgs", "BroadcastGradientArgs") and all(is_static):
            return _broadcast(kind, *(np.asarray(getattr(e, "codes", e)) for e in inputs))
        if kind in _MOVES and all(is_static) and not any(map(_is_unknown, _indices(node, inputs))):
            with tf.init_scope():
                moved = _run(node, [tf.constant(getattr(e, "codes", e)) for e in inputs])
            return [_shape_or_constant(each.numpy()) for each in moved]
        return self._emit(node, inputs)

    def _emit(self, node: Any, inputs: list[Value]) -> list[Value]:
        if node.op == "Reshape" and isinstance(inputs[1], _Shape):
            codes = inputs[1].codes
            if np.sum(codes < 0) == 1:
                inputs = [inputs[0], tf.constant(np.maximum(codes, -1))]
        if any(getattr(each, "dtype", None) in (tf.string, tf.resource) for each in inputs):
            raise Unsupported(node.op, node.name)
        tensors = list(map(self._tensor, inputs))
        if node.op in REPLACEMENTS:  # It may use operations that must be replaced in turn.
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in tensors]
            known = [node.attr["equation"].s.decode()] if node.op == "Einsum" else []
            function = tf.function(
                functools.partial(REPLACEMENTS[node.op], *known), autograph=False
            )
            try:
                return self(function.get_concrete_function(*specs), tensors)
            except NotImplementedError as error:
                raise Unsupported(node.op, node.name) from error
        if node.op == "Cast" and _narrowed(tf.as_dtype(node.attr["DstT"].type)) == tensors[0].dtype:
            return tensors
        if (
            node.op == "Transpose"
            and _is_constant(inputs[1])
            and np.array_equal(inputs[1], range(tensors[0].shape.rank or 0))
        ):
            return tensors[:1]
        if node.op == "StridedSlice" and tensors[0].shape.rank == 0:  # tf2onnx cannot slice those.
            return [tf.reshape(tensors[0], _run(node, tensors)[0].shape)]
        self.origins.setdefault(node.op, node.name)
        return _run(node, tensors, narrow=True)

    def _tensor(self, value: Value) -> Tensor:
        """Returns a tensor of the new trace."""
        if isinstance(value, _Shape):
            lengths = [
                self._unknown[code - _FIRST_UNKNOWN] if code < -1 else code
                for code in value.codes.flat
            ]
            stacked = [tf.cast(each, value.codes.dtype) for each in lengths]
            return (
                tf.reshape(tf.stack(stacked), value.codes.shape) if value.codes.ndim else stacked[0]
            )
        if not _is_constant(value):
            return value
        # A loop's body gets constants of its own, since tf2onnx does not look outside it for them.
        if (key := (tf.compat.v1.get_default_graph(), value.ref())) not in self._constants:
            with np.errstate(over="ignore"):
                array = np.asarray(value.numpy(), _narrowed(value.dtype).as_numpy_dtype)
            self._constants[key] = tf.constant(array)
        return self._constants[key]

    def _shape_of(self, tensor: Tensor, dtype: int) -> Value:
        codes = np.zeros(tensor.shape.rank, tf.as_dtype(dtype).as_numpy_dtype)
        for axis, length in enumerate(tensor.shape):
            codes[axis] = _FIRST_UNKNOWN + len(self._unknown) if length is None else length
            self._unknown += [tf.shape(tensor)[axis]] if length is None else []
        return _shape_or_constant(codes)

    def _branch(self, node: Any, condition: Value, inputs: list[Value]) -> list[Value]:
        if _is_constant(condition):
            return self._call(node, "then_branch" if condition else "else_branch", inputs)
        branches = (
            lambda name=name: list(map(self._tensor, self._call(node, name, inputs)))
            for name in ("then_branch", "else_branch")
        )
        return list(tf.cond(self._tensor(condition), *branches, strict=True))

    def _loop(self, node: Any, state: list[Value]) -> list[Value]:
        if self._unroll and any(type(each) is tuple for each in state):
            for _ in range(_MOST_STEPS + 1):
                [goes_on] = self._call(node, "cond", state)
                if not _is_constant(goes_on):
                    break
                if not goes_on:
                    return state
                state = self._call(node, "body", state)
            raise Unsupported(f"loop of unknown length or over {_MOST_STEPS:,} steps", node.name)
        body = self._library[node.attr["body"].func.name]
        changing = [n for n in range(len(state)) if not _passes_through(body, n)]

        def with_values(values: Sequence[Tensor]) -> list[Value]:
            changed = dict(zip(changing, values, strict=True))
            return [changed.get(n, each) for n, each in enumerate(state)]

        def step(*values: Tensor) -> list[Tensor]:
            following = self._call(node, "body", with_values(values))
            return [self._tensor(following[n]) for n in changing]

        shapes = node.attr["output_shapes"].list.shape
        ended = tf.while_loop(
            lambda *values: self._tensor(self._call(node, "cond", with_values(values))[0]),
            step,
            [self._tensor(state[n]) for n in changing],
            [tf.TensorShape(shapes[n]) for n in changing],
        )
        return with_values(ended)

    def _on_list(self, node: Any, inputs: list[Value]) -> Value:
        if node.op == "TensorListFromTensor" and inputs[0].shape[0] is not None:
            with tf.init_scope() if _is_constant(inputs[0]) else contextlib.nullcontext():
                return tuple(tf.unstack(inputs[0]))
        if node.op == "TensorListStack":
            return tf.stack(list(map(self._tensor, inputs[0])))
        if node.op in _LIST_OPERATIONS and _is_constant(inputs[1]):
            return _LIST_OPERATIONS[node.op](*inputs)
        raise Unsupported("loop of unknown length", node.name)


def _is_constant(value: Value) -> bool:
    return tf.is_tensor(value) and not tf.is_symbolic_tensor(value)


def _is_unknown(value: Value) -> bool:
    return isinstance(value, _Shape)


def _indices(node: Any, inputs: list[Value]) -> list[Value]:
    """Returns the inputs that say how numbers are moved, as opposed to those numbers."""
    return {"Pack": [], "ConcatV2": inputs[-1:]}.get(node.op, inputs[1:])


def _shape_or_constant(codes: Array) -> Value:
    with tf.init_scope():
        return _Shape(np.asarray(codes)) if np.any(codes < -1) else tf.constant(codes)


def _broadcast(kind: str, *shapes: Array) -> list[Value]:
    """Returns the common shape, or each one's axes of length 1. Unknown lengths count as equal."""
    rank = max(map(len, shapes))
    first, second = (np.pad(each, (rank - len(each), 0), constant_values=1) for each in shapes)
    if kind == "BroadcastArgs":
        return [_shape_or_constant(np.where((first == 1) | (second > 1), second, first))]
    return [_shape_or_constant(np.flatnonzero(e == 1).astype(e.dtype)) for e in (first, second)]


def _narrowed(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype == tf.float64 else dtype


def _passes_through(body: Any, place: int) -> bool:
    """Whether a loop's body returns this variable as it got it."""
    name = body.ret[body.signature.output_arg[place].name].split(":")[0]
    copies = {
        node.name: node.input[0].split(":")[0] for node in body.node_def if node.op == "Identity"
    }
    while name in copies:
        name = copies[name]
    return bool(name == body.signature.input_arg[place].name)


def _count(node: Any, argument: Any) -> int:
    """Returns how many tensors one of an operation's inputs or outputs consists of."""
    if argument.number_attr:
        return int(node.attr[argument.number_attr].i)
    return len(node.attr[argument.type_list_attr].list.type) if argument.type_list_attr else 1


def _first_output(node: Any, name: str) -> int:
    outputs = list(internals.op_definition(node.op).output_arg)
    return sum(_count(node, each) for each in outputs[: [e.name for e in outputs].index(name)])


def _run(node: Any, inputs: list[Tensor], narrow: bool = False) -> list[Tensor]:
    """Calls a node's operation. With `narrow`, float32 takes the place of float64."""
    definition, function = internals.op_definition(node.op), getattr(tf.raw_ops, node.op)
    given, rest, inferred = [], iter(inputs), set()
    for argument in definition.input_arg:
        tensors = [next(rest) for _ in range(_count(node, argument))]
        given.append(tensors if argument.number_attr or argument.type_list_attr else tensors[0])
        inferred |= {argument.type_attr, argument.number_attr, argument.type_list_attr}
    # The function takes its inputs, and then its attributes with the optional ones last.
    for each in sorted(definition.attr, key=lambda each: each.HasField("default_value")):
        if each.name not in inferred:
            stored = node.attr.get(each.name, each.default_value)
            given.append(_attribute(stored, narrow))
    names = inspect.signature(function).parameters
    return list(tf.nest.flatten(function(**dict(zip(names, given, strict=False)))))


def _attribute(stored: Any, narrow: bool) -> Any:
    def plain(field: str, value: Any) -> Any:
        if field == "type":
            return _narrowed(tf.as_dtype(value)) if narrow else tf.as_dtype(value)
        return tf.TensorShape(value) if field == "shape" else value

    if (field := stored.WhichOneof("value")) != "list":
        return plain(field, getattr(stored, field))
    return [
        plain(each.name, value) for each, values in stored.list.ListFields() for value in values
    ]
