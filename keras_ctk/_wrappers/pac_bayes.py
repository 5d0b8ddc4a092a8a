"""The PAC-Bayes bound of a Keras classifier."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import keras

from keras_ctk._base import arguments
from keras_ctk._base.devices import full_float32
from keras_ctk._base.types import Verbose
from keras_ctk._bounds import errors
from keras_ctk._bounds.certificate import bound_error
from keras_ctk._bounds.held_out import check_boundable
from keras_ctk._bounds.independence import check_not_repeated, check_not_seen, input_hashes
from keras_ctk._bounds.result import Bound
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.examples import Examples, chained, open_examples
from keras_ctk._jacobian.linearisation import Space
from keras_ctk._labelling import Labeller, require_labels
from keras_ctk._network.model_structure import expected_shards
from keras_ctk._posterior.methods import choose_method
from keras_ctk._posterior.options import PosteriorOptions
from keras_ctk._wrappers.fitting import Wrapper
from keras_ctk._wrappers.laplace import ConnectivityLaplace, LinearizedLaplace
from keras_ctk._wrappers.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Bounder(PosteriorOptions):
    """The options that `pac_bayes_bound` and `BoundCallback` share. Calling it gives the bound."""

    delta: float = 0.1
    certified: bool = True
    space: Space = "connectivity"
    batch_size: int | None = None
    noise_scale: float = 1.0
    rank: int = 128
    shift_mean: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        arguments.fraction("delta", self.delta)
        arguments.one_of("certified", self.certified, (True, False))
        arguments.one_of("method", self.method, ("auto", "exact", "rto", "low_rank"))
        arguments.one_of("space", self.space, ("connectivity", "weights"))
        arguments.positive("noise_scale", self.noise_scale)
        arguments.scale("prior_scale", self.prior_scale, ("auto",))
        super().__post_init__()

    def prepare(self, model: keras.Model, unseen: Examples) -> tuple[Wrapper, Curvature]:
        """Returns an unfitted wrapper and the held-out curvature, or refuses what has no bound."""
        require_labels(unseen.probe)
        linear, likelihoods = self.linearise(model, unseen, self.space)
        errors.check_classifier(likelihoods)
        if len(likelihoods) > 1:
            raise ValueError(
                f"The model has {len(likelihoods)} outputs, and a bound is about one error rate. "
                "Pass a `keras.Model` of the same inputs with one of them."
            )
        # `rank` is that of the certificate, and not of the solver's preconditioner.
        given = {e.name: getattr(self, e.name) for e in fields(PosteriorOptions) if e.init}
        del given["rank"]
        if not likelihoods[0].has_noise and self.noise_scale == 1:
            del given["noise_scale"]
        kind = ConnectivityLaplace if self.space == "connectivity" else LinearizedLaplace
        wrapper = kind(model, **given)
        settings = wrapper._setup.options.settings(linear, likelihoods, self.batch_size)
        labeller = Labeller(linear.signature, likelihoods)
        curvature = Curvature(linear, labeller, unseen, settings).with_features()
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
        learning = held = replace(held, monitor=progress)
        if seen is not None:
            require_labels(seen.probe)
            both = replace(held, examples=chained(seen, unseen), features=None)
            learning = both.with_features().with_totals()
        prior = self.prior()
        method = choose_method(learning, prior, 0, True) if self.method == "auto" else self.method
        progress.begin(f"Bounding the error from {unseen.count:,} held-out examples")
        result, fitted = bound_error(
            held, learning, prior, method, self.rank, delta, self.certified
        )
        wrapper._state.fitted = replace(fitted, seen=learning.seen())
        progress.end()
        return replace(result, posterior=wrapper)


@arguments.takes(Bounder)
def pac_bayes_bound(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    prior_data: Any = None,
    sample_weight: Any = None,
    steps: int | None = None,
    prior_steps: int | None = None,
    verbose: Verbose = "auto",
    **options: Any,
) -> Bound:
    """Bounds the true error of one draw from a posterior around the model.

    The prior is N(0, α²I) over the connectivity of the linearised network (Kim et al., section
    2.2).

    Args:
        model: A classifier with one output.
        x: Held-out examples, which played no part in training, not even in early stopping.
        y: Their labels, unless `x` holds them.
        prior_data: What the model was trained on, in the form of `validation_data`. The posterior
            then learns from it too, as in the paper. It never counts towards the error.
        sample_weight: 0 for the examples or positions to leave out, and 1 for the rest.
        steps: How many batches of `x` to read once and keep.
        prior_steps: How many batches of `prior_data` to read once and keep.
        verbose: 0 to print nothing.
        delta: The chance that the bound fails. Defaults to 0.1.
        certified: By default the bound pays for every approximation. False gives the paper's
            estimate, equation 8.
        prior_scale: `"auto"`, the default, tunes α and the posterior to make the bound small. A
            number gives the Laplace posterior at that α, and must be chosen without the held-out
            examples.
        noise_scale: σ, for the one-hot likelihood. Defaults to 1.
        method: `"auto"`, the default; `"exact"`; or for large problems `"rto"` or `"low_rank"`. A
            certificate needs its covariance in closed form, and takes both to mean `"low_rank"`.
        space: `"connectivity"`, the default, or `"weights"` for PAC-Bayes-NTK, which changes when
            the weights are rescaled.
        rank: In how many directions a low-rank or tuned posterior is narrower than the prior.
            Defaults to 128.
        max_iterations: The most passes over the data for the mean, the tuning or the KL. Defaults
            to 100.
        batch_size: The most examples to compute on at once.
        likelihood: As for `ConnectivityLaplace`.
        num_samples: As for `ConnectivityLaplace`.
        rtol: As for `ConnectivityLaplace`.
        subset: As for `ConnectivityLaplace`.
        outputs: As for `ConnectivityLaplace`.
        seed: As for `ConnectivityLaplace`.
        jit_compile: As for `ConnectivityLaplace`.
        memory_budget: As for `ConnectivityLaplace`.

    Returns:
        A `Bound`, which also holds the posterior and the network's own holdout bound.

    Raises:
        ValueError: If the model is a regression or has several outputs, or a weight is not 0 or 1.
            Also if the held-out examples repeat, or are in `prior_data`.
        MemoryError: If the method would not fit in `memory_budget`.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
        >>> model.set_weights([np.array([[4.0]]), np.array([0.1])])
        >>> x = np.tile([[-1.0], [1.0]], (500, 1))
        >>> result = ctk.pac_bayes_bound(model, x, x > 0, prior_scale=0.1, verbose=0)
        >>> round(result.bound, 2), result.vacuous
        (0.01, False)
    """
    bounder: Bounder = arguments.checked_options("pac_bayes_bound", Bounder, options)
    arguments.keras_model(model)
    expected, batch_size = expected_shards(model), bounder.batch_size
    unseen, seen = open_examples((x, y, sample_weight), expected, steps, batch_size), None
    if steps is not None:
        check_not_repeated(input_hashes(unseen))
    if prior_data is not None:
        seen = open_examples(prior_data, expected, prior_steps, batch_size, "prior_steps")
        check_not_seen(input_hashes(unseen), input_hashes(seen))
    return bounder(model, unseen, seen, bounder.delta, verbose)
