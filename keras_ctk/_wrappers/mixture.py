"""Several fitted wrappers as one."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import keras

from keras_ctk._base.types import Nest
from keras_ctk._data.batch import example_shapes
from keras_ctk._decisions.scores import Scores
from keras_ctk._network.model_structure import first_rows
from keras_ctk._posterior.familiarity import pooled
from keras_ctk._posterior.fitting import Mixed, Posterior
from keras_ctk._posterior.mixture import MixturePredictor
from keras_ctk._posterior.report import Report, mixture_report
from keras_ctk._saving import file_format
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers.deciding import Deciding
from keras_ctk._wrappers.fitting import Wrapper


@dataclasses.dataclass
class _State:
    """`stored` has what a file held, until the members have been loaded too."""

    options: Any
    fitted: Mixed | None = None
    needs: set[str] = dataclasses.field(default_factory=set)
    stored: tuple[Scores | None, int] = (None, 0)


@serializable
class Mixture(Deciding):
    """Fitted wrappers of several models for one task, as one predictor with equal weights.

    It predicts, decides, saves and exports as a wrapper does, and what its members disagree on
    counts as epistemic. It keeps their posteriors as they are now, whatever they do later. Their
    conformal scores do not carry over: call `conformalize` on the mixture.

    Args:
        members: Wrappers with the same inputs, outputs and likelihoods. Their models may differ.
        name: The mixture's name.
    """

    def __init__(self, members: Iterable[Wrapper], *, name: str | None = None) -> None:
        given = [members] if isinstance(members, keras.Model) else list(members)
        _check_members(given)
        self._hold([each._frozen() for each in given], name)

    def _hold(self, members: list[Wrapper], name: str | None) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        self._members, self._untracked = members, _State(members[0]._untracked.options)
        if hasattr(members[0], "output_names"):
            self.output_names = list(members[0].output_names)
        self.built = True

    @classmethod
    def _holding(cls, members: list[Wrapper], name: str) -> Self:
        mixture = cls.__new__(cls)
        mixture._hold(members, name)
        return mixture

    @property
    def reports(self) -> list[Report]:
        """Each member's `report`."""
        return [each.report for each in self._members]

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A mixture is not fitted. Fit its members, and make it again.")

    def get_config(self) -> dict[str, Any]:
        members = list(map(keras.saving.serialize_keras_object, self._members))
        return {**file_format.STAMP, "name": self.name, "members": members}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = file_format.unstamped(config)
        load = keras.saving.deserialize_keras_object
        members = [load(each, custom_objects=custom_objects) for each in config["members"]]
        return cls._holding(members, config["name"])

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Write a `.keras` file for `keras.saving.load_model`. A failure leaves the old one."""
        super().save(*args, **kwargs)
        for each in self._members:
            each._warn_if_not_loadable()

    def save_own_variables(self, store: Any) -> None:
        fitted = self._fitted()
        facts = {"members": len(self._members), "num_conformal": fitted.report.num_conformal}
        scores = fitted.scores.to_arrays() if fitted.scores else {}
        file_format.write(store, "Mixture", facts, conformal=scores)

    def load_own_variables(self, store: Any) -> None:
        facts, groups = file_format.read(store, "Mixture")
        if facts["members"] != len(self._members):
            raise ValueError(
                f"The file holds a mixture of {facts['members']} members, and this one has "
                f"{len(self._members)}. Use `keras.saving.load_model`."
            )
        scores = Scores.from_arrays(groups["conformal"]) if groups["conformal"] else None
        self._untracked.fitted, self._untracked.stored = None, (scores, facts["num_conformal"])

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """Take the state from a `.weights.h5` or `.keras` file. A failure leaves it as it was."""
        states = [each._untracked for each in (self, *self._members)]
        earlier = [dict(vars(state)) for state in states]
        try:
            super().load_weights(*args, **kwargs)
        except BaseException:
            for state, values in zip(states, earlier, strict=True):
                vars(state).update(values)
            raise

    def _fitted(self) -> Mixed:
        state: _State = self._untracked
        if state.fitted is None:
            members, (scores, count) = [each._fitted() for each in self._members], state.stored
            state.fitted = Mixed(
                MixturePredictor([each.predictor for each in members]),
                mixture_report([each.report for each in members], count),
                [seen for each in members for seen in each.seen],
                pooled([each.familiarity for each in members]),
                members[0].columns,
                scores,
            )
        return state.fitted

    def _frozen(self) -> Self:
        frozen = self._holding([each._frozen() for each in self._members], self.name)
        frozen._untracked = dataclasses.replace(self._untracked)
        return frozen


def _check_members(members: Sequence[Any]) -> None:
    if len(members) < 2:
        raise ValueError(f"A mixture needs a list of at least two wrappers; got {len(members)}.")
    for n, member in enumerate(members):
        which = f"Member {n} ({getattr(member, 'name', type(member).__name__)!r})"
        if not isinstance(member, Wrapper):
            raise TypeError(
                f"{which} is a {type(member).__name__}. Pass a fitted `ConnectivityLaplace` or "
                "`LinearizedLaplace` of each model."
            )
        if member._untracked.fitted is None:
            raise ValueError(f"{which} is not fitted. Call its `fit` first.")
        x = first_rows(members[0]._fitted().predictor.linear.probe, 1)
        pairs = zip(_traits(member._fitted(), x), _traits(members[0]._fitted(), x), strict=True)
        for (what, own), (kind, first) in pairs:
            if what != kind:
                first = example_shapes(x)
            if what != kind or own != first:
                raise ValueError(
                    f"{which} has the {what} {own}, and member 0 ({members[0].name!r}) has {first}"
                    ". Mix models of one task, fitted to data in the same form."
                )


def _traits(posterior: Posterior, x: Nest) -> Iterator[tuple[str, Any]]:
    """What members must share. `x` is an input of the first."""
    linear, likelihoods = posterior.predictor.linear, posterior.predictor.likelihoods
    inputs = keras.tree.flatten_with_path(linear.probe)
    yield "inputs", [(*path, "text" if x.dtype == object else "numbers") for path, x in inputs]
    yield "columns", list(posterior.columns)
    yield "outputs", linear.structure.output_nest
    yield "likelihoods", [each.name for each in likelihoods]
    try:
        yield "output shapes", linear.output_shapes(x)
    except ValueError:
        yield "inputs of shape", example_shapes(linear.probe)
    yield "ignored labels", [str(each.ignore_class) for each in likelihoods]
    yield "type", linear.dtype.name
