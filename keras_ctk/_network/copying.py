"""A layer or model apart from its weights and its optimizer: to store it, and to copy it.

Keras's config leaves out two things that are needed: the statistics and vocabularies of
preprocessing layers, and LoRA on a layer that another one creates, such as in attention.
"""

import contextlib
import random
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._network import internals
from keras_ctk._network.adapters import has_lora
from keras_ctk._network.preprocessor import is_tokenizer, preprocessor_layers, preprocessor_of

_LORA = "keras_ctk_lora"


def config_of(layer: keras.Layer) -> dict[str, Any]:
    """Keras's serialisation of the layer, with a record of any LoRA inside it."""
    with without_optimizers(layer), internals.own_serialization():
        config = keras.saving.serialize_keras_object(layer)
    adapters = [
        [int(each.lora_rank), float(each.lora_alpha)] if has_lora(each) else None
        for each in _lora_layers(layer)
    ]
    if any(adapters):
        trainable = [bool(weight.trainable) for weight in layer.weights]
        config[_LORA] = {"adapters": adapters, "trainable": trainable}
    return config


def from_config(config: dict[str, Any], **options: Any) -> keras.Layer:
    """The inverse of `config_of`. If only a call builds the layer, `restore_lora` must follow."""
    state = random.getstate()  # New layers draw their seeds from it.
    try:
        with internals.own_serialization():
            layer = keras.saving.deserialize_keras_object(config, **options)
    finally:
        random.setstate(state)
    restore_lora(layer, config)
    return layer


def restore_lora(layer: keras.Layer, config: dict[str, Any]) -> None:
    """Enables the LoRA that `config_of` recorded, once the layers that had it are built."""
    if _LORA not in config or len(found := _lora_layers(layer)) != len(config[_LORA]["adapters"]):
        return
    state = random.getstate()
    for each, adapter in zip(found, config[_LORA]["adapters"], strict=True):
        if adapter and not has_lora(each):
            each.enable_lora(adapter[0], lora_alpha=adapter[1])
    random.setstate(state)
    # A config does not record either which sublayers were frozen around the adapters.
    for weight, flag in zip(layer.weights, config[_LORA]["trainable"], strict=False):
        weight.trainable = flag


def _lora_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The built layers inside that can have LoRA, in the order of their weights."""
    places = {id(weight): n for n, weight in enumerate(layer.weights)}
    found = [e for e in internals.all_layers(layer) if hasattr(e, "lora_rank") and e.weights]
    found = [each for each in found if len(internals.all_layers(each)) == 1]
    return sorted(found, key=lambda each: places[id(each.weights[0])])


@contextlib.contextmanager
def without_optimizers(layer: keras.Layer) -> Iterator[None]:
    """Hide from Keras's saver that the models inside were compiled."""
    with contextlib.ExitStack() as stack:
        for each in internals.all_layers(layer):
            if getattr(each, "compiled", False):
                attributes = vars(each)
                kept = {"compiled": True, "optimizer": attributes.get("optimizer")}
                stack.callback(attributes.update, kept)
                attributes.update(compiled=False, optimizer=None)
        yield


def adapted_state(layer: keras.Layer) -> dict[str, Array]:
    """What the preprocessing layers inside have learnt. A file is an array of its bytes."""
    state: dict[str, Array] = {}
    for n, each in enumerate(_adaptable(layer)):
        store: dict[str, Any] = {}
        each.save_own_variables(store)
        state |= {f"{n}.variable.{name}": np.array(value) for name, value in store.items()}
        state |= {f"{n}.fact.{name}": value for name, value in _facts(each).items()}
    for prefix, each in _with_files(layer).items():
        with tempfile.TemporaryDirectory() as folder:
            each.save_assets(folder)
            for path in Path(folder).iterdir():
                state[prefix + path.name] = np.frombuffer(path.read_bytes(), np.uint8)
    return state


def restore_adapted(layer: keras.Layer, state: Mapping[str, Array]) -> None:
    for n, each in enumerate(_adaptable(layer)):
        each.load_own_variables(with_prefix(state, f"{n}.variable."))
    for prefix, each in _with_files(layer).items():
        if files := with_prefix(state, prefix):
            with tempfile.TemporaryDirectory() as folder:
                for name, content in files.items():
                    (Path(folder) / Path(name).name).write_bytes(content.tobytes())
                each.load_assets(folder)


