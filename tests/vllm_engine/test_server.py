"""`latentgrm serve` for real, through our client, the `openai` client and plain HTTP."""

import asyncio
import json
import math
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest
import torch

from latentgrm import InputError, LatentJudge
from latentgrm.cli import main
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.records import parse_pair
from latentgrm.data.task import generate_records
from latentgrm.judging.plan import Rollout, RolloutRequest
from latentgrm.latent import Trajectory
from latentgrm.protocol import Verdict
from tests.tiny import task_tokenizer
from tests.training.helpers import write_rows
from tests.vllm_engine import harness
from tests.vllm_engine.harness import wait_until
from tests.vllm_engine.parity import KNOWN, assert_matches_transformers, random_prompt

openai = pytest.importorskip("openai")

KEY = "key-of-this-test"
RECORDS = list(generate_records(20, seed=5))
PAIR = {name: RECORDS[0][name] for name in ("instruction", "rubric", "response_a", "response_b")}
SHORT = {"min_steps": 2, "max_steps": 3, "votes": 2}
"""An untrained judge amplifies rounding, so only short thoughts end alike on two backends."""


@pytest.fixture(scope="module")
def server(awkward_judge, tmp_path_factory):
    flags = ["--api-key", KEY, "--served-model-name", "judge", "--num-gpu-blocks-override", "64"]
    log = tmp_path_factory.mktemp("server") / "log"
    with harness.server(
        awkward_judge[0], log, *flags, "--max-model-len", "512", "--max-num-seqs", "12"
    ) as server:
        yield server


@pytest.fixture
def http(server):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture
def judge(server):
    return LatentJudge.from_pretrained(server.url, api_key=KEY, **SHORT)


@pytest.fixture(scope="module")
def offline(awkward_judge):
    return LatentJudge.from_pretrained(awkward_judge[0], **SHORT)


@contextmanager
def endless_request(server):
    """Keep the engine busy with many minutes' worth of rollouts. Then hang up, and see that it falls idle."""
    body = json.dumps({"pairs": RECORDS * 50, "votes": 64, "min_steps": 40}).encode()
    head = f"POST /v1/judge HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(head.encode() + body)
        wait_until(lambda: server.metric("vllm:num_requests_waiting") > 0)
        yield
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    wait_until(lambda: not any(server.metric(name) for name in gauges))


def assert_alike(verdicts, expected):
    assert [replace(each, p_a=pytest.approx(each.p_a, abs=1e-3)) for each in verdicts] == expected


@pytest.mark.parametrize("protocol", ["adaptive", "paper"])
def test_verdicts_equal_the_offline_ones(judge, offline, protocol):
    assert_alike(
        judge.compare_many(RECORDS, protocol=protocol), offline.compare_many(RECORDS, protocol=protocol)
    )


def test_async_calls_and_sync_calls_inside_a_loop(judge, offline):
    async def both():
        return await judge.acompare_many(RECORDS[:3]), judge.compare_many(RECORDS[:3])

    for verdicts in asyncio.run(both()):
        assert_alike(verdicts, offline.compare_many(RECORDS[:3]))


def test_trajectories_replay_offline(judge, offline):
    verdicts = judge.compare_many(RECORDS[:4], trajectories=True, max_steps=None)
    replayed = offline.replay_many(RECORDS[:4], verdicts, max_steps=None)
    assert [each.p_a for each in replayed] == pytest.approx([each.p_a for each in verdicts], abs=1e-4)


def test_messages_and_broken_characters_are_read_as_offline(http, judge, offline):
    record = PAIR | {"response_a": [{"role": "assistant", "content": "half an emoji \ud83d"}], "id": 7}
    cut = PAIR | {"response_b": "\ud83d"}
    response = http.post("/v1/judge", content=json.dumps({"pairs": [record, cut], **SHORT}))
    expected = offline.compare_many([record, cut])
    assert [each["p_a"] for each in response.json()["verdicts"]] == pytest.approx(
        [each.p_a for each in expected], abs=1e-3
    )
    assert_alike(judge.compare_many([record, cut]), expected)


