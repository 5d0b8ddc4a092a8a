"""Telling whether a model is still the same function, whatever its weights.

What decides is its freshly traced graph, with the contents of all that the graph reads. The
attributes of its layers are far quicker to read, and say when to look again.
"""

import contextlib
import functools
import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._data.fingerprint import digest
from keras_ctk._network import internals
from keras_ctk._network.preprocessor import preprocessor_layers

_DEEPEST, _LONG = 4, 1000
# Keras's own records of calls, graphs and training, which no output depends on.
_RECORDS = ("_inbound_nodes", "_outbound_nodes", "_losses", "_loss_ids", "_tracker", "_called")
_TRAINING = ("optimizer", "history", "train_function", "test_function", "predict_function")


def graph_digest(graph: Any, model: keras.Model) -> int:
    """Of the operations that a trace of the model has made so far, without their names."""
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}

    def of_nodes(nodes: Any, arguments: Sequence[str] = ()) -> int:
        places = {name: n for n, name in enumerate([*arguments, *(node.name for node in nodes)])}
        found = 0
        for node in nodes:
            sources = (name.lstrip("^").partition(":") for name in node.input)
            parts = [node.op, *((places.get(name), port) for name, _, port in sources)]
            for name, value in sorted(node.attr.items()):
                if value.HasField("func") or value.list.func:
                    parts += [of_function(f.name) for f in value.list.func or [value.func]]
                elif name[0] != "_" and name not in ("token", "shared_name"):
                    parts.append(zlib.crc32(value.SerializeToString(deterministic=True)))
            found = zlib.crc32(repr(parts).encode(), found)
        return found

    @functools.cache
    def of_function(name: str) -> int:
        function = library[name]
        return of_nodes(function.node_def, [each.name for each in function.signature.input_arg])

    captured = list(map(_value, graph.external_captures))
    # A tokenizer makes its tables when it is first used, and may keep a cache in one.
    unread = set(map(id, internals.lookup_tables(*preprocessor_layers(model))))
    read = (table for table in internals.lookup_tables(model) if id(table) not in unread)
    tables = [_table_digest(table) for table in read if hasattr(table, "export")]
    return digest([captured, tables], of_nodes(definition.node))


def attributes(model: keras.Model) -> list[Any]:
    """What its layers hold, as a list that compares equal while none of it has changed."""
    found: list[Any] = []

    def visit(value: Any, depth: int) -> None:
        if value is None or isinstance(value, numbers.Number | str | bytes):
            found.append(repr(value))
        elif isinstance(value, keras.Layer | keras.Variable):
            found.append(id(value))
        elif isinstance(value, np.ndarray | tf.Variable) or _is_eager(value):
            found.append(digest(value))
        elif hasattr(value, "export") and hasattr(value, "insert"):
            found.append(_table_digest(value))
        elif isinstance(value, list | tuple) and len(value) > _LONG:
            found.append(zlib.crc32(repr(value).encode()))
        elif depth and isinstance(value, Mapping | list | tuple):
            for part in list(value.items() if isinstance(value, Mapping) else value):
                visit(part, depth - 1)
        else:
            found.append(id(value))
            if depth and not type(value).__module__.startswith(("keras.", "tensorflow.")):
                visit(getattr(value, "__dict__", None), min(depth, 3) - 1)

    unused = set(preprocessor_layers(model))
    for layer in (each for each in internals.all_layers(model) if each not in unused):
        for name, value in list(vars(layer).items()):
            if name not in _RECORDS and name not in _TRAINING and not name.startswith("_self_"):
                visit(value, _DEEPEST)
    return found


def _value(captured: Tensor) -> Any:
    """Of a tensor, or of a variable that Keras does not know of. A handle does not say its type."""
    if captured.dtype != tf.resource:
        return captured
    for dtype in (tf.float32, tf.float64, tf.int32, tf.int64, tf.bool):
        with contextlib.suppress(tf.errors.OpError), tf.init_scope():
            return tf.raw_ops.ReadVariableOp(resource=captured, dtype=dtype)
    return 0


def _is_eager(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and hasattr(value, "numpy") and value.dtype != tf.resource


def _table_digest(table: Any) -> int:
    with tf.init_scope():
        keys, values = (each.numpy() for each in table.export())
    order = np.argsort(keys)
    return digest([keys[order], values[order]])
