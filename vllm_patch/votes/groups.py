"""Attention in which the votes on a prompt read its keys and values once. It imports no vLLM.

vLLM shares the prompt's blocks among votes, but each still reads them, and that is most of a decode step.
Here neighbouring votes are the queries of one sequence over the prompt's whole blocks. Each then attends to
its own few blocks, and the two parts are merged by their log-sum-exps.

Shapes: R is the requests in a batch, D the first of them, which have one token each, and W the block table.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentgrm.latent import upload

FEWEST_ROWS = 64
"""In a smaller batch, the further kernels cost more than the reading that they save."""
_MOST_VOTES = 16
"""In one group. A CUDA graph needs a fixed bound."""


class SharedPrompts(NamedTuple):
    """There are D groups, so that a CUDA graph's shapes are fixed. The last ones may be empty."""

    query_starts: Tensor  # [D + 1]
    prompt_lengths: Tensor  # [D]
    prompt_blocks: Tensor  # [D, W]
    own_lengths: Tensor  # [R]
    own_blocks: Tensor  # [R, W]


def group_votes(keys: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each row's prompt key and shareable blocks: where groups start [D + 1], and what a row shares."""
    rows = np.arange(len(keys))
    follows = np.append(False, (keys[1:] == keys[:-1]) & (blocks[1:] == blocks[:-1]))
    follows &= (rows - np.maximum.accumulate(np.where(follows, 0, rows))) % _MOST_VOTES != 0
    starts = np.full(len(keys) + 1, len(keys))
    starts[: (~follows).sum()] = rows[~follows]
    return starts, blocks * (follows | np.append(follows[1:], False))


class VoteGroups:
    """Its tensors stay at one address, where CUDA graphs find them."""

    def __init__(self, max_requests: int, block_size: int, device: torch.device) -> None:
        self.block_size, self._max_requests, self._device = block_size, max_requests, device
        self._counts = torch.zeros(3, max_requests + 1, dtype=torch.int32, device=device)
        self._tables: dict[int, Tensor] = {}

    def prepare(
        self, keys: np.ndarray, prompt_tokens: np.ndarray, seq_lens: Tensor, block_table: Tensor, always: bool
    ) -> SharedPrompts | None:
        """`keys` and `prompt_tokens` are [D]. None if no row shares anything, unless `always`."""
        starts, shared = group_votes(keys, prompt_tokens // self.block_size)
        if not (always or shared.any()):
            return None
        (requests, width), rows = block_table.shape, len(keys)
        host = np.zeros((4, requests + 1), np.int64)
        host[0, : rows + 1], host[1, :rows] = starts, np.append(shared, 0)[starts[:-1]] * self.block_size
        host[2, :rows], host[3, :rows] = starts[:-1].clip(max=rows - 1), shared
        query_starts, prompt_lengths, leaders, skipped = upload(torch.from_numpy(host), self._device)
        if width not in self._tables:
            self._tables[width] = block_table.new_zeros(2, self._max_requests, width)
        counts, tables = self._counts, self._tables[width]
        made = SharedPrompts(
            counts[0, : rows + 1],
            counts[1, :rows],
            tables[0, :rows],
            counts[2, :requests],
            tables[1, :requests],
        )
        made.query_starts.copy_(query_starts[: rows + 1])
        made.prompt_lengths.copy_(prompt_lengths[:rows])
        made.own_lengths.copy_(seq_lens - skipped[:-1] * self.block_size)
        columns = (skipped[:-1, None] + torch.arange(width, device=self._device)).clamp(max=width - 1)
        torch.index_select(block_table, 0, leaders[:rows], out=made.prompt_blocks)
        torch.gather(block_table, 1, columns, out=made.own_blocks)
        return made


def attend_in_groups(
    flash: Callable[..., Any], merge: Callable[..., None], query: Tensor, output: Tensor, batch: Any
) -> None:
    """`flash` is bound to the layer's cache. `batch` is vLLM's attention metadata, with `shared_prompts`."""
    shared, tokens = batch.shared_prompts, batch.num_actual_tokens
    flash, rows = (
        partial(flash, max_seqlen_k=batch.max_seq_len, return_softmax_lse=True),
        len(shared.prompt_lengths),
    )
    prompt_part, prompt_lse = flash(
        q=query[:rows],
        cu_seqlens_q=shared.query_starts,
        max_seqlen_q=_MOST_VOTES,
        seqused_k=shared.prompt_lengths,
        block_table=shared.prompt_blocks,
        num_splits=1,
    )
    _, own_lse = flash(
        q=query[:tokens],
        out=output[:tokens],
        cu_seqlens_q=batch.query_start_loc,
        max_seqlen_q=batch.max_query_len,
        seqused_k=shared.own_lengths,
        block_table=shared.own_blocks,
        num_splits=batch.max_num_splits,
        causal=True,
    )
    merge(output[:rows], prompt_part, prompt_lse, output[:rows], own_lse[:, :rows].contiguous())
