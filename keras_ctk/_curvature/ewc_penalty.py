"""The penalty of Elastic Weight Consolidation on one variable.

A sum of quadratics is one quadratic and a constant, so the cost does not grow with the tasks.
"""

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array, Tensor

# The damping is infinite at a weight of zero, so a weight counts as at least this share of its
# variable's root mean square.
_LEAST_SHARE = 1e-4


class Anchor:
    """Σₜ Fₜ(θ − θₜ)² + d(θ − θ*)², where θ* is the latest θₜ.

    Attributes:
        state: Variables, so that a traced training step sees each new task.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, damped: bool) -> None:
        names = ("fisher", "centre", *(("damping", "latest") if damped else ()))
        shapes = {"offset": (), **dict.fromkeys(names, shape)}
        with tf.init_scope():
            self.state = {
                name: tf.Variable(tf.zeros(each, dtype), trainable=False)
                for name, each in shapes.items()
            }

    def __call__(self, weights: Tensor) -> Tensor:
        state = self.state
        terms = state["fisher"] * tf.square(weights - state["centre"])
        if "damping" in state:
            terms += state["damping"] * tf.square(weights - state["latest"])
        return tf.reduce_sum(terms) + state["offset"]

    def add_task(
        self, weights: Array, fisher: Array, decay: float | None, prior_precision: float | None
    ) -> None:
        """`prior_precision` is 1/(Nα²). With `decay`, the earlier tasks move to the new centre."""
        weights = weights.astype(np.float64)
        before, centre, offset = (
            self.state[name].numpy().astype(np.float64) for name in ("fisher", "centre", "offset")
        )
        if decay is None:
            total = before + fisher
            share = np.divide(before, total, out=np.zeros_like(total), where=total > 0)
            offset = offset + np.sum(share * fisher * (centre - weights) ** 2)
            new = {
                "fisher": total,
                "centre": weights + share * (centre - weights),
                "offset": offset,
            }
        else:
            new = {"fisher": decay * before + fisher, "centre": weights}
        if prior_precision is not None:
            least = _LEAST_SHARE**2 * (np.mean(weights**2) or 1.0)
            new |= {"damping": prior_precision / np.maximum(weights**2, least), "latest": weights}
        self.assign(new)

    def assign(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.state[name].assign(np.asarray(value, self.state[name].dtype.name))
