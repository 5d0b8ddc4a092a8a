"""Calling a model in inference mode on given values of its variables, leaving it as it was."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._network import internals
from keras_ctk._network.adapters import unmerged_call
from keras_ctk._network.internals import MODEL_LOCK
from keras_ctk._network.pooling import linear_pooling
from keras_ctk._network.resize import resizing_by_matrices
from keras_ctk._network.time_distributed import corrected_call


class Called(NamedTuple):
    outputs: Nest
    updates: dict[int, Tensor]
    """The values that the call would have assigned, by the variable's index."""


class PureModel:
    """(values of all variables, x) ↦ the model's outputs. It does not keep the model alive.

    Args:
        model: The model.
        zeroed: What `zeroed_by_cudnn` gave on the machine whose function this is to be. By default
            that is this one.
    """

    def __init__(self, model: keras.Model, zeroed: Sequence[int] | None = None) -> None:
        self._model, self.calls = weakref.ref(model), 0
        self.zeroed = zeroed_by_cudnn(model) if zeroed is None else tuple(zeroed)
        self.variables: list[keras.Variable] = list({id(v): v for v in model.variables}.values())

    @property
    def model(self) -> keras.Model:
        return self._model()

    def snapshot(self) -> list[Tensor]:
        """The variables' present values. Later training does not change them."""
        return [tf.identity(variable.value) for variable in self.variables]

    def __call__(self, values: Sequence[Tensor], x: Nest, training: bool = False) -> Called:
        self.calls += 1
        with differentiable(self.model, self.zeroed):
            return self.unaltered(values, x, training)

    @full_float32()
    def unaltered(self, values: Sequence[Tensor], x: Nest, training: bool = False) -> Called:
        """The model's own call, with its own kernels, though at least in float32."""
        state = list(zip(self.variables, values, strict=True))
        with (
            MODEL_LOCK,
            _full_precision(self.model),
            keras.StatelessScope(state, initialize_variables=False) as scope,
        ):
            given = [scope.get_current_value(variable) for variable in self.variables]
            outputs = self.model(tf.nest.map_structure(tf.convert_to_tensor, x), training=training)
        now = [scope.get_current_value(variable) for variable in self.variables]
        return Called(outputs, {i: new for i, new in enumerate(now) if new is not given[i]})

    def by_layer(
        self, values: Sequence[Tensor], x: Nest, unaltered: bool = False
    ) -> list[tuple[keras.Layer, Tensor]]:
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
            (self.unaltered if unaltered else self)(values, x)
        return seen

    def owners(self) -> list[keras.Layer]:
        """For each variable, the innermost layer that holds it."""
        owner = {}
        layers = internals.all_layers(self.model)
        for layer in sorted(layers, key=lambda layer: -len(internals.all_layers(layer))):
            owner.update({id(variable): layer for variable in layer.variables})
        return [owner[id(variable)] for variable in self.variables]


def call_of(layer: keras.Layer) -> Callable[..., Nest]:
    """Returns the call that `differentiable` gives the layer. Wrap this, and not `layer.call`."""
    return corrected_call(layer) or unmerged_call(layer) or layer.call


def replaced_call(layer: keras.Layer, call: Callable[..., Nest]) -> AbstractContextManager[None]:
    """Replace the layer's `call`, for calls from this thread."""
    return internals.replaced(layer, "call", call)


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
def differentiable(model: keras.Layer, zeroed: Sequence[int]) -> Iterator[None]:
    """Make the model compute the same function by operations that have the right derivatives.

    cuDNN's recurrent kernels have no second derivative, which J v needs, and no XLA form, so the
    plain loop takes their place. `zeroed` names the layers whose loop must imitate cuDNN.
    """
    with MODEL_LOCK, contextlib.ExitStack() as stack:
        stack.enter_context(resizing_by_matrices())
        stack.enter_context(linear_pooling("3d"))
        for layer in internals.all_layers(model):
            if own := corrected_call(layer) or unmerged_call(layer):
                stack.enter_context(replaced_call(layer, own))
        for place, layer in enumerate(_recurrent_layers(model)):
            settings = {"use_cudnn": False, "zero_output_for_mask": place in zeroed or None}
            for name, value in settings.items():
                if value is not None and hasattr(layer, name):
                    stack.callback(setattr, layer, name, getattr(layer, name))
                    setattr(layer, name, _InThisThread(value, getattr(layer, name)))
        yield


def zeroed_by_cudnn(model: keras.Layer) -> tuple[int, ...]:
    """The numbers of the recurrent layers that, on this machine, cuDNN makes another function.

    At a masked step cuDNN writes zeros, where Keras's own loop repeats the last output.
    """
    return tuple(
        place
        for place, layer in enumerate(_recurrent_layers(model))
        if internals.runs_on_cudnn(layer)
        and layer.return_sequences
        and not layer.zero_output_for_mask
    )


def _recurrent_layers(model: keras.Layer) -> list[keras.Layer]:
    """In the order of their weights, which is the same for a model that has been loaded."""
    found = [each for each in internals.all_layers(model) if isinstance(each, keras.layers.RNN)]
    places = {id(weight): n for n, weight in enumerate(model.weights)} if found else {}
    return sorted(found, key=lambda each: places[id(each.weights[0])] if each.weights else -1)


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


class _InThisThread:
    """Compares as `here` in the thread that made it, and as `elsewhere` in any other."""

    def __init__(self, here: Any, elsewhere: Any) -> None:
        self._here, self._elsewhere, self._thread = here, elsewhere, threading.get_ident()

    def _value(self) -> Any:
        return self._here if threading.get_ident() == self._thread else self._elsewhere

    def __eq__(self, other: object) -> bool:
        return bool(self._value() == other)

    def __bool__(self) -> bool:
        return bool(self._value())
