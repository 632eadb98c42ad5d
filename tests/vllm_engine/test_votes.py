"""Votes that read their prompt together get what each would alone. On a GPU, with the real kernels."""

import random
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vllm_patch.votes.groups import VoteGroups, attend_in_groups, group_votes

BLOCK, WIDTH, HEADS, SIZE = 16, 12, (8, 2), 64


def flash_by_definition(
    q, k, v, cu_seqlens_q, max_seqlen_q, seqused_k, block_table, out=None, causal=False, **_
):
    out, lse = q.clone() if out is None else out, q.new_zeros(q.shape[1], len(q))
    for (first, stop), length, blocks in zip(
        pairwise(cu_seqlens_q.tolist()), seqused_k, block_table, strict=True
    ):
        assert stop - first <= max_seqlen_q
        keys, values = (
            each[blocks].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // k.shape[2], 1)
            for each in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[first:stop], keys) / q.shape[2] ** 0.5
        if causal:
            hidden = torch.ones_like(scores, dtype=torch.bool).triu(int(length) - (stop - first) + 1)
            scores = scores.masked_fill(hidden, -torch.inf)
        out[first:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        lse[:, first:stop] = scores.logsumexp(-1)
    return out, lse


def merge_by_definition(output, first, first_lse, second, second_lse):
    share = (first_lse - second_lse).sigmoid().T[..., None]
    output.copy_(share * first + (1 - share) * second)


def kernels(device):
    if device == "cpu":
        return flash_by_definition, merge_by_definition, torch.float32
    if not (torch.cuda.is_available() and find_spec("vllm") and torch.cuda.get_device_capability()[0] == 9):
        pytest.skip("needs vLLM on a Hopper GPU")
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    return partial(flash_attn_varlen_func, fa_version=3), merge_attn_states, torch.bfloat16


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("prefills", [[], [30, 7]])
def test_groups_equal_attention_for_each_vote(device, prefills):
    flash, merge, dtype = kernels(device)
    draw, blocks = random.Random(0), iter(range(10**6))
    torch.manual_seed(0)
    keys, prompts, lengths, table = [], [], [], []
    for key, votes in enumerate([5, 1, 2, 35, 1, 3]):
        prompt = 9 if votes == 3 else draw.randint(BLOCK, 100)
        common = [next(blocks) for _ in range(prompt // BLOCK)]
        for _ in range(votes):
            keys.append(key), prompts.append(prompt), lengths.append(prompt + draw.randint(1, 80))
            table.append(common + [next(blocks) for _ in range(WIDTH - len(common))])
    table += [[next(blocks) for _ in range(WIDTH)] for _ in prefills]
    counts, lengths = [1] * len(keys) + prefills, lengths + [count + 20 for count in prefills]
    starts, lengths, table = (
        torch.tensor(each, dtype=torch.int32, device=device)
        for each in ([0, *accumulate(counts)], lengths, table)
    )
    k, v = torch.randn(2, next(blocks), BLOCK, HEADS[1], SIZE).to(device, dtype)
    query = torch.randn(sum(counts), HEADS[0], SIZE).to(device, dtype)
    shared = VoteGroups(64, BLOCK, query.device).prepare(
        np.array(keys), np.array(prompts), lengths, table, False
    )
    sizes = {"max_query_len": max(counts), "max_seq_len": BLOCK * WIDTH, "num_actual_tokens": len(query)}
    batch = SimpleNamespace(
        shared_prompts=shared, query_start_loc=starts, max_num_splits=32 * (not prefills), **sizes
    )
    attend_in_groups(partial(flash, k=k, v=v), merge, query, output := torch.empty_like(query), batch)
    plain = query.float(), k.float(), v.float(), starts, max(counts), lengths, table
    expected, _ = flash_by_definition(*plain, causal=True)
    torch.testing.assert_close(output.float(), expected, atol=1e-5 if device == "cpu" else 0.02, rtol=0)
    assert shared.query_starts.diff()[:9].tolist() == [5, 1, 2, 16, 16, 3, 1, 3, 0]
    assert (shared.prompt_lengths[:9] > 0).tolist() == [1, 0, 1, 1, 1, 1, 0, 0, 0]


def test_only_neighbours_with_one_prompt_share():
    starts, shared = group_votes(np.array([7, 7, 8, 7, 9, 9]), np.array([4, 4, 4, 4, 0, 2]))
    assert (starts.tolist(), shared.tolist()) == ([0, 2, 3, 4, 5, 6, 6], [4, 4, 0, 0, 0, 0])
    lone = np.arange(3), np.full(3, 40), torch.full((3,), 50), torch.zeros(3, 4, dtype=torch.int32)
    assert VoteGroups(4, BLOCK, torch.device("cpu")).prepare(*lone, always=False) is None
