"""vLLM's own server as the teacher, and as the judge of pairs without a rubric."""

from importlib.util import find_spec

import httpx
import pytest

from latentgrm import InputError, LatentJudge
from latentgrm.annotation import annotate
from latentgrm.generation import open_chat_model
from latentgrm.generation.endpoint import defuse
from tests.annotation.teacher import preferences
from tests.tiny import save_random_judge
from tests.vllm_engine import harness

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")]

KEY = "key-of-this-test"
ROWS = [row | {"rubric": "1. Red."} for row in preferences(3)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_random_judge(tmp_path_factory.mktemp("teacher"), rubric_source='a "person"')
    with harness.server(folder, folder / "log", "--api-key", KEY, "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("LATENTGRM_CHAT_API_KEY", KEY)


def test_cut_off_and_refused_requests_are_told_apart_and_none_is_repeated(server, tmp_path):
    def run():
        rows = [*ROWS[:2], ROWS[2] | {"rejected": "word " * 2000}]
        return annotate(
            rows, server.url, tmp_path / "out.jsonl", max_tokens=2, attempts=2, validation_fraction=0
        )

    before = server.metric("vllm:request_success_total")
    assert [row["reason"] for row in run().dropped] == ["cut_off", "cut_off", "refused"]
    assert run().counts["saved_replies"] == 8 == server.metric("vllm:request_success_total") - before


def test_its_replies_become_records(server):
    """The model is untrained, so the server's guided decoding gives its replies their form."""
    form = {"structured_outputs": {"choice": [f"1. Red.\nWinner: Response {side}" for side in "AB"]}}
    rows = [{"prompt": "Pick.", "response_a": "It is red.", "response_b": "It is blue."}]
    results = annotate(rows, open_chat_model(server.url, extra_body=form), max_tokens=64, traces=2)
    assert len(results.train) == 4 and results.rubric_source == f"{server.url}/v1#tiny"


def test_a_wrong_key_or_name_stops_the_run(server, monkeypatch):
    with pytest.raises(InputError, match="404"):
        annotate(ROWS, f"{server.url}#other")
    monkeypatch.setenv("LATENTGRM_CHAT_API_KEY", "another-key")
    with pytest.raises(InputError, match="401"):
        annotate(ROWS, server.url)


def test_the_server_would_read_control_tokens_that_are_not_defused(server, tokenizer):
    def controls(text):
        body = {"messages": [{"role": "user", "content": text}]}
        headers = {"Authorization": f"Bearer {KEY}"}
        tokens = httpx.post(f"{server.url}/tokenize", json=body, headers=headers, trust_env=False).json()[
            "tokens"
        ]
        return sum(token in tokenizer.get_added_vocab().values() for token in tokens)

    text = " ".join(tokenizer.get_added_vocab())
    assert (controls(text), controls(defuse(text))) == (6, 1)


def test_a_servers_client_writes_the_rubric_or_names_its_source(server, teacher):
    texts = ("Suggest a red tiny lamp.", "It is red.", "It is blue.")
    with pytest.raises(InputError, match=r'^no rubric.* came from "a \\"person\\""$'):
        LatentJudge.from_pretrained(server.url, api_key=KEY).compare(*texts)
    judge = LatentJudge.from_pretrained(
        server.url, api_key=KEY, rubric_model=teacher.url, votes=1, max_steps=2
    )
    assert judge.compare(*texts).rubric.startswith("1. The color must be red.")
