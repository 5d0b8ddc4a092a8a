"""Several fitted wrappers as one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras

from keras_ctk._base.types import Nest
from keras_ctk._data.batch import example_shapes
from keras_ctk._data.seen import Seen
from keras_ctk._decisions.scores import Scores
from keras_ctk._network import copying
from keras_ctk._network.model_structure import first_rows
from keras_ctk._posterior.fitted import Fitted
from keras_ctk._posterior.report import Report, mixture_report
from keras_ctk._prediction.ensemble import Ensemble
from keras_ctk._prediction.familiarity import pooled
from keras_ctk._saving import file_format
from keras_ctk._saving.file_format import serializable
from keras_ctk._wrappers.deciding import Deciding
from keras_ctk._wrappers.fitting import Wrapper


@dataclass(frozen=True)
class _Loaded:
    """The mixture's own part of a file. Keras loads it before the members."""

    scores: Scores | None = None
    num_conformal: int = 0
    guarantee_ended: bool = False


@serializable
class Mixture(Deciding):
    """Fitted wrappers of several models for one task, as one predictor with equal weights.

    It has a wrapper's methods for predicting, deciding, saving and exporting. What its members
    disagree on counts as epistemic uncertainty. It keeps their posteriors as they are now,
    whatever they do later. Their conformal scores do not carry over. If a member has any, the
    mixture refuses intervals, quantiles and sets until you call its own `conformalize`.

    Args:
        members: Wrappers with the same inputs, outputs and likelihoods. Their models may differ.
        name: The mixture's name.

    Raises:
        TypeError: If a member is not a `ConnectivityLaplace` or a `LinearizedLaplace`.
        ValueError: If there are fewer than two, one is not fitted, or their tasks differ.

    Example:
        With `model`, `bayes` and the data from the example of `ConnectivityLaplace`:

        >>> other = ctk.LinearizedLaplace(model)
        >>> history = other.fit(x, y, verbose=0)
        >>> ctk.Mixture([bayes, other]).predict(x_test, verbose=0).shape
        (200, 1)
    """

    def __init__(self, members: Iterable[Wrapper], *, name: str | None = None) -> None:
        given = [members] if isinstance(members, keras.Model) else list(members)
        _check_members(given)
        self._hold([each._frozen() for each in given], name)
        self._state.fitted = self._fitted().following(*(each._fitted() for each in self._members))

    def _hold(self, members: list[Wrapper], name: str | None) -> Self:
        super().__init__(name, members[0]._seed)
        self._members, self._loaded = members, _Loaded()
        if hasattr(members[0], "output_names"):
            self.output_names = list(members[0].output_names)
        self.built = True
        return self

    def _fitted(self) -> Fitted:
        """After loading, the state is put together when it is first read."""
        if (fitted := self._state.fitted) is None:
            members = [each._fitted() for each in self._members]
            self._state.fitted = fitted = Fitted(
                Ensemble(*(each.predictor for each in members)),
                mixture_report([each.report for each in members], self._loaded.num_conformal),
                Seen.pooled(seen for each in members for seen in (each.seen, each.tuned_on)),
                pooled([each.familiarity for each in members]),
                members[0].columns,
                self._loaded.scores,
                guarantee_ended=self._loaded.guarantee_ended,
            )
        return fitted

    def _frozen(self) -> Self:
        frozen = self.__new__(type(self))._hold([e._frozen() for e in self._members], self.name)
        frozen._state.fitted = self._fitted()
        return frozen

    @property
    def reports(self) -> list[Report]:
        """The `report` of each member."""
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
        return cls.__new__(cls)._hold(members, config["name"])

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Writes a `.keras` file, as a wrapper's `save` does."""
        super().save(*args, **kwargs)

    def _unserialised_objects(self) -> dict[str, Any]:
        return {k: v for each in self._members for k, v in each._unserialised_objects().items()}

    def _check_rebuilt(self, rebuilt: Self) -> None:
        for member, copy in zip(self._members, rebuilt._members, strict=True):
            member._check_rebuilt(copy)

    def save_own_variables(self, store: Any) -> None:
        fitted = self._fitted()
        facts = {"members": len(self._members), "num_conformal": fitted.report.num_conformal}
        facts["guarantee_ended"] = fitted.guarantee_ended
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
        self._loaded = _Loaded(scores, facts["num_conformal"], facts.get("guarantee_ended", False))
        self._state.fitted = None

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """Takes the state from a `.weights.h5` or `.keras` file. A failure leaves it as it was."""
        with self._state.changing():
            copy = self._frozen()
            super(Mixture, copy).load_weights(*args, **kwargs)
            self._state.fitted = copy._fitted().following(self._fitted())
            for member, loaded in zip(self._members, copy._members, strict=True):
                member._state.fitted = loaded._fitted()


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
        if member._state.fitted is None:
            raise ValueError(f"{which} is not fitted. Call its `fit` first.")
        if not copying.same_preprocessor(member.model, members[0].model):
            raise ValueError(
                f"{which} has another preprocessor than member 0 ({members[0].name!r}), and a "
                "mixture preprocesses each input once. Mix models whose preprocessors have the "
                "same settings and vocabulary."
            )
        x = first_rows(members[0]._fitted().ensemble.signature.probe, 1)
        pairs = zip(_traits(member._fitted(), x), _traits(members[0]._fitted(), x), strict=True)
        for (what, own), (kind, first) in pairs:
            if what != kind:
                first = example_shapes(x)
            if what != kind or own != first:
                raise ValueError(
                    f"{which} has the {what} {own}, and member 0 ({members[0].name!r}) has {first}"
                    ". Mix models of one task, fitted to data in the same form."
                )


def _traits(fitted: Fitted, x: Nest) -> Iterator[tuple[str, Any]]:
    """Yields, by name, what all members must share. `x` is an input of the first member."""
    signature, likelihoods = fitted.ensemble.signature, fitted.ensemble.likelihoods
    inputs = keras.tree.flatten_with_path(signature.probe)
    yield "inputs", [(*path, "text" if x.dtype == object else "numbers") for path, x in inputs]
    yield "columns", list(fitted.columns)
    yield "outputs", signature.pack(list(range(len(likelihoods))))
    yield "likelihoods", [each.name for each in likelihoods]
    try:
        yield "output shapes", signature.output_shapes(x)
    except ValueError:
        yield "inputs of shape", example_shapes(signature.probe)
    yield "ignored labels", [str(each.ignore_class) for each in likelihoods]
    yield "type", signature.dtype.name
