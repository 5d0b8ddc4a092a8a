"""Calling a model in inference mode on given values of its variables, leaving it as it was."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import internals
from keras_ctk._network.internals import MODEL_LOCK
from keras_ctk._network.resize import resizing_by_matrices


class Called(NamedTuple):
    outputs: Nest
    updates: dict[int, Tensor]
    """The values that the call would have assigned, by the variable's index."""


class PureModel:
    """(values of all variables, x) ↦ the model's outputs. It does not keep the model alive."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self.calls = weakref.ref(model), 0
        self.variables: list[keras.Variable] = list({id(v): v for v in model.variables}.values())

    @property
    def model(self) -> keras.Model:
        return self._model()

    def snapshot(self) -> list[Tensor]:
        """The variables' present values. Later training does not change them."""
        return [tf.identity(variable.value) for variable in self.variables]

    @full_float32()
    def __call__(self, values: Sequence[Tensor], x: Nest, training: bool = False) -> Called:
        state = list(zip(self.variables, values, strict=True))
        self.calls += 1
        with (
            MODEL_LOCK,
            _full_precision(self.model),
            resizing_by_matrices(),
            without_cudnn(self.model),
            keras.StatelessScope(state, initialize_variables=False) as scope,
        ):
            given = [scope.get_current_value(variable) for variable in self.variables]
            outputs = self.model(tf.nest.map_structure(tf.convert_to_tensor, x), training=training)
        now = [scope.get_current_value(variable) for variable in self.variables]
        return Called(outputs, {i: new for i, new in enumerate(now) if new is not given[i]})

    def by_layer(self, values: Sequence[Tensor], x: Nest) -> list[tuple[keras.Layer, Tensor]]:
        """Each floating-point output of each layer, in the order in which they are computed."""
        seen: list[tuple[keras.Layer, Tensor]] = []

        def recording(layer: keras.Layer, call: Callable[..., Nest]) -> Callable[..., Nest]:
            def record(*args: Any, **kwargs: Any) -> Nest:
                outputs = call(*args, **kwargs)
                floats = [t for t in tf.nest.flatten(outputs) if _is_float(t)]
                seen.extend((layer, tensor) for tensor in floats)
                return outputs

            return record

        with contextlib.ExitStack() as stack:
            for layer in internals.all_layers(self.model):
                stack.enter_context(replaced_call(layer, recording(layer, layer.call)))
            self(values, x)
        return seen

    def owners(self) -> list[keras.Layer]:
        """For each variable, the innermost layer that holds it."""
        owner = {}
        layers = internals.all_layers(self.model)
        for layer in sorted(layers, key=lambda layer: -len(internals.all_layers(layer))):
            owner.update({id(variable): layer for variable in layer.variables})
        return [owner[id(variable)] for variable in self.variables]


@contextlib.contextmanager
def replaced_call(layer: keras.Layer, call: Callable[..., Nest]) -> Iterator[None]:
    """In this thread."""
    attributes, thread = vars(layer), threading.get_ident()
    with MODEL_LOCK, contextlib.ExitStack() as stack:
        original = layer.call

        def chosen(*args: Any, **kwargs: Any) -> Nest:
            return (call if threading.get_ident() == thread else original)(*args, **kwargs)

        if "call" in attributes:
            stack.callback(attributes.update, call=attributes["call"])
        else:
            stack.callback(attributes.pop, "call")
        attributes["call"] = chosen
        yield


@contextlib.contextmanager
def in_inference(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Call these layers with `training=False`, whatever they are passed."""

    def infer(call: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
        return call(*args, **{**kwargs, "training": False})

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(replaced_call(layer, functools.partial(infer, layer.call)))
        yield


@contextlib.contextmanager
def without_cudnn(model: keras.Layer) -> Iterator[None]:
    """cuDNN's recurrent kernels have no second derivative, which J v needs, and no XLA form."""
    with MODEL_LOCK, contextlib.ExitStack() as stack:
        for layer in internals.all_layers(model):
            if given := getattr(layer, "use_cudnn", False):
                stack.callback(setattr, layer, "use_cudnn", given)
                layer.use_cudnn = _FalseInThisThread(given)
        yield


def normalisers(model: keras.Layer) -> list[keras.Layer]:
    kind = keras.layers.BatchNormalization
    return [each for each in internals.all_layers(model) if isinstance(each, kind) and each.built]


def half_precision(model: keras.Model) -> list[keras.Layer]:
    layers = internals.all_layers(model)
    return [layer for layer in layers if layer.compute_dtype in ("float16", "bfloat16")]


def describe(layer: keras.Layer) -> str:
    return f"layer {layer.name!r} ({type(layer).__name__})"


def _is_float(value: Any) -> bool:
    return tf.is_tensor(value) and value.dtype.is_floating


@contextlib.contextmanager
def _full_precision(model: keras.Model) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in half_precision(model):
            stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = _Float32InThisThread(layer.dtype_policy.name)
        yield


class _Float32InThisThread(keras.DTypePolicy):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._thread = threading.get_ident()

    @property
    def compute_dtype(self) -> str:
        return "float32" if threading.get_ident() == self._thread else super().compute_dtype


class _FalseInThisThread:
    """Equal to `value` in any other."""

    def __init__(self, value: Any) -> None:
        self._value, self._thread = value, threading.get_ident()

    def __eq__(self, other: object) -> bool:
        return bool(other == (threading.get_ident() != self._thread and self._value))

    def __bool__(self) -> bool:
        return threading.get_ident() != self._thread
