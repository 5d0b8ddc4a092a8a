"""Keeping the results of a long computation's passes in a folder, so that it can resume.

Each result is a list of arrays under a name, and its file is replaced only once it is whole. Only
the first worker uses the folder, so the workers never resume from different passes.
"""

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_ctk._base.types import Array
from keras_ctk._data.workers import Workers

_PREFIX, _DESCRIPTION = "keras_ctk_backup.", "description"


class Backup:
    """Keeps nothing. Its subclass has a folder."""

    is_kept = False

    def load(self, name: str) -> list[Array]:
        """Returns the arrays that were last saved under this name, or an empty list."""
        return []

    def save(self, name: str, arrays: Sequence[Any]) -> None:
        """Keeps floating-point arrays or tensors under this name."""

    def delete(self) -> None:
        """Removes all that was kept."""

    def kept(self, name: str, compute: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Returns what was saved under this name, or else computes and saves it."""
        found: Sequence[Any] = self.load(name)
        if not found:
            self.save(name, found := compute())
        return found


class FolderBackup(Backup):
    """A backup in a folder that may hold other files too.

    Args:
        description: What the results depend on, as JSON values under names that an error can show.
        witness: Numbers that must also be the same, up to rounding, under the name "model".
    """

    is_kept = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        workers: Workers,
        description: Mapping[str, Any],
        witness: Array,
    ) -> None:
        self._folder, self._workers = os.fspath(folder), workers
        self._on_first(lambda: self._open(json.dumps(description), witness))

    def load(self, name: str) -> list[Array]:
        found = self._workers.summed(lambda: None if self._workers.index else self._read(name))
        return list(map(np.array, found))

    def save(self, name: str, arrays: Sequence[Any]) -> None:
        self._on_first(lambda: self._write(name, arrays))

    def delete(self) -> None:
        self._on_first(self._remove)

    def _on_first(self, function: Callable[[], Any]) -> Any:
        return self._workers.gathered(lambda: None if self._workers.index else function())[0]

    def _open(self, description: str, witness: Array) -> None:
        try:
            tf.io.gfile.makedirs(self._folder)
            if not (found := self._read(_DESCRIPTION)):
                self._remove_files()
                self._write(_DESCRIPTION, [np.array(description), witness])
                return
        except tf.errors.OpError as error:
            raise ValueError(
                f"`backup_dir` must be a folder that can be written: {error.message}"
            ) from error
        then, now = json.loads(str(found[0])), json.loads(description)
        differing = [name for name in now | then if then.get(name) != now.get(name)]
        if not differing and not np.allclose(found[1], witness, 1e-3, 1e-3 * np.abs(witness).max()):
            differing = ["model"]
        if differing:
            raise ValueError(
                f"The backup in {self._folder!r} is of another fit, which differs in its "
                f"{', '.join(differing)}. Repeat that fit to resume it. To start anew, pass "
                f"another `backup_dir`, or delete the files `{_PREFIX}*` in this one."
            )

    def _path(self, name: str) -> str:
        return str(tf.io.gfile.join(self._folder, _PREFIX + name.replace(" ", "_")))

    def _write(self, name: str, arrays: Sequence[Any]) -> None:
        with tf.io.gfile.GFile(self._path("partial"), "wb") as file:
            for each in (len(arrays), *arrays):
                np.save(file, each)
        tf.io.gfile.rename(self._path("partial"), self._path(name), overwrite=True)

    def _read(self, name: str) -> list[Array]:
        if not tf.io.gfile.exists(path := self._path(name)):
            return []
        try:
            with tf.io.gfile.GFile(path, "rb") as file:
                return [np.load(file) for _ in range(np.load(file))]
        except (ValueError, EOFError) as error:
            raise ValueError(
                f"The backup's file {path!r} is damaged. Delete it, and `fit` computes it again."
            ) from error

    def _remove_files(self) -> None:
        """The description goes first, so that an interruption leaves nothing to be resumed."""
        names = [each for each in tf.io.gfile.listdir(self._folder) if each.startswith(_PREFIX)]
        for name in sorted(names, key=lambda name: name != _PREFIX + _DESCRIPTION):
            tf.io.gfile.remove(tf.io.gfile.join(self._folder, name))

    def _remove(self) -> None:
        self._remove_files()
        if not tf.io.gfile.listdir(self._folder):
            with contextlib.suppress(tf.errors.OpError):  # It may be a mount point.
                tf.io.gfile.rmtree(self._folder)
