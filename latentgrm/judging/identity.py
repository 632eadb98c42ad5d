"""Tell one judge from another without loading it."""

import hashlib
from pathlib import Path

from latentgrm.protocol import InputError

_DECISIVE_FILES = ("config.json", "tokenizer.json", "*.safetensors", "pytorch_model*.bin")


def judge_identity(model: str, revision: str | None = None) -> str:
    """A digest of a folder's contents, wherever it lies, or of a hub model's commit, or of an address."""
    return hashlib.sha256(_describe(model, revision).encode(errors="replace")).hexdigest()


def _describe(model: str, revision: str | None) -> str:
    if "://" in model:
        return model.rstrip("/")
    folder = Path(model)
    if not folder.is_dir():
        from transformers.utils import cached_file

        try:
            return f"{model}@{Path(cached_file(model, 'config.json', revision=revision)).parent.name}"
        except (OSError, ValueError) as error:
            raise InputError(f"{model} is not a judge's folder, hub id or URL: {error}") from None
    digests = []
    for path in (path for pattern in _DECISIVE_FILES for path in sorted(folder.glob(pattern))):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)
