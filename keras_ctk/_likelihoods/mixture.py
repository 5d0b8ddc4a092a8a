"""The predictions of several regression models as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import tensorflow as tf

from keras_ctk._base.types import Tensor
from keras_ctk._likelihoods.base import Likelihood
from keras_ctk._likelihoods.mixture_distributions import log_mean
from keras_ctk._likelihoods.tails import FromTails


@dataclass(frozen=True)
class RegressionMixture(FromTails):
    """It only reads predictions, whose parameters hold each member's as `joined` names them."""

    name = "mixture"
    has_noise = False

    members: tuple[Any, ...] = ()

    @property
    def whole(self) -> bool:
        return bool(self.members[0].whole)

    @property
    def least(self) -> float:
        return float(self.members[0].least)

    def targets(self, *args: Any) -> Any:
        return self.members[0].targets(*args)

    def predictive_loss(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        """One member gives all the units of a position, which share the result equally."""
        terms = self._each(parameters, lambda member, own: member.predictive_loss(own, y))
        joint = -log_mean([-tf.reduce_sum(each, -1, keepdims=True) for each in terms])
        return tf.broadcast_to(joint / y.shape[-1], tf.shape(y))

    def at_most(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        return tf.reduce_mean(self._each(parameters, lambda each, own: each.at_most(own, y)), 0)

    def at_least(self, parameters: dict[str, Tensor], y: Tensor) -> Tensor:
        return tf.reduce_mean(self._each(parameters, lambda each, own: each.at_least(own, y)), 0)

    def _each(self, parameters: dict[str, Tensor], function: Callable[..., Tensor]) -> list[Tensor]:
        return [function(each, of_member(parameters, m)) for m, each in enumerate(self.members)]

    def _only_members(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("A mixture has no outputs of its own. Ask its members.")

    loss = score = root = predictive = distribution = _only_members


def joined(members: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{m}/{name}": t for m, own in enumerate(members) for name, t in own.items()}


def of_member(parameters: dict[str, Tensor], member: int) -> dict[str, Tensor]:
    prefix = f"{member}/"
    return {k.removeprefix(prefix): v for k, v in parameters.items() if k.startswith(prefix)}


def mixture_of(members: Sequence[Likelihood]) -> Likelihood:
    """What reads the parameters that `Likelihood.mix` gives. Mixed classes are classes again."""
    first = members[0]
    return first if first.classifies else RegressionMixture(first.ignore_class, members=(*members,))
