"""Which variables count."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import keras

from keras_ctk._network.model_structure import ModelStructure

Subset: TypeAlias = Literal["last_layer"] | Sequence[Any] | Callable[[Any], bool] | None


def check_subset(subset: Subset) -> None:
    listed = isinstance(subset, list | tuple) and all(map(_is_member, subset))
    named = subset is None or (isinstance(subset, str) and subset == "last_layer")
    if not (named or listed or _is_member(subset) or callable(subset)):
        raise ValueError(
            f'Unknown subset={subset!r}. Pass None, "last_layer", a list of layers or variables, '
            "or a function that takes a variable and returns whether it counts."
        )


def resolve_subset(structure: ModelStructure, subset: Subset) -> tuple[int, ...]:
    """The indices of the chosen variables among `structure.pure.variables`."""
    check_subset(subset)
    variables = structure.pure.variables
    trainable = structure.pure.model.trainable_weights
    if subset is None:
        chosen = trainable
    elif isinstance(subset, str):
        if inner := [variable.path for variable in structure.last_but_not_head()]:
            raise ValueError(
                f'`subset="last_layer"` would take {inner[:6]}, which are not the model\'s head: '
                "a frozen layer follows them, or they also embed its inputs. Leave out `subset` to "
                "take all the trainable weights, or pass a list of the layers that you mean."
            )
        chosen = [variables[i] for i in structure.last_layers()]
    else:
        chosen = listed_variables(structure.pure.model, subset)
    ids = set(map(id, chosen))
    indices = tuple(i for i, variable in enumerate(variables) if id(variable) in ids)
    if not structure.flow.reaching.intersection(indices):
        raise ValueError(
            "`subset` selects no trainable variable that the model's outputs depend on. The "
            f"trainable variables are {[variable.path for variable in trainable][:20]}."
        )
    return indices


def listed_variables(model: keras.Model, subset: Any) -> list[keras.Variable]:
    """Those that a predicate, or a list of layers or variables, chooses."""
    trainable = model.trainable_weights
    if callable(subset) and not _is_member(subset):
        return [variable for variable in trainable if subset(variable)]
    members = [subset] if _is_member(subset) else subset
    return [variable for member in members for variable in _members(member, trainable)]


def _is_member(value: Any) -> bool:
    return isinstance(value, keras.Layer | keras.Variable)


def _members(member: Any, trainable: list[keras.Variable]) -> list[keras.Variable]:
    is_layer = isinstance(member, keras.Layer)
    ids = set(map(id, trainable))
    held = member.weights if is_layer else [member]
    found = [variable for variable in held if id(variable) in ids]
    if held and not found:
        raise ValueError(
            f"`subset` names {member.name if is_layer else member.path!r}, which is frozen or "
            "belongs to another model. Set `trainable = True` on it, or leave it out."
        )
    return found
