"""Output that a later run can complete: a log of JSON lines, and on it a file of one result a row."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from latentgrm.data.output import Write, open_output, refusal, replacing
from latentgrm.data.writing import (
    DAMAGED_GZIP,
    decode_line,
    is_compressed,
    is_cut_short,
    json_line,
    naming,
    open_lines,
)
from latentgrm.errors import InputError

Fingerprint = Mapping[str, str]
"""Digests without hyphens, each under the words for a difference in it: `{"another judge": "3fa9"}`."""

_REPAIRS_AT_ONCE = 256


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse to go on if another run is writing `path`."""
    from filelock import FileLock, Timeout

    real = path.resolve()
    lock_file = real.with_name(f".{real.name}.lock")
    lock = FileLock(lock_file, blocking=False)
    with naming(path):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is writing {path}") from None
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()


class LineLog:
    """JSON Lines, each saved as it comes. Hold `sole_writer`, and read all of it before writing more."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = path, path.resolve()
        self.num_lines = 0
        self._repairs: dict[int, bytes] = {}
        self._is_ragged = False
        """Whether a compressed file is still in pieces, of a line each."""

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each line's offset and its row, which is empty if the line is no JSON object.

        A last line that a killed run cut short is dropped, once the caller has accepted all before it.
        """
        self.num_lines = offset = 0
        for line in self._lines() if self._path.exists() else ():
            if (row := decode_line(line)) is None and is_cut_short(line):
                self._truncate(offset)
                return
            yield offset, row if isinstance(row, dict) else {}
            self.num_lines += 1
            offset += len(line)
            if not line.endswith(b"\n"):
                self._rewrite()

    def row_at(self, offset: int) -> dict[str, Any]:
        with open_lines(self._path, "rb") as file:
            file.seek(offset)
            return decode_line(file.readline())

    def append(self, row: Mapping[str, Any]) -> int:
        """Returns the line's offset, if the file is not compressed."""
        if self._repairs:
            self._rewrite()
        with naming(self.name), open_lines(self._path, "ab") as file:
            offset = file.tell()
            file.write(json_line(row).encode())
        self.num_lines += 1
        self._is_ragged = is_compressed(self._path)
        return offset

    def replace(self, index: int, row: Mapping[str, Any]) -> None:
        """It takes a copy of the file, so several are saved at once."""
        self._repairs[index] = json_line(row).encode()
        if len(self._repairs) >= _REPAIRS_AT_ONCE:
            self._rewrite()

    def close(self) -> None:
        if self._repairs or self._is_ragged:
            self._rewrite()

    def _lines(self) -> Iterator[bytes]:
        with naming(self.name):
            try:
                with open_lines(self._path, "rb") as file:
                    yield from file
            except DAMAGED_GZIP as error:
                if not (self.num_lines and isinstance(error, EOFError)):
                    raise refusal(self.name, f"holds something else: {error}") from None
                self._rewrite()  # The run was killed in mid-line.

    def _truncate(self, offset: int) -> None:
        if is_compressed(self._path):
            self._rewrite()
        else:  # It needs no room on a full disk.
            with naming(self.name):
                os.truncate(self._path, offset)

    def _rewrite(self) -> None:
        """Copy the lines that were read or written, with their repairs."""
        with replacing(self.name, lambda _: True) as new, open_lines(self._path, "rb") as old:
            for index, line in enumerate(islice(old, self.num_lines)):
                new.write(self._repairs.get(index, line.removesuffix(b"\n") + b"\n"))
        self._repairs.clear()
        self._is_ragged = False


@contextmanager
def open_results(output: str | None) -> Iterator["ResumableFile | Stream"]:
    if output and output != "-" and (Path(output).is_file() or not Path(output).exists()):
        with sole_writer(Path(output)), closing(LineLog(Path(output))) as log:
            yield ResumableFile(log)
    else:
        with open_output(output, lambda _: False) as write:
            yield Stream(write)


class Stream:
    """Standard output or a pipe, which holds no earlier results."""

    def __init__(self, write: Write) -> None:
        self._write = write

    def finished_rows(self, fingerprints: Iterable[Fingerprint]) -> Iterator[tuple[int, dict[str, Any]]]:
        return iter(())

    def write(self, index: int, row: Mapping[str, Any], fingerprint: Fingerprint) -> None:
        self._write(_stamped(row, fingerprint))


class ResumableFile:
    """Line N answers input row N, and its fingerprint says what it was made from.

    Exhaust `finished_rows`, then `write` the other rows in order. A row with an `error` is not finished: a
    later run replaces it, so its input may be mended meanwhile.
    """

    def __init__(self, log: LineLog) -> None:
        self._log = log

    def finished_rows(self, fingerprints: Iterable[Fingerprint]) -> Iterator[tuple[int, dict[str, Any]]]:
        """The file's results, by index. One made from anything else raises, and the file stays as it is."""
        name, remaining = self._log.name, iter(fingerprints)
        for index, (_, row) in enumerate(self._log.rows()):
            if (fingerprint := next(remaining, None)) is None:
                raise refusal(name, "has more lines than the input has rows")
            saved = str(row["fingerprint"]).split("-") if "fingerprint" in row else []
            if len(saved) != len(fingerprint):
                raise refusal(
                    name, f"holds something else: line {index + 1} is no result of this command with -o"
                )
            if "error" in row:
                continue
            for (difference, digest), saved_digest in zip(fingerprint.items(), saved, strict=True):
                if digest != saved_digest:
                    raise refusal(name, f"was made with {difference} (line {index + 1})")
            yield index, row

    def write(self, index: int, row: Mapping[str, Any], fingerprint: Fingerprint) -> None:
        if index < self._log.num_lines:
            self._log.replace(index, _stamped(row, fingerprint))
        else:
            self._log.append(_stamped(row, fingerprint))


def _stamped(row: Mapping[str, Any], fingerprint: Fingerprint) -> dict[str, Any]:
    return {**row, "fingerprint": "-".join(fingerprint.values())}
