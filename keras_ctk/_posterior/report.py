"""How a posterior was fitted."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_ctk._base.results import Result
from keras_ctk._base.types import Array
from keras_ctk._likelihoods.base import Calibration
from keras_ctk._posterior.noise.model import Noise, WithNoise

PER_OUTPUT = (
    "likelihood",
    "noise_scale",
    "temperature",
    "class_bias",
    "spread",
    "noise",
    "noise_shape",
)


@dataclass(frozen=True)
class Report(Result):
    """Describes how a posterior was fitted. A wrapper's `report` returns it.

    If the model has several outputs, a field that is given for each output has the same structure
    as the outputs, such as a list or a dict.

    Attributes:
        method: The method that was used, after "auto" has been resolved. For a `Mixture` it is
            "mixture", and the scales are None because each member has its own. For a
            `Distilled` it is "distilled", and the fields about the solver are the posterior's.
        likelihood: The likelihood's name, for each output.
        prior_scale: α, the standard deviation of the prior.
        noise_scale: The noise scale σ for each output, and after tuning for each of its columns. If
            σ varies, this is its root mean square. It is None if the likelihood has no σ.
        temperature: The number by which each output's logits are divided.
        class_bias: What is added to the logits after that: one number for each class, or 0.
        spread: The factor on the posterior's standard deviations. It takes the place of a change in
            α where samples had already been drawn, or the mean shifted.
        num_weights: P, the number of weights that are uncertain.
        passes: The number of passes that computed on the data, including the set-up.
        residual: The relative error that the solver left in the outputs, or 0 if none was used.
        converged: Whether `residual` is within `rtol`.
        sampling_error: The relative error that `num_samples` leaves in a standard deviation.
        xla: Whether the Jacobian products were compiled with XLA.
        stored_inputs: How many training inputs a `"low_rank"` posterior holds for `update`. `save`
            writes them only with `include_examples=True`.
        num_conformal: How many examples `conformalize` has kept the scores of, or 0.
        noise: For each output that has a σ, whether it is "constant" or "varying" with the input.
        noise_shape: The degrees of freedom of Student's t, or the r of a negative binomial count,
            whose variance is μ + μ²/r. It is None for other likelihoods.
        stored_features: How many validation examples `familiarity` holds the last hidden features
            of. It is 0 unless the posterior was loaded from a file of release 0.2.
        tuned: Whether `fit` had validation data. It is None if a loaded file does not record that.
        variables: The paths of the variables that are uncertain, as `subset` selected them.
        num_examples: How many examples the last `fit` or `update` computed the curvature from.
            `method="auto"` may take a sample of large data. It is None if that is not recorded.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.set_weights([np.array([[2.0]])])
        >>> x, y = np.ones((6, 1)), np.array([0.0, 1.0, 2.0, 2.0, 3.0, 9.0])
        >>> bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian", noise_scale=1.0)
        >>> _ = bayes.fit(x, y, verbose=0)
        >>> bayes.report.method, bayes.report.num_weights, bayes.report.tuned
        ('exact', 1, False)
    """

    method: str
    likelihood: Any
    prior_scale: float
    noise_scale: Any
    temperature: Any
    class_bias: Any
    spread: Any
    num_weights: int
    passes: int
    residual: float
    converged: bool
    sampling_error: float
    xla: bool
    stored_inputs: int
    num_conformal: int = 0
    noise: Any = None
    noise_shape: Any = None
    stored_features: int = 0
    tuned: bool | None = None
    variables: Sequence[str] = ()
    num_examples: int | None = None

    def __str__(self) -> str:
        fields = (dataclasses.asdict(self) | {"variables": in_brief(self.variables)}).items()
        return "\n".join(
            f"{name:<16}{value:.4g}" if isinstance(value, float) else f"{name:<16}{value}"
            for name, value in fields
        )


def in_brief(paths: Sequence[str]) -> str:
    """Returns the first and the last few of these variables' paths."""
    if len(paths) <= 6:
        return ", ".join(paths)
    return ", ".join([*paths[:3], f"{len(paths) - 5} more", *paths[-2:]])


def report_of(predictor: WithNoise, **fields: Any) -> Report:
    """With what the predictor says of each output."""
    calibrations, pack = predictor.calibrations, predictor.signature.pack
    heads = list(zip(predictor.likelihoods, calibrations, predictor.noises, strict=True))
    fields.setdefault("variables", [variable.path for variable in predictor.network.variables])
    return Report(
        likelihood=pack([likelihood.name for likelihood in predictor.likelihoods]),
        noise_scale=pack(
            [_scale(c, noise) if each.has_noise else None for each, c, noise in heads]
        ),
        noise=pack([_kind(noise) if each.has_noise else None for each, _, noise in heads]),
        noise_shape=pack([each.reported_shape(float(c.shape)) for each, c, _ in heads]),
        temperature=pack([_plain(calibration.temperature) for calibration in calibrations]),
        class_bias=pack([_plain(calibration.bias) for calibration in calibrations]),
        spread=pack([_plain(calibration.spread) for calibration in calibrations]),
        **fields,
    )


def mixture_report(members: Sequence[Report], num_conformal: int) -> Report:
    """Counts are added up, and of errors it has the largest. The scales are the members' own."""
    sums = ("num_weights", "passes", "stored_inputs", "stored_features")
    rules: dict[str, Any] = dict.fromkeys(sums, sum) | {"residual": max, "sampling_error": max}
    rules |= {"converged": all, "xla": all, "tuned": all}
    fields: dict[str, Any] = dict.fromkeys(["prior_scale", *PER_OUTPUT])
    fields |= {name: rule(getattr(each, name) for each in members) for name, rule in rules.items()}
    fields |= {"likelihood": members[0].likelihood, "num_conformal": num_conformal}
    fields["variables"] = list(dict.fromkeys(path for each in members for path in each.variables))
    return Report(method="mixture", **fields)


def _scale(calibration: Calibration, noise: Noise) -> float | Array:
    scale = _plain(calibration.noise)
    return float(np.sqrt(np.mean(scale**2))) if noise.pooled and np.ndim(scale) else scale


def _kind(noise: Noise) -> str:
    return "varying" if noise.varying else "constant"


def _plain(tensor: Any) -> float | Array:
    return float(tensor) if tensor.shape.rank == 0 else tensor.numpy()
