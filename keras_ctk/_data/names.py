"""Users' names for examples and groups, as keys that are the same in any type and in a file."""

import datetime
import json
from typing import Any

import numpy as np
import tensorflow as tf


def keys_of(argument: str, names: Any) -> list[int | str]:
    """Returns a key for each name. 3, 3.0 and `np.int8(3)` have one key, and "3" has another."""
    names = names.numpy() if tf.is_tensor(names) else names
    if getattr(names, "ndim", 1) == 2 and names.shape[1] == 1:
        names = np.asarray(names)[:, 0]
    is_list = hasattr(names, "__len__") and not isinstance(names, str | bytes | set | dict)
    if getattr(names, "ndim", 1) != 1 or not is_list:
        raise ValueError(
            f"`{argument}` must be a list or an array with one name for each example; got "
            f"{names!r:.80}. For a single example, pass a list of one."
        )
    if isinstance(names, np.ndarray) and names.dtype.kind in "iu":
        return list(names.tolist())
    plain = (_plain(argument, name) for name in names)
    return [each if isinstance(each, int) else json.dumps(each) for each in plain]


def _plain(argument: str, name: Any) -> Any:
    if isinstance(name, tuple | frozenset):
        parts = [_plain(argument, part) for part in name]
        return parts if isinstance(name, tuple) else sorted(parts, key=repr)
    if name is None or ((name == name) is not True and (name == name) is not np.True_):
        raise ValueError(f"`{argument}` has a missing entry, {name!r}. Give every example a name.")
    if isinstance(name, datetime.datetime) and name.tzinfo:
        name = name.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(name, datetime.date | np.datetime64):
        return str(np.array(name, "datetime64[us]"))
    name = name.item() if isinstance(name, np.generic) else name
    if isinstance(name, int) or (isinstance(name, float) and name.is_integer()):
        return int(name)
    name = name.decode(errors="surrogateescape") if isinstance(name, bytes) else name
    return name if isinstance(name, str | float) else str(name)
