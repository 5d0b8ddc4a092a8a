"""A wrapper's arguments: checked when it is made, and turned into settings and a prior at `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras_ctk._base import arguments
from keras_ctk._curvature.ggn import Curvature, Settings
from keras_ctk._curvature.options import CurvatureOptions
from keras_ctk._data.examples import Examples
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._posterior.methods import METHODS, choose_method
from keras_ctk._posterior.prior import Prior

_ZERO_MEAN_RULES = ("evidence", "weight_decay")
_RULES: dict[str, Any] = {"auto": "tuned", "evidence": "evidence"}
_SOLVER = ("num_samples", "max_iterations", "rank")


@dataclass(frozen=True, kw_only=True)
class PosteriorOptions(CurvatureOptions):
    """See `ConnectivityLaplace`. `prior_mean` is None where it can only be the weights."""

    noise_rules = ("auto", "constant", "varying")

    prior_scale: Any
    prior_mean: str | None
    method: str
    num_samples: int
    shift_mean: bool
    rtol: float
    max_iterations: int
    rank: int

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
        arguments.positive("rtol", self.rtol)
        for name in _SOLVER:
            arguments.whole(name, getattr(self, name))

    def settings(
        self, linear: Linearisation, likelihoods: Sequence[Likelihood], batch_size: int | None
    ) -> Settings:
        solver = {name: getattr(self, name) for name in (*_SOLVER, "rtol")}
        return replace(super().settings(linear, likelihoods, batch_size), **solver)

    def prior(self, will_be_tuned: bool = False) -> Prior:
        scale = 1.0 if isinstance(self.prior_scale, str) else float(self.prior_scale)
        zero_mean = self.prior_mean == "zero" or self.prior_scale in _ZERO_MEAN_RULES
        return Prior(scale, _RULES.get(self.prior_scale, "fixed"), zero_mean, will_be_tuned)

    def method_for(self, curvature: Curvature, validation: Examples | None) -> str:
        if self.method != "auto":
            return self.method
        return choose_method(curvature, self.prior(), validation.count if validation else 0)
