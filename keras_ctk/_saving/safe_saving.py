"""Saving that leaves the previous file intact if it fails. Keras's own empties it first."""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import keras

from keras_ctk._network import copying, internals
from keras_ctk._saving import file_format


class SafeSaving(keras.Model):
    def save(
        self,
        filepath: Any,
        overwrite: bool = True,
        zipped: Any = None,
        *,
        include_examples: bool = False,
        **kwargs: Any,
    ) -> None:
        """Writes a `.keras` file for `keras.saving.load_model`, unless it would not load."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(
                f"The legacy HDF5 format cannot hold all of a {type(self).__name__}. Save to a "
                "path that ends in `.keras`."
            )
        write = super().save

        def write_and_check(path: str, **options: Any) -> None:
            if is_remote := "://" in path:  # A remote file is written in place.
                self._check_loadable()
            write(path, **options)
            if not is_remote:
                self._check_loadable()

        with file_format.including_examples(include_examples):
            self._write(write_and_check, filepath, overwrite, zipped=zipped, **kwargs)

    def save_weights(
        self,
        filepath: Any,
        overwrite: bool = True,
        *,
        include_examples: bool = False,
        **kwargs: Any,
    ) -> None:
        """Writes all the state, without the architecture, to a file for `load_weights`.

        Args:
            filepath: A path that ends in `.weights.h5`.
            overwrite: Whether to replace a file that exists.
            include_examples: Whether the file may hold training inputs, as for `save`.
            **kwargs: As for `keras.Model.save_weights`.

        Raises:
            FileExistsError: If the file exists and `overwrite` is False.
        """
        with file_format.including_examples(include_examples):
            self._write(super().save_weights, filepath, overwrite, **kwargs)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """Take the state from a `.weights.h5` or `.keras` file."""
        legacy = str(filepath).endswith((".h5", ".hdf5")) and ".weights." not in str(filepath)
        if skip_mismatch or legacy:
            raise ValueError(
                f"A {type(self).__name__} is loaded whole or not at all. Pass a `.weights.h5` or "
                "`.keras` file that was saved from one, without `skip_mismatch`."
            )
        try:
            super().load_weights(filepath, **kwargs)
        except (OSError, zipfile.BadZipFile, KeyError, RuntimeError, EOFError, zlib.error) as error:
            if isinstance(error, FileNotFoundError | PermissionError):
                raise
            raise ValueError(
                f"{filepath} is truncated or damaged, or is not a Keras file ({error}). Load "
                "another copy."
            ) from error

    def _check_loadable(self) -> None:
        """Rebuilds this object from its config, as loading would with the right custom objects."""
        try:
            with internals.custom_objects_serialised() as custom:
                config = json.loads(json.dumps(keras.saving.serialize_keras_object(self)))
            custom |= self._unserialised_objects()
            self._check_rebuilt(copying.from_config(config, custom_objects=custom, safe_mode=False))
        except (MemoryError, Warning):
            raise
        except Exception as error:  # The user's `from_config` and `build` can raise anything.
            cause: BaseException = error
            while cause.__context__ is not None:  # The outer messages quote the whole config.
                cause = cause.__context__
            raise ValueError(
                f"{self.name!r} was not saved, because Keras could not load it again "
                f"({type(cause).__name__}: {cause!s:.300}). Give each custom layer, loss and "
                "metric a `get_config` with all its arguments, and each custom layer a `build`. Or "
                "use `save_weights`, and `load_weights` on an object built in the same way."
            ) from error

    def _unserialised_objects(self) -> dict[str, Any]:
        """Returns the custom objects that the config names without serialising them."""
        return {}

    def _check_rebuilt(self, rebuilt: Any) -> None:
        """Raises if the object that the config gives could not take this one's state."""
        if [each.shape for each in rebuilt.weights] != [each.shape for each in self.weights]:
            raise ValueError("rebuilt from its config, the model has other weights")

    def _while_saving(self) -> Any:
        return contextlib.nullcontext()

    def _write(self, write: Callable[..., Any], path: Any, overwrite: bool, **kwargs: Any) -> None:
        if not overwrite and os.path.exists(path):
            raise FileExistsError(f"{path} exists. Pass another path, or `overwrite=True`.")
        with file_format.replacing(path) as temporary, self._while_saving():
            write(temporary, **kwargs)
