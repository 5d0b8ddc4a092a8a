"""What every saved object shares: a format version, a header of JSON, and groups of arrays."""

import contextlib
import contextvars
import json
import math
import os
import re
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctk._base import arguments
from keras_ctk._base.types import Array

serializable = keras.saving.register_keras_serializable("keras_ctk")

VERSION = 3
STAMP = {"keras_ctk_format": VERSION}
_HEADER, _HEADER_CHECKSUM = "keras_ctk", "keras_ctk_crc"
_MOST_HEADER_BYTES, _DEEPEST = 2**24, 64
_DAMAGED = "The file is truncated or damaged: {}. Load another copy of it."


INCLUDE_EXAMPLES = contextvars.ContextVar("include_examples", default=False)
"""Whether the file being written may hold examples. Keras passes no option to what it saves."""


@contextlib.contextmanager
def including_examples(include: bool) -> Iterator[None]:
    token = INCLUDE_EXAMPLES.set(arguments.one_of("include_examples", include, (False, True)))
    try:
        yield
    finally:
        INCLUDE_EXAMPLES.reset(token)


def unstamped(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config or header without its version, which must be one that this release reads."""
    rest = dict(config)
    version = rest.pop("keras_ctk_format", None)
    if type(version) is not int or version < 1:
        raise ValueError(
            "This has no keras-ctk format version, so keras-ctk did not write it. Load a file that "
            "its `save` wrote."
        )
    if version > VERSION:
        raise ValueError(
            f"The file has keras-ctk's format {version}, and this release reads up to format "
            f"{VERSION}. Upgrade keras-ctk."
        )
    return rest


def ignores_preprocessor(config: Mapping[str, Any]) -> bool:
    """Whether the release that wrote this config gave a KerasHub task its inputs unchanged."""
    return bool(config["keras_ctk_format"] < 3)


def write(store: Any, kind: str, facts: Mapping[str, Any], **groups: Mapping[str, Any]) -> None:
    """Fill the store that Keras gives to `save_own_variables`."""
    index: dict[str, dict[str, Any]] = {group: {} for group in groups}
    for group, arrays in groups.items():
        for name, value in arrays.items():
            array = np.asarray(value)
            store[f"{group}.{name}"], index[group][name] = array, _description(array)
    header = {**STAMP, "kind": kind, "facts": facts, "arrays": index}
    store[_HEADER] = encoded = as_bytes(header)
    store[_HEADER_CHECKSUM] = np.array(_checksum(encoded), np.int64)


def read(store: Any, kind: str) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """The facts and the groups of arrays. It refuses a newer, damaged or foreign store."""
    with _reading("its index"):
        names = set(store.keys())
    if not {_HEADER, _HEADER_CHECKSUM} & names:
        raise ValueError(
            f"The file holds no {kind}: it was saved from something else, such as the plain model. "
            "Load a file that was saved from the same kind of object."
        )
    with _reading("its header"):
        if (declared := math.prod(store[_HEADER].shape)) > 2**30:
            raise ValueError(f"it declares {declared:,} numbers")
        encoded = np.asarray(store[_HEADER][()])
        stamped = from_bytes(encoded, _MOST_HEADER_BYTES)
        first_format = stamped.get("keras_ctk_format") == 1 and _HEADER_CHECKSUM not in names
        if not first_format and _checksum(encoded) != store[_HEADER_CHECKSUM][()]:
            raise ValueError("it is not as it was written")
    header = unstamped(stamped)
    if header["kind"] != kind:
        raise ValueError(f"The file holds a {header['kind']}, and not a {kind}. Load it as that.")
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    for group, index in header["arrays"].items():
        for name, written in index.items():
            with _reading(f"the array '{group}.{name}'"):
                groups[group][name] = array = np.asarray(store[f"{group}.{name}"][()])
                if (_checksum if first_format else _description)(array) != written:
                    raise ValueError("it is not as it was written")
    return header["facts"], groups


def as_bytes(value: Any) -> Array:
    return np.frombuffer(json.dumps(value, default=lambda number: number.item()).encode(), np.uint8)


def from_bytes(array: Array, most: float = math.inf) -> Any:
    """It refuses more than `most` bytes, and nesting that no release writes."""
    if array.nbytes > most:
        raise ValueError(f"it has {array.nbytes:,} bytes, and the limit is {most:,}")
    text = np.asarray(array).tobytes()
    brackets = np.frombuffer(re.sub(rb'"(?:[^"\\]++|\\.)*+"', b"", text), np.uint8)
    depth = np.cumsum(np.isin(brackets, list(b"[{")) * 1 - np.isin(brackets, list(b"]}")))
    if depth.max(initial=0) > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    return json.loads(text)


def numbered(arrays: Mapping[str, Array]) -> list[Array]:
    return [arrays[str(n)] for n in range(len(arrays))]


@contextlib.contextmanager
def replacing(path: Any) -> Iterator[str]:
    """A place to write to, whose files take the place of `path` only once they are complete."""
    if "://" in str(path):  # A remote store has no rename, and takes an upload whole or not at all.
        yield str(path)
        return
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        written = Path(folder) / Path(path).name
        yield str(written)
        for each in sorted(Path(folder).iterdir()):  # Sharded weights are several files.
            _replace(each, target if each == written else target.with_name(each.name))


def _replace(new: Path, old: Path) -> None:
    if new.is_dir():
        shutil.copytree(new, old, copy_function=os.replace, dirs_exist_ok=True)
        return
    with new.open("rb+") as file:
        os.fsync(file.fileno())
    if old.exists():
        shutil.copymode(old, new)
    new.replace(old)


def _checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _description(array: Array) -> list[Any]:
    return [_checksum(array), array.dtype.str, *array.shape]


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # HDF5 and JSON have many ways to fail on damage.
        raise ValueError(_DAMAGED.format(f"{what} cannot be read ({error!s:.200})")) from error
