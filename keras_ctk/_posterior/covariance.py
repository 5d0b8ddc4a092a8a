"""What a posterior method provides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import numpy as np

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import Batch
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._jacobian.routes import Point
from keras_ctk._linalg.cg import Operator
from keras_ctk._posterior.cost import Cost
from keras_ctk._posterior.noise.scales import Scales
from keras_ctk._posterior.prior import Prior

Groups = dict[str, dict[str, Array]]


class Covariance(Protocol):
    """Σ = (I/α² + G)⁻¹, or the approximation of it that `method=name` gives. It is immutable."""

    name: ClassVar[str]
    is_worth_compiling: ClassVar[bool]
    """Whether on a CPU it runs its steps often enough for XLA to save time."""

    @property
    def prior_scale(self) -> float: ...

    @property
    def num_samples(self) -> int:
        """R, if its roots are images of samples. Otherwise 0, and R is the number of weights."""

    @classmethod
    def cost(cls, curvature: Curvature, solves_scales: bool) -> Cost:
        """From sizes alone. `solves_scales` says whether σ or α comes from the training data."""

    @classmethod
    def check_memory(cls, curvature: Curvature) -> None:
        """Refuse a fit that the budget cannot hold."""

    @classmethod
    def fit(cls, curvature: Curvature, prior: Prior) -> "Solution": ...

    def updated(self, curvature: Curvature) -> "tuple[Solution, Operator]":
        """With more data's curvature added, and the product with the curvature before that."""

    def rescaled(self, prior: float, noise: float) -> Self:
        """With α and every σ multiplied by these, which are equal if there are no `root_scales`."""

    def redrawn(self, count: int, rng: np.random.Generator) -> Iterator[Self]:
        """Yields it again and again with up to `count` samples, which are new where it can draw."""

    def linearisation(self, linear: Linearisation) -> Linearisation:
        """The model's, in the coordinates c that this covariance and its prior are over."""

    def tensors(self) -> dict[str, Tensor]:
        """The state that the roots take, so that their traces serve any posterior of the kind."""

    @staticmethod
    def output_root(linear: Linearisation, point: Point, state: Nest, x: Nest) -> list[Tensor]:
        """For each head, L of shape (B, T, K, R) with JΣJᵀ = LLᵀ.

        The same column means the same random variable for all inputs.
        """

    @staticmethod
    def tuning_root(linear: Linearisation, point: Point, state: Nest, x: Nest) -> list[Tensor]:
        """A root for each position alone, once its columns are multiplied by any `root_scales`."""

    def root_scales(self, width: int) -> Array | None:
        """For a `tuning_root` of this width. None if a new α or σ would need a new fit."""

    def relative_eigenvalues(self) -> Array | None:
        """α²λ for the eigenvalues λ of the curvature that it used, if it knows them."""

    def log_evidence(self, curvature: Curvature, prior: Prior) -> float | None:
        """Laplace's approximation of the log marginal likelihood, if it has the determinant."""

    @property
    def rows(self) -> Sequence[Batch]:
        """The training inputs that it holds."""

    def to_arrays(self) -> Groups: ...

    @classmethod
    def from_arrays(cls, prior_scale: float, groups: Groups, rows: Sequence[Batch]) -> Self: ...


@dataclass(frozen=True)
class Solution:
    """A covariance, and what else its fit found.

    Attributes:
        scales: The scales that it was computed at.
        precondition: An approximation of v ↦ Σv, for solving for the mean.
        dtype: The precision that vectors need in that solve.
        residual: The largest relative error that a solve left.
        mean_rtol: The error to solve for the mean to, if that is cheap and under `rtol`.
    """

    covariance: Covariance
    scales: Scales
    precondition: Operator
    dtype: str = "float64"
    residual: float = 0.0
    mean_rtol: float = math.inf

    def at_settled_scales(self) -> "Solution":
        """With the common factor on α and σ applied."""
        factor = self.scales.factor
        return replace(
            self,
            covariance=self.covariance.rescaled(factor, factor),
            scales=self.scales._replace(noise=self.scales.noise * factor, factor=1.0),
            precondition=lambda vectors: factor**2 * self.precondition(vectors),
        )
