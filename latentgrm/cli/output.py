"""What the commands share: the arguments for input and output, JSON Lines out, and reports of bad rows."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

from latentgrm.data.writing import json_line, open_for_writing, refuse_overwrite
from latentgrm.protocol import InputError

Write = Callable[[Mapping[str, Any]], None]

_FAULTS_SHOWN = 20


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """`file`, `columns`, `split` and `revision`, as `read_rows` takes them."""
    parser.add_argument("file", metavar="FILE", help="JSON Lines, JSON, CSV, TSV, Parquet, a hub id, or -")
    parser.add_argument(
        "--columns",
        metavar="OURS=YOURS,...",
        help="your columns and labels, as in instruction=question,winner=label,A=1,B=2",
    )
    parser.add_argument("--split", help="the split of a hub dataset (default: train)")
    parser.add_argument("--revision", help="the revision of a hub dataset")


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", help="write to this file, not to standard output")


def key_values(entries: Iterable[str]) -> dict[str, Any]:
    """The entries of `--backend-option`. A value is read as JSON if it can be."""
    options = {}
    for entry in entries:
        key, equals, value = entry.partition("=")
        if not (key and equals):
            raise InputError(f"--backend-option takes KEY=VALUE, not {entry!r}")
        try:
            options[key.replace("-", "_")] = json.loads(
                value.lower() if value in ("True", "False") else value
            )
        except ValueError:
            options[key.replace("-", "_")] = value
    return options


def row_writer(file: TextIO) -> Write:
    def write(row: Mapping[str, Any]) -> None:
        file.write(json_line(row))
        file.flush()

    return write


@contextmanager
def open_output(output: str | PathLike[str] | None, *inputs: str | PathLike[str] | None) -> Iterator[Write]:
    """A function that writes one row, at once, to `output` or else to standard output.

    `output` may not be one of `inputs`. What it held is kept until there is a first row to write.
    """
    if output is None or output == "-":
        yield row_writer(sys.stdout)
        return
    refuse_overwrite(output, inputs)
    with open_for_writing(Path(output), "a") as file:
        append, stale = row_writer(file), Path(output).is_file()

        def write(row: Mapping[str, Any]) -> None:
            nonlocal stale
            if stale:
                file.truncate(0)
                stale = False
            append(row)

        yield write
        if stale:
            file.truncate(0)


def write_rows(
    rows: Iterable[Mapping[str, Any]], output: str | PathLike[str] | None, *inputs: str | PathLike[str] | None
) -> None:
    with open_output(output, *inputs) as write:
        for row in rows:
            write(row)


class Faults:
    """Bad rows: all are counted, and the first are named on standard error as they are found."""

    def __init__(self) -> None:
        self._locations: set[str] = set()
        self._first = ""

    @property
    def count(self) -> int:
        return len(self._locations)

    def add(self, location: str, error: InputError | str) -> None:
        if location not in self._locations and self.count < _FAULTS_SHOWN:
            from tqdm import tqdm

            tqdm.write(f"{location}: {error}", file=sys.stderr)  # Above any progress bar.
        self._locations.add(location)
        self._first = self._first or f"{location}: {error}"

    def raise_if_any(self, total: int, outcome: str) -> None:
        """End the command with exit status 2. `outcome` says what became of the work."""
        if self.count:
            shown = f" (the first {_FAULTS_SHOWN} are named above)" if self.count > _FAULTS_SHOWN else ""
            raise InputError(f"bad rows: {self.count:,} of {total:,}{shown}. {outcome} First: {self._first}")
