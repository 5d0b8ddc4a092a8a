"""What a fit will cost: as counts from sizes alone, and as seconds at given rates."""

import math
from typing import NamedTuple

from keras_ctk._curvature.ggn import Curvature
from keras_ctk._jacobian.forward_difference import is_heavy
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._network.data_flow import Flow

GRADIENT = 3.0
"""In forward passes."""
PER_EXAMPLE_GRADIENT = 8.0
ELEMENTWISE = 50
"""How many operations of a matrix product take the time of moving one number through memory."""
_FOR_A_LABEL = 20 * ELEMENTWISE
"""Operations for each output in a pass, for its label and its likelihood."""
_TUNING = 5e6
"""Operations for each validation logit, over all the steps of the search."""
_TUNING_SECONDS = 1.5
"""For tracing the search, and calling it."""


class Rates(NamedTuple):
    """Seconds for one example's forward pass, and for one floating-point operation."""

    forward: float
    operation: float

    @classmethod
    def nominal(cls, flow: Flow) -> "Rates":
        """Those of a small CPU, so that a choice by them is the same on every machine."""
        operation = 1 / 6e10
        return cls(
            operation * (2 * flow.multiplications + ELEMENTWISE * flow.activations), operation
        )


class Cost(NamedTuple):
    """Of a fit without tuning, and of one prediction.

    Attributes:
        forwards: Work in the network, in forward passes of one example.
        operations: Floating-point operations outside it.
        steps: Calls of a traced function.
        traces: Work before the first step, in traces of the forward pass.
        memory: Bytes, besides a batch.
        file: The bytes that the posterior adds to a saved model.
    """

    passes: int
    forwards: float
    operations: float
    steps: float
    traces: float
    memory: float
    file: float
    prediction_forwards: float
    prediction_operations: float

    def seconds_per_prediction(self, curvature: Curvature, rates: Rates) -> float:
        """`rates` are the whole network's, of which a frozen prefix runs once."""
        outputs = curvature.num_outputs
        draws = max(each.num_draws for each in curvature.likelihoods)
        operations = self.prediction_operations + 5 * ELEMENTWISE * outputs * draws
        forwards = 1 + self.prediction_forwards * _share(curvature.linear)
        return forwards * rates.forward + operations * rates.operation

    def seconds(self, curvature: Curvature, rates: Rates, validation: int) -> float:
        """With the checks, and tuning on so many examples."""
        linear = curvature.linear
        forwards = curvature.examples.count + self.forwards * _share(linear)
        graph = linear.structure.flow.operations
        waiting = (self.traces + 4 + bool(validation)) * (0.1 + 1.5e-3 * graph)
        waiting += _TUNING_SECONDS * bool(validation)
        waiting += self.steps * (1e-3 + 1e-5 * graph)
        tuning = validation * self.seconds_per_prediction(curvature, rates)
        if any(each.classifies for each in curvature.likelihoods):
            logits = min(validation * curvature.num_outputs, 2**17)
            tuning += _TUNING * logits * rates.operation
        labels = (self.passes + 3) * curvature.examples.count * curvature.num_outputs
        operations = self.operations + _FOR_A_LABEL * labels
        return forwards * rates.forward + operations * rates.operation + waiting + tuning


def forwards_by_rows(linear: Linearisation, samples: int) -> float:
    """Returns what one prediction from samples costs by reverse mode, in forward passes.

    That takes a gradient for each output, in place of a forward pass for each sample. The result is
    infinite where the samples' way is faster, or where outputs have positions.
    """
    flow, heads = linear.flow, linear.structure.heads
    if flow.loops or not is_heavy(flow) or linear.dense_uses != "rows":
        return math.inf
    if any(len(head.shape) > 1 or head.positions_last for head in heads):
        return math.inf
    rates = Rates.nominal(flow)
    with_weights = linear.size * (2 * samples + 8 * ELEMENTWISE) * rates.operation / rates.forward
    each = PER_EXAMPLE_GRADIENT if flow.convolutions else GRADIENT
    forwards = sum(head.width for head in heads) * (each + with_weights)
    return forwards if 1.5 * forwards < samples else math.inf


def _share(linear: Linearisation) -> float:
    """Of a forward pass, the part after the frozen prefix."""
    return Rates.nominal(linear.flow).forward / Rates.nominal(linear.structure.flow).forward
