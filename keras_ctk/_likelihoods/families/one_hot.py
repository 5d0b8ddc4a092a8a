"""The paper's likelihood for classifiers: squared loss on one-hot labels."""

import math

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._likelihoods.classes import OverClasses
from keras_ctk._likelihoods.families.gaussian import SquaredLoss


class OneHot(SquaredLoss, OverClasses):
    """A class's probability is the chance that its output, with noise added, is the largest.

    The noise is Gumbel with standard deviation σ, for which that chance is a softmax. It is
    smooth, and unlike a count of votes it is never exactly zero.
    """

    name = "one_hot"

    def temperature(self, calibration: Calibration) -> Tensor:
        return calibration.temperature * calibration.noise * (math.sqrt(6) / math.pi)
