"""Saving that leaves the previous file intact if it fails. Keras's own empties it first."""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import keras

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
        """Write a `.keras` file for `keras.saving.load_model`."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(
                f"The legacy HDF5 format cannot hold all of a {type(self).__name__}. Save to a "
                "path that ends in `.keras`."
            )
        with file_format.including_examples(include_examples):
            self._write(super().save, filepath, overwrite, zipped=zipped, **kwargs)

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

    def _while_saving(self) -> Any:
        return contextlib.nullcontext()

    def _write(self, write: Callable[..., Any], path: Any, overwrite: bool, **kwargs: Any) -> None:
        if not overwrite and os.path.exists(path):
            raise FileExistsError(f"{path} exists. Pass another path, or `overwrite=True`.")
        with file_format.replacing(path) as temporary, self._while_saving():
            write(temporary, **kwargs)
