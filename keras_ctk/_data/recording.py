"""Keeping one pass over the data, to replay it."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from keras_ctk._data.batch import Batch


class Recording:
    """One pass, kept so that it can be replayed. Past 64 MiB it moves to a temporary file."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._file = tempfile.SpooledTemporaryFile(64 * 2**20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = []
        for batch in batches:
            self._offsets.append(self._file.tell())
            pickle.dump(batch, self._file)

    def __call__(self) -> Iterator[Batch]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)
