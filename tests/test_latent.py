import math

import pytest
import torch

from latentgrm.latent import (
    Trajectory,
    gumbel_noise,
    label_logits,
    latent_step,
    latents_from_bytes,
    latents_to_bytes,
    mix,
    packed_step_bytes,
    should_stop,
    top_k_weights,
)

LOGITS = torch.tensor([0.0, 2.0, -9.0, 1.5, 1.0])


def steps_from(logits, rows, noise_scale, **settings):
    keys, zeros = torch.arange(rows), torch.zeros(rows, dtype=torch.long)
    return latent_step(logits.expand(rows, -1), keys, zeros, zeros + noise_scale, top_k=3, **settings)


def test_without_noise_a_step_is_the_softmax_over_the_top_k():
    step = steps_from(LOGITS.bfloat16(), 1, 0.0, end_id=3)
    total = math.exp(2) + math.exp(1.5) + math.exp(1)
    assert step.token_ids.tolist() == [[1, 3, 4]]
    assert step.weights[0].tolist() == pytest.approx([math.exp(x) / total for x in (2, 1.5, 1)])


def test_noise_never_decides_whether_a_latent_judge_stops():
    assert steps_from(LOGITS, 500, 1.0, end_id=1).wants_to_stop.all()
    assert not steps_from(LOGITS, 500, 1.0, end_id=3).wants_to_stop.any()


def test_an_explicit_judge_samples_one_token_from_the_top_k():
    step = steps_from(LOGITS, 20_000, 1.0, end_id=3, explicit=True)
    assert step.weights.unique().tolist() == [0, 1]
    assert step.weights.mean(0) == pytest.approx(LOGITS[[1, 3, 4]].softmax(0), abs=0.015)
    assert torch.equal(step.wants_to_stop, step.weights[:, 1].bool())


@pytest.mark.parametrize("varied", range(3))
def test_noise_is_standard_gumbel_and_independent_along_keys_steps_and_tokens(varied):
    inputs = [torch.full((50_000,), value) for value in (2**32 - 1, 3, 151_000)]
    inputs[varied] = torch.arange(50_000)
    noise = gumbel_noise(inputs[0], inputs[1], inputs[2][:, None])[:, 0]
    quantiles = (-(-noise).exp()).exp().sort().values
    assert (quantiles - torch.linspace(0, 1, len(noise))).abs().max() < 0.01
    assert abs(torch.corrcoef(torch.stack([noise[1:], noise[:-1]]))[0, 1]) < 0.02


def test_noise_follows_the_token_and_not_its_rank_or_row():
    keys, steps, token_ids = torch.tensor([5, 6]), torch.tensor([1, 2]), torch.tensor([[1, 2, 3], [4, 5, 6]])
    noise = gumbel_noise(keys, steps, token_ids)
    assert torch.equal(gumbel_noise(keys.flip(0), steps.flip(0), token_ids.flip(0, 1)), noise.flip(0, 1))


def test_stopping_keeps_within_the_bounds():
    steps, bounds = torch.arange(6), (torch.tensor(2), torch.tensor(4))
    assert should_stop(torch.tensor(True), steps, *bounds).tolist() == [False] * 2 + [True] * 4
    assert should_stop(torch.tensor(False), steps, *bounds).tolist() == [False] * 4 + [True] * 2


def test_mixing_sums_in_float32_and_returns_the_models_dtype():
    torch.manual_seed(0)
    embed = torch.nn.Embedding(9, 4, dtype=torch.bfloat16)
    token_ids, weights = torch.randint(9, (2, 5, 3)), torch.rand(2, 5, 3).softmax(-1)
    exact = torch.einsum("bnk,bnkh->bnh", weights.double(), embed.weight.double()[token_ids])
    assert torch.equal(mix(embed, token_ids, weights), exact.bfloat16())


def test_log_odds_favour_the_first_label():
    assert label_logits(LOGITS, (1, 4)).tolist() == [1, 0]


def test_trajectories_slice_by_step_and_may_be_empty():
    trajectory = Trajectory.from_lists([[1, 2], [3, 4]], [[0.5, 0.5], [1.0, 0.0]], top_k=2)
    assert trajectory[1:].token_ids.tolist() == [[3, 4]]
    assert Trajectory.from_lists([], [], top_k=2).weights.shape == (0, 2)


def test_the_search_by_blocks_finds_the_likeliest_tokens():
    logits = torch.randn(3, 7, 4096, generator=torch.Generator().manual_seed(0))
    logits[0, :, 100:112] += 9  # All ten in one block.
    token_ids, log_weights = top_k_weights(logits.requires_grad_(), 10)
    expected = logits.topk(10)
    assert torch.equal(token_ids, expected.indices)
    assert torch.equal(log_weights, expected.values.log_softmax(-1))
    assert torch.autograd.grad(log_weights[..., 0].sum(), logits)[0].count_nonzero() == 3 * 7 * 10


def test_packed_latents_are_cut_and_joined_as_bytes():
    token_ids, weights = torch.arange(12).view(4, 3) * 2**27, torch.rand(4, 3)
    packed = latents_to_bytes(token_ids[:1], weights[:1]) + latents_to_bytes(token_ids[1:], weights[1:])
    rest = latents_from_bytes(packed[2 * packed_step_bytes(3) :], 3)
    assert torch.equal(rest.token_ids, token_ids[2:]) and torch.equal(rest.weights, weights[2:])
    assert len(latents_from_bytes(b"", 3)) == 0
