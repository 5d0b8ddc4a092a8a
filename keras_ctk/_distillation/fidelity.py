"""How closely a distilled model follows its posterior."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.stats

from keras_ctk._base.results import Result
from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn

_LEAST_CORRELATION, _LARGEST_RATIO, _LARGEST_MEAN_ERROR = 0.5, 2.0, 1.0
_LEAST_VARIATION = 0.5
"""In the log-variance. Under it, ranks are mostly the noise of the posterior's samples."""


@dataclass(frozen=True)
class NearAndFar(Result):
    """One figure of a `Fidelity`, for inputs like the data and for altered copies of them."""

    near: float
    far: float


@dataclass(frozen=True)
class Fidelity(Result):
    """Compares a `Distilled` with its posterior, on inputs that its head was not fitted to.

    Each figure has the attributes `near` and `far`. The first is for validation inputs, or else
    for inputs that were held out of `x`. The second is for copies of those that were mixed, had
    entries swapped or had noise added. It is NaN if no such copy differs from a real input.

    A variance is that of the outputs at one position, summed over the last axis, before any new
    tuning. If the model has several outputs, each figure is the worst of theirs.

    Attributes:
        rank_correlation: Spearman's correlation between the two variances. It is 1 if both order
            the inputs alike. The noise of the posterior's own samples lowers it, and does so
            greatly if the variance is nearly the same for all inputs.
        variance_ratio: The median of the distilled variance over the posterior's.
        mean_error: The median distance between the two means, in the posterior's standard
            deviations. It is 0 unless `shift_mean` or `update` has moved the posterior's mean.
            The distilled variance then includes this error.

    Example:
        With `bayes` and `x` from the example of `ConnectivityLaplace`:

        >>> fidelity = bayes.distill(x, verbose=0).fidelity
        >>> fidelity.rank_correlation.near > 0.9, fidelity.mean_error.far
        (True, 0.0)
    """

    rank_correlation: NearAndFar
    variance_ratio: NearAndFar
    mean_error: NearAndFar

    @classmethod
    def _from_dict(cls, figures: dict[str, Any]) -> "Fidelity":
        pairs = {
            name: np.array([e["near"], e["far"]], float).tolist() for name, e in figures.items()
        }
        return cls(**{name: NearAndFar(*pair) for name, pair in pairs.items()})


def measure(heads: Sequence[tuple[Array, Array, Array, Array]]) -> Fidelity:
    """Returns the fidelity, and warns if it is poor.

    Each head gives four numbers for each position: whether it is far, the posterior's variance, the
    distilled variance, and the squared distance between the two means.
    """
    figures, varies = np.full((3, len(heads), 2), np.nan), np.zeros(len(heads), bool)
    for n, (is_far, *columns) in enumerate(heads):
        for side in np.unique(is_far).astype(int):
            wanted, got, error = (each[is_far == side].astype(float) for each in columns)
            wanted, got = wanted + 1e-30, got + 1e-30
            ranks = scipy.stats.rankdata([wanted, got], axis=1)
            correlation = np.corrcoef(ranks)[0, 1] if ranks.std(1).all() else not ranks[0].std()
            figures[:, n, side] = correlation, np.median(got / wanted), np.median(error / wanted)
            varies[n] |= not side and np.log(wanted).std() > _LEAST_VARIATION
    correlations, ratios, errors = figures
    worst = ratios[np.abs(np.log(ratios)).argmax(0), [0, 1]]
    pairs = correlations.min(0), worst, errors.max(0) ** 0.5
    found = Fidelity(*(NearAndFar(*each.tolist()) for each in pairs))
    if (
        np.any(correlations[varies, 0] < _LEAST_CORRELATION)
        or np.any(np.abs(np.log(worst)) > np.log(_LARGEST_RATIO))
        or not found.mean_error.near <= _LARGEST_MEAN_ERROR
    ):
        warn(
            "The distilled model follows the posterior poorly. Near the data its variance has a "
            f"rank correlation of {found.rank_correlation.near:.2f} with the posterior's, and its "
            f"mean is {found.mean_error.near:.2g} standard deviations off. Its variance is "
            f"{worst[0]:.2g} times the posterior's there, and {worst[1]:.2g} times far away. Give "
            "`distill` more inputs, or predict with the posterior. `conformalize` still holds."
        )
    return found
