"""What the methods that keep the posterior as samples share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from keras_ctk._base import arguments, seeds
from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._curvature.ggn import USUAL_PASSES, Curvature
from keras_ctk._data.batch import Batch
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._jacobian.routes import Point
from keras_ctk._posterior.cost import PER_EXAMPLE_GRADIENT, Cost, forwards_by_rows
from keras_ctk._posterior.covariance import Groups
from keras_ctk._posterior.prior import Prior

# The solution, residual, right-hand side, directions and their images, and work space.
_COPIES = 8


@dataclass(frozen=True, eq=False)
class Sampled:
    """The part of a `Covariance` that only needs samples.

    Attributes:
        samples: Of c, as (S, P). Their true mean is zero.
        relative: α² times the eigenvalues of the curvature that they were drawn with, if known.
        rows: If that curvature is a sketch RᵀR, the inputs and cotangents of αR.
    """

    is_worth_compiling: ClassVar[bool] = True
    prior_scale: float
    samples: Tensor
    relative: Any = None
    rows: Sequence[Batch] = ()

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

    def redrawn(self, count: int, rng: np.random.Generator) -> Iterator[Self]:
        while True:
            order, size = rng.permutation(self.num_samples), min(count, self.num_samples)
            for rows in order[: len(order) // size * size].reshape(-1, size):
                yield replace(self, samples=tf.gather(self.samples, rows))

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
        return Sampled.output_root(linear, point, state, x)

    def linearisation(self, linear: Linearisation) -> Linearisation:
        return linear

    def root_scales(self, width: int) -> None:
        return None

    def log_evidence(self, curvature: Curvature, prior: Prior) -> float | None:
        return None

    def relative_eigenvalues(self) -> Array | None:
        return self.relative

    def to_arrays(self) -> Groups:
        curvature = {} if self.relative is None else {"stiffness": self.relative}
        return {"posterior": self.tensors(), "curvature": curvature}

    @classmethod
    def from_arrays(cls, prior_scale: float, groups: Groups, rows: Sequence[Batch]) -> Self:
        samples = tf.constant(groups["posterior"]["samples"])
        return cls(prior_scale, samples, groups["curvature"].get("stiffness"), rows)


def sampled_cost(curvature: Curvature, **fit: Any) -> Cost:
    """With that of predicting from the samples."""
    linear, samples = curvature.linear, curvature.settings.num_samples
    forwards = min(1.2 * samples, forwards_by_rows(linear, samples))
    fit.setdefault("file", samples * linear.size * linear.dtype.size)
    return Cost(**fit, prediction_forwards=forwards, prediction_operations=0.0)


def solver_cost(curvature: Curvature, sketch: bool, samples: int) -> Cost:
    """Of making a sketch if asked, and of solving for so many samples with it."""
    linear, settings, count = curvature.linear, curvature.settings, curvature.examples.count
    rank = min(settings.rank, count * curvature.num_outputs) * sketch
    short, long = sorted((rank, linear.size))
    passes = (USUAL_PASSES + 1) * bool(samples)
    # In a dense layer the vectors share one matrix product.
    dense = linear.flow.multiplications < 2 * linear.flow.factored
    products = passes * count * samples * (2.5 if dense else 7)
    vectors = _COPIES * settings.num_samples * linear.size * linear.dtype.size
    return sampled_cost(
        curvature,
        passes=sketch + passes,
        forwards=PER_EXAMPLE_GRADIENT * (sketch * count + rank) + products,
        operations=short**2 * (long + 25 * short) + 8 * passes * samples * short * linear.size,
        steps=passes * math.ceil(count / curvature.batch_size),
        traces=15 * sketch + 25 * bool(samples),
        memory=vectors + min(rank * linear.size * linear.dtype.size, settings.memory_budget / 2),
    )


def standard_normal(curvature: Curvature, dtype: str, count: int | None = None) -> Tensor:
    shape = [count or curvature.settings.num_samples, curvature.linear.size]
    key = seeds.key(seeds.generator(curvature.settings.seed, "prior noise"))
    return tf.cast(tf.random.stateless_normal(shape, key), dtype)
