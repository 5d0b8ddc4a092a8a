"""What `pac_bayes_bound` returns."""

import html
import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

from keras_ctk._base.results import Result


@dataclass(frozen=True)
class Bound(Result):
    """A bound on the true error of one draw from `posterior`. It prints as a table.

    Attributes:
        bound: The bound, at most 1.
        certified: Whether it holds with probability 1 − `delta`, or is the paper's estimate.
        delta: δ.
        empirical_error: The error of draws from the posterior on the held-out examples.
        perturbation_kl: μᵀμ/2α², the price of moving the mean.
        sharpness_kl: ½Σh(β), the price of narrowing the posterior.
        kl_stderr: The error of a KL that was estimated; 0 for any certificate.
        num_examples: n, the number of held-out examples that have a label.
        num_draws: m, the independent draws for each of them; 0 for an estimate.
        grid_size: A, how many values of α the bound pays for.
        prior_scale: α.
        network_error: The network's own error on the held-out examples.
        holdout_bound: A bound on the network's own true error, which also holds with 1 − `delta`.
        guess_error: The error of always guessing the commonest class.
        posterior: The Gaussian that the bound is about, as a fitted wrapper.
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
        """With what the bound assumes, and its figures rounded up."""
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
    """Rounded up, so that what is printed is still a bound."""
    return value if isinstance(value, str) else f"{math.ceil(round(value * 1e4, 6)) / 100:.2f}%"
