import pytest

from tests.annotation.teacher import teach
from tests.chat_server import chat_server


@pytest.fixture
def teacher():
    with chat_server(teach) as server:
        yield server
