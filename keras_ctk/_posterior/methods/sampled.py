"""What the methods that keep the posterior as samples share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import tensorflow as tf

from keras_ctk._base import arguments, seeds
from keras_ctk._base.types import Nest, Tensor
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import Batch
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._jacobian.routes import Point
from keras_ctk._likelihoods.classes import narrow_root
from keras_ctk._posterior.prior import Prior

# The solution, residual, right-hand side, directions and their images, and work space.
_COPIES = 8


@dataclass(frozen=True, eq=False)
class Sampled:
    """The part of a `Covariance` that only needs `samples` of c, (S, P), whose mean is zero."""

    prior_scale: float
    samples: Tensor

    @classmethod
    def check_memory(cls, curvature: Curvature) -> None:
        linear, settings = curvature.linear, curvature.settings
        arguments.within_budget(
            f"Drawing {settings.num_samples} samples of {linear.size:,} weights",
            _COPIES * settings.num_samples * linear.size * linear.dtype.size,
            settings.memory_budget,
            "Lower `num_samples`, or choose a `subset`",
        )

    def rescaled(self, prior: float, noise: float) -> Self:
        samples = self.samples if prior == 1 else float(prior) * self.samples
        return replace(self, prior_scale=self.prior_scale * prior, samples=samples)

    def tensors(self) -> dict[str, Tensor]:
        return {"samples": self.samples}

    @property
    def num_samples(self) -> int:
        return len(self.samples)

    @staticmethod
    def output_root(linear: Linearisation, point: Point, state: Nest, x: Nest) -> list[Tensor]:
        """The Gaussian that the samples span."""
        count, images = state["samples"].shape[0], linear.jvp(point, x, state["samples"])
        roots = [tf.transpose(image, [1, 2, 3, 0]) for image in images]
        return [tf.ensure_shape(root, [*root.shape[:3], count]) / count**0.5 for root in roots]

    @staticmethod
    def tuning_root(linear: Linearisation, point: Point, state: Nest, x: Nest) -> list[Tensor]:
        roots = Sampled.output_root(linear, point, state, x)
        return [narrow_root(tf.cast(root, tf.float64)) for root in roots]

    def root_scales(self, width: int) -> None:
        return None

    def log_evidence(self, curvature: Curvature, prior: Prior) -> float | None:
        return None

    def stored_rows(self) -> Sequence[Batch]:
        return ()


def standard_normal(curvature: Curvature, dtype: str, count: int | None = None) -> Tensor:
    shape = [count or curvature.settings.num_samples, curvature.linear.size]
    key = seeds.key(seeds.generator(curvature.settings.seed, "prior noise"))
    return tf.cast(tf.random.stateless_normal(shape, key), dtype)
