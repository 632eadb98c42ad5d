"""The fingerprint that `datasets` gives a table in memory, without the copies that it makes for it.

It is saved among a stage's files, whose digest keys the later stages, so it must be the very same.
"""

import pickle
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features
from datasets.fingerprint import Hasher
from datasets.table import InMemoryTable
from datasets.utils._dill import Pickler


def dataset_of(columns: dict[str, pa.Array], features: Features) -> Dataset:
    """`Dataset.from_dict`, for columns of numbers or lists of numbers that have the features' types."""
    table, hasher = InMemoryTable.from_pydict(columns), Hasher()
    dataset = Dataset(table, DatasetInfo(features=features), fingerprint="unknown")
    for name, value in sorted((vars(dataset) | {"_data": table}).items()):
        if name != "_fingerprint":
            hasher.update(name)
            pickled = Hasher()
            _UncopyingPickler(SimpleNamespace(write=pickled.m.update), recurse=True).dump(value)
            hasher.m.update(f"=={type(value)}=={pickled.hexdigest()}".encode())
    dataset._fingerprint = hasher.hexdigest()
    return dataset


@dataclass
class _Bytearray:
    buffer: pa.Buffer


class _UncopyingPickler(Pickler):
    """Writes the bytes that its base would, straight from the table's buffers."""

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        self.framer.commit_frame()
        if isinstance(value, pa.Table):
            columns = [SimpleNamespace(combine_chunks=partial(_combined, each)) for each in value.columns]
            self.dispatch[pa.Table](self, SimpleNamespace(schema=value.schema, columns=columns))
        elif isinstance(value, pa.Buffer) and value.size:
            self.save_reduce(pa.py_buffer, (_Bytearray(value),), obj=value)
        elif isinstance(value, _Bytearray):
            self.save_reduce(bytearray, (memoryview(value.buffer),), obj=value)
        elif isinstance(value, memoryview):
            pickle._Pickler.dispatch[bytes](self, value)
        else:
            super().save(value, save_persistent_id)


def _combined(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` of one chunk. That copies it, and marks the values of a list as valid, bit by bit."""
    (chunk,) = column.chunks
    if not pa.types.is_list(chunk.type) or not (count := len(chunk.values)):
        return chunk
    valid = pa.repeat(True, count).buffers()[1]
    values = pa.Array.from_buffers(chunk.type.value_type, count, [valid, chunk.buffers()[-1]])
    return pa.Array.from_buffers(chunk.type, len(chunk), chunk.buffers()[:2], children=[values])
