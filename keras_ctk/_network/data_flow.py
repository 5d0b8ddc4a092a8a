"""What a traced graph says about data flow and cost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from keras_ctk._base.types import Tensor

SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_LOOP_OPS = ("While", "StatelessWhile")
_LOOP_BODY = 200


class _Origin(NamedTuple):
    """Where a tensor comes from. Sets of variables are bit masks."""

    data: bool = False
    variables: int = 0
    overtaken: int = 0
    """Variables whose effect has since passed through another trainable variable."""
    reused: int = 0
    """Variables that have been applied to a result that already depended on them."""


@dataclass(frozen=True)
class Flow:
    """Facts about one forward pass.

    Attributes:
        reaching: The trainable variables that the outputs depend on, by index.
        last: Those of them that no other one follows on the way to an output.
        reused: Those of them that are applied again further on, as a tied embedding is.
        factored: How many weights are in kernels that multiply one row for each example.
        convolutions: Whether there are any.
        loops: Whether there are any, as in a recurrent layer.
        attention: Whether a matrix product has data on both sides.
        broadcasts: Whether a matrix product has batch axes, as in a dense layer on a sequence.
        multiplications: A rough count for one example.
        activations: A rough count of the numbers computed for one example.
        operations: How many the graph has, which is what tracing costs.
    """

    reaching: frozenset[int]
    last: frozenset[int]
    reused: frozenset[int]
    factored: int
    convolutions: bool
    loops: bool
    attention: bool
    broadcasts: bool
    multiplications: float
    activations: float
    operations: int


def read_flow(
    graph: tf.Graph,
    trainable: dict[int, Tensor],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> Flow:
    """Read a graph that was traced with static shapes."""
    origins = {tensor.op.name: _Origin(variables=1 << i) for i, tensor in trainable.items()}
    origins |= {tensor.op.name: _Origin(data=True) for tensor in inputs}
    count = inputs[0].shape[0]
    multiplications = activations = 0.0
    convolutions = attention = False
    for op in graph.get_operations():
        if op.name in origins or op.type in SHAPE_OPS:
            continue
        origin = _merge([origins.get(tensor.op.name, _Origin()) for tensor in op.inputs])
        origins[op.name] = origin
        convolutions |= "Conv" in op.type and "Convert" not in op.type
        if "MatMul" in op.type or op.type == "Einsum":
            attention |= all(origins.get(t.op.name, _Origin()).data for t in op.inputs)
        if origin.data:
            work, numbers = _cost(op, count)
            multiplications, activations = multiplications + work, activations + numbers
    reaching = last = reused = 0
    for origin in (origins.get(tensor.op.name, _Origin()) for tensor in outputs):
        reaching |= origin.variables
        last |= origin.variables & ~origin.overtaken
        reused |= origin.reused
    return Flow(
        frozenset(i for i in trainable if reaching >> i & 1),
        frozenset(i for i in trainable if last >> i & 1),
        frozenset(i for i in trainable if reused >> i & 1),
        sum(_size(kernel) for kernel in trainable.values() if _multiplies_rows(kernel, count)),
        convolutions,
        any(op.type in _LOOP_OPS for op in graph.get_operations()),
        attention,
        any("BatchMatMul" in op.type for op in graph.get_operations()),
        multiplications / count,
        (activations + sum(map(_size, inputs))) / count,
        sum(_LOOP_BODY if op.type in _LOOP_OPS else 1 for op in graph.get_operations()),
    )


def ancestors(tensors: Iterable[Tensor], until: Iterable[Tensor] = ()) -> set[tf.Operation]:
    """The operations that the tensors are computed by, looking no further back than `until`."""
    found, waiting = {tensor.op for tensor in until}, [tensor.op for tensor in tensors]
    while waiting:
        op = waiting.pop()
        if op not in found:
            found.add(op)
            waiting.extend(tensor.op for tensor in op.inputs)
    return found


def _merge(origins: list[_Origin]) -> _Origin:
    direct = earlier = overtaken = reused = 0
    for origin in origins:
        reused |= origin.reused
        if origin.data:
            earlier |= origin.variables
            overtaken |= origin.overtaken
        else:
            direct |= origin.variables
    if direct:
        overtaken = (overtaken | earlier) & ~direct
    has_data = any(origin.data for origin in origins)
    return _Origin(has_data, direct | earlier, overtaken, reused | direct & earlier)


def _multiplies_rows(kernel: Tensor, count: int) -> bool:
    if len(kernel.consumers()) != 1:
        return False
    [op] = kernel.consumers()
    if op.type == "Identity":
        return _multiplies_rows(op.outputs[0], count)
    plain = op.type == "MatMul" and not (op.get_attr("transpose_a") or op.get_attr("transpose_b"))
    return plain and op.inputs[1] is kernel and op.inputs[0].shape[0] == count


def _size(tensor: Tensor) -> int:
    return tensor.shape.num_elements() or 0


def _cost(op: tf.Operation, count: int) -> tuple[float, float]:
    """Multiplications and numbers stored, for the whole batch."""
    if op.type in _LOOP_OPS:
        scalars = [tf.get_static_value(t) for t in op.inputs if t.shape.rank == 0]
        limits = [int(n) for n in scalars if n is not None and n.dtype.kind == "i"]
        # A recurrent layer's length shows only in the sequence that it unpacks.
        limits += [
            t.op.inputs[0].shape[0] or 1 for t in op.inputs if t.op.type == "TensorListFromTensor"
        ]
        steps = max([1, *limits])
        sizes = [(_size(t), t.shape.rank and t.shape[0] == count) for t in op.inputs]
        weights = sum(size for size, batched in sizes if not batched)
        return steps * weights * count, 16 * steps * sum(size for size, batched in sizes if batched)
    produced = sum(map(_size, op.outputs))
    if op.type in ("Reshape", "Identity", "Squeeze", "ExpandDims"):
        return 0, 0
    if "Conv" in op.type and len(op.inputs) > 1 and produced:
        return produced * _size(op.inputs[1]) / op.outputs[0].shape[-1], produced
    if "MatMul" in op.type or op.type == "Einsum":
        # For an (a, b) by (b, c) product this is abc.
        return (produced * _size(op.inputs[0]) * _size(op.inputs[-1])) ** 0.5, produced
    return produced, produced
