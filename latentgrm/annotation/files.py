"""The records' file, and beside it those of the held-out pairs, the dropped pairs and the replies."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from latentgrm.data.files import Source
from latentgrm.data.writing import json_line, open_for_writing, refuse_overwrite, sole_writer
from latentgrm.protocol import InputError

_SIGNATURES = {
    "train": "labelled_by",
    "validation": "labelled_by",
    "test": "labelled_by",
    "dropped": "reason",
}
"""A field that every row of the part has."""


def part_path(output: Path, part: str) -> Path:
    """`records.jsonl` has `records.validation.jsonl` beside it."""
    return output if part == "train" else output.with_name(f"{output.stem}.{part}.jsonl")


class OutputFiles:
    """Rows go to `NAME.partial` as they come, and `finish` renames those: no file is ever half a result."""

    def __init__(self, output: Path, stack: ExitStack) -> None:
        self._output, self._stack = output, stack
        self._open: dict[str, TextIO] = {}
        replies = open_for_writing(part_path(output, "replies"), "a+")
        self.replies: IO[bytes] = stack.enter_context(replies).buffer

    def write(self, part: str, row: Mapping[str, Any]) -> None:
        if part not in self._open:
            self._open[part] = self._stack.enter_context(open_for_writing(self._partial(part), "w"))
        self._open[part].write(json_line(row))
        self._open[part].flush()

    def finish(self) -> None:
        """A run without a record to train on replaces only the list of what was dropped."""
        for part, signature in _SIGNATURES.items():
            path, is_wanted = part_path(self._output, part), "train" in self._open or part == "dropped"
            if is_wanted and part in self._open:
                self._open[part].close()
                self._partial(part).replace(path.resolve())
            elif is_wanted and _is_ours(path, signature):
                path.unlink(missing_ok=True)  # Of an earlier run.
            self._partial(part).unlink(missing_ok=True)

    def _partial(self, part: str) -> Path:
        path = part_path(self._output, part).resolve()
        return path.with_name(f"{path.name}.partial")


@contextmanager
def open_outputs(output: Path, parts: Iterable[str], source: Source | None) -> Iterator[OutputFiles]:
    """Of the files that are there, only the results of an earlier annotation may be replaced."""
    if output.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz") or not output.name:
        raise InputError(f"{output}: records are written as JSON Lines, so give the file a name in .jsonl")
    for part in (*_SIGNATURES, "replies"):
        refuse_overwrite(part_path(output, part), [source])
    for part in dict.fromkeys(("train", "dropped", "replies", *parts)):
        if not _is_ours(path := part_path(output, part), _SIGNATURES.get(part, "request")):
            raise InputError(f"{path} holds something else. It is left as it is: choose another output")
    with sole_writer(output), ExitStack() as stack:
        yield OutputFiles(output, stack)


def _is_ours(path: Path, signature: str) -> bool:
    if not path.is_file():
        return not path.exists()
    try:
        with path.open("rb") as file:
            line = file.readline()
        # The second is for a file that was cut short in its first line.
        return f'"{signature}": '.encode() in line or f'{{"{signature}": '.encode().startswith(line)
    except OSError:
        return False
