"""A wrapper's arguments: checked when it is made, and turned into settings and a prior at `fit`."""

from dataclasses import dataclass, field
from typing import Any

from keras_ctk._base import arguments
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.options import CurvatureOptions
from keras_ctk._data.examples import Examples
from keras_ctk._posterior.methods import METHODS, choose_method
from keras_ctk._posterior.methods.kronecker import Kronecker
from keras_ctk._posterior.prior import Prior
from keras_ctk._posterior.subsampling import subsampled

_ZERO_MEAN_RULES = ("evidence", "weight_decay")
_RULES: dict[str, Any] = {"auto": "tuned", "evidence": "evidence"}


@dataclass(frozen=True, kw_only=True)
class PosteriorOptions(CurvatureOptions):
    """A wrapper's arguments with their defaults. `ConnectivityLaplace` describes them.

    `prior_mean` is None for connectivity, whose prior can only be centred on the trained weights.
    """

    noise_rules = ("auto", "constant", "varying")

    prior_scale: Any = "auto"
    method: str = "auto"
    shift_mean: bool = False
    prior_mean: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prior_scale in _ZERO_MEAN_RULES and self.prior_mean is None:
            raise ValueError(
                f"prior_scale={self.prior_scale!r} needs a prior centred on zero, and this one is "
                "centred on weights that were fitted to the same data. Use `LinearizedLaplace`, or "
                "pass `validation_data`."
            )
        rules = ("auto",) if self.prior_mean is None else ("auto", *_ZERO_MEAN_RULES)
        arguments.scale("prior_scale", self.prior_scale, rules)
        arguments.one_of("method", self.method, ("auto", *METHODS))
        arguments.one_of("shift_mean", self.shift_mean, (False, True))

    def prior(self, will_be_tuned: bool = False, is_for_bound: bool = False) -> Prior:
        scale = 1.0 if isinstance(self.prior_scale, str) else float(self.prior_scale)
        zero_mean = self.prior_mean == "zero" or self.prior_scale in _ZERO_MEAN_RULES
        rule = _RULES.get(self.prior_scale, "fixed")
        return Prior(scale, rule, zero_mean, will_be_tuned, is_for_bound)

    def method_for(
        self, curvature: Curvature, validation: Examples | None, is_for_bound: bool
    ) -> tuple[str, Curvature]:
        """Returns the method, and the curvature over the examples that it is to be fitted to."""
        if self.method != "auto":
            return self.method, curvature
        method = choose_method(curvature, self.prior(), validation.count if validation else 0)
        needs_all = is_for_bound or self.shift_mean or self.prior().zero_mean
        is_sampled = METHODS[method] is Kronecker and not needs_all
        return method, subsampled(curvature) if is_sampled else curvature


@dataclass(frozen=True, kw_only=True)
class WeightSpaceOptions(PosteriorOptions):
    """The arguments of `LinearizedLaplace`."""

    prior_mean: str = "weights"

    def __post_init__(self) -> None:
        arguments.one_of("prior_mean", self.prior_mean, ("weights", "zero"))
        super().__post_init__()
