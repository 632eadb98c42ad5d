"""A run's folder: each stage's output, keyed by its inputs and put in place only when it is whole."""

import gc
import hashlib
import json
import logging
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from latentgrm.errors import InputError
from latentgrm.judging.identity import MODEL_FILES, file_digest, file_digests, model_folder
from latentgrm.launching.processes import on_main_process, reporting_a_full_disk, together

logger = logging.getLogger(__name__)

RUN_FORMAT = 1
LOG_NAME, LEFT_OUT_NAME, CARD_NAME = "log.json", "left_out.jsonl", "README.md"
"""For people. No later stage depends on their timings, paths and prose."""
MANIFEST_NAME = "stage.json"
_UNSEALED = (MANIFEST_NAME, LOG_NAME, LEFT_OUT_NAME, CARD_NAME)


@dataclass(frozen=True)
class Stage:
    path: Path
    digest: str
    """Of its files' content. Later stages are keyed by it."""


def content_key(value: Any) -> str:
    """Of its JSON, which is never held whole. A function stands for its result, made when its turn comes."""
    digest = hashlib.sha256()
    encoder = json.JSONEncoder(
        sort_keys=True, default=lambda other: other() if callable(other) else str(other)
    )
    for piece in encoder.iterencode(value):
        digest.update(piece.encode())
    return digest.hexdigest()


def weights_key(model: str) -> dict[str, str]:
    """The content of a model's files: those of a judge's identity, and its chat template and defaults too."""
    patterns = [*MODEL_FILES, "pytorch_model*.bin"]
    return on_main_process(lambda: file_digests(model_folder(model), patterns, _UNSEALED))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unfinished = path / "unfinished"
        self.kept: Collection[str] = ()
        """Finished stages that must not be replaced by anything else."""
        self.before_stage: Callable[[str], None] = lambda name: None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. Inside, what trainers print goes to standard error."""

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
            with together():
                if not (self.path / ".lock").exists():
                    raise InputError(f"{self.path} must be on a file system that all machines share.")
            with reporting_a_full_disk(), redirect_stdout(sys.stderr):
                yield

    def claim(self, names: Iterable[str], sources: Iterable[str] = ()) -> None:
        """Make sure, before any work, that these stages would overwrite nothing but a run's own output."""
        inputs = [Path(source).resolve() for source in sources]
        for folder in (self.path / name for name in names):
            if inside := [path for path in inputs if path.is_relative_to(folder.resolve())]:
                raise InputError(f"This run would replace its own input {inside[0]}. Use another output_dir.")
            if folder.exists() and not (folder / MANIFEST_NAME).exists():
                raise InputError(f"{folder} was not made by a run, and would be overwritten. Move it away.")

    def stage(
        self, name: str, inputs: Any, build: Callable[[Path], object], on_all_processes: bool = False
    ) -> Stage:
        """The stage's output, built unless it exists for the same inputs.

        `build` fills an empty work folder. A rerun with the same inputs finds its `checkpoint_folder` as it
        was left. The main process alone takes the `content_key` of `inputs`.
        """
        key = on_main_process(lambda: content_key([RUN_FORMAT, name, inputs]))
        work = self._unfinished / f"{name}-{key[:16]}" / "output"
        if finished := on_main_process(lambda: self._finished(name, key, work)):
            logger.info("%s: up to date", name)
            return finished
        logger.info("%s: running", name)
        self.before_stage(name)
        on_main_process(lambda: _make_empty(work))
        if on_all_processes:
            build(work)
        else:
            on_main_process(lambda: build(work) and None)
        if torch.cuda.is_available():
            # A finished trainer lives on in reference cycles, and GPU memory never triggers a collection.
            gc.collect()
            torch.cuda.empty_cache()
        return on_main_process(lambda: self._put_in_place(name, key, work))

    def _finished(self, name: str, key: str, work: Path) -> Stage | None:
        folder = self.path / name
        manifest = intact_manifest(folder)
        if not manifest or manifest["key"] != key:
            # Repairing a stage loses nothing, unless it is the judge, whose files its owner may have edited.
            if (manifest or name == "judge") and name != "data":
                self._check_replaceable(name)
            return None
        shutil.rmtree(work.parent, ignore_errors=True)  # There if a run was killed as it tidied up.
        return Stage(folder, content_key(manifest["files"]))

    def _check_replaceable(self, name: str) -> None:
        if name in self.kept and (self.path / name).exists():
            raise InputError(
                f"{self.path} holds a finished judge, and this run would change its `{name}` stage. "
                "Use another output_dir, or add --overwrite to replace what changes."
            )

    def _put_in_place(self, name: str, key: str, work: Path) -> Stage:
        folder, replaced = self.path / name, work.with_name("replaced")
        files = seal(work, key)
        if name == "data" and _listed_files(folder) != files:  # Its key also changes when a file is moved.
            self._check_replaceable(name)
        _make_empty(replaced)
        if folder.exists():
            _copy_others_files(folder, work)
            folder.rename(replaced / name)
        work.rename(folder)
        for leftover in self._unfinished.glob(f"{name}-*"):
            shutil.rmtree(leftover)
        return Stage(folder, content_key(files))


def checkpoint_folder(work: Path) -> Path:
    """Beside the work folder, so that the checkpoints last until its output is in place."""
    return work.with_name("checkpoints")


def _listed_files(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / MANIFEST_NAME).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def _copy_others_files(old: Path, new: Path) -> None:
    """What a user put into a stage's folder goes on into its successor."""
    ours = {*_listed_files(old), *_UNSEALED}
    for path in old.rglob("*"):
        name = path.relative_to(old).as_posix()
        if name not in ours and (path.is_symlink() or path.is_file()) and not (new / name).exists():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, new / name, follow_symlinks=False)


def _make_empty(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)


def seal(folder: Path, key: str) -> dict[str, str]:
    files = file_digests(folder, ["**/*"], _UNSEALED)
    (folder / MANIFEST_NAME).write_text(
        json.dumps({"format": RUN_FORMAT, "key": key, "files": files}, indent=1)
    )
    return files


def intact_manifest(folder: Path) -> dict[str, Any] | None:
    """The folder's manifest, if every file that it lists is as it was written."""
    try:
        manifest = json.loads((folder / MANIFEST_NAME).read_bytes())
        is_newer = manifest["format"] > RUN_FORMAT
        is_intact = not is_newer and all(
            file_digest(folder / name) == digest for name, digest in manifest["files"].items()
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        is_newer = is_intact = False
    if is_newer:
        raise InputError(f"{folder} has run format {manifest['format']}, which needs a newer LatentGRM.")
    if folder.exists() and not is_intact:
        logger.warning("%s is incomplete or was changed, and is not used", folder)
    return manifest if is_intact else None
