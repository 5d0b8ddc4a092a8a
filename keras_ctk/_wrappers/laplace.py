"""The wrapper models."""

from typing import Any

import keras

from keras_ctk._base import arguments
from keras_ctk._posterior.options import PosteriorOptions, WeightSpaceOptions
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
        likelihood: `"auto"`, the default, reads the compiled loss, and then the model's last layer
            and the labels. Otherwise `"gaussian"`, `"student_t"`, `"poisson"`,
            `"negative_binomial"`, `"categorical"`, `"bernoulli"`, `"one_hot"`, a
            `likelihoods.Heteroscedastic` or a `likelihoods.Custom`. A list or dict gives one for
            each output.
        prior_scale: α. `"auto"`, the default, is tuned on validation data. Without that it is
            chosen from the training inputs: at most 1 for a classifier, and at least 1 for a
            regression. Methods that keep samples scale them by `report.spread` instead.
        noise_scale: σ, for the Gaussian, Student's t and one-hot likelihoods. `"constant"` finds
            one for each column, from validation data or else from the training residuals.
            `"varying"` also learns how it changes with the input. `"auto"`, the default, does so
            where that predicts held-out labels better. A list or dict gives one for each output.
        method: `"exact"`, `"kronecker"`, `"rto"`, `"low_rank"` or `"diagonal"`. `"auto"`, the
            default, chooses by the sizes of the model and the data, and `plan` shows its choice.
        num_samples: How many samples the methods other than `"exact"` draw. Defaults to 32.
        shift_mean: Whether to move the mean from the trained weights to the mode of the linearised
            posterior (equation 6). Defaults to False.
        rtol: The relative error in the outputs at which a solver stops. Defaults to 0.05.
        max_iterations: The most passes over the data that one solve may take. Defaults to 100.
        rank: How many sampled rows of the curvature `"low_rank"` keeps, and `"rto"` preconditions
            with. Defaults to 2,000.
        memory_budget: In bytes. Work that cannot fit is refused before it starts. Defaults to
            4 GiB.
        subset: Which variables are uncertain. None, the default, means all trainable ones.
            Otherwise `"last_layer"`, a list of layers or variables, or a predicate on a variable.
        outputs: `"logits"` reads the model before its final softmax or sigmoid, and `"raw"` reads
            it as it is. `"auto"`, the default, is logits for the categorical and Bernoulli
            likelihoods.
        seed: The same seed and order of data give the same posterior. Defaults to 0.
        jit_compile: True for XLA or an error, and False for a plain graph. `"auto"`, the default,
            is XLA where it works and saves time.
        name: The wrapper's name.

    Raises:
        TypeError: If `model` is not a Keras 3 model, or an argument's name is unknown.
        ValueError: If an argument's value is not one of those above.

    Example:
        The examples of the methods continue from this one, which fits a regression and a
        classifier. It sets their weights by hand, where you would train them.

        >>> import keras, numpy as np, keras_ctk as ctk
        >>> rng = np.random.default_rng(0)
        >>> x, x_val, x_cal, x_test = inputs = rng.normal(size=(4, 200, 1)).astype("float32")
        >>> y, y_val, y_cal, y_test = 2 * inputs + rng.normal(0, 0.5, inputs.shape)
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.compile(loss="mse")
        >>> model.set_weights([np.array([[2.0]])])
        >>> bayes = ctk.ConnectivityLaplace(model)
        >>> history = bayes.fit(x, y, validation_data=(x_val, y_val), verbose=0)
        >>> bayes(x_test).stddev().shape
        TensorShape([200, 1])

        >>> network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax")])
        >>> network.set_weights([np.array([[-3.0, 3.0]]), np.zeros(2)])
        >>> classifier = ctk.ConnectivityLaplace(network)
        >>> history = classifier.fit(x, y > 0, verbose=0)
        >>> classifier(x_test).probs_parameter().shape
        TensorShape([200, 2])
    """

    _space, _kind = "connectivity", "ConnectivityLaplace"

    @arguments.takes(PosteriorOptions)
    def __init__(self, model: keras.Model, *, name: str | None = None, **options: Any) -> None:
        checked = arguments.checked_options(type(self).__name__, PosteriorOptions, options)
        super().__init__(model, checked, name)


@serializable
class LinearizedLaplace(Wrapper):
    """A Bayesian version of a trained Keras model, with the same prior scale α for every weight.

    This is the usual linearised Laplace approximation. Its predictions change when the weights are
    rescaled, so a good α differs from model to model. It has the methods of `ConnectivityLaplace`.

    Args:
        model: A trained Keras model. It is never changed.
        prior_mean: `"weights"`, the default, centres the prior on the trained weights, and `"zero"`
            on zero. It bears on `shift_mean` and the evidence, and not on the covariance.
        prior_scale: As for `ConnectivityLaplace`. It may also be `"evidence"`, for the α of
            greatest marginal likelihood, or `"weight_decay"`, for the prior that the model's L2
            regularisers stand for. Both imply `prior_mean="zero"`.
        name: The wrapper's name.
        **options: The other arguments of `ConnectivityLaplace`.

    Raises:
        TypeError: If `model` is not a Keras 3 model, or an argument's name is unknown.
        ValueError: If an argument's value is not valid.

    Example:
        With `model` and the data from the example of `ConnectivityLaplace`:

        >>> bayes = ctk.LinearizedLaplace(model, prior_scale="evidence")
        >>> history = bayes.fit(x, y, verbose=0)
        >>> round(bayes.report.prior_scale, 1)
        2.0
    """

    _space, _kind = "weights", "LinearizedLaplace"

    @arguments.takes(WeightSpaceOptions)
    def __init__(self, model: keras.Model, *, name: str | None = None, **options: Any) -> None:
        checked = arguments.checked_options(type(self).__name__, WeightSpaceOptions, options)
        super().__init__(model, checked, name)

    def log_marginal_likelihood(self) -> float:
        """Returns Laplace's approximation of the log evidence, on the data of `fit`.

        Returns:
            log p(y | θ) − ‖θ‖²/2α² − ½ log det(I + α²G), in nats.

        Raises:
            RuntimeError: If the wrapper is not fitted.
            ValueError: Unless it was fitted with `method="exact"` and a prior centred on zero.

        Example:
            >>> evidences = []
            >>> for scale in (0.1, 2.0):
            ...     bayes = ctk.LinearizedLaplace(model, prior_mean="zero", prior_scale=scale)
            ...     history = bayes.fit(x, y, verbose=0)
            ...     evidences.append(bayes.log_marginal_likelihood())
            >>> evidences[0] < evidences[1]
            True
        """
        evidence = self._fitted().log_evidence
        if evidence is None:
            raise ValueError(
                'The marginal likelihood needs `method="exact"`, for the determinant, and '
                '`prior_mean="zero"`, since a prior centred on the trained weights has seen the '
                "data. Fit a wrapper with both, on all of the data and without `update`. It is "
                "not computed for the student_t and negative_binomial likelihoods."
            )
        return evidence
