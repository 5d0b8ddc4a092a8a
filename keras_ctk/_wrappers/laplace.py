"""The wrapper models."""

from typing import Any

from keras_ctk._base import arguments
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers.fitting import Wrapper


@serializable
class ConnectivityLaplace(Wrapper):
    """A Bayesian version of a trained Keras model, whose prior does not depend on weight scale.

    Each weight θ becomes θ(1 + c), with the prior c ~ N(0, α²I). The posterior has covariance
    (I/α² + JᵀHJ)⁻¹, where J = ∂f/∂θ·diag(θ), and predictions go through the linearised network
    f + Jc (Kim et al., section 3). A weight that is exactly zero has no variance, unless
    `method="kronecker"` gives it that of its row and column.

    Args:
        model: A trained Keras model. It is never changed.
        likelihood: `"gaussian"`, `"student_t"`, `"poisson"`, `"negative_binomial"`,
            `"categorical"`, `"bernoulli"`, `"one_hot"`, a `likelihoods.Heteroscedastic` or a
            `likelihoods.Custom`; or a list or dict with one for each output. `"auto"`
            reads the compiled loss, then the head and the labels.
        prior_scale: α. `"auto"` is tuned on validation data, and without that is 1.
        noise_scale: σ, for the Gaussian, Student's t and one-hot likelihoods; or one for each
            output. `"constant"` finds one for each column, from validation data or else from the
            training residuals. `"varying"` also learns how it changes with the input, and `"auto"`
            does so where that predicts held-out labels better.
        method: `"exact"`, `"kronecker"`, `"rto"`, `"low_rank"` or `"diagonal"`. `"auto"` chooses
            from the sizes; `plan` shows its choice.
        num_samples: How many samples the methods other than `"exact"` draw.
        shift_mean: Whether to move the mean from the trained weights to the mode of the linearised
            posterior (equation 6).
        rtol: The relative error in the outputs at which a solver stops.
        max_iterations: The most passes over the data that one solve may take.
        rank: How many sampled rows of the curvature `"low_rank"` keeps, and `"rto"` preconditions
            with.
        memory_budget: In bytes. Work that cannot fit is refused before it starts.
        subset: Which variables are uncertain: None for all trainable ones, `"last_layer"`, a list
            of layers or variables, or a predicate on a variable.
        outputs: `"logits"` reads the model before its final softmax or sigmoid, `"raw"` as it is.
            `"auto"` is logits for the categorical and Bernoulli likelihoods.
        seed: The same seed and order of data give the same posterior.
        jit_compile: True for XLA or an error, False for a plain graph, or `"auto"`.
        name: The wrapper's name.

    >>> import keras, numpy as np, keras_ctk as ctk
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> model.set_weights([np.array([[2.0]])])
    >>> bayes = ctk.ConnectivityLaplace(model, likelihood="gaussian", noise_scale=1.0)
    >>> _ = bayes.fit(np.ones((6, 1)), np.full(6, 2.0), verbose=0)
    >>> round(bayes.function_distribution(np.ones((1, 1))).stddev().numpy().item(), 3)
    0.4
    """

    _space = "connectivity"


@serializable
class LinearizedLaplace(Wrapper):
    """The same with the usual prior: every weight has the standard deviation α.

    Its predictions change when the weights are rescaled, so a good α differs from model to model.
    It takes the arguments of `ConnectivityLaplace`, and these.

    Args:
        prior_mean: `"weights"`, the default, centres the prior on the trained weights, and `"zero"`
            on zero. It bears on `shift_mean` and the evidence, and not on the covariance.
        prior_scale: Also `"evidence"`, for the α of greatest marginal likelihood, or
            `"weight_decay"`, for the prior that the model's L2 regularisers stand for. Both imply
            `prior_mean="zero"`.
    """

    _space = "weights"

    def log_marginal_likelihood(self) -> float:
        """log p(y | θ) − ‖θ‖²/2α² − ½ log det(I + α²G), on the data of `fit`."""
        evidence = self._fitted().log_evidence
        if evidence is None:
            raise ValueError(
                'The marginal likelihood needs `method="exact"`, for the determinant, and '
                '`prior_mean="zero"`, since a prior centred on the trained weights has seen the '
                "data. Fit a wrapper with both, on all of the data and without `update`. It is "
                "not computed for the student_t and negative_binomial likelihoods."
            )
        return evidence

    def _own_options(self, more: dict[str, Any]) -> dict[str, Any]:
        mean = arguments.one_of(
            "prior_mean", more.pop("prior_mean", "weights"), ("weights", "zero")
        )
        return super()._own_options(more) | {"prior_mean": mean}
