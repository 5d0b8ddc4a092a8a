"""For each format, its converter and the runtime that checks the result. Both are optional."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_ctk._base.types import Array

Runner = Callable[[dict[str, Array]], dict[str, Array]]
_OPSET = 18


class Format(NamedTuple):
    """A format that holds only float32 and built-in operations.

    Attributes:
        title: Its name in messages.
        modules: What its extra installs.
        unrolls: Whether loops over tensor lists must be unrolled.
        convert: Turns a `tf.function` with a flat `input_signature` into the bytes of a file.
        load: Turns those bytes into a function from named inputs to named outputs.
    """

    title: str
    modules: tuple[str, ...]
    unrolls: bool
    convert: Callable[[Any], bytes]
    load: Callable[[bytes], Runner]


def require(name: str) -> Format:
    """Returns the format, or says how to install what it needs."""
    for module in FORMATS[name].modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ImportError(
                f"Exporting to {FORMATS[name].title} needs `{module}`, which cannot be imported "
                f'({error}). In a clone of keras-ctk, run `pip install ".[{name}]"`.'
            ) from error
    return FORMATS[name]


def _to_litert(function: Any) -> bytes:
    concrete = function.get_concrete_function()
    return bytes(tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module()).convert())


def _load_litert(content: bytes) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=content).get_signature_runner()
    return lambda inputs: runner(**inputs)


def _to_onnx(function: Any) -> bytes:
    import tf2onnx

    def as_where(graph: Any, node: Any, name: str, arguments: Any) -> None:
        """tf2onnx's own form multiplies both branches by 0 or 1, which lets a NaN through."""
        node.type = "Where"

    options = {"opset": _OPSET, "custom_op_handlers": {"SelectV2": (as_where, [])}}
    model, _ = tf2onnx.convert.from_function(function, function.input_signature, **options)
    return bytes(model.SerializeToString())


def _load_onnx(content: bytes) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


FORMATS = {
    "litert": Format("LiteRT", ("ai_edge_litert",), True, _to_litert, _load_litert),
    "onnx": Format("ONNX", ("tf2onnx", "onnxruntime"), False, _to_onnx, _load_onnx),
}
