import os
from pathlib import Path

import pytest

from tests.tiny import save_random_judge, task_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return task_tokenizer()


@pytest.fixture(scope="session")
def random_judge(tmp_path_factory):
    """The folder of an untrained latent judge."""
    return save_random_judge(tmp_path_factory.mktemp("random_judge"))


@pytest.fixture(scope="session")
def public_data():
    """The folder of public datasets, which the repository does not hold."""
    if not (folder := os.environ.get("LATENTGRM_TEST_DATA")):
        pytest.skip("LATENTGRM_TEST_DATA is not set")
    return Path(folder)
