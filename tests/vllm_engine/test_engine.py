"""The plugin in a real engine, against Transformers."""

from dataclasses import replace
from itertools import permutations

import pytest
import torch

from latentgrm import InputError, LatentJudge
from latentgrm.data.task import generate_records
from latentgrm.judging.plan import RolloutRequest
from latentgrm.latent import Trajectory
from tests.vllm_engine import harness, remote
from tests.vllm_engine.parity import (
    KNOWN,
    SMALL_ENGINE,
    assert_matches_transformers,
    check_rollouts,
    crowding_requests,
    random_latents,
    random_prompt,
    varied_requests,
)


@pytest.fixture(scope="module")
def engine(awkward_judge):
    with harness.engine(awkward_judge[0], **SMALL_ENGINE) as call:
        yield call


@pytest.fixture
def check(engine, awkward_judge):
    return lambda requests: check_rollouts(engine, *awkward_judge[1:], requests)


@pytest.fixture
def settings(awkward_judge):
    return awkward_judge[2]


def test_every_step_matches_transformers(check, settings):
    requests = varied_requests(settings, 80)
    rollouts, _ = check(requests)
    outcomes = list(zip(requests, rollouts, strict=True))
    assert any(made.ended and 0 < len(made.trajectory) < asked.max_steps for asked, made in outcomes)
    assert any(not made.ended and len(made.trajectory) == settings.max_steps for made in rollouts)
    assert any((made.trajectory.token_ids[:, 0] == settings.end_id).any() for made in rollouts)


def test_preempted_rollouts_resume_with_their_latents(check, settings):
    _, counters = check(crowding_requests(settings))
    assert counters["vllm:num_preemptions"] >= 3


def test_votes_that_read_their_prompt_together_match_transformers(engine, awkward_judge, settings):
    votes = [replace(each, prompt=each.prompt * 2) for each in crowding_requests(settings)]  # Past a block.
    requests = [*votes, *varied_requests(settings, 30)]
    _, counters = check_rollouts(
        lambda *call: engine(remote.with_votes_in_groups, *call), *awkward_judge[1:], requests
    )
    assert counters["grouped"] > 20 and counters["with_prefill"] and counters["vllm:num_preemptions"]


def test_resuming_at_any_step_changes_nothing(engine, awkward_judge, settings):
    """The cache is emptied under the rollout each time: in mid-thought, and among the closing tokens."""
    request = RolloutRequest(prompt=random_prompt(14, 0), min_steps=4, max_steps=4, noise_scale=1.0)
    (rollout,), counters = check_rollouts(
        lambda *call: engine(remote.with_preemption, 1, *call), *awkward_judge[1:], [request]
    )
    assert counters["vllm:num_preemptions"] == len(rollout.trajectory) + len(settings.closing_ids)


@pytest.mark.parametrize("given", [True, False])
def test_placeholders_in_the_prefix_cache_poison_nothing(engine, check, awkward_judge, settings, given):
    """Latents and real tokens that spell the same ids must never share a block, whichever came first."""
    latents = random_latents(32, settings, seed=1) if given else None
    thinking = RolloutRequest(prompt=random_prompt(40, seed=7), min_steps=32, max_steps=32, prefix=latents)
    spelled = engine(remote.token_ids_in_engine, thinking)[:70]
    (made,), _ = check([thinking])
    (token,) = engine(remote.greedy_tokens, spelled, 1)
    assert token == awkward_judge[1](torch.tensor([spelled])).logits[0, -1].argmax()

    # The same placeholders with other weights, and as text. Only the prompt's first block is theirs to reuse.
    sharper = Trajectory(made.trajectory.token_ids, (20 * made.trajectory.weights).softmax(-1))
    reweighted, as_text = replace(thinking, prefix=sharper), RolloutRequest(prompt=spelled, max_steps=0)
    for first, second in permutations([thinking, reweighted, as_text], 2):
        assert engine(remote.token_ids_in_engine, second)[:70] == spelled
        check([first])
        assert check([second])[1]["vllm:prefix_cache_hits"] == 32


def test_rollouts_are_unchanged_beside_ordinary_requests(engine, awkward_judge):
    prompt = random_prompt(5, seed=0)
    requests = [RolloutRequest(prompt=prompt, min_steps=steps, max_steps=steps) for steps in (0, 2, 8)]
    for request, rollout in zip(
        requests, engine(remote.roll_beside_ordinary_requests, requests), strict=True
    ):
        assert_matches_transformers(*awkward_judge[1:], request, rollout)


def test_continuing_a_thought_reuses_its_cache(check, settings):
    """A hit on blocks of latents also shows that the trajectory came back to the last bit."""
    first = RolloutRequest(prompt=random_prompt(50, seed=9), min_steps=20, max_steps=20)
    (made,), _ = check([first])
    _, counters = check([replace(first, max_steps=30, prefix=made.trajectory)])
    assert counters["vllm:prefix_cache_hits"] == 64


def test_verdicts_equal_those_on_transformers(engine, awkward_judge):
    records = [*generate_records(12, seed=3), KNOWN]
    reference = LatentJudge.from_pretrained(awkward_judge[0])
    short = {"min_steps": 2, "max_steps": 3}  # An untrained judge amplifies rounding with every step.
    for options in (short | {"votes": 2}, short | {"protocol": "paper"}, {"max_steps": 0}):
        verdicts = engine(remote.compare_many, records, options)
        for verdict, expected in zip(verdicts, reference.compare_many(records, **options), strict=True):
            assert replace(verdict, p_a=pytest.approx(verdict.p_a, abs=1e-3)) == expected


def test_a_failed_run_leaves_the_engine_empty(engine, check, settings):
    good = RolloutRequest(prompt=random_prompt(9, 0), max_steps=5)
    with pytest.raises(InputError, match="max_model_len is 256"):
        check([good, replace(good, prompt=random_prompt(250, 0))])
    foreign = Trajectory(torch.full((1, settings.top_k), 10**6), torch.ones(1, settings.top_k))
    with pytest.raises(InputError, match="vocabulary"):
        check([good, replace(good, prefix=foreign)])
    assert engine(remote.unfinished_after_interrupt, [good] * 3) == 0
    check([good])


def test_rows_that_pad_a_batch_are_written_anew_each_step(engine, awkward_judge):
    expected = awkward_judge[1].get_input_embeddings().weight[5:9]
    assert engine(remote.padded_inputs) == expected.tolist()
