"""The immutable state of a fitted wrapper."""

from dataclasses import dataclass, field, replace
from typing import Self

from keras_ctk._data.columns import Columns
from keras_ctk._data.seen import Seen
from keras_ctk._decisions.rules import Decisions
from keras_ctk._decisions.scores import Scores
from keras_ctk._posterior.divergence import Divergence
from keras_ctk._posterior.linearised import LinearisedPredictor
from keras_ctk._posterior.report import Report
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.familiarity import Familiarity
from keras_ctk._prediction.predictor import Predictor


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a prediction or a decision reads, whatever kind of predictor it comes from.

    Attributes:
        seen: A record of the examples that are in the posterior, by which to recognise them.
        familiarity: What `familiarity` compares inputs with, if there was validation data.
        columns: The column names of the data frames that were fitted on.
        scores: The scores of `conformalize`, if it has been called.
        kl: The KL divergence from the prior, if a compiled metric needs it.
        tuned_on: The same record of the validation examples, which `update` may still take in.
        unlabelled: The record of the inputs that a head was fitted to. Files leave it out.
        guarantee_ended: Whether there were conformal scores that no longer apply, and the user has
            neither renewed the guarantee nor given it up.
    """

    ensemble: Ensemble[Predictor]
    report: Report
    seen: Seen = field(default_factory=Seen)
    familiarity: Familiarity | None = None
    columns: Columns = ()
    scores: Scores | None = None
    kl: Divergence | None = None
    tuned_on: Seen = field(default_factory=Seen, kw_only=True)
    unlabelled: Seen = field(default_factory=Seen, kw_only=True)
    guarantee_ended: bool = field(default=False, kw_only=True)

    def with_aggregate_familiarity(self) -> Self:
        """Returns the state without the validation features that a file of format 2 held."""
        if not (self.familiarity and self.familiarity.stored):
            return self
        known = self.familiarity.without_examples()
        return replace(self, familiarity=known, report=replace(self.report, stored_features=0))

    def with_validation(self, held_out: Seen) -> Seen:
        """Returns `tuned_on` with new validation data, unless the posterior has that data."""
        if share := self.seen.share_of(held_out):
            raise ValueError(
                f"About {share:.0%} of `validation_data` is in the posterior, so tuning on it "
                "would make the posterior too sure. Pass held-out examples."
            )
        if self.tuned_on.checksums & held_out.checksums:
            return self.tuned_on
        # Validation examples may well come again, and must not then count as repeating by chance.
        if self.tuned_on.share_of(held_out):
            return Seen.pooled([self.tuned_on, held_out])
        return self.tuned_on + held_out

    @property
    def decisions(self) -> Decisions:
        return Decisions(self.ensemble, self.scores, self.familiarity, self.guarantee_ended)

    def following(self, *earlier: "Fitted | None") -> Self:
        """Returns this state as the successor of others, whose guarantee it has to renew."""
        promised = any(each and (each.scores or each.guarantee_ended) for each in earlier)
        return replace(self, guarantee_ended=True) if promised and not self.scores else self


@dataclass(frozen=True, eq=False)
class Posterior(Fitted):
    """The state of a Laplace wrapper, whose ensemble has one linearised predictor."""

    ensemble: Ensemble[LinearisedPredictor]
    log_evidence: float | None = None

    @property
    def predictor(self) -> LinearisedPredictor:
        return self.ensemble.members[0]