def test_a_row_is_read_whole_and_no_answer_loses(http, offline):
    rows = [
        PAIR | {"system": "Be brief.", "input": "A hall."},
        {
            "prompt": "Pick.",
            "chosen": "Red.",
            "rejected": "Blue.",
            "rubric": [{"criterion": "Red.", "points": 2}],
        },
        PAIR | {"response_a": "<think>Red, or"},
    ]
    verdicts = list(
        map(Verdict.from_dict, http.post("/v1/judge", json={"pairs": rows, **SHORT}).json()["verdicts"])
    )
    assert_alike(verdicts, offline.compare_many(rows))
    assert verdicts[0].p_a != pytest.approx(offline.compare(**PAIR).p_a, abs=1e-3)
    assert (verdicts[2].winner, verdicts[2].unanswered) == ("B", "A")


def test_only_a_familiar_pair_exits_early(judge, offline):
    pairs = [KNOWN, KNOWN.swapped(), replace(KNOWN, response_a="Pick me.")]
    verdicts = judge.compare_many(pairs)
    assert [(each.unfamiliar, each.rollouts) for each in verdicts] == [(False, 2), (False, 2), (True, 4)]
    assert_alike(
        verdicts, [*offline.compare_many(pairs[:2]), *offline.compare_many(pairs[2:], early_stop=False)]
    )


def test_rank(http, judge, offline):
    responses = [*(record["response_a"] for record in RECORDS[:6]), ""]
    task = {"instruction": PAIR["instruction"], "responses": responses, "rubric": PAIR["rubric"]}
    answer, expected = http.post("/v1/rank", json=task | SHORT).json(), offline.rank(**task)
    assert answer["scores"] == pytest.approx(expected, abs=1e-3)
    assert judge.rank(**task) == pytest.approx(expected, abs=1e-3)
    assert 6 < len(answer["comparisons"]) <= 12
    for each in answer["comparisons"]:
        sides = responses[each["response_a"]], responses[each["response_b"]]
        verdict = offline.compare(PAIR["instruction"], *sides, PAIR["rubric"])
        assert each["verdict"]["p_a"] == pytest.approx(verdict.p_a, abs=1e-3)


def test_bench_gives_each_method_its_own_pairs(server, tmp_path, capsys):
    file = write_rows(tmp_path / "pairs.jsonl", RECORDS[:4])
    flags = ["--methods", "in_full", "one_token", "scalar", "--backend-option", f"api_key={KEY}"]
    before = server.metric("latentgrm:verdicts_total")
    assert main(["bench", server.url, file, *flags, "--plot", str(tmp_path / "plot.png")]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(row["method"], row["pairs"]) for row in rows] == [("in_full", 2), ("one_token", 2)]
    assert server.metric("latentgrm:verdicts_total") - before == 4


def test_metrics_count_the_work(server, judge):
    names = ("verdicts", "rollouts", "latent_steps", "unfamiliar", "cap_hits")
    before = [server.metric(f"latentgrm:{name}_total") for name in names]
    verdicts = judge.compare_many(RECORDS[:5])
    grown = [server.metric(f"latentgrm:{name}_total") - old for name, old in zip(names, before, strict=True)]
    assert grown == [5, *(sum(getattr(each, name) for each in verdicts) for name in names[1:])]
    assert all(grown)


def test_openapi_describes_both_routes(http):
    schema = http.get("/openapi.json").json()
    for path, name in (("/v1/judge", "Judge"), ("/v1/rank", "Rank")):
        operation = json.dumps(schema["paths"][path]["post"])
        assert f"{name}Request" in operation and f"{name}Response" in operation
    models = schema["components"]["schemas"]
    assert models["JudgeRequest"]["properties"]["votes"]["default"] == 5
    assert "p_a" in models["Verdict"]["properties"]


def complete(client, prompt, latent, **options):
    extras = {"vllm_xargs": {"latent": 1, **latent}, "return_tokens_as_token_ids": True}
    return client.completions.create(
        model="judge", prompt=list(prompt), extra_body=extras | options.pop("extra_body", {}), **options
    )


