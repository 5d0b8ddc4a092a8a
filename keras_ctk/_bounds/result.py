"""What `pac_bayes_bound` returns."""

import html
import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

from keras_ctk._base.results import Result


@dataclass(frozen=True)
class Bound(Result):
    """The result of `pac_bayes_bound`: a bound on the true error of one draw from `posterior`.

    It prints as a table, and `float(bound)` is the bound.

    Attributes:
        bound: The bound on the true error rate, at most 1.
        certified: True if the bound holds with probability 1 − `delta`. False if it is the paper's
            estimate, which has no such guarantee.
        delta: δ, the probability that the bound fails.
        empirical_error: The error rate of draws from the posterior on the held-out examples.
        perturbation_kl: μᵀμ/2α², the part of the KL divergence that comes from moving the mean.
        sharpness_kl: ½Σh(β), the part of the KL divergence that comes from making the posterior
            narrower than the prior.
        kl_stderr: The standard error of an estimated KL divergence. It is 0 for a certified bound.
        num_examples: n, the number of held-out examples that have a label.
        num_draws: m, the number of independent draws for each example. It is 0 if the bound is not
            certified.
        grid_size: A, the number of values of α over which δ is divided.
        prior_scale: α, the standard deviation of the prior.
        network_error: The network's own error rate on the held-out examples.
        holdout_bound: A bound on the network's own true error rate, which holds with probability 1
            − `delta`.
        guess_error: The error rate of always guessing the most common class.
        posterior: The Gaussian posterior that the bound is about, as a fitted wrapper.

    Example:
        >>> import keras_ctk as ctk
        >>> bound = ctk.Bound(  # As `pac_bayes_bound` would return it.
        ...     bound=0.04, certified=False, delta=0.1, empirical_error=0.01, perturbation_kl=4.0,
        ...     sharpness_kl=6.0, kl_stderr=0.0, num_examples=10_000, num_draws=0, grid_size=1,
        ...     prior_scale=0.1, network_error=0.01, holdout_bound=0.012, guess_error=0.9,
        ...     posterior=None,
        ... )
        >>> float(bound), bound.kl, bound.vacuous
        (0.04, 10.0, False)
    """

    _left_out = ("posterior",)
    _derived = "kl", "vacuous"

    bound: float
    certified: bool
    delta: float
    empirical_error: float
    perturbation_kl: float
    sharpness_kl: float
    kl_stderr: float
    num_examples: int
    num_draws: int
    grid_size: int
    prior_scale: float
    network_error: float
    holdout_bound: float
    guess_error: float
    posterior: Any = field(repr=False, compare=False)

    @property
    def kl(self) -> float:
        """The posterior's KL divergence from the prior, in nats."""
        return self.perturbation_kl + self.sharpness_kl

    @property
    def vacuous(self) -> bool:
        """Whether the bound is no better than guessing."""
        return self.bound >= self.guess_error

    def __float__(self) -> float:
        return self.bound

    def _repr_html_(self) -> str:
        """Shows the printed table, because it states the assumptions and rounds the figures up."""
        return f"<pre>{html.escape(str(self))}</pre>"

    def __str__(self) -> str:
        kind = "certified" if self.certified else "an estimate, not certified"
        rows = [
            ("Predictor", "Held-out error", "True error at most", ""),
            ("One draw from the posterior", self.empirical_error, self.bound, kind),
            ("The network itself", self.network_error, self.holdout_bound, "holdout bound"),
            ("Always the commonest class", self.guess_error, "", ""),
        ]
        lines = [f"{a:<28}{_cell(b):>15}{_cell(c):>20}  {d}".rstrip() for a, b, c, d in rows]
        notes = (
            "The posterior's bound is vacuous: it is no better than guessing. "
            * self.vacuous
            + f"{'Each' if self.certified else 'The holdout'} bound holds with probability "
            f"{100 * (1 - self.delta):.6g}%, if the {self.num_examples:,} held-out examples are "
            "independent, are like those to come, and played no part in training: not in early "
            "stopping, a learning-rate schedule, a search or `adapt`. A draw is the linearised "
            f"network at random weights; KL = {self.kl:,.4g} nats, α = {self.prior_scale:.3g}."
        )
        return "\n".join([*lines, "", *textwrap.wrap(notes, 88)])


def _cell(value: Any) -> str:
    """Formats a rate as a percentage, rounded up so that what is printed is still a bound."""
    return value if isinstance(value, str) else f"{math.ceil(round(value * 1e4, 6)) / 100:.2f}%"
