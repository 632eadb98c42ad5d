"""Push a judge or an interpreter to the Hugging Face Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from huggingface_hub import HfApi

from latentgrm.judging.loading import read_config
from latentgrm.protocol import InputError, JudgeSettings
from latentgrm.training.run_folder import LOG_NAME, MANIFEST_NAME

logger = logging.getLogger(__name__)

_MODEL_FILES = ["*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin", "adapter_config.json"]
"""Any that an earlier push left would be loaded with the new ones, or change the judge's identity."""


def push_to_hub(folder: str | PathLike[str], repo_id: str, private: bool = True) -> str:
    """Upload a judge's or an interpreter's folder as it is, and return the commit's address."""
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder")
    JudgeSettings.from_config(read_config(str(folder)))
    repo_id = prepare_repo(repo_id, private)
    with _reporting_faults(repo_id):
        commit = HfApi().upload_folder(
            repo_id=repo_id,
            folder_path=Path(folder),
            commit_message="Upload with LatentGRM",
            ignore_patterns=[MANIFEST_NAME, LOG_NAME, "*/*", ".*"],
            delete_patterns=_MODEL_FILES,
        )
    logger.info("Pushed %s to %s", folder, repo_id)
    return commit.commit_url


def prepare_repo(repo_id: str, private: bool) -> str:
    """Create the repository if it is new, make sure that it takes a push, and return its full id."""
    with _reporting_faults(repo_id):
        api = HfApi()
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)
        is_public = not api.model_info(repo_id).private
    if private and is_public:
        raise InputError(f"{repo_id} is public. Make it private, or publish with `private: false`.")
    return repo_id


@contextmanager
def _reporting_faults(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise InputError(f"Cannot push to {repo_id}: {error}") from None
