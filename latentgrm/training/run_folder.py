"""A run's folder: each stage's output, keyed by its inputs and put in place only when it is whole."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from transformers import TrainerCallback

from latentgrm.protocol import InputError

logger = logging.getLogger(__name__)

T = TypeVar("T")
RUN_FORMAT = 1
_LOG_NAME, LEFT_OUT_NAME = "log.json", "left_out.jsonl"
"""For people. They hold timings and paths, on which no later stage depends."""
_MANIFEST = "stage.json"
_CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Stage:
    path: Path
    digest: str
    """Of its files' content. Later stages are keyed by it."""


def content_key(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digests(folder: Path, *patterns: str) -> dict[str, str]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    paths = (
        path for path in found if path.is_file() and path.name not in (_MANIFEST, _LOG_NAME, LEFT_OUT_NAME)
    )
    return {path.relative_to(folder).as_posix(): _digest(path) for path in paths}


def on_main_process(function: Callable[[], T]) -> T:
    """Run on one process while the others wait. All get its result, or its `InputError`."""
    outcome: list[Any] = [None]
    if PartialState().is_main_process:
        try:
            outcome = [function()]
        except InputError as error:
            outcome = [error]
    (result,) = broadcast_object_list(outcome)
    if isinstance(result, InputError):
        raise result
    return result


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unfinished = path / "unfinished"

    @contextmanager
    def locked(self) -> Iterator[None]:
        def lock() -> None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path / ".lock", timeout=0))
            except Timeout:
                raise InputError(f"Another run is using {self.path}.") from None
            except OSError as error:
                raise InputError(f"Cannot write to {self.path}: {error.strerror}") from None

        with ExitStack() as stack:
            on_main_process(lock)
            yield

    def claim(self, names: Iterable[str], sources: Iterable[str] = ()) -> None:
        """Make sure, before any work, that these stages would overwrite nothing but a run's own output."""
        inputs = [Path(source).resolve() for source in sources]
        for folder in (self.path / name for name in names):
            if inside := [path for path in inputs if path.is_relative_to(folder.resolve())]:
                raise InputError(f"This run would replace its own input {inside[0]}. Use another output_dir.")
            if folder.exists() and not (folder / _MANIFEST).exists():
                raise InputError(f"{folder} was not made by a run, and would be overwritten. Move it away.")

    def stage(
        self, name: str, inputs: Any, build: Callable[[Path], object], on_all_processes: bool = False
    ) -> Stage:
        """The stage's output, built unless it exists for the same inputs.

        `build` fills a work folder, which a rerun with the same inputs finds as it was left.
        """
        key = content_key([RUN_FORMAT, name, inputs])
        if finished := on_main_process(lambda: self._finished(name, key)):
            logger.info("%s: up to date", name)
            return finished
        logger.info("%s: running", name)
        work = self._unfinished / f"{name}-{key[:16]}"
        on_main_process(lambda: _keep_only_checkpoints(work))
        if on_all_processes:
            build(work)
            PartialState().wait_for_everyone()
        else:
            on_main_process(lambda: build(work) and None)
        return on_main_process(lambda: self._put_in_place(name, key, work))

    def _finished(self, name: str, key: str) -> Stage | None:
        folder = self.path / name
        manifest = _intact_manifest(folder)
        return Stage(folder, content_key(manifest["files"])) if manifest and manifest["key"] == key else None

    def _put_in_place(self, name: str, key: str, work: Path) -> Stage:
        folder = self.path / name
        if checkpoint_folder(work).exists():
            checkpoint_folder(work).rename(work.with_name(f"{work.name}-checkpoints"))
        files = _seal(work, key)
        if folder.exists():
            folder.rename(work.with_name(f"{work.name}-replaced"))
        work.rename(folder)
        for leftover in self._unfinished.glob(f"{name}-*"):
            shutil.rmtree(leftover)
        return Stage(folder, content_key(files))


def checkpoint_folder(work: Path) -> Path:
    return work / _CHECKPOINTS


def train_resumably(trainer: Any, work: Path) -> None:
    """Train on from the work folder's last intact checkpoint, and leave the log there."""
    trainer.add_callback(_SealCheckpoints())
    trainer.train(resume_from_checkpoint=on_main_process(lambda: _last_checkpoint(work)))
    if trainer.is_world_process_zero():
        (work / _LOG_NAME).write_text(json.dumps(trainer.state.log_history, indent=1))


class _SealCheckpoints(TrainerCallback):
    """Records each checkpoint's files, so that a half-written or damaged one is never resumed from."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        PartialState().wait_for_everyone()
        on_main_process(lambda: _seal(Path(args.output_dir, f"checkpoint-{state.global_step}"), "checkpoint"))


def _last_checkpoint(work: Path) -> str | None:
    """The newest intact checkpoint. Broken ones are removed."""
    intact = []
    for checkpoint in checkpoint_folder(work).glob("checkpoint-*"):
        if _intact_manifest(checkpoint):
            intact.append(str(checkpoint))
        else:
            shutil.rmtree(checkpoint)
    return max(intact, key=lambda path: int(path.rpartition("-")[2]), default=None)


def _keep_only_checkpoints(work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    for path in [*work.parent.glob(f"{work.name}-*"), *work.iterdir()]:
        if path.is_file():
            path.unlink()
        elif path != checkpoint_folder(work):
            shutil.rmtree(path)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(folder: Path, key: str) -> dict[str, str]:
    files = file_digests(folder, "**/*")
    (folder / _MANIFEST).write_text(json.dumps({"format": RUN_FORMAT, "key": key, "files": files}, indent=1))
    return files


def _intact_manifest(folder: Path) -> dict[str, Any] | None:
    """The folder's manifest, if every file that it lists is as it was written."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        is_newer = manifest["format"] > RUN_FORMAT
        is_intact = all(_digest(folder / name) == digest for name, digest in manifest["files"].items())
    except (FileNotFoundError, ValueError, KeyError):
        is_newer = is_intact = False
    if is_newer:
        raise InputError(f"{folder} has run format {manifest['format']}, which needs a newer LatentGRM.")
    if folder.exists() and not is_intact:
        logger.warning("%s is incomplete or was changed, and is not used", folder)
    return manifest if is_intact else None
