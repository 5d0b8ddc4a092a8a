"""What `EWC` remembers of earlier tasks, and which variables of a model that belongs to."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_ctk._base.types import Array
from keras_ctk._base.warnings import warn
from keras_ctk._curvature.ewc_penalty import Anchor
from keras_ctk._network import copying
from keras_ctk._network.call import normalisers
from keras_ctk._training.lora import lora_layers


@dataclass
class Entry:
    """One variable's memory.

    Attributes:
        role: "body" or "head" once a task has been consolidated on it, and "new" before;
            "statistic" for a moving mean or variance.
        anchor: Its penalty, or for a statistic its value at the last consolidation.
    """

    variable: keras.Variable
    role: str
    anchor: Any


class Memory:
    """The entries of one model's variables, by the `id` of each variable."""

    def __init__(self, model: keras.Model, damped: bool) -> None:
        self._damped, self.tasks = damped, 0
        self.entries: dict[int, Entry] = {}
        self.weights_crc: int | None = None
        """The checksum of the model's weights in the file that was last loaded."""
        for variable in model.trainable_weights:
            self.entry(variable)

    def entry(self, variable: keras.Variable) -> Entry:
        if id(variable) not in self.entries:
            anchor = Anchor(tuple(variable.shape), variable.dtype, self._damped)
            self.entries[id(variable)] = Entry(variable, "new", anchor)
        return self.entries[id(variable)]

    def penalised(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.role != "statistic"]

    def has_several_centres(self) -> bool:
        """Returns whether this is a sum of penalties around different weights.

        Only such a sum has a constant term. Online EWC has one centre.
        """
        return any(entry.anchor.state["offset"].numpy() > 0 for entry in self.penalised())

    def check_adapters(self, model: keras.Model) -> None:
        """Refuses LoRA adapters without a penalty on a layer that earlier tasks rely on."""
        known = {key for key, entry in self.entries.items() if entry.role != "new"}
        for layer in lora_layers(model):
            adapters = {id(each) for each in layer.weights if each.name.startswith("lora_")}
            if known.isdisjoint(adapters) and any(
                id(each) in known and not each.trainable for each in layer.weights
            ):
                raise ValueError(
                    f"LoRA was enabled on {layer.name!r} after `consolidate`, so its adapters have "
                    "no penalty and earlier tasks would be forgotten. Enable LoRA first, or call "
                    "`consolidate` again with the last task's data."
                )

    def normalisers(self, model: keras.Model) -> list[keras.Layer]:
        """Returns the batch normalisation layers that earlier tasks rely on."""
        return [each for each in normalisers(model) if id(each.moving_mean) in self.entries]

    def note_statistics(self, model: keras.Model) -> bool:
        """Records the moving statistics, and returns whether any changed since the last call."""
        moved = False
        for layer in normalisers(model):
            for variable in (layer.moving_mean, layer.moving_variance):
                known = self.entries.get(id(variable))
                moved |= known is not None and not np.array_equal(known.anchor, variable.numpy())
                self.entries[id(variable)] = Entry(variable, "statistic", variable.numpy())
        return moved

    def moved_to(self, model: keras.Model) -> "Memory":
        """Returns a copy for a model with the same body, or with variables of the same names."""
        memory, lost = Memory(model, self._damped), []
        present, paths = set(map(id, model.weights)), Counter(v.path for v in model.weights)
        namesakes = {v.path: v for v in model.weights if paths[v.path] == 1}
        # A new head may well have the old one's name, and its zero bias.
        heads = [entry.variable for entry in self.entries.values() if entry.role == "head"]
        replaced = {
            old.path.rpartition("/")[0]
            for old in heads
            if id(old) not in present and not np.array_equal(namesakes.get(old.path, ()), old)
        }
        for entry in self.entries.values():
            old = entry.variable
            new = old if id(old) in present else namesakes.get(old.path)
            if entry.role == "head" and new is not old and old.path.rpartition("/")[0] in replaced:
                new = None
            if entry.role == "new" or new is None:
                lost += [old.path] * (entry.role == "body")
            elif new.shape != old.shape:
                raise ValueError(
                    f"The body has changed shape: {old.path!r} was {tuple(old.shape)} and is now "
                    f"{tuple(new.shape)}, so its penalty does not fit. Build the new model on the "
                    "same layers, and change only the head."
                )
            else:
                memory._restore(new, entry.role, _arrays(entry))
        memory.tasks = self.tasks
        if self.tasks and all(entry.role == "new" for entry in memory.penalised()):
            raise ValueError(
                "The new model has none of the variables that earlier tasks were consolidated on, "
                "so its body has changed in shape or in name. Build it on the same layers."
            )
        if lost:
            warn(
                f"The new model lacks {lost[:8]}, which are not in the last layer, and they lose "
                "their penalty. If they are part of the body, build it on the same layers."
            )
        return memory

    def stored(self, model: keras.Model) -> tuple[dict[str, Any], dict[str, Array]]:
        roles = {}
        arrays: dict[str, Array] = {}
        for n, variable in enumerate(model.weights):
            entry = self.entries.get(id(variable))
            if entry is not None and entry.role != "new":
                roles[str(n)] = entry.role
                arrays |= {f"{n}.{name}": value for name, value in _arrays(entry).items()}
        shapes = [list(variable.shape) for variable in model.weights]
        return {"tasks": self.tasks, "roles": roles, "shapes": shapes}, arrays

    def load(self, model: keras.Model, facts: dict[str, Any], arrays: dict[str, Array]) -> None:
        damped = any(name.endswith("damping") for name in arrays)
        if facts["shapes"] != [list(variable.shape) for variable in model.weights] or (
            facts["tasks"] and damped != self._damped
        ):
            raise ValueError(
                "The file was saved from an `EWC` whose model has other shapes, or with another "
                "`damping`. Build it as it was, or use `keras.saving.load_model`."
            )
        self.entries = {id(entry.variable): entry for entry in self.penalised()}
        for entry in self.entries.values():
            entry.role = "new"
            entry.anchor.assign({name: 0 * value for name, value in _arrays(entry).items()})
        for n, role in facts["roles"].items():
            self._restore(model.weights[int(n)], role, copying.with_prefix(arrays, f"{n}."))
        self.tasks = facts["tasks"]

    def _restore(self, variable: keras.Variable, role: str, arrays: dict[str, Array]) -> None:
        if role == "statistic":
            self.entries[id(variable)] = Entry(variable, role, arrays["value"])
        else:
            self.entry(variable).role = role
            self.entry(variable).anchor.assign(arrays)


def _arrays(entry: Entry) -> dict[str, Array]:
    if entry.role == "statistic":
        return {"value": entry.anchor}
    return {name: variable.numpy() for name, variable in entry.anchor.state.items()}
