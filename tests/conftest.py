import os
import traceback
from pathlib import Path

import pytest

from tests.tiny import save_random_judge, task_tokenizer

PACKAGE = str(Path(__file__).parents[1] / "latentgrm") + os.sep


@pytest.fixture(scope="session", autouse=True)
def no_hub_kernels():
    """On a GPU they would be fetched and run. Fail wherever LatentGRM loads a model and allows them."""
    from transformers import PreTrainedModel

    original = PreTrainedModel.set_use_kernels

    def checked(self, use_kernels, *args, **kwargs):
        ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(PACKAGE)]
        assert not (use_kernels and ours), f"{ours[-1]} loads a model without LOCAL_CODE_ONLY"
        return original(self, use_kernels, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreTrainedModel, "set_use_kernels", checked)
        yield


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
