"""A row in OpenRubrics' columns, checked and typed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from latentgrm.protocol import InputError, Pair, Side


@dataclass(frozen=True)
class Record:
    """A pair to learn from: its winner and, if there is one, the written evaluation without its verdict."""

    pair: Pair
    winner: Side
    trace: str | None = None


def parse_pair(row: Mapping[str, Any] | Pair) -> Pair:
    if isinstance(row, Pair):
        return row
    missing = [name for name in ("instruction", "response_a", "response_b") if row.get(name) is None]
    if missing:
        raise InputError(f"missing {', '.join(missing)}")
    return Pair(row["instruction"], row["response_a"], row["response_b"], row.get("rubric"))


def parse_record(row: Mapping[str, Any]) -> Record:
    trace, _, verdict = row["judge"].rpartition("Winner: Response ")
    return Record(parse_pair(row), "A" if verdict.strip() == "A" else "B", trace.strip())