def check_adapted(layer: keras.Layer, state: Mapping[str, Array]) -> None:
    """Refuse a layer whose preprocessing is not that of `state`, and must not be changed."""
    own = adapted_state(layer)
    for name in {*own, *state}:
        a, b = own.get(name), state.get(name)
        if ".file." in name or (a is not None and b is not None and _same(a, b)):
            continue
        raise ValueError(
            f"The preprocessing in {layer.name!r} has another vocabulary or other statistics than "
            "when the file was saved, and loading does not change your model. Give it the same "
            "`adapt`, or use `keras.saving.load_model`."
        )


def same_preprocessor(first: keras.Layer, second: keras.Layer) -> bool:
    """Whether two models have preprocessors of equal settings and vocabulary, or both none."""

    def description(model: keras.Layer) -> Any:
        preprocessor = preprocessor_of(model)
        if not isinstance(preprocessor, keras.Layer):
            return preprocessor
        files = {k: v for k, v in adapted_state(model).items() if k.startswith("tokenizer ")}
        state = {
            name: each.tobytes() for name, each in (files | adapted_state(preprocessor)).items()
        }
        settings = keras.tree.flatten_with_path(config_of(preprocessor))
        return state, [
            each
            for each in settings
            if each[0][-1] not in ("name", "shared_object_id") and "build_config" not in each[0]
        ]

    return bool(description(first) == description(second))


def vocabularies(layer: keras.Layer) -> list[list[Any]]:
    """Returns the tokens of each lookup layer inside."""
    lookups = [each for each in _adaptable(layer) if hasattr(each, "get_vocabulary")]
    return [np.asarray(each.get_vocabulary()).tolist() for each in lookups]


def with_prefix(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name[len(prefix) :]: each for name, each in arrays.items() if name.startswith(prefix)}


def copy_of(layer: keras.Layer, weights: list[Any] | None = None, x: Any = None) -> keras.Layer:
    """An uncompiled copy that shares nothing, with these weights or else the layer's.

    If its config does not build it, it is called on `x`.
    """
    try:
        with internals.custom_objects_serialised() as custom:
            config = config_of(layer)
        copy = from_config(config, custom_objects=custom, safe_mode=False)
        if x is not None and len(copy.weights) < len(layer.weights):
            copy(keras.tree.map_structure(keras.ops.convert_to_tensor, x))
            restore_lora(copy, config)
        restore_adapted(copy, adapted_state(layer))
        copy.set_weights(layer.get_weights() if weights is None else weights)
        for new, old in zip(copy.weights, layer.weights, strict=True):
            new.trainable = old.trainable
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"Keras cannot rebuild {layer.name!r} from its config ({error!s:.300}). Give its "
            "custom layers a `get_config` and a `build`, and register its custom functions with "
            "`keras.saving.register_keras_serializable`."
        ) from error
    return copy


def _facts(layer: keras.Layer) -> dict[str, Array]:
    """What it computes with, whether that came from `adapt` or from its arguments."""
    names = ("mean", "variance", "bin_boundaries")
    facts = {k: np.array(v) for k in names if (v := getattr(layer, k, None)) is not None}
    if hasattr(layer, "get_vocabulary"):
        tokens = "\n".join(map(str, layer.get_vocabulary()))
        facts["vocabulary"] = np.array(zlib.crc32(tokens.encode()), np.int64)
    return facts


def _same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.allclose(a, b, 1e-6 if a.dtype.kind == "f" else 0, 0, True)


def _with_files(layer: keras.Layer) -> dict[str, keras.Layer]:
    """Returns the layers that keep a vocabulary in files, by the prefix of those files' keys."""
    tokenizers = filter(is_tokenizer, preprocessor_layers(layer))
    found = {f"{n}.file.": each for n, each in enumerate(_adaptable(layer))}
    found |= {f"tokenizer {n}.file.": each for n, each in enumerate(tokenizers)}
    return {prefix: each for prefix, each in found.items() if hasattr(each, "save_assets")}


def _adaptable(layer: keras.Layer) -> list[keras.Layer]:
    """The innermost ones: `TextVectorization` keeps its state in a lookup layer."""
    found = [each for each in internals.all_layers(layer) if hasattr(each, "adapt")]
    return [each for each in found if len(internals.all_layers(each)) == 1]
