"""Conformal scores for each group of examples, and the thresholds that they give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._decisions.thresholds import conformal_threshold, examples_for

Key = int | str
Groups = dict[Key, list[Array]]
"""For each group, each head's scores and then the joint scores, as (n, positions, K or 1)."""

_SMALLEST = 10
"""A smaller group is not kept, since its name and its scores would describe single examples."""


def split(keys: Sequence[Key], scores: Sequence[Array], has_score: Sequence[Array]) -> Groups:
    """`has_score` says, for each kind of score, which of the examples have one."""
    places = [np.cumsum(each) - 1 for each in has_score]
    kinds = list(zip(scores, places, has_score, strict=True))
    found = {
        key: [_sorted(values[place[rows][has[rows]]]) for values, place, has in kinds]
        for key, rows in sorted(_rows_of(keys).items(), key=lambda pair: str(pair[0]))
        if len(rows) >= _SMALLEST
    }
    if not found:
        raise ValueError(
            f"No group has {_SMALLEST} examples or more. `groups` must name each example's group, "
            "such as its site or device, and not the example itself."
        )
    return found


def thresholds(
    groups: Groups, kind: int, width: int, keys: Sequence[Key], coverage: float
) -> Array:
    """Returns (N, width): for each example, its group's threshold on that kind of score."""
    found, needed, few = np.full((len(keys), width), np.inf), examples_for(coverage), []
    for key, rows in _rows_of(keys).items():
        if key in groups and len(groups[key][kind]) >= needed:
            found[rows] = conformal_threshold(groups[key][kind], coverage)
        else:
            few.append(str(key))
    if few:
        warn(
            f"Intervals are infinite and sets are full for the groups {', '.join(few[:10])}"
            f"{' and more' * (len(few) > 10)}: a coverage of {coverage:g} needs at least "
            f"{max(needed, _SMALLEST):,} examples of each, and `conformalize` had fewer. Join "
            "small groups under one name, or leave out `groups` for coverage over all of them."
        )
    return found


def to_arrays(groups: Groups) -> dict[str, Array]:
    if not groups:
        return {}
    kinds = enumerate(zip(*groups.values(), strict=True))
    return {
        "groups.keys": np.frombuffer("\n".join(map(str, groups)).encode(), np.uint8),
        "groups.sizes": np.array([list(map(len, each)) for each in groups.values()]),
        **{f"groups.{n}": np.concatenate(each) for n, each in kinds},
    }


def from_arrays(arrays: Mapping[str, Any]) -> Groups | None:
    if "groups.keys" not in arrays:
        return None
    texts = arrays["groups.keys"].tobytes().decode().split("\n")
    keys = [int(text) if text.removeprefix("-").isdigit() else text for text in texts]
    ends = np.cumsum(arrays["groups.sizes"], 0)[:-1].T
    kinds = [np.split(arrays[f"groups.{n}"], each) for n, each in enumerate(ends)]
    return {key: [each[n] for each in kinds] for n, key in enumerate(keys)}


def _rows_of(keys: Sequence[Key]) -> dict[Key, list[int]]:
    rows: dict[Key, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    return rows


def _sorted(scores: Array) -> Array:
    """Sorts each column, so that a row is no example's."""
    return np.sort(scores.reshape(-1, scores.shape[-1]), 0).reshape(scores.shape)
