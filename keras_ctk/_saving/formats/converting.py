"""Converting a serving function to a format, and checking the result against that function."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._likelihoods.counts import in_float32
from keras_ctk._saving.formats.lowering import Lowering, Unsupported
from keras_ctk._saving.formats.runtimes import Format

_RELATIVE_ERROR = 2e-3
_LOCATION_ERROR = 0.01
"""Of a mean or an interval's end, in predictive standard deviations."""
_P_VALUE_ERROR = 0.02
_TIED_SHARE = 0.1
"""Rounding may move this share of the examples, or one, across a threshold."""
_OTHERWISE = 'Replace that part of the model, or use `format="tf_saved_model"`.'


def convert(serve: Callable[..., dict[str, Tensor]], specs: Nest, probe: Nest, to: Format) -> bytes:
    """Returns the content of a file that gives what `serve(*specs)` gives on the probe's inputs."""
    flat, origins = _flat_specs(specs), dict[str, str]()

    def with_flat_inputs(*inputs: Tensor) -> dict[str, Tensor]:
        return serve(*keras.tree.pack_sequence_as(specs, list(inputs)))

    original = tf.function(with_flat_inputs, flat, autograph=False)
    with in_float32():
        source = tf.function(with_flat_inputs, autograph=False).get_concrete_function(*flat)

    def lowered(*inputs: Tensor) -> dict[str, Tensor]:
        lowering = Lowering(to.unrolls)
        outputs = lowering(source, inputs)
        origins.update(lowering.origins)
        return dict(zip(sorted(source.structured_outputs), outputs, strict=True))

    batches = _batches(flat, keras.tree.flatten(probe))
    try:
        function = tf.function(lowered, flat, autograph=False)
        function.get_concrete_function()
        content = to.convert(function)
        run = to.load(content)
        results = [run({s.name: x for s, x in zip(flat, b, strict=True)}) for b in batches]
    except MemoryError:
        raise
    except Exception as error:  # The converters and runtimes have errors of their own.
        raise ValueError(
            f"Nothing was written. {_cause(error, origins, to)} {_OTHERWISE}"
        ) from error
    for batch, got in zip(batches, results, strict=True):
        wanted = {name: each.numpy() for name, each in original(*batch).items()}
        if wrong := [name for name in wanted if not _agrees(name, wanted, got[name])]:
            raise ValueError(
                f"Nothing was written. In {to.title}, {wrong[0]!r} differs from its value in "
                "Python. Either its converter has a fault, or float32 is too coarse, as it is for "
                "targets that are far larger than their noise. Standardise those, or use "
                '`format="tf_saved_model"`.'
            )
    return content


def _flat_specs(specs: Nest) -> list[tf.TensorSpec]:
    """Names each input by its key in a dict, or else by its own name, and takes float64 away."""
    flat = []
    for n, (path, spec) in enumerate(keras.tree.flatten_with_path(specs)):
        name = path[-1] if isinstance(path[-1], str) else spec.name or f"inputs_{n}"
        dtype = tf.float32 if spec.dtype == tf.float64 else spec.dtype
        flat.append(tf.TensorSpec(spec.shape, dtype, re.sub(r"\W", "_", name)))
    return flat


def _batches(specs: Sequence[tf.TensorSpec], probe: Sequence[Array]) -> list[list[Array]]:
    """Returns the probe as one example and as all of them, in the shapes that the specs fix."""

    def shaped(spec: tf.TensorSpec, leaf: Array) -> Array:
        lengths = leaf.shape + (1,) * (spec.shape.rank - leaf.ndim)
        shape = [wanted or own for wanted, own in zip(spec.shape, lengths, strict=False)]
        return np.resize(leaf, shape).astype(spec.dtype.as_numpy_dtype)

    return [[shaped(s, leaf[:n]) for s, leaf in zip(specs, probe, strict=True)] for n in (1, None)]


def _cause(error: Exception, origins: dict[str, str], to: Format) -> str:
    """Names the operation that the format lacks, and the layer that uses it."""
    missing: Any = error.args if isinstance(error, Unsupported) else None
    for kind in re.findall(
        r"(?:'tf\.|No Op registered for |Node, \(\"[^\"]*\", )(\w+)", str(error)
    ):
        missing = missing or (kind in origins and (kind, origins[kind]))
    if missing:
        return f"{to.title} has no built-in {missing[0]}, which is needed at {missing[1]!r}."
    return f"{to.title} cannot hold this model ({' '.join(str(error).split())[:400]})."


def _agrees(name: str, wanted: dict[str, Array], got: Array) -> bool:
    value, prefix = wanted[name], name[: name.rfind("_") + 1]
    if got.shape != value.shape:
        return False
    field, size = name.removeprefix(prefix), np.abs(value[np.isfinite(value)]).max(initial=0)
    tolerance: Any = _RELATIVE_ERROR * (size if field in ("stddev", "scale") else max(size, 0.01))
    if field in ("mean", "lower", "upper"):
        tolerance = _LOCATION_ERROR * wanted.get(prefix + "scale", wanted[prefix + "stddev"])
        tolerance = np.where(np.isfinite(tolerance), tolerance, _RELATIVE_ERROR * size)
    elif field == "familiarity":
        tolerance = _P_VALUE_ERROR
    is_equal = np.isclose(got, value, 0, tolerance, equal_nan=True)
    is_count = field in ("lower", "upper") and np.all(value % 1 == 0) and np.all(got % 1 == 0)
    if not (value.dtype == bool or field == "familiarity" or is_count):
        return bool(is_equal.all())
    if field == "set" and value.ndim > 1:
        is_equal = np.asarray(is_equal.all(-1))
    wrong_shares = 1 - is_equal.reshape(len(value), -1).mean(1)
    return bool(wrong_shares.sum() <= max(_TIED_SHARE * len(value), 1))
