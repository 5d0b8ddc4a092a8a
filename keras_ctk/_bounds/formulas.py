"""The bounds as formulas. They take numbers, or tensors inside a graph, with or without XLA."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_ctk._base import arguments
from keras_ctk._base.types import Tensor


def mcallester(empirical_error: Any, kl: Any, n: Any, delta: float) -> Any:
    """Computes McAllester's PAC-Bayes bound, error + √((KL + log(2√n/δ))/2n).

    This is the paper's equation 8. The result can exceed 1.

    Args:
        empirical_error: The mean error rate of draws from the posterior on n examples, from 0 to 1.
        kl: The posterior's KL divergence, in nats, from a prior that has not seen those examples.
        n: The number of examples.
        delta: The probability that the bound fails, between 0 and 1.

    Returns:
        The bound on the true error rate, as a float. If `empirical_error`, `kl` or `n` is a tensor,
        it is a float64 tensor of their broadcast shape.

    Raises:
        ValueError: If an argument is out of its range. With tensors, only `delta` is checked.

    Example:
        >>> import keras_ctk as ctk
        >>> round(ctk.bounds.mcallester(0.01, 10.0, 10_000, 0.1), 4)
        0.0397
    """
    error, budget = _budget(empirical_error, kl, n, delta)
    return _like(error + tf.sqrt(budget / 2), empirical_error, kl, n)


def kl_inverse_bound(empirical_error: Any, kl: Any, n: Any, delta: float) -> Any:
    """Computes the PAC-Bayes-kl bound, which is never above `mcallester`.

    It is the largest q with kl(error ‖ q) ≤ (KL + log(2√n/δ))/n, where kl is the KL divergence
    between two Bernoulli distributions.

    Args:
        empirical_error: The mean error rate of draws from the posterior on n examples, from 0 to 1.
        kl: The posterior's KL divergence, in nats, from a prior that has not seen those examples.
        n: The number of examples.
        delta: The probability that the bound fails, between 0 and 1.

    Returns:
        The bound on the true error rate, as a float. If `empirical_error`, `kl` or `n` is a tensor,
        it is a float64 tensor of their broadcast shape.

    Raises:
        ValueError: If an argument is out of its range. With tensors, only `delta` is checked.

    Example:
        >>> import keras_ctk as ctk
        >>> round(ctk.bounds.kl_inverse_bound(0.01, 10.0, 10_000, 0.1), 4)
        0.0171
    """
    return _like(kl_inverse(*_budget(empirical_error, kl, n, delta)), empirical_error, kl, n)


def kl_inverse(error: Any, budget: Any) -> Tensor:
    """The largest q at which the KL between Bernoulli(error) and Bernoulli(q) is within budget."""
    return _kl_inverse(_double(error), _double(budget))


def holdout(error: Any, n: Any, delta: float, all_or_nothing: Any) -> Tensor:
    """An upper bound on the true error of one fixed predictor, from n unseen examples.

    It is the one-sided Clopper-Pearson bound if each example is right or wrong as a whole, and
    the Chernoff bound kl⁻¹(error, log(1/δ)/n) if it can be partly wrong.
    """
    return _holdout(_double(error), _double(n), _double(delta), tf.cast(all_or_nothing, tf.bool))


@tf.function(autograph=False)
def _kl_inverse(error: Tensor, budget: Tensor) -> Tensor:
    def within(q: Tensor) -> Tensor:
        kl = tf.math.xlogy(error, error / q) + tf.math.xlogy(1 - error, (1 - error) / (1 - q))
        return kl <= budget

    return _last(within, error + 0 * budget)


@tf.function(autograph=False)
def _holdout(error: Tensor, n: Tensor, delta: Tensor, all_or_nothing: Tensor) -> Tensor:
    wrong = tf.round(error * n)

    def within(q: Tensor) -> Tensor:
        return tf.math.betainc(tf.maximum(n - wrong, 1), wrong + 1, 1 - q) >= delta

    return tf.cond(
        all_or_nothing,
        lambda: tf.where(wrong == n, tf.ones_like(n) + error * 0, _last(within, 0 * error)),
        lambda: _kl_inverse(error, -tf.math.log(delta) / n),
    )


def _last(holds: Callable[[Tensor], Tensor], low: Tensor) -> Tensor:
    """Bisects [low, 1] for the point at which `holds` turns False, and rounds it up.

    It is written in TensorFlow because SciPy's root finders cannot run in a graph.
    """

    def halve(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        middle = (low + high) / 2
        inside = holds(middle)
        return tf.where(inside, middle, low), tf.where(inside, high, middle)

    return tf.while_loop(lambda *_: True, halve, (low, 0 * low + 1), maximum_iterations=52)[1]


def _budget(error: Any, kl: Any, n: Any, delta: float) -> tuple[Tensor, Tensor]:
    """Checks the arguments, and returns the error and (KL + log(2√n/δ))/n as float64 tensors."""
    arguments.fraction("delta", delta)
    if not any(map(tf.is_tensor, (error, kl, n))):
        arguments.whole("n", n)
        if not (0 <= error <= 1 and kl >= 0):
            raise ValueError(
                "`empirical_error` must be between 0 and 1, not a percentage, and `kl` at least 0; "
                f"got {error!r} and {kl!r}."
            )
    error, kl, n = map(_double, (error, kl, n))
    return error, (kl + tf.math.log(2 * tf.sqrt(n) / delta)) / n


def _double(value: Any) -> Tensor:
    hint = None if tf.is_tensor(value) else tf.float64
    return tf.cast(tf.convert_to_tensor(value, hint), tf.float64)


def _like(result: Tensor, *given: Any) -> Any:
    """Returns `result` as a tensor if any of `given` is one, and otherwise as a float."""
    return result if any(map(tf.is_tensor, given)) else float(result)
