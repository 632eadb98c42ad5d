"""A sequence that lies on disk, for records that are read in passes and too large to keep."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Spool(Sequence[T]):
    """Its file has no name, so a kill leaves nothing behind."""

    def __init__(self, items: Iterable[T], folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # No flush, which a full disk would fail again.
        self._starts = []
        for item in items:
            self._starts.append(self._file.tell())
            pickle.dump(item, self._file)
        self._file.flush()

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)
