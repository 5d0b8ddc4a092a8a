"""The PAC-Bayes bound of a Keras classifier."""

import dataclasses
from typing import Any

import keras

from keras_ctk._base import arguments
from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import JitCompile, Outputs, Verbose
from keras_ctk._bounds import errors, independence
from keras_ctk._bounds.certificate import bound_error
from keras_ctk._bounds.held_out import check_boundable
from keras_ctk._bounds.result import Bound
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._curvature.labelling import Labeller, require_labels
from keras_ctk._data.examples import Examples, chained, open_examples
from keras_ctk._data.seen import Seen
from keras_ctk._jacobian.linearisation import Space
from keras_ctk._network.model_structure import expected_inputs
from keras_ctk._network.subset import Subset
from keras_ctk._posterior.methods import choose_method
from keras_ctk._wrappers.fitting import Wrapper
from keras_ctk._wrappers.laplace import ConnectivityLaplace, LinearizedLaplace
from keras_ctk._wrappers.progress import Progress


def pac_bayes_bound(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.1,
    certified: bool = True,
    prior_scale: float | str = "auto",
    noise_scale: float = 1.0,
    prior_data: Any = None,
    likelihood: str = "auto",
    method: str = "auto",
    space: Space = "connectivity",
    rank: int = 128,
    num_samples: int = 32,
    rtol: float = 0.05,
    max_iterations: int = 100,
    subset: Subset = None,
    outputs: Outputs = "auto",
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    prior_steps: int | None = None,
    seed: int = 0,
    jit_compile: JitCompile = "auto",
    memory_budget: float = arguments.DEFAULT_MEMORY_BUDGET,
    verbose: Verbose = "auto",
) -> Bound:
    """How high the true error of one draw from a posterior around the model can be.

    The prior is N(0, α²I) over the connectivity of the linearised network (Kim et al., section
    2.2). Arguments that are not listed are those of `ConnectivityLaplace`.

    Args:
        model: A classifier with one output.
        x: Held-out examples, which played no part in training, not even in early stopping.
        y: Their labels.
        delta: The chance that the bound fails.
        certified: True pays for every approximation. False gives the paper's estimate, equation 8.
        prior_scale: A number gives the Laplace posterior at that α, and must be chosen without
            the held-out examples. `"auto"` tunes α and the posterior to make the bound small.
        noise_scale: σ, for the one-hot likelihood.
        prior_data: What the model was trained on, in the form of `validation_data`. The posterior
            then learns from it too, as in the paper. It never counts towards the error.
        method: `"exact"`, or for large problems `"rto"` or `"low_rank"`. A certificate needs its
            covariance in closed form, and so takes both to mean `"low_rank"`.
        space: `"weights"` gives PAC-Bayes-NTK, which changes when the weights are rescaled.
        rank: In how many directions a low-rank or tuned posterior is narrower than the prior.
        max_iterations: The most passes over the data for the mean, the tuning or the KL.
        sample_weight: 0 for the examples or positions to leave out, and 1 for the rest.
        prior_steps: As `steps`, for `prior_data`.

    >>> import keras, numpy as np, keras_ctk as ctk
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
    >>> model.set_weights([np.array([[4.0]]), np.array([0.1])])
    >>> x = np.tile([[-1.0], [1.0]], (500, 1))
    >>> result = ctk.pac_bayes_bound(model, x, x > 0, prior_scale=0.1, verbose=0)
    >>> round(result.bound, 2), result.vacuous
    (0.01, False)
    """
    given = locals()
    bounder = Bounder(**{field.name: given[field.name] for field in dataclasses.fields(Bounder)})
    arguments.keras_model(model)
    expected = expected_inputs(model)
    unseen, seen = open_examples((x, y, sample_weight), expected, steps, batch_size), None
    if steps is not None:
        independence.warn_if_repeated(unseen)
    if prior_data is not None:
        seen = open_examples(prior_data, expected, prior_steps, batch_size, "prior_steps")
        independence.warn_if_seen(unseen, seen)
    return bounder(model, unseen, seen, delta, verbose)


@dataclasses.dataclass(frozen=True)
class Bounder:
    """The arguments that the function and the callback share, checked."""

    delta: float
    certified: bool
    prior_scale: float | str
    noise_scale: float
    likelihood: str
    method: str
    space: Space
    rank: int
    num_samples: int
    rtol: float
    max_iterations: int
    subset: Subset
    outputs: Outputs
    batch_size: int | None
    seed: int
    jit_compile: JitCompile
    memory_budget: float

    def __post_init__(self) -> None:
        arguments.fraction("delta", self.delta)
        arguments.one_of("certified", self.certified, (True, False))
        arguments.one_of("method", self.method, ("auto", "exact", "rto", "low_rank"))
        arguments.one_of("space", self.space, ("connectivity", "weights"))
        arguments.positive("noise_scale", self.noise_scale)
        arguments.whole("rank", self.rank)
        if isinstance(self.prior_scale, str):
            arguments.one_of("prior_scale", self.prior_scale, ("auto",))

    def prepare(self, model: keras.Model, unseen: Examples) -> tuple[Wrapper, Curvature]:
        """An unfitted wrapper and the held-out curvature. It refuses what has no bound."""
        shared = ("prior_scale", "likelihood", "method", "rtol", "max_iterations", "subset")
        shared_too = ("num_samples", "outputs", "seed", "jit_compile", "memory_budget")
        kind = ConnectivityLaplace if self.space == "connectivity" else LinearizedLaplace
        wrapper = kind(
            model, shift_mean=True, **{name: getattr(self, name) for name in shared + shared_too}
        )
        require_labels(unseen.probe)
        options = wrapper._untracked.options
        linear, likelihoods = options.linearise(model, unseen, self.space)
        errors.check_classifier(likelihoods)
        if len(likelihoods) > 1:
            raise ValueError(
                f"The model has {len(likelihoods)} outputs, and a bound is about one error rate. "
                "Pass a `keras.Model` of the same inputs with one of them."
            )
        if likelihoods[0].has_noise or self.noise_scale != 1:
            options = dataclasses.replace(options, noise_scale=self.noise_scale)
        settings = options.settings(linear, likelihoods, self.batch_size)
        wrapper._untracked.options = options
        curvature = Curvature.of(Labeller(linear, likelihoods), unseen, settings)
        check_boundable(curvature)
        return wrapper, curvature.with_totals()

    @full_float32()
    def __call__(
        self,
        model: keras.Model,
        unseen: Examples,
        seen: Examples | None,
        delta: float,
        verbose: Verbose,
    ) -> Bound:
        wrapper, held = self.prepare(model, unseen)
        progress = Progress(wrapper, None, verbose, held.monitor.passes)
        learning = held = dataclasses.replace(held, monitor=progress)
        if seen is not None:
            require_labels(seen.probe)
            both = chained(seen, unseen)
            learning = Curvature.of(held.labeller, both, held.settings, progress).with_totals()
        prior = wrapper._untracked.options.prior()
        method = choose_method(learning, prior, 0, True) if self.method == "auto" else self.method
        progress.begin(f"Bounding the error from {unseen.count:,} held-out examples")
        result, posterior = bound_error(
            held,
            learning,
            prior,
            method,
            self.rank,
            delta,
            self.certified,
        )
        wrapper._untracked.fitted = posterior._replace(seen=[Seen.of(learning.examples)])
        progress.end()
        return dataclasses.replace(result, posterior=wrapper)
