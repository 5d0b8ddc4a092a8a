"""What a fit will cost: as counts from sizes alone, and as seconds at given rates."""

from typing import NamedTuple

from keras_ctk._curvature.ggn import Curvature
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._network.data_flow import Flow

GRADIENT = 3.0
"""In forward passes."""
PER_EXAMPLE_GRADIENT = 8.0
ELEMENTWISE = 50
"""How many operations of a matrix product take the time of moving one number through memory."""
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
    """

    passes: int
    forwards: float
    operations: float
    steps: float
    traces: float
    memory: float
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
        return forwards * rates.forward + self.operations * rates.operation + waiting + tuning


def _share(linear: Linearisation) -> float:
    """Of a forward pass, the part after the frozen prefix."""
    return Rates.nominal(linear.flow).forward / Rates.nominal(linear.structure.flow).forward
