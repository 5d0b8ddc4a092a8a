"""The table of methods, and what "auto" chooses from it."""

import math
from collections.abc import Sequence

from keras_ctk._base.devices import has_gpu
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import Batch
from keras_ctk._posterior.cost import Rates
from keras_ctk._posterior.covariance import Covariance, Groups
from keras_ctk._posterior.methods.diagonal import Diagonal
from keras_ctk._posterior.methods.exact import Exact
from keras_ctk._posterior.methods.kronecker import Kronecker
from keras_ctk._posterior.methods.low_rank import Sketched
from keras_ctk._posterior.methods.rto import RTO
from keras_ctk._posterior.methods.truncated import Truncated
from keras_ctk._posterior.noise.scales import estimates_scales
from keras_ctk._posterior.prior import Prior

METHODS: dict[str, type[Covariance]] = {
    each.name: each for each in (Exact, Kronecker, RTO, Sketched, Diagonal)
}

# Seconds at the nominal rates, with tuning and the first predictions.
_CHEAP, _HALF_A_MINUTE = 20, 30
_PREDICTIONS = 1000
_SMALL_FILE = 2**22


def restore(method: str, scale: float, groups: Groups, rows: Sequence[Batch]) -> Covariance:
    """A certificate's "low_rank" is saved as eigenpairs, under the same name."""
    certified = method == Truncated.name and "samples" not in groups["posterior"]
    return (Truncated if certified else METHODS[method]).from_arrays(scale, groups, rows)


def choose_method(
    curvature: Curvature, prior: Prior, validation: int, own_prior: bool = False
) -> str:
    """Chooses by the time for the fit and the first predictions, and by the size of the file.

    It takes the exact posterior if that is cheap, then RTO on a GPU or if it is quick, and
    otherwise Kronecker. A classifier also gets Kronecker if its exact posterior would be larger
    than both the model and a few megabytes.

    Args:
        validation: The number of validation examples.
        own_prior: Whether the prior must be kept as it is, which rules out Kronecker.
    """
    linear, rates = curvature.linear, Rates.nominal(curvature.linear.structure.flow)

    def seconds(method: type[Covariance]) -> float:
        cost = method.cost(curvature, estimates_scales(curvature, prior))
        predicting = _PREDICTIONS * cost.seconds_per_prediction(curvature, rates)
        fits = cost.memory <= curvature.settings.memory_budget
        return cost.seconds(curvature, rates, validation) + predicting if fits else math.inf

    exact, rto, kronecker = map(seconds, (Exact, RTO, Kronecker))
    variables = linear.structure.pure.variables
    model_bytes = sum(math.prod(each.shape) for each in variables) * linear.dtype.size
    # Only the exact posterior finds a regression's noise and prior scale well, whatever its size.
    may_approximate = not (own_prior or estimates_scales(curvature, prior) or prior.zero_mean)
    may_approximate &= all(each.classifies for each in curvature.likelihoods)
    is_file_too_large = may_approximate and Exact.cost(curvature, False).file > max(
        model_bytes, _SMALL_FILE
    )
    if exact <= max(_CHEAP, min(kronecker, rto)) and exact < math.inf:
        return Kronecker.name if is_file_too_large and kronecker < math.inf else Exact.name
    if rto <= _HALF_A_MINUTE or (has_gpu() and rto < math.inf):
        return RTO.name
    # Kronecker's count of effective weights is too high, and only P is sure to bound it.
    labels = curvature.examples.count * curvature.num_outputs
    blind = estimates_scales(curvature, prior) and not validation and 2 * linear.size > labels
    if not (blind or own_prior):
        return Kronecker.name
    return Exact.name if exact < rto else RTO.name
