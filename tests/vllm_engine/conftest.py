from importlib.util import find_spec

import pytest

from tests.vllm_engine.parity import save_awkward_judge


@pytest.fixture(scope="session")
def awkward_judge(tmp_path_factory):
    """The folder, the Transformers model and the settings."""
    if find_spec("vllm") is None:
        pytest.skip("vLLM is not installed")
    folder = tmp_path_factory.mktemp("awkward_judge")
    return folder, *save_awkward_judge(folder)