def test_a_completion_holds_the_whole_rollout(client, awkward_judge):
    _, model, settings = awkward_judge
    prompt = PromptEncoder(task_tokenizer(), settings).encode(parse_pair(PAIR))
    latent = {"latent_min_steps": 20, "latent_noise_scale": 1, "latent_noise_key": 3}
    # Each of these would end an ordinary completion long before the label, and so would the end marker.
    stops = {"stop": ["e", "t", "a", " "], "extra_body": {"stop_token_ids": list(range(128))}}
    (choice,) = complete(client, prompt, latent, logprobs=settings.top_k, **stops).choices
    rows = [
        {int(name.removeprefix("token_id:")): value for name, value in row.items()}
        for row in choice.logprobs.top_logprobs
    ]
    steps = len(rows) - len(settings.closing_ids) - 1
    assert steps >= 20 and choice.finish_reason == "stop"
    assert [next(iter(row)) for row in rows[steps:-1]] == list(settings.closing_ids)
    log_odds = rows[-1][settings.label_ids[0]] - rows[-1][settings.label_ids[1]]
    assert choice.text.endswith("A" if log_odds > 0 else "B")

    # A row is a dictionary, with the placeholder first. Transformers gives back the order of the rest.
    thought = Trajectory.from_lists([], [], settings.top_k)
    for row in rows[:steps]:
        embed = model.get_input_embeddings()
        soft = (embed(thought.token_ids) * thought.weights[..., None]).sum(1)
        logits = model(inputs_embeds=torch.cat([embed(torch.tensor(prompt)), soft])[None]).logits[0, -1]
        token_ids = logits.topk(settings.top_k).indices.tolist()
        weights = [math.exp(row[token_id]) for token_id in token_ids]
        thought = Trajectory.from_lists(
            [*thought.token_ids.tolist(), token_ids], [*thought.weights.tolist(), weights], settings.top_k
        )
    request = RolloutRequest(
        prompt=prompt, max_steps=settings.max_steps, min_steps=20, noise_scale=1, noise_key=3
    )
    ended = choice.logprobs.token_logprobs[steps] == 0
    assert_matches_transformers(model, settings, request, Rollout(thought, (log_odds, 0.0), ended))


def test_chat_adds_the_start_marker_and_streams(client, offline, awkward_judge):
    message = PromptEncoder(task_tokenizer(), awkward_judge[2]).render(parse_pair(PAIR))
    request = {
        "model": "judge",
        "messages": [{"role": "user", "content": message}],
        "extra_body": {"vllm_xargs": {"latent": True, "latent_min_steps": 2, "latent_max_steps": 3}},
    }
    (choice,) = client.chat.completions.create(**request, logprobs=True, top_logprobs=2).choices
    labels = {each.token: each.logprob for each in choice.logprobs.content[-1].top_logprobs}
    (verdict,) = offline.compare_many([PAIR], trajectories=True, votes=1)
    (expected,) = (thought.log_odds for thought in verdict.thoughts if not thought.swapped)
    assert labels["A"] - labels["B"] == pytest.approx(expected, abs=1e-3)
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content


def test_samples_have_their_own_noise_and_seeds_share_none(client):
    def thoughts(seed):
        latent = {"latent_min_steps": 2, "latent_max_steps": 2, "latent_noise_scale": 1}
        choices = complete(client, random_prompt(9, 0), latent, n=3, seed=seed, logprobs=1).choices
        return [round(choice.logprobs.token_logprobs[0], 3) for choice in choices]

    assert thoughts(1) == thoughts(1)
    assert len({*thoughts(1), *thoughts(2)}) == 6


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0, "logprobs": 2}, {"seed": 4, "top_p": 0.9, "frequency_penalty": 0.5, "logprobs": 15}],
)
def test_ordinary_requests_are_unchanged_beside_latent_ones(server, client, options):
    def ordinary():
        (choice,) = client.completions.create(
            model="judge",
            prompt=list(random_prompt(9, 1)),
            max_tokens=5,
            extra_body={"ignore_eos": True},
            **options,
        ).choices
        return choice

    alone = ordinary()
    with endless_request(server):
        beside = ordinary()
        assert server.metric("vllm:num_requests_running") > 0
    assert beside.text == alone.text
    assert beside.logprobs.top_logprobs == [
        pytest.approx(row, abs=1e-4) for row in alone.logprobs.top_logprobs
    ]


def test_a_large_request_holds_up_no_other_and_ends_with_its_connection(server, http):
    finished = server.metric("vllm:request_success_total")
    with endless_request(server):
        wait_until(
            lambda: server.metric("vllm:request_success_total") > finished + 16
        )  # The votes have begun.
        finished = server.metric("vllm:request_success_total")
        assert http.post("/v1/judge", json={"pairs": [PAIR], "max_steps": 0}).is_success
        assert server.metric("vllm:request_success_total") - finished < 64  # Half of one pair's votes.
        assert server.metric("vllm:num_requests_waiting") <= 18
    assert len(http.post("/v1/judge", json={"pairs": RECORDS, **SHORT}).json()["verdicts"]) == len(RECORDS)


