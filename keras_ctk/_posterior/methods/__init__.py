"""The table of methods, and what "auto" chooses from it."""

from collections.abc import Sequence

import tensorflow as tf

from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import Batch
from keras_ctk._posterior.covariance import Covariance, Groups
from keras_ctk._posterior.methods.diagonal import Diagonal
from keras_ctk._posterior.methods.exact import Exact
from keras_ctk._posterior.methods.low_rank import Sketched
from keras_ctk._posterior.methods.rto import RTO
from keras_ctk._posterior.methods.truncated import Truncated

METHODS: dict[str, type[Covariance]] = {
    each.name: each for each in (Exact, RTO, Sketched, Diagonal)
}

# Counts of floating-point operations. A small CPU does about 10¹¹ in a second.
_CHEAP = 5e11
_HOURS = 3e14
_USUAL_PASSES = 25


def restore(method: str, scale: float, groups: Groups, rows: Sequence[Batch]) -> Covariance:
    """A certificate's "low_rank" is saved as eigenpairs, under the same name."""
    certified = method == Truncated.name and "samples" not in groups["posterior"]
    return (Truncated if certified else METHODS[method]).from_arrays(scale, groups, rows)


def choose_method(curvature: Curvature) -> str:
    """Exact where that is cheap, otherwise RTO, and low-rank where RTO would take a CPU hours."""
    linear, settings = curvature.linear, curvature.settings
    outputs = linear.output_size(curvature.examples.probe.x)
    rank = min(linear.size, curvature.totals.rows.sum())
    fits = max(Exact.memory(curvature), 256 * outputs * linear.size) <= settings.memory_budget
    fitting = 4 * max(linear.size, curvature.totals.rows.sum()) * rank**2 + 20 * rank**3
    thousand_predictions = 1000 * 4 * outputs * linear.size * rank
    if fits and max(fitting, thousand_predictions) <= _CHEAP:
        return "exact"
    # A product with G costs about three forward passes, of two operations a multiplication.
    per_pass = 6 * linear.flow.multiplications * curvature.examples.count
    slow = _USUAL_PASSES * settings.num_samples * per_pass > _HOURS
    return "low_rank" if slow and not tf.config.list_logical_devices("GPU") else "rto"
