"""What every result offers to logs and notebooks."""

import dataclasses
import html
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

_MOST_SHOWN = 12


class Result:
    """A base class that gives a dataclass `to_dict` and a table in notebooks.

    A subclass names the fields to omit in `_left_out`, and the properties to add in `_derived`.
    """

    _left_out: ClassVar[tuple[str, ...]] = ()
    _derived: ClassVar[tuple[str, ...]] = ()

    def to_dict(self) -> dict[str, Any]:
        """Converts the result to plain Python values, which `json.dumps` accepts.

        Returns:
            A dict from each field's name to its value. Arrays become lists, nested results become
            dicts, and NaN and infinity become None.

        Example:
            >>> import keras_ctk as ctk
            >>> ctk.Estimate(2.5, float("inf")).to_dict()
            {'value': 2.5, 'stderr': None}
        """
        return {name: _plain(value) for name, value in self._items().items()}

    def _items(self) -> dict[str, Any]:
        own: Any = self
        names = [field.name for field in dataclasses.fields(own)] + list(self._derived)
        return {name: getattr(self, name) for name in names if name not in self._left_out}

    def _repr_html_(self) -> str:
        return _table(self._items(), type(self).__name__)


def as_text(value: Any) -> str:
    """Formats a value briefly, for a cell of a table."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {as_text(each)}" for name, each in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=4, threshold=_MOST_SHOWN)
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _table(items: Mapping[Any, Any], caption: str = "") -> str:
    def cell(value: Any) -> str:
        value = value._items() if isinstance(value, Result) else value
        return _table(value) if isinstance(value, Mapping) else html.escape(as_text(value))

    rows = (f"<tr><th>{html.escape(str(k))}</th><td>{cell(v)}</td></tr>" for k, v in items.items())
    return f"<table>{f'<caption>{caption}</caption>' if caption else ''}{''.join(rows)}</table>"