def completion_with(**latent):
    return {"model": "judge", "prompt": [5, 6], "vllm_xargs": latent}


RANKING = {"instruction": "Sort.", "rubric": "1. Sorted.", "responses": ["a", "b"]}
BAD_REQUESTS = [
    ("judge", {}, "pairs"),
    ("judge", {"pairs": PAIR}, "valid list"),
    ("judge", {"pairs": [PAIR, PAIR | {"response_a": 7}]}, "pairs.1.response_a"),
    ("judge", {"pairs": [PAIR | {"response_a": math.nan}]}, "response_a"),
    ("judge", {"pairs": [PAIR | {"response_a": [{"role": "narrator", "content": ""}]}]}, "narrator"),
    ("judge", {"pairs": [{"instruction": "x", "response_a": "y"}]}, "response_b"),
    ("judge", {"pairs": [PAIR | {"rubric": None}]}, "no rubric"),
    ("judge", {"pairs": [PAIR, PAIR | {"response_b": "long " * 300}]}, "pair 1: the prompt has"),
    ("judge", {"pairs": [PAIR | {"response_b": "x" * 10**7}]}, "the limit is 200 tokens"),
    ("judge", {"pairs": [PAIR] * 1025}, "at most 1024"),
    ("judge", {"pairs": [PAIR] * 300, "trajectories": True}, "pairs times votes"),
    ("judge", {"pairs": [PAIR], "votes": 65}, "votes must be"),
    ("judge", {"pairs": [PAIR], "votes": "5"}, "votes"),
    ("judge", {"pairs": [PAIR], "seed": math.nan}, "seed"),
    ("judge", {"pairs": [PAIR], "max_steps": 41}, "at most 40 steps"),
    ("judge", {"pairs": [PAIR], "vots": 3}, "vots"),
    ("judge", {"pairs": [PAIR], "explain": True}, "--interpreter"),
    ("reward/slime", {"prompt": "Pick.", "response": "Red.", "label": "It is red."}, "trained to grade"),
    ("grade", {"rows": [], "partial": True}, "not trained to grade"),
    ("rank", RANKING | {"responses": "ab"}, "responses"),
    ("rank", RANKING | {"responses": ["a"] * 513}, "at most 512"),
    ("rank", RANKING | {"responses": list(map(str, range(50))), "all_pairs": True}, "1,225 comparisons"),
    ("rank", RANKING | {"responses": list(map(str, range(110))), "trajectories": True}, "times votes"),
    ("rank", RANKING | {"responses": [*"abcdef", "long " * 300]}, "and 6: the prompt has"),
    ("rank", RANKING | {"responses": ["a", "long " * 300]}, "the prompt has"),
    ("completions", completion_with(_latent_state="forged"), "_latent_state"),
    ("completions", completion_with(latent=0, _latent_state=[1]), "_latent_state"),
    ("completions", completion_with(latent_max_steps=3), "latent: Field required"),
    ("completions", completion_with(latent=1, latent_steps=3), "latent_steps"),
    ("completions", completion_with(latent=1, latent_max_steps="3"), "latent_max_steps"),
    ("completions", completion_with(latent=1, latent_max_steps=41), "at most 40 steps"),
    ("completions", completion_with(latent=1, latent_min_steps=2**63), "at most 40 steps"),
    ("completions", completion_with(latent=1, latent_noise_scale=math.nan), "latent_noise_scale"),
    ("completions", completion_with(latent=1, latent_quiet=1), "latent_quiet"),
    ("completions", completion_with(latent=1, latent_noise_key=2**32), "latent_noise_key"),
    ("completions", completion_with(latent=1, latent_prefix_ids=[1] * 10), "10 values each"),
    (
        "completions",
        completion_with(latent=1, latent_prefix_ids=[10**6] * 10, latent_prefix_weights=[0.1] * 10),
        "vocabulary",
    ),
    (
        "completions",
        completion_with(latent=1, latent_prefix_ids=[1] * 10, latent_prefix_weights=[math.inf] * 10),
        "latent_prefix_weights",
    ),
    ("completions", completion_with(latent=1) | {"prompt": [5] * 480}, "max_model_len"),
    ("completions", completion_with(latent=1) | {"logit_bias": {"5": 1}}, "logit_bias"),
    ("completions", completion_with(latent=1) | {"prompt_logprobs": 0}, "prompt_logprobs"),
]


