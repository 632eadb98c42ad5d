"""Other engines than the default tests share. Each case starts its own."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from latentgrm import LatentJudge
from latentgrm.data.task import generate_records
from latentgrm.judging.plan import RolloutRequest
from tests.reference import plain_rollout
from tests.tiny import random_backbone, task_tokenizer
from tests.vllm_engine import harness, remote
from tests.vllm_engine.parity import (
    SMALL_ENGINE,
    check_rollouts,
    crowding_requests,
    random_prompt,
    roll,
    save_awkward_judge,
    varied_requests,
)

pytestmark = pytest.mark.slow

SHORT_THOUGHTS = [
    RolloutRequest(prompt=random_prompt(29, key), min_steps=5, max_steps=5, noise_scale=1.0, noise_key=key)
    for key in range(8)
]


def check_engine(call, model, settings):
    check_rollouts(call, model, settings, varied_requests(settings, 24))
    _, counters = check_rollouts(call, model, settings, crowding_requests(settings))
    assert counters["vllm:num_preemptions"] > 0
    return check_rollouts(call, model, settings, SHORT_THOUGHTS)[0]


@pytest.fixture(scope="module")
def one_worker(awkward_judge):
    with harness.engine(awkward_judge[0], **SMALL_ENGINE) as call:
        return check_rollouts(call, *awkward_judge[1:], SHORT_THOUGHTS)[0]


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        pytest.param({}, {"tensor_parallel_size": 2}, id="tensor parallelism"),
        pytest.param({"STANDINS_ASYNC": "1"}, {}, id="async scheduling"),
        pytest.param({"STANDINS_TRITON": "1"}, {}, id="triton kernels"),
        pytest.param(
            {"STANDINS_COMPILE": "1"}, {"enable_prefix_caching": False}, id="compiled, no prefix cache"
        ),
    ],
)
def test_trajectories_are_those_of_one_plain_worker(awkward_judge, one_worker, variables, options):
    folder, model, settings = awkward_judge
    with harness.engine(folder, variables, **SMALL_ENGINE, **options) as call:
        assert call(remote.scheduler_name).startswith("Async") == ("STANDINS_ASYNC" in variables)
        rollouts = check_engine(call, model, settings)
        if "STANDINS_ASYNC" in variables:
            # Emptying the cache drops outputs that are still on their way. Every third step leaves progress.
            def interrupted(*args):
                return call(remote.with_preemption, 3, *args)

            assert check_rollouts(interrupted, model, settings, SHORT_THOUGHTS[:1])[1]["vllm:num_preemptions"]
    for made, expected in zip(rollouts, one_worker, strict=True):
        assert torch.equal(made.trajectory.token_ids, expected.trajectory.token_ids)
        assert torch.allclose(made.trajectory.weights, expected.trajectory.weights, atol=1e-4)
        assert made.log_odds == pytest.approx(expected.log_odds, abs=1e-3)


@pytest.mark.parametrize(
    ("architecture", "shape", "settings"),
    [
        ("llama", {}, {"reasoning": "explicit"}),
        ("llama", {"tie_word_embeddings": True}, {}),
        ("qwen2", {}, {"top_k": 24}),
        ("mistral", {"sliding_window": 40}, {"top_k": 1}),
    ],
)
def test_backbones_and_settings(awkward_judge, tmp_path, architecture, shape, settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(task_tokenizer()), "eos_token_id": task_tokenizer().eos_token_id}
    config = AutoConfig.for_model(
        architecture, num_hidden_layers=2, initializer_range=0.07, **sizes | tokens | shape
    )
    model, settings = save_awkward_judge(tmp_path, AutoModelForCausalLM.from_config(config), **settings)
    with harness.engine(tmp_path, **SMALL_ENGINE) as call:
        check_engine(call, model, settings)


def test_labels_that_bfloat16_would_round_together_are_told_apart(awkward_judge, tmp_path):
    model, (label_a, label_b) = random_backbone(tie_word_embeddings=False), awkward_judge[2].label_ids
    rows = model.get_output_embeddings().weight.data
    rows[label_a, 0], rows[label_b] = 2**-10, rows[label_a]
    rows[label_b, 0] = 0
    model, settings = save_awkward_judge(tmp_path, model)
    requests = [RolloutRequest(prompt=random_prompt(9, seed), max_steps=0) for seed in range(16)]
    with harness.engine(tmp_path, dtype="bfloat16", **SMALL_ENGINE) as call:
        log_odds = [rollout.log_odds for rollout in call(roll, requests)[0]]
    assert log_odds == pytest.approx(
        [plain_rollout(model, settings, each).log_odds for each in requests], abs=1e-4
    )
    assert all(log_odds)


def test_a_data_parallel_server_uses_both_engines(awkward_judge, tmp_path):
    records, options = list(generate_records(24, seed=1)), {"min_steps": 2, "max_steps": 3, "votes": 2}
    # With this variable set to anything, vLLM lets CPU workers share a NUMA node.
    flags, variables = ("--data-parallel-size", "2"), {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with harness.server(awkward_judge[0], tmp_path / "log", *flags, **variables) as server:
        verdicts = LatentJudge.from_pretrained(server.url).compare_many(records, **options)
        assert server.metric("latentgrm:verdicts_total") == len(records)
        assert all(server.metric("vllm:generation_tokens_total", engine=engine) for engine in "01")
    expected = LatentJudge.from_pretrained(awkward_judge[0]).compare_many(records, **options)
    assert [each.p_a for each in verdicts] == pytest.approx([each.p_a for each in expected], abs=1e-3)


@pytest.mark.slow
def test_bench_starts_a_stock_and_a_pooling_engine_beside_the_judges(awkward_judge, tmp_path):
    command = [sys.executable, "-m", "latentgrm", "bench", awkward_judge[0], "--backend=vllm", "--pairs=2"]
    command += ["--repeats=1", "--explicit-tokens=3", "--methods", "one_token", "scalar", "explicit_votes"]
    lines = subprocess.check_output(
        command, cwd=tmp_path, env=harness.cpu_environment(), text=True
    ).splitlines()
    steps = {row["method"]: row["steps_per_pair"] for row in map(json.loads, lines)}
    assert steps == {"one_token": 0, "scalar": 0, "explicit_votes": 15}
