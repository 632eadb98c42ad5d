"""Output that a later run can complete. Line N answers input row N, and says what it was made from."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

from latentgrm.cli.output import Write, open_output
from latentgrm.data.writing import json_line, sole_writer
from latentgrm.protocol import InputError

Fingerprint = Mapping[str, str]
"""Digests without hyphens, each under the words for a difference in it: `{"another judge": "3fa9"}`."""

_REPAIRS_AT_ONCE = 256


@contextmanager
def open_results(output: str | None) -> Iterator["ResumableFile | Stream"]:
    if output and output != "-" and (Path(output).is_file() or not Path(output).exists()):
        with ResumableFile(Path(output)) as file:
            yield file
    else:
        with open_output(output) as write:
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
    """Call `finished_rows` and exhaust it, then `write` the other rows in order.

    A row with an `error` is not finished: a later run replaces it, so its input may be mended meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._name = path
        self._stack = ExitStack()
        self._lines = 0
        self._repairs: dict[int, bytes] = {}

    def __enter__(self) -> Self:
        self._stack.enter_context(sole_writer(self._name))
        self._stack.callback(self._repair)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def finished_rows(self, fingerprints: Iterable[Fingerprint]) -> Iterator[tuple[int, dict[str, Any]]]:
        """The file's results, by index. One made from anything else raises, and the file stays as it is."""
        if not self.path.exists():
            return
        with self._open("r+b") as file:
            for line, fingerprint in zip_longest(file, fingerprints):
                if line is None:
                    break
                if fingerprint is None:
                    raise self._refusal("has more lines than the input has rows")
                row = _decode(line)
                if row is None and not line.endswith(b"\n") and line.startswith(b'{"'[: len(line)]):
                    file.truncate(file.tell() - len(line))  # The run was killed in mid-line.
                    break
                self._verify(row, fingerprint)
                if not line.endswith(b"\n"):
                    file.write(b"\n")
                if "error" not in row:
                    yield self._lines, row
                self._lines += 1

    def write(self, index: int, row: Mapping[str, Any], fingerprint: Fingerprint) -> None:
        line = json_line(_stamped(row, fingerprint)).encode()
        if index < self._lines:
            self._repairs[index] = line
            if len(self._repairs) >= _REPAIRS_AT_ONCE:
                self._repair()
            return
        self._repair()
        with self._open("ab") as file:
            file.write(line)
        self._lines += 1

    def _verify(self, row: Any, fingerprint: Fingerprint) -> None:
        saved = str(row.get("fingerprint")).split("-") if isinstance(row, dict) else []
        if len(saved) != len(fingerprint):
            raise self._refusal(f"holds something else: line {self._lines + 1} is no result of this command")
        for (difference, digest), saved_digest in zip(fingerprint.items(), saved, strict=True):
            if digest != saved_digest and "error" not in row:
                raise self._refusal(f"was made with {difference} (line {self._lines + 1})")

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{self._name} {reason}. It is left as it is: delete it, or choose another file")

    def _repair(self) -> None:
        """Replace lines in a copy, which takes the file's place in one step."""
        if not self._repairs:
            return
        copy = self._beside("new")
        with self.path.open("rb") as old, copy.open("wb") as new:
            shutil.copymode(self.path, copy)
            new.writelines(self._repairs.get(index, line) for index, line in enumerate(old))
        copy.replace(self.path)
        self._repairs.clear()

    def _open(self, mode: str) -> Any:
        try:
            return self.path.open(mode)
        except OSError as error:
            raise InputError(f"cannot write {self._name}: {error.strerror}") from None

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{suffix}")


def _stamped(row: Mapping[str, Any], fingerprint: Fingerprint) -> dict[str, Any]:
    return {**row, "fingerprint": "-".join(fingerprint.values())}


def _decode(line: bytes) -> Any:
    """The value with which a line begins, if that is complete."""
    try:
        return json.JSONDecoder().raw_decode(line.decode(errors="replace"))[0]
    except ValueError:
        return None
