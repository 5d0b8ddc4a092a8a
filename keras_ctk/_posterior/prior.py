"""The prior N(centre, α²I), and reading a model's L2 regularisers as one.

Keras minimises the mean of the loss over its M labels, times any loss weight w, plus l·‖θ‖². Times
M/w, that is a negative log-posterior with the prior precision 2lM/w. Squared error is 2σ² times a
negative log-likelihood, so there the precision is lM/wσ².
"""

from dataclasses import dataclass, replace
from typing import Literal

import keras
import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._curvature.ggn import Curvature
from keras_ctk._data.batch import absent
from keras_ctk._jacobian.linearisation import Linearisation
from keras_ctk._labelling import compiled_losses
from keras_ctk._likelihoods.choice import loss_name
from keras_ctk._network import internals


@dataclass(frozen=True)
class Prior:
    """Over the perturbation c.

    Attributes:
        scale: α, or where a rule chooses α, the value that it starts from.
        zero_mean: Whether the weights are centred on zero, and not on their trained values.
        will_be_tuned: Whether validation data may change α or σ after the fit.
        is_for_bound: Whether the KL will be computed. A bound on the training data holds only for a
            prior that does not depend on that data.
    """

    scale: float = 1.0
    rule: Literal["fixed", "tuned", "evidence", "follows noise"] = "fixed"
    zero_mean: bool = False
    will_be_tuned: bool = False
    is_for_bound: bool = False

    @property
    def adapts_to_training_data(self) -> bool:
        return self.rule == "tuned" and not self.is_for_bound

    def centre(self, linear: Linearisation) -> Array:
        """Its mean, as (P,): 0, or the c that takes the weights to zero."""
        network, point = linear.network, linear.point
        if not self.zero_mean:
            return np.zeros(network.size, network.dtype.name)
        return (-network.flatten(network.chosen(point.values)) / point.scale).numpy()


def from_weight_decay(curvature: Curvature, prior: Prior) -> tuple[Curvature, Prior]:
    """α is the scale of the most weakly regularised variables, and J is scaled for the others."""
    linear, likelihood, noise = curvature.linear, curvature.likelihoods[0], curvature.settings.noise
    loss, *others = compiled_losses(linear.model, linear.structure.heads)
    averaged = getattr(loss, "reduction", "mean") in ("mean", "sum_over_batch_size")
    loss_weight = internals.loss_weight(linear.model)
    if others or not averaged or loss_weight <= 0 or loss_name(loss) not in likelihood.losses:
        raise ValueError(
            '`prior_scale="weight_decay"` needs a model with one output, compiled with squared '
            "error or a plain cross-entropy under the default reduction and a positive weight, "
            'and the likelihood of that loss. Use `prior_scale="evidence"` or a number.'
        )
    strengths = np.array([_strength(variable) for variable in linear.network.variables])
    if not strengths.any():
        raise ValueError(
            '`prior_scale="weight_decay"` found no L2 regulariser on the chosen variables. An '
            "optimizer's `weight_decay`, as in AdamW, is not a Gaussian prior. Use "
            '`prior_scale="evidence"` or a number.'
        )
    weakest = strengths[strengths > 0].min()
    scaled = linear.scaled_by_variable(np.sqrt(weakest / np.maximum(strengths, weakest)).tolist())
    labels = float(curvature.totals.rows[0])
    if not absent(curvature.examples.probe.weight) or curvature.labeller.class_weight:
        # Keras divides by the number of labels, those of weight 0 included.
        labels = curvature.examples.count * curvature.num_outputs
    terms = likelihood.num_loss_terms(labels, linear.structure.heads[0].width)
    scale = float(weakest / loss_weight * terms * (1 if likelihood.has_noise else 2)) ** -0.5
    if np.isnan(noise[0]):
        return replace(curvature, linear=scaled), replace(prior, scale=scale, rule="follows noise")
    return replace(curvature, linear=scaled), replace(prior, scale=scale * float(noise[0]))


def _strength(variable: keras.Variable) -> float:
    regulariser = variable.regularizer
    if regulariser is None:
        return 0.0
    quadratic = isinstance(regulariser, keras.regularizers.L2 | keras.regularizers.L1L2)
    if not quadratic or float(getattr(regulariser, "l1", 0)) > 0:
        raise ValueError(
            f"The regulariser of {variable.path!r} is not plain L2, so it is no Gaussian prior. "
            'Use `prior_scale="evidence"` or a number.'
        )
    return float(regulariser.l2)
