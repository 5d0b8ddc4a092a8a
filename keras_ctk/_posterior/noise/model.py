"""What a posterior keeps of one head's noise, besides the numbers in its `Calibration`."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._network.network import Network
from keras_ctk._posterior.noise.varying import Varying
from keras_ctk._prediction.predictor import Predictor


class Noise(NamedTuple):
    """The default is a constant noise of unknown correlation.

    Attributes:
        varying: A factor on σ for each input.
        correlation: Between an example's outputs.
        pooled: Whether the report gives one σ for all the columns, as it does without tuning.
    """

    varying: Varying | None = None
    correlation: Array | None = None
    pooled: bool = False

    def to_arrays(self) -> dict[str, Array]:
        arrays = {"pooled": np.array(self.pooled), "correlation": self.correlation}
        arrays |= self.varying._asdict() if self.varying else {}
        return {name: each for name, each in arrays.items() if each is not None}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "Noise":
        parts = [tf.constant(arrays[name]) for name in Varying._fields if name in arrays]
        varying = Varying(*parts) if parts else None
        return cls(varying, arrays.get("correlation"), bool(arrays.get("pooled")))


class WithNoise(Predictor, Protocol):
    """A predictor that can be tuned, reported on and saved: a posterior or its distilled form."""

    @property
    def noises(self) -> Sequence[Noise]: ...

    @property
    def network(self) -> Network: ...

    def wide_scales(self, root_width: int) -> Array:
        """Returns the factors on a tuning root that make α a few times the weights' own size."""
