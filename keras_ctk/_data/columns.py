"""Noticing that a data frame's columns have moved. A model reads them by position."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

Columns = Sequence[Sequence[str]]
"""The names in each data frame of some inputs."""


def columns_of(x: Any) -> list[list[str]]:
    parts = x if isinstance(x, dict) else x[:64] if isinstance(x, list | tuple) else [x]
    frames = (each for each in tf.nest.flatten(parts) if hasattr(type(each), "columns"))
    return [list(map(str, each.columns)) for each in frames]


def check_columns(x: Any, fitted: Columns) -> None:
    for now, then in zip(columns_of(x), fitted, strict=False):
        if now != list(then) and sorted(now) == sorted(then):
            raise ValueError(
                "The data frame has the columns of `fit` in another order, and the model reads "
                f"them by position. Select them in that order: {str(list(then))[:400]}."
            )
