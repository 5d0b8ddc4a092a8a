"""How well measures rank runs by their generalisation gap (Jiang et al., 2020)."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from keras_ctk._base import arguments, seeds
from keras_ctk._base.results import Result
from keras_ctk._base.types import Array


@dataclass(frozen=True)
class Correlations(Result):
    """The result of `correlate`. It prints as a table with one row for each measure.

    Attributes:
        values: For each measure, a dict of its statistics. `"tau"` is Kendall's τ over all pairs of
            runs. Each hyperparameter's name gives τ over the pairs that differ only in it, and
            `"psi"` is the mean of those. `"cmi"` is the normalised conditional mutual information.
            A statistic that the runs leave undefined is NaN.
        intervals: The 95% interval `(low, high)` of each statistic, under the same keys. It is
            empty if `num_resamples` was 0.
        num_runs: For each measure, the number of runs that have both that measure and a gap.

    Example:
        >>> import keras_ctk as ctk
        >>> runs = {"width": [1, 2, 3], "cs": [1.0, 2.0, 3.0], "gap": [0.1, 0.2, 0.3]}
        >>> correlations = ctk.sharpness.correlate(runs, ["width"])
        >>> correlations.values["cs"]["psi"], correlations.num_runs
        (1.0, {'cs': 3})
    """

    values: dict[str, dict[str, float]]
    intervals: dict[str, dict[str, tuple[float, float]]]
    num_runs: dict[str, int]

    def __str__(self) -> str:
        rows = [["", *next(iter(self.values.values())), "runs"]]
        for name, found in self.values.items():
            cells = [f"{value:.3f}" for value in found.values()]
            rows.append([name, *cells, str(self.num_runs[name])])
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        return "\n".join(
            row[0].ljust(widths[0]) + "".join(map(str.rjust, row[1:], widths[1:])) for row in rows
        )


def correlate(
    runs: Any,
    hyperparameters: Sequence[str],
    *,
    measures: Sequence[str] | None = None,
    gap: str = "gap",
    num_resamples: int = 0,
    seed: int = 0,
) -> Correlations:
    """Scores how well each measure ranks training runs by their generalisation gap.

    The statistics are those of Jiang et al. (2020): Kendall's τ, its granulated form Ψ, and the
    conditional mutual information with the gap. A pair of runs that ties in the measure or in the
    gap counts as 0. A run whose measure or gap is NaN is left out for that measure. The grid of
    hyperparameters may have missing and repeated settings.

    Args:
        runs: A table with one row for each run: a data frame, a dict of columns, or a list of
            dicts.
        hyperparameters: The names of the columns that were varied.
        measures: The names of the columns to score. By default, all the remaining columns.
        gap: The name of the column that holds the test error minus the training error.
        num_resamples: How many times to reweight the runs at random, to get bootstrap intervals.
            With 0 there are no intervals.
        seed: Seeds the random weights.

    Returns:
        A `Correlations`, with the statistics of each measure.

    Raises:
        TypeError: If `runs` is not a table.
        ValueError: If a column is missing, the columns differ in length, a measure is not numeric,
            there is no hyperparameter or no measure, or all the gaps are equal.

    Example:
        >>> import keras_ctk as ctk
        >>> runs = {"width": [1, 2, 3], "cs": [1.0, 3.0, 2.0], "gap": [0.1, 0.2, 0.3]}
        >>> round(ctk.sharpness.correlate(runs, ["width"]).values["cs"]["tau"], 3)
        0.333
    """
    arguments.whole("num_resamples", num_resamples, minimum=0)
    names = [hyperparameters] if isinstance(hyperparameters, str) else list(hyperparameters)
    columns = _columns(runs)
    if measures is None:
        measures = [name for name in columns if name not in (*names, gap)]
    measures = [measures] if isinstance(measures, str) else list(measures)
    if missing := [name for name in (*names, *measures, gap) if name not in columns]:
        raise ValueError(f"The table has no column {missing[0]!r}. It has {list(columns)}.")
    if not names or not measures or {"tau", "psi", "cmi"} & set(names):
        raise ValueError(
            'Name at least one hyperparameter, other than "tau", "psi" and "cmi", and one measure.'
        )
    gaps = _numbers(columns, gap)
    if len(np.unique(gaps[~np.isnan(gaps)])) < 2:
        raise ValueError(f"The column {gap!r} has no two different values, so nothing to rank.")
    settings = np.stack([_codes(columns[name]) for name in names], 1)
    weights = seeds.generator(seed, "bootstrap").exponential(size=(num_resamples, len(gaps)))
    result = Correlations({}, {}, {})
    keys = ["tau", *names, "psi", "cmi"]
    for name in measures:
        values = _numbers(columns, name)
        kept = ~np.isnan(values) & ~np.isnan(gaps)
        pairs = _Pairs(values[kept], gaps[kept], settings[kept])
        result.num_runs[name] = int(kept.sum())
        result.values[name] = dict(zip(keys, pairs.statistics(np.ones(kept.sum())), strict=True))
        if num_resamples:
            ends = np.quantile([pairs.statistics(w[kept]) for w in weights], [0.025, 0.975], 0)
            result.intervals[name] = {
                k: (a, b) for k, a, b in zip(keys, *ends.tolist(), strict=True)
            }
    return result


class _Pairs:
    """All ordered pairs of different runs."""

    def __init__(self, values: Array, gaps: Array, settings: Array) -> None:
        self._first, self._second = first, second = np.nonzero(~np.eye(len(gaps), dtype=bool))
        self._signs = [
            (v[first] > v[second]).astype(int) - (v[first] < v[second]) for v in (values, gaps)
        ]
        self._settings, self._same = settings, settings[first] == settings[second]

    def statistics(self, run_weights: Array) -> list[float]:
        """Returns τ, the granulated τ of each hyperparameter, Ψ and the mutual information."""
        weights = run_weights[self._first] * run_weights[self._second]
        agree, count = weights * self._signs[0] * self._signs[1], self._same.shape[1]
        granulated = []
        for varied in range(count):
            chosen, groups = self._sharing([n for n in range(count) if n != varied])
            chosen &= ~self._same[:, varied]
            share = 1 / np.bincount(groups[chosen])[groups[chosen]]  # Each group counts once.
            granulated.append(_ratio(agree[chosen] @ share, weights[chosen] @ share))
        defined = [each for each in granulated if not np.isnan(each)]
        return [
            _ratio(agree.sum(), weights.sum()),
            *granulated,
            _ratio(sum(defined), len(defined)),
            min(self._informations(weights), default=np.nan),
        ]

    def _sharing(self, columns: Sequence[int]) -> tuple[Array, Array]:
        """Returns which pairs agree in these hyperparameters, and each pair's group.

        A group is a number that identifies the values of those hyperparameters in the first run.
        """
        groups = _codes([tuple(row) for row in self._settings[:, list(columns)]])
        return self._same[:, list(columns)].all(1), groups[self._first]

    def _informations(self, weights: Array) -> Iterator[float]:
        """Yields the normalised mutual information given each set of up to two hyperparameters."""

        def entropy(counts: Array) -> float:
            return float(scipy.special.entr(counts).sum())

        for size in range(3):
            for columns in itertools.combinations(range(self._same.shape[1]), size):
                chosen, groups = self._sharing(columns)
                if not self._signs[1][chosen].any():
                    continue
                cells = (9 * groups + 3 * self._signs[0] + self._signs[1] + 4)[chosen]
                joint = np.bincount(cells, weights[chosen], 9 * (groups.max() + 1)).reshape(
                    -1, 3, 3
                )
                before = entropy(joint.sum(1)) - entropy(joint.sum((1, 2)))
                yield max(1 - (entropy(joint) - entropy(joint.sum(2))) / before, 0.0)


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else np.nan


def _codes(column: Sequence[Any]) -> Array:
    """Numbers the distinct values of a column from 0, and returns each entry's number."""
    seen: dict[Any, int] = {}
    # NaN differs from itself, and a list cannot be a key.
    keys = (
        repr(each) if isinstance(each, list | dict) or each != each else each for each in column
    )
    return np.array([seen.setdefault(key, len(seen)) for key in keys], int)


def _columns(runs: Any) -> dict[str, list[Any]]:
    if hasattr(runs, "items"):
        columns = {name: list(column) for name, column in runs.items()}
    elif isinstance(runs, Sequence) and all(isinstance(run, Mapping) for run in runs):
        names = dict.fromkeys(name for run in runs for name in run)
        columns = {name: [run.get(name) for run in runs] for name in names}
    else:
        raise TypeError("`runs` must be a data frame, a dict of columns, or a list of dicts.")
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError("The columns differ in length. Give each one entry for each run.")
    return columns


def _numbers(columns: dict[str, list[Any]], name: str) -> Array:
    try:
        return np.array([np.nan if each is None else float(each) for each in columns[name]])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The column {name!r} is not all numbers. List it in `hyperparameters`, or name the "
            "`measures`."
        ) from error
