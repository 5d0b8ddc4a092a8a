"""What a fit will do, and what it will cost on this machine."""

import operator
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.results import Result
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.examples import Examples
from keras_ctk._jacobian.batch_sizer import NUMBERS_FOR_A_LABEL
from keras_ctk._jacobian.checks import CHECK_BYTES
from keras_ctk._jacobian.forward_difference import is_faster
from keras_ctk._posterior.cost import Cost, Rates
from keras_ctk._posterior.methods import METHODS
from keras_ctk._posterior.methods.sampled import Sampled, solver_cost
from keras_ctk._posterior.noise.residuals import needs_residuals
from keras_ctk._posterior.noise.scales import estimates_scales
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._prediction.ensemble import check_one_prediction, prediction_bytes
from keras_ctk._prediction.summaries import Predict

_BYTES_PER_TRACED_OPERATION = 25_000
_LEAST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Plan(Result):
    """The result of a wrapper's `plan`: which method `fit` will use, and what it will cost.

    It prints as a table of all the methods. The figures are estimates for a first fit on this
    machine, including the time for tracing. They are least accurate for the methods that use an
    iterative solver, whose number of passes is not known in advance.

    Attributes:
        method: The name of the method that `fit` will use.
        passes: The number of passes over the training data.
        seconds: The time that `fit` will take, including its checks and its tuning.
        memory: How many bytes the process will have grown by at the peak of `fit`, or of
            predicting one example.
        seconds_per_prediction: The time for each example when many are predicted together.
        file_size: The bytes that the posterior adds to the saved model.
        num_examples: How many of the training examples the curvature is computed from.
        others: A dict from the name of each other method to its `Plan`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian")
        >>> plan = bayes.plan(np.ones((6, 1)), np.arange(6.0))
        >>> plan.method, plan.others["rto"].method
        ('exact', 'rto')
    """

    method: str
    passes: int
    seconds: float
    memory: int
    seconds_per_prediction: float
    file_size: int = field(default=0, kw_only=True, repr=False)
    num_examples: int = field(default=0, kw_only=True, repr=False)
    others: dict[str, "Plan"] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        lines = [
            f"  {'method':<10}{'passes':>8}{'fit, s':>12}{'memory, GiB':>14}{'prediction, ms':>17}"
            f"{'file, MiB':>12}"
        ]
        for each in (self, *self.others.values()):
            lines.append(
                f"{'*' if each is self else ' '} {each.method:<10}{each.passes:>8}"
                f"{each.seconds:>12,.0f}{each.memory / 2**30:>14,.2f}"
                f"{1000 * each.seconds_per_prediction:>17,.2f}{each.file_size / 2**20:>12,.1f}"
            )
        return "\n".join([*lines, "* is what `fit` will use."])


def plan_fit(
    curvature: Curvature, options: PosteriorOptions, held_out: Examples | None, is_for_bound: bool
) -> Plan:
    prior, validation = options.prior(), held_out.count if held_out else 0
    rates, flow, plans = _measured_rates(curvature), curvature.linear.structure.flow, {}
    chosen, fitted_to = options.method_for(curvature, held_out, is_for_bound)
    for name, kind in METHODS.items():
        used = fitted_to if name == chosen else curvature
        cost = kind.cost(used, estimates_scales(used, prior))
        if options.shift_mean:
            solve = solver_cost(used, not kind.is_worth_compiling, 2)
            cost = Cost._make([*map(operator.add, cost[:5], solve), *cost[5:]])
        batch = _batch_bytes(used, kind.is_worth_compiling, bool(validation))
        batch = max(batch, _prediction_bytes(used, name), CHECK_BYTES * used.num_outputs)
        graphs = _BYTES_PER_TRACED_OPERATION * flow.operations * (cost.traces + 4)
        plans[name] = Plan(
            name,
            cost.passes + 1 + needs_residuals(used),
            cost.seconds(used, rates, validation),
            int(cost.memory + batch + graphs + _LEAST_BYTES),
            cost.seconds_per_prediction(used, rates),
            file_size=int(cost.file),
            num_examples=used.examples.count,
        )
    return replace(plans.pop(chosen), others=plans)


def check_predictable(curvature: Curvature, method: str) -> None:
    """Refuses, before it is fitted, a posterior that could not predict a single example."""
    check_one_prediction(_prediction_bytes(curvature, method), curvature.settings.memory_budget)


def _prediction_bytes(curvature: Curvature, method: str) -> int:
    has_samples, linear = issubclass(METHODS[method], Sampled), curvature.linear
    width = curvature.settings.num_samples if has_samples else linear.size
    shapes = linear.signature.output_shapes(curvature.examples.probe.x)
    return prediction_bytes(Predict(), curvature.likelihoods, shapes, width, has_samples)


def _batch_bytes(curvature: Curvature, compiles: bool, tuned: bool) -> float:
    """For the largest step, which with validation data is often a prediction."""
    linear, size, settings = curvature.linear, curvature.sizer.for_products(), curvature.settings
    flow = linear.structure.flow
    # About half of the activations are alive at once, and in a loop far fewer.
    plain = size * flow.activations * linear.dtype.size / (8 if flow.loops else 2)
    plain += size * NUMBERS_FOR_A_LABEL * curvature.num_outputs * linear.dtype.size
    each = 24 * size * curvature.num_outputs
    if not is_faster((linear if compiles else linear.for_few_passes()).products, linear.flow):
        each += (size * linear.flow.activations + 4 * linear.size) * linear.dtype.size
    return max(plain, tuned * min(settings.num_samples * each, settings.memory_budget / 8))


def _measured_rates(curvature: Curvature) -> Rates:
    linear, probe, size = curvature.linear, curvature.examples.probe, curvature.sizer.for_products()
    x, square = probe.take(np.arange(size) % probe.size).x, tf.ones([512, 512])
    forward = _least_seconds(lambda: linear.forward(linear.point, x).outputs[0].numpy())
    return Rates(forward / size, _least_seconds(lambda: (square @ square).numpy()) / (2 * 512**3))


def _least_seconds(function: Callable[[], Any]) -> float:
    """The first call traces."""
    return min(timeit.repeat(function, number=1, repeat=4))
