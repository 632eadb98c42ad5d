"""One forward pass over many rows without padding, where a row may have side branches.

A row's trunk is causal. A branch sees the beginning of the trunk and its own earlier tokens, and nothing
sees the branch. The encoder's slots and Stage 2's early read-outs are branches. Only branches need a
mask, so trunks run on the causal attention kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from latentgrm.errors import InputError
from latentgrm.judging.transformers_backend.decoder import evaluating
from latentgrm.latent import upload
from latentgrm.training.modeling.attention import Layout, attend
from latentgrm.training.modeling.backbones import check_backbone

SOFT = -1
"""Stands, among token ids, for an embedding that the caller supplies."""

_ATTENTION = "latentgrm_packed"


class Branch(NamedTuple):
    token_ids: Sequence[int]
    reach: int
    """How many tokens of the trunk it sees. Its positions follow the last of them."""


@dataclass(frozen=True)
class PackedRow:
    trunk: Sequence[int]
    branches: Sequence[Branch] = ()
    trunk_positions: Sequence[int] | None = None

    def token_ids(self) -> list[int]:
        return [*self.trunk, *chain.from_iterable(branch.token_ids for branch in self.branches)]

    def positions(self) -> list[int]:
        positions = list(self.trunk_positions or range(len(self.trunk)))
        for branch in self.branches:
            first = positions[branch.reach - 1] + 1
            positions.extend(range(first, first + len(branch.token_ids)))
        return positions

    def branch_mask(self) -> Tensor | None:
        """[branch tokens, all tokens], true where attention is allowed."""
        if not self.branches:
            return None
        per_token = [
            (index, branch.reach) for index, branch in enumerate(self.branches) for _ in branch.token_ids
        ]
        owner, reach = torch.tensor(per_token).unbind(1)
        sees_trunk = torch.arange(len(self.trunk)) < reach[:, None]
        return torch.cat([sees_trunk, (owner == owner[:, None]).tril()], dim=1)


def use_packed_attention(model: Any) -> None:
    """Prepare a model for `hidden_states`. Its ordinary calls then run as under SDPA."""
    check_backbone(model.config)
    with evaluating(model):
        token_ids = torch.ones(1, 1, dtype=torch.long, device=model.device)
        plain_logits = model.get_output_embeddings()(model.get_decoder()(token_ids).last_hidden_state)
        if not torch.allclose(model(token_ids).logits.float(), plain_logits.float(), rtol=1e-3, atol=1e-4):
            raise InputError("Backbones whose logits are capped or rescaled cannot be trained.")
    AttentionInterface.register(_ATTENTION, attend)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    model.config._attn_implementation = _ATTENTION


def hidden_states(model: Any, rows: Sequence[PackedRow], soft: Tensor) -> list[Tensor]:
    """Each row's last hidden states [tokens, H]: trunk, then branches. `soft` [n, H] fills `SOFT` ids."""
    ids = [row.token_ids() for row in rows]
    layout = Layout(list(map(len, ids)), soft.device, [row.branch_mask() for row in rows])
    return _forward(model, ids, [row.positions() for row in rows], soft, layout)


def hidden_states_after(
    model: Any, prompts: Sequence[Sequence[int]], rests: Sequence[Sequence[int]], soft: Tensor
) -> list[Tensor]:
    """Hidden states of each rest, following its prompt. No gradient passes through the prompts."""
    past = Layout(list(map(len, prompts)), soft.device, keeps_states=True)
    with torch.no_grad():
        _forward(model, prompts, [range(length) for length in past.lengths], soft[:0], past)
    spans = [range(len(prompt), len(prompt) + len(rest)) for prompt, rest in zip(prompts, rests, strict=True)]
    return _forward(model, rests, spans, soft, Layout(list(map(len, rests)), soft.device, past=past))


def _forward(
    model: Any,
    ids: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    soft: Tensor,
    layout: Layout,
) -> list[Tensor]:
    flat_ids, flat_positions = (
        torch.from_numpy(np.fromiter(chain.from_iterable(lists), np.int64)) for lists in (ids, positions)
    )
    flat_ids, flat_positions, soft_places = (
        upload(each, soft.device)
        for each in (flat_ids.clamp(min=0), flat_positions, (flat_ids == SOFT).nonzero()[:, 0])
    )
    embeddings = model.get_input_embeddings()(flat_ids)
    soft = soft.to(embeddings.dtype).reshape(len(soft_places), embeddings.shape[1])
    embeddings = embeddings.index_copy(0, soft_places, soft)
    output = model.get_decoder()(
        inputs_embeds=embeddings[None],
        position_ids=flat_positions[None],
        attention_mask=flat_ids.new_ones(1, 1, 1, 1, dtype=torch.bool),  # Any 4D mask stops one being built.
        use_cache=False,
        packed_layout=layout,
    )
    if not layout.was_used:
        raise InputError(f"{model.config.model_type} backbones do not use Transformers' attention interface.")
    return list(output.last_hidden_state[0].split(layout.lengths))
