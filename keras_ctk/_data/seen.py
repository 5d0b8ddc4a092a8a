"""Recognising examples that a posterior has been fitted or tuned on.

In memory, each example is a hash of its input and its labels. A hash would show for certain that an
example was used, so a file has two aggregates in its place:

- A signed count sketch. Each hash picks a cell and a sign, and the sign is added to the cell. Sign
  times cell, summed over other examples, estimates how many of them went into the sketch.
- A checksum of each whole data set, for those that are too small or repetitive for the sketch. It
  is the sum of the hashes, and so also finds that data set at the start or the end of a longer one.

Examples of few possible values also recur by chance. So only those that occur once are compared,
and their matches must exceed what the repeats within each data set lead one to expect.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy.stats

from keras_ctk._base.types import Array
from keras_ctk._data.batch import Batch
from keras_ctk._data.fingerprint import hashes

_MAX_HASHES = 2**20
_EXAMPLES_PER_CELL = 16
"""With so many, a guess at whether one example is in a sketch is right 60% of the time."""
_MIN_EXAMPLES_IN_CHECKSUM = 10
_FALSE_ALARM = 1e-6
_STANDARD_ERRORS = scipy.stats.norm.isf(_FALSE_ALARM)
_TOLERATED_SHARE = 0.01
"""Real data sets have a few duplicates across their splits."""
_ALL_BITS, _LABEL_BITS = np.uint64(2**64 - 1), np.uint64(2**24 - 1)


def example_hashes(labelled: Batch) -> Array:
    """Returns a hash for each example that has a label of positive weight.

    Its high bits are those of the input's hash, and its low bits depend on the labels.

    Args:
        labelled: A batch from a `Labeller`, so that sparse and one-hot labels hash alike.
    """
    counted = np.any([weight.any((1, 2)) for weight in labelled.weight], 0)
    # Smoothed class labels are rounded, and adding 0 turns −0 into 0.
    labels = [
        np.where(np.isclose(y.sum(-1, keepdims=True), 1), y.round(), y) + 0 for y in labelled.y
    ]
    found = (hashes(labelled.x) & ~_LABEL_BITS) | (hashes(labels) & _LABEL_BITS)
    return np.asarray(found[counted])


class _Hashes(NamedTuple):
    """The distinct hashes of some data, in order, and how often each occurs.

    Attributes:
        limit: Larger hashes are left out, which bounds the memory and leaves a random sample.
        mask: The bits that are compared. Format 2 did not hash the labels.
    """

    hashes: Array = np.zeros(0, np.uint64)
    counts: Array = np.zeros(0, np.int64)
    limit: np.uint64 = _ALL_BITS
    mask: np.uint64 = _ALL_BITS

    def merged(self, other: "_Hashes") -> "_Hashes":
        """Returns both together, under this one's mask and the lower of the limits."""
        limit, both = min(self.limit, other.limit), np.r_[self.hashes, other.hashes] & self.mask
        kept = both <= limit
        distinct, places = np.unique(both[kept], return_inverse=True)
        counts = np.bincount(places, np.r_[self.counts, other.counts][kept]).astype(np.int64)
        if len(distinct) > _MAX_HASHES:
            limit = distinct[_MAX_HASHES - 1]
        return _Hashes(distinct[:_MAX_HASHES], counts[:_MAX_HASHES], limit, self.mask)

    def untiled(self) -> "_Hashes":
        """Counts each example once if the data consists of copies of a smaller data set.

        Repeats by chance have counts that vary at least as much as Poisson counts. Copies don't.
        """
        if self.counts.max(initial=0) <= 1:
            return self
        counts = self.counts // np.gcd.reduce(self.counts)
        dispersion = (1 + len(counts) * counts.var()) / max(counts.mean() - 1, 1e-12)
        if scipy.stats.chi2.cdf(dispersion, len(counts) - 1) < _FALSE_ALARM:
            counts = np.ones_like(counts)
        return self._replace(counts=counts)

    @property
    def singles(self) -> Array:
        """The hashes that occur once."""
        return np.asarray(self.hashes[self.counts == 1])

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    @property
    def pairs(self) -> int:
        """How many hashes occur twice."""
        return int(np.sum(self.counts == 2))

    def matches(self, others: Array) -> tuple[float, float]:
        """Returns how many of these distinct hashes are among the singles, and an error of 0."""
        return float(np.isin(others, self.singles, assume_unique=True).sum()), 0.0

    def sketched(self) -> "_Sketch":
        cells = max(len(self.singles) // _EXAMPLES_PER_CELL, 1)
        sums = np.bincount(*_cells_and_signs(self.singles, cells), cells)
        # The limit is one example's hash, so only its leading bits are kept.
        limit = self.limit | np.uint64(2 ** max(int(self.limit).bit_length() - 10, 0) - 1)
        return _Sketch(sums.astype(np.int16), self.size, self.pairs, limit, self.mask)


class _Sketch(NamedTuple):
    """A signed count sketch of the singles of a `_Hashes`, with that one's other members."""

    cells: Array
    size: int
    pairs: int
    limit: np.uint64
    mask: np.uint64

    def matches(self, others: Array) -> tuple[float, float]:
        """Returns an estimate of how many of these are in the sketch, and its standard error."""
        places, signs = _cells_and_signs(others, len(self.cells))
        terms = signs * self.cells[places]
        return float(terms.sum()), math.sqrt(terms @ terms)

    def sketched(self) -> "_Sketch":
        return self


@dataclass(frozen=True, eq=False)
class Seen:
    """An immutable record of examples, of bounded size. `Seen()` is empty, and `a + b` has both.

    Attributes:
        recent: The examples that were given in this process.
        others: Records that cannot be merged with those: from files, or of a mixture's members.
        checksums: One for each data set that was given.
        running_sums: In the record of a single data set, the checksum of its first n examples.
    """

    recent: _Hashes = field(default_factory=_Hashes)
    others: tuple[_Hashes | _Sketch, ...] = ()
    checksums: frozenset[int] = frozenset()
    running_sums: Array = field(default_factory=lambda: _Hashes().hashes)

    @classmethod
    def of(cls, batches: Iterable[Array]) -> "Seen":
        """Returns the record of one data set, from the `example_hashes` of its batches."""
        kept, waiting, count = _Hashes(), [_Hashes().hashes], 0
        first, room = waiting[:], _MAX_HASHES
        for batch in batches:
            first += [batch[:room]] if room else []
            waiting.append(batch)
            count, room = count + len(batch), max(room - len(batch), 0)
            if count >= _MAX_HASHES:
                kept, waiting, count = kept.merged(_once_each(waiting)), waiting[:1], 0
        kept = kept.merged(_once_each(waiting)).untiled()
        checksum = int(kept.hashes @ kept.counts.astype(np.uint64))
        enough = len(kept.hashes) >= _MIN_EXAMPLES_IN_CHECKSUM
        return cls(
            kept, (), frozenset([checksum] if enough else []), np.concatenate(first).cumsum()
        )

    @classmethod
    def pooled(cls, members: Iterable["Seen"]) -> "Seen":
        """Returns what any member has seen. Data that they share does not count as repeated."""
        members = list(members)
        parts = tuple(part for each in members for part in (each.recent, *each.others))
        return cls(others=parts, checksums=frozenset().union(*(e.checksums for e in members)))

    def __add__(self, other: "Seen") -> "Seen":
        recent = self.recent.merged(other.recent).untiled()
        return Seen(recent, self.others + other.others, self.checksums | other.checksums)

    def share_of(self, new: "Seen", any_labels: bool = False) -> float:
        """Returns the share of one data set that was seen, or 0 if chance explains the matches.

        With `any_labels`, an input that is in memory also counts if its labels have changed.
        """
        if self.checksums & new.checksums:
            return 1.0
        parts = [self.recent, *self.others]
        if any_labels:
            inputs = _Hashes(mask=~_LABEL_BITS)
            parts += [inputs.merged(part) for part in parts if isinstance(part, _Hashes)]
        shares, sums = [_share(part, new.recent) for part in parts], new.running_sums
        for ends in (sums, sums[-1:] - sums[-2::-1]):
            found = np.flatnonzero(np.isin(ends, np.array(list(self.checksums), np.uint64)))
            shares += list((found + 1) / max(len(sums), 1))
        return float(max(shares))

    def to_arrays(self) -> dict[str, Array]:
        """Returns the aggregates, without any sketch that is too small ever to raise an alarm."""
        sketches = (part.sketched() for part in (self.recent, *self.others))
        arrays = {"checksums": np.array(sorted(self.checksums), np.uint64)}
        for n, each in enumerate(e for e in sketches if len(e.cells) > _STANDARD_ERRORS**2):
            arrays[f"{n}.cells"], arrays[f"{n}.totals"] = each.cells, np.array(each[1:], np.uint64)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Seen":
        """Reads what `to_arrays` gave, or the hashes of format 2."""
        parts: list[_Hashes | _Sketch] = []
        for n in range(len(arrays) // 2):
            if f"{n}.cells" in arrays:
                size, pairs, limit, mask = arrays[f"{n}.totals"]
                parts.append(_Sketch(arrays[f"{n}.cells"], int(size), int(pairs), limit, mask))
            else:  # Format 2 kept the 2,048 least hashes of the inputs.
                old = _Hashes(arrays[f"{n}.hashes"], arrays[f"{n}.counts"])
                limit = old.hashes[-1] if len(old.hashes) == 2048 else _ALL_BITS
                parts.append(_Hashes(limit=limit, mask=~_LABEL_BITS).merged(old).untiled())
        return cls(others=tuple(parts), checksums=frozenset(map(int, arrays.get("checksums", ()))))


def _once_each(batches: list[Array]) -> _Hashes:
    found = np.concatenate(batches)
    return _Hashes(found, np.ones(len(found), np.int64))


def _cells_and_signs(found: Array, cells: int) -> tuple[Array, Array]:
    mixed = hashes(np.ascontiguousarray(found).view(np.uint16).reshape(-1, 4)) >> np.uint64(16)
    return (mixed // 2 % cells).astype(int), 1.0 - 2.0 * (mixed % 2)


def _share(earlier: _Hashes | _Sketch, new: _Hashes) -> float:
    """Tests whether the two have more examples in common than samples of one source would have.

    Take the examples that occur exactly twice in both together. If the two are such samples, each
    of those has one copy on either side with a chance that depends only on their sizes.
    """
    size, pairs = earlier.size, earlier.pairs
    new = _Hashes(limit=earlier.limit, mask=earlier.mask).merged(new)
    if not (size and new.size):
        return 0.0
    matches, error = earlier.matches(new.singles)
    certain = math.ceil(matches - _STANDARD_ERRORS * error - _TOLERATED_SHARE * new.size)
    if certain <= 0:
        return 0.0
    one_on_each_side = 2 * size * new.size / (size + new.size) ** 2
    chance = scipy.stats.binom.sf(certain - 1, certain + pairs + new.pairs, one_on_each_side)
    return min(matches / len(new.singles), 1.0) if chance < _FALSE_ALARM else 0.0
