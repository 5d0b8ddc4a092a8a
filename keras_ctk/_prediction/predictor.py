"""What a model must provide to be predicted from: a Gaussian over its outputs for any batch."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from keras_ctk._base.types import Array, Nest, Tensor
from keras_ctk._data.step import Step
from keras_ctk._likelihoods.base import Calibration, Likelihood
from keras_ctk._network.last_hidden import Pooled, mean_over_positions
from keras_ctk._network.signature import Signature


class Moments(NamedTuple):
    """The Gaussian over one head's outputs, for a batch.

    Attributes:
        mean: The outputs' mean, as (B, T, K).
        root: L, as (B, T, K, R), such that the covariance is LLᵀ. See `has_joint_roots`.
            It is `Draws` where `gives_draws` says so; `as_root` makes a tensor of either.
        mask: (B, T, 1): 0 at the positions that the model masks, and 1 elsewhere.
        noise_factor: (B, T, K): a factor on σ, or `()` if σ is the same for all inputs.
        hidden: The last hidden features as (B, T, D), or `()` if they were not requested.
        native: The network's output in its own shape.
        tokens: With `hidden`, the mean of a Transformer's tokens as (B, D), or else `()`.
        classes: The labels' classes as (B, T, 1), where tuning needs them, or else `()`.
    """

    mean: Tensor
    root: Tensor
    mask: Tensor
    noise_factor: Tensor
    hidden: Tensor
    native: Tensor
    tokens: Tensor = ()
    classes: Tensor = ()

    def pooled(self) -> Pooled:
        return Pooled(mean_over_positions(self.hidden, self.mask), self.tokens)


class Request(NamedTuple):
    """How to compute the moments.

    Attributes:
        hidden: Whether the hidden features are wanted.
        for_tuning: Whether `root` is wanted in the form that `Covariance.tuning_root` describes.
            A predictor that has no such form gives its usual root.
        exact: Whether the result is compared with a threshold, differentiated or exported.
            Otherwise a predictor may take a faster approximation that depends on the device.
        classes: Whether each batch's `extra` holds, for each head, the `classes` of its moments.
    """

    hidden: bool = False
    for_tuning: bool = False
    exact: bool = True
    classes: bool = False


class Predictor(Protocol):
    """An immutable map from inputs to `Moments`. Sequences have one entry for each head."""

    @property
    def signature(self) -> Signature: ...

    @property
    def likelihoods(self) -> Sequence[Likelihood]: ...

    @property
    def calibrations(self) -> Sequence[Calibration]: ...

    @property
    def correlations(self) -> Sequence[Array | None]:
        """The correlation of the noise between an example's outputs, where it is known."""

    @property
    def memory_budget(self) -> float: ...

    @property
    def root_width(self) -> int:
        """R, the number of columns of a root."""

    @property
    def takes_derivatives(self) -> bool:
        """Whether `moments` differentiates any layer before the last ones."""

    @property
    def has_joint_roots(self) -> bool:
        """Whether a column of a root is the same random variable for all inputs and positions."""

    @property
    def gives_draws(self) -> bool:
        """Whether the roots of the heads with `many_classes` are `Draws`."""

    def description(self) -> tuple[str, int, int]:
        """Returns its method's name, its number of samples, and its bytes without the network."""

    def tensors(self) -> Nest:
        """Returns all the tensors that `moments` reads. An export stores them as variables."""

    def moments(self, x: Nest, tensors: Nest, request: Request) -> list[Moments]:
        """Returns each head's moments for a batch. It is called inside a trace."""

    def compile(self, function: Callable[..., Nest], request: Request, key: Hashable) -> Step:
        """Compiles a function of a batch that calls `moments`. Equal keys share their graphs."""

    def batch_size(self, x: Nest, request: Request, caller_bytes: float, max_size: int) -> int:
        """Returns how many examples like `x` to take, if the caller needs those bytes for each."""