@pytest.mark.parametrize(("route", "body", "cause"), BAD_REQUESTS, ids=[cause for *_, cause in BAD_REQUESTS])
def test_a_bad_request_is_refused_by_name_and_the_engine_lives(http, route, body, cause):
    response = http.post(f"/v1/{route}", content=json.dumps(body))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert http.post("/v1/judge", json={"pairs": [PAIR], "max_steps": 0}).is_success


def test_broken_and_oversized_bodies(http):
    assert http.post("/v1/judge", content='{"pairs": [').status_code == 400
    assert http.post("/v1/judge", content="[" * 10**5).status_code == 400
    for content in (b" " * (65 << 20), (b" " * 2**20 for _ in range(65))):
        response = http.post("/v1/judge", content=content)
        assert response.status_code == 413 and "64 MiB" in response.text


def test_the_client_names_the_bad_pair_in_the_callers_list(judge):
    records = [*RECORDS[:11], PAIR | {"response_a": "long " * 300}]
    with pytest.raises(InputError, match=r"^pair 11: the prompt has [\d,]+ tokens; the limit is 200"):
        judge.compare_many(records)
    assert [each.truncated for each in judge.compare_many(records, truncate=True)] == [False] * 11 + [True]
    assert [isinstance(each, InputError) for each in judge.compare_each(records)] == [False] * 11 + [True]
    assert (judge.source.info.max_prompt_tokens, judge.source.info.identity) == (200, judge.source.identity)
    with pytest.raises(InputError, match="this judge takes at most"):
        judge.compare_each(records, max_steps=10**6)


def test_the_key_guards_the_routes_and_reaches_no_log(server, http, monkeypatch):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        paths = stranger.get("/openapi.json").json()["paths"]
        posts = {path for path, methods in paths.items() if "post" in methods} - {"/ping"}
        assert posts > {"/v1/judge", "/v1/rank", "/invocations"}
        assert {stranger.post(path, json={}).status_code for path in posts} == {401}
        assert stranger.get("/health").is_success
    assert http.post("/invocations", json=completion_with(latent=1, latent_max_steps=0)).is_success
    with pytest.raises(InputError, match=r"401.*LATENTGRM_API_KEY") as refusal:
        LatentJudge.from_pretrained(server.url, api_key="wrong-key").compare_many([PAIR])
    assert "wrong-key" not in str(refusal.value)
    monkeypatch.setenv("LATENTGRM_API_KEY", KEY)
    assert LatentJudge.from_pretrained(f"{server.url}/v1/", **SHORT).compare_many([PAIR])[0].rollouts
    assert KEY not in server.log.read_text()


def test_the_server_listens_on_loopback_only(server):
    sockets = [each for process in server.processes() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_file_survives_a_killed_server(server, offline, tmp_path, monkeypatch):
    records = [record | {"id": index} for index, record in enumerate(generate_records(400, seed=6))]
    source, output = tmp_path / "pairs.jsonl", tmp_path / "verdicts.jsonl"
    source.write_text("".join(json.dumps(record) + "\n" for record in records))
    monkeypatch.setenv("LATENTGRM_API_KEY", KEY)
    command = [sys.executable, "-m", "latentgrm", "judge", server.url, source, "-o", output, "--votes=1"]
    command += ["--max-steps=3", "--backend-option", "retries=1"]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first_run:
        wait_until(lambda: output.exists() and output.read_text().count("\n") >= 20)
        server.kill()
        complaint = first_run.communicate(timeout=120)[1]
    saved = output.read_text()
    assert first_run.returncode == 1 and "gave up on" in complaint and "Traceback" not in complaint
    assert 20 <= saved.count("\n") < len(records)

    server.start()
    subprocess.run(command, check=True, timeout=300)
    assert output.read_text().startswith(saved)
    assert server.metric("latentgrm:verdicts_total") == len(records) - saved.count("\n")
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["id"] for row in rows] == list(range(len(records)))
    expected = offline.compare_many(records[::20], votes=1, min_steps=0)
    assert [row["p_a"] for row in rows[::20]] == pytest.approx([each.p_a for each in expected], abs=1e-3)
