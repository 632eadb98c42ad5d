"""A dataset that is filled a row at a time, at four bytes a token where Python's lists take 36."""

from array import array
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features

from latentgrm.training.dataset.fingerprint import dataset_of

_HELD_AS = {pa.int64(): "q", pa.int8(): "b", pa.int32(): "I", pa.float32(): "d"}
"""Type codes of `array`. Lists are cast at the end, as in `Dataset.from_dict`: the fingerprint shows it."""


class Columns:
    """Each feature is a whole number, or a list of floats or of whole numbers from 0 up."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._columns = {field.name: _Column(field.type) for field in features.arrow_schema}

    def append(self, row: Sequence[Any]) -> None:
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(value)

    def finish(self) -> Dataset:
        columns = {name: self._columns.pop(name).to_arrow() for name in self._features}
        return dataset_of(columns, self._features)


class _Column:
    def __init__(self, kind: pa.DataType) -> None:
        self.is_list = pa.types.is_list(kind)
        self.kind = kind.value_type if self.is_list else kind
        self.values, self.offsets = array(_HELD_AS[self.kind]), [0]

    def append(self, value: Any) -> None:
        self.values.extend(value if self.is_list else [value])
        self.offsets.append(len(self.values))

    def to_arrow(self) -> pa.Array:
        held = pa.from_numpy_dtype(self.values.typecode)
        values = pa.Array.from_buffers(held, len(self.values), [None, pa.py_buffer(self.values)]).cast(
            self.kind
        )
        return (
            pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), values) if self.is_list else values
        )
