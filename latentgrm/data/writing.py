"""JSON Lines out, and the guards that keep an output from destroying anything."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

from latentgrm.protocol import InputError

# JSON leaves these as they are, but `str.splitlines` and some editors break lines at them.
_LINE_SEPARATORS = {ord(char): f"\\u{ord(char):04x}" for char in "\x85\u2028\u2029"}


def json_line(row: Mapping[str, Any]) -> str:
    text = json.dumps(row, ensure_ascii=False, default=str).translate(_LINE_SEPARATORS)
    # A lone surrogate has no UTF-8 form. Python's escape for it is JSON's too.
    return text.encode(errors="backslashreplace").decode() + "\n"


def refuse_overwrite(output: str | PathLike[str], inputs: Iterable[str | PathLike[str] | None]) -> None:
    for source in filter(None, inputs):
        path = Path("/dev/stdin" if source == "-" else source).expanduser()
        if path.is_file() and Path(output).exists() and path.samefile(output):
            raise InputError(f"{output} is the input. Write the results to another file")


def open_for_writing(path: Path, mode: str) -> TextIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open(mode, encoding="utf-8")  # type: ignore[return-value]
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse to go on if another run is writing `path`."""
    from filelock import FileLock, Timeout

    real = path.resolve()
    lock_file = real.with_name(f".{real.name}.lock")
    lock = FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing {path}") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()
