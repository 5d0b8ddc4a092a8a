"""How well uncertainty tells unfamiliar inputs from familiar ones."""

from typing import Any, Literal

import keras
import numpy as np
import scipy.special
import scipy.stats
import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Array
from keras_ctk._wrappers.mixture import Mixture
from keras_ctk._wrappers.predicting import Predicting


def unfamiliar_auroc(
    model: keras.Model,
    familiar: Any,
    unfamiliar: Any,
    *,
    score: Literal["entropy", "mutual_information", "variance"] = "entropy",
    batch_size: int | None = None,
) -> float:
    """Measures how well a model's uncertainty separates unfamiliar inputs from familiar ones.

    The result is the area under the ROC curve: the probability that an unfamiliar input scores
    higher than a familiar one, with ties counted as half. If the model has several outputs or
    positions, an example's scores are added up.

    Args:
        model: A fitted wrapper or a `Mixture`. With `score="entropy"`, it may also be a plain Keras
            classifier that returns probabilities.
        familiar: Inputs like the training data and not part of it, in any form that `predict`
            takes.
        unfamiliar: Inputs of another kind.
        score: `"entropy"` is the entropy of the predictive distribution, and `"mutual_information"`
            is its epistemic part. `"variance"` is the posterior variance of the outputs, as in the
            paper.
        batch_size: The largest number of examples to compute on at once.

    Returns:
        A float from 0 to 1. Guessing gives 0.5, and perfect separation gives 1.

    Raises:
        TypeError: If `model` is not a Keras 3 model.
        RuntimeError: If the wrapper is not fitted.
        ValueError: If `score` is unknown or the model does not offer it, or a plain model's outputs
            are not probabilities.

    Example:
        >>> import keras, numpy as np, keras_ctk as ctk
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Softmax()])
        >>> familiar, unfamiliar = np.array([[5.0, 0.0]]), np.array([[0.1, 0.0]])
        >>> ctk.metrics.unfamiliar_auroc(model, familiar, unfamiliar)
        1.0
    """
    arguments.keras_model(model)
    arguments.one_of("score", score, ("entropy", "mutual_information", "variance"))
    wrapper = isinstance(model, Predicting)
    if not wrapper and score != "entropy":
        raise ValueError(f"score={score!r} needs a posterior. Pass a fitted `ConnectivityLaplace`.")

    def scores(x: Any) -> Array:
        if wrapper:
            parts = _posterior_scores(model, x, score, batch_size)
        else:
            parts = list(map(_entropy, tf.nest.flatten(model.predict(x, batch_size, verbose=0))))
        return np.sum([np.reshape(part, (len(part), -1)).sum(1) for part in parts], axis=0)

    high, low = scores(unfamiliar), scores(familiar)
    return float(scipy.stats.mannwhitneyu(high, low).statistic / (len(high) * len(low)))


def _posterior_scores(model: Any, x: Any, score: str, batch_size: int | None) -> list[Any]:
    if score == "variance":
        gaussians = model.function_distribution(x, batch_size=batch_size, verbose=0)
        return [gaussian.variance() for gaussian in tf.nest.flatten(gaussians)]
    if score == "entropy" and not isinstance(model, Mixture):
        distributions = model.predict_distribution(x, batch_size=batch_size, verbose=0)
        return [distribution.entropy() for distribution in tf.nest.flatten(distributions)]
    likelihoods = model._fitted().ensemble.families
    if score == "entropy" and not all(each.classifies for each in likelihoods):
        raise ValueError(
            'A mixture of regressions has no entropy in closed form. Use `score="variance"` or '
            '`"mutual_information"`.'
        )
    splits = tf.nest.flatten(model.uncertainty(x, batch_size=batch_size, verbose=0))
    if score == "entropy":
        return [split.total for split in splits]
    pairs = zip(likelihoods, splits, strict=True)
    return [each.mutual_information(split.aleatoric, split.epistemic) for each, split in pairs]


def _entropy(p: Array) -> Array:
    """Returns each unit's term of the entropy. Units that do not sum to 1 are binary labels."""
    if not np.all((p >= 0) & (p <= 1)):
        raise ValueError("The model's outputs are not probabilities. End it with their activation.")
    exclusive = p.ndim > 1 and p.shape[-1] > 1 and np.allclose(p.sum(-1), 1, atol=0.02)
    return scipy.special.entr(p) + (0 if exclusive else scipy.special.entr(1 - p))
