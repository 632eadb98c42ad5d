"""From the user's column names and label spellings to ours."""

import re
from collections.abc import Mapping
from typing import Any

from latentgrm.data.records import COLUMNS
from latentgrm.protocol import InputError

Columns = str | Mapping[str, Any] | None
"""Ours to theirs: `"instruction=question,winner=label,A=1,B=2"`, or the same as a mapping.

`A`, `B` and `tie` take the values of `winner` that mean them, separated by `|`. `judge=` ignores a column.
"""

_LABELS = {"a": "A", "b": "B", "tie": "tie"}


def _bare(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


_NAMES = {_bare(name): name for name in (*COLUMNS, "candidates")}


def _spelling(value: Any) -> str:
    # A column of whole numbers with a gap in it comes out of pandas as 1.0 and 2.0.
    return str(value).strip().casefold().removesuffix(".0")


class ColumnMap:
    def __init__(self, columns: Columns = None) -> None:
        self._sources: dict[str, str] = {}
        self._labels: dict[str, str] = {}
        for ours, theirs in _entries(columns):
            if label := _LABELS.get(_bare(ours)):
                for value in theirs if isinstance(theirs, list) else str(theirs).split("|"):
                    if self._labels.setdefault(_spelling(value), label) != label:
                        raise InputError(f"columns: the label {value!r} is given two meanings")
            else:
                self._sources[_NAMES.get(_bare(ours), ours.strip())] = str(theirs or "").strip()

    def apply(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Rename a row's columns. Ours are found in any case and spacing; the rest keep their names."""
        found = {ours: _find(theirs, fields) for ours, theirs in self._sources.items() if theirs}
        renamed = {ours: fields[name] for ours, name in found.items() if name is not None}
        absent = [ours for ours, name in found.items() if name is None]
        # A label, rubric or trace may be left out of some rows.
        if absent := [ours for ours in absent if ours not in ("winner", "rubric", "judge")]:
            raise InputError(f"no column {self._sources[absent[0]]!r}; there are {', '.join(fields):.200}")
        for name, value in fields.items():
            ours = _NAMES.get(_bare(name), name)
            if name in found.values() or ours in self._sources or self._sources.get(name) == "":
                continue
            if ours in renamed:
                raise InputError(f"two columns are named {ours!r}, apart from case and spacing")
            renamed[ours] = value
        if "winner" in renamed:
            renamed["winner"] = self._labels.get(_spelling(renamed["winner"]), renamed["winner"])
        return renamed

    def unmatched(self, fields: Mapping[str, Any]) -> set[str]:
        """The columns that the user named and this row lacks."""
        return {theirs for theirs in self._sources.values() if theirs and _find(theirs, fields) is None}


def _find(wanted: str, fields: Mapping[str, Any]) -> str | None:
    if wanted in fields:
        return wanted
    return next((name for name in fields if _bare(name) == _bare(wanted)), None)


def _entries(columns: Columns) -> list[tuple[str, Any]]:
    if not isinstance(columns, str):
        return list((columns or {}).items())
    entries = [entry.partition("=") for entry in columns.split(",") if entry.strip()]
    for ours, equals, _ in entries:
        if not equals or not ours.strip():
            raise InputError(f"columns: expected OURS=YOURS, as in instruction=question, not {ours!r}")
    return [(ours, theirs) for ours, _, theirs in entries]
