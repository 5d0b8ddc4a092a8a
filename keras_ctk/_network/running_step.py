"""The padding of a plain model's predictions, for a metric inside its `fit` or `evaluate`.

Keras hands a metric neither the model nor its inputs, so both are read from the running step.
"""

import contextlib
import inspect
import traceback
import weakref
from typing import Any

import keras
import tensorflow as tf

from keras_ctk._base.types import Nest, Tensor
from keras_ctk._data.traced import Traced
from keras_ctk._network import internals
from keras_ctk._network.call import PureModel
from keras_ctk._network.masks import MaskTracker, Padding, for_positions


class _OutputMasks:
    """A traced call of a model that computes only the masks of its outputs."""

    def __init__(self, model: keras.Model) -> None:
        self.pure, self.layer_ids = PureModel(model), list(map(id, internals.all_layers(model)))
        self._traced = Traced(self._trace)

    def __call__(self, x: Nest) -> list[tuple[tf.TensorShape, Padding | None]]:
        """Returns the shape and the padding of each output."""
        masks = self._traced(self.pure.snapshot(), x)
        return [
            (shape, None if lost_in is None else Padding(masks.get(n), lost_in))
            for n, (shape, lost_in) in enumerate(self._outputs)
        ]

    def _trace(self, values: list[Tensor], x: Nest) -> dict[int, Tensor]:
        tracker = MaskTracker()
        with tracker.recording(self.pure.model):
            outputs = tf.nest.flatten(self.pure(values, x).outputs)
        pairs = list(zip(outputs, tracker.padding_of(outputs), strict=True))
        self._outputs = [
            (tf.TensorShape([None] * (f.shape.rank - 1) + [f.shape[-1]]), p and p.lost_in)
            for f, p in pairs
        ]
        masked = ((n, f, p.mask) for n, (f, p) in enumerate(pairs) if p and p.mask is not None)
        return {n: for_positions(mask, f) for n, f, mask in masked}


_CACHE: "weakref.WeakKeyDictionary[keras.Model, _OutputMasks]" = weakref.WeakKeyDictionary()


def padding_in_running_step(y_pred: Tensor) -> Padding | None:
    """Returns None outside a `train_step` or `test_step`, and for an output without padding."""
    model, data, predictions = _running_step()
    if model is None:
        return None
    known = _CACHE.get(model)
    if known is None or known.layer_ids != list(map(id, internals.all_layers(model))):
        known = _CACHE[model] = _OutputMasks(model)
    outputs = []
    # A step of the user's own may take data on which the model itself cannot be called.
    with contextlib.suppress(ValueError, TypeError, NotImplementedError):
        outputs = known(keras.utils.unpack_x_y_sample_weight(data)[0])
    if len(predictions) == len(outputs) and any(each is y_pred for each in predictions):
        outputs = [each for each, f in zip(outputs, predictions, strict=True) if f is y_pred]
    candidates = [padding for shape, padding in outputs if shape.is_compatible_with(y_pred.shape)]
    if len(candidates) > 1 and any(candidates):
        return Padding(None, model.name)
    return candidates[0] if candidates else None


def _running_step() -> tuple[keras.Model | None, Any, list[Any]]:
    """Returns the step's model and data, and the predictions if Keras is computing its metrics."""
    predictions = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        name = frame.f_code.co_name.removeprefix("tf__")  # AutoGraph adds that to a name.
        if name == "compute_metrics":
            predictions = tf.nest.flatten(frame.f_locals.get("y_pred"))
        elif name in ("train_step", "test_step") and frame.f_code.co_argcount == 2:
            model, data = map(frame.f_locals.get, frame.f_code.co_varnames[:2])
            if isinstance(model, keras.Model):
                return model, data, predictions
    return None, None, []
