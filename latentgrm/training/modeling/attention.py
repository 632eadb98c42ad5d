"""Attention within each row of a packed sequence: a call for each row, or on a GPU, one for all.

Shapes: N tokens in all, R rows, H heads, D the head size. B and L are the most branch tokens and the most
tokens of any row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from latentgrm.errors import InputError
from latentgrm.judging.transformers_backend.batching import aligned
from latentgrm.judging.transformers_backend.decoder import SDPA_KERNELS
from latentgrm.latent import upload


class _Branches(NamedTuple):
    """All rows' branch tokens and keys in padded grids."""

    queries: Tensor  # [R, B], indices of tokens
    keys: Tensor  # [R, L], indices of tokens
    bias: Tensor  # [R, 1, B, L]
    cells: Tensor  # [branch tokens], indices into the flat grid of queries


@dataclass
class Layout:
    lengths: list[int]
    device: torch.device
    masks: Sequence[Tensor | None] = ()
    """For each row, on the host: what its branch tokens see [B, L]. The tokens before them are causal."""
    past: "Layout | None" = None
    """An earlier pass whose keys and values come before each row's own."""
    keeps_states: bool = False
    states: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    was_used: bool = False
    _grids: _Branches | None = None

    @cached_property
    def key_lengths(self) -> list[int]:
        return (
            list(map(sum, zip(self.past.lengths, self.lengths, strict=True))) if self.past else self.lengths
        )

    @cached_property
    def key_order(self) -> Tensor:
        """From the past's keys followed by this pass's, to each row's together."""
        assert self.past
        parts, rows = (
            torch.arange(sum(self.key_lengths)).split(self.past.lengths + self.lengths),
            self.lengths,
        )
        pairs = zip(parts[: len(rows)], parts[len(rows) :], strict=True)
        return upload(torch.cat([part for pair in pairs for part in pair]), self.device)

    @cached_property
    def row_masks(self) -> list[Tensor | None]:
        """[1, 1, last queries, keys] for each row."""
        masks = self.masks or [None] * len(self.lengths)
        if self.past:
            sizes = zip(self.lengths, self.key_lengths, strict=True)
            masks = [torch.ones(own, keys, dtype=torch.bool).tril(keys - own) for own, keys in sizes]
        return [mask if mask is None else upload(mask, self.device)[None, None] for mask in masks]

    @cached_property
    def spans(self) -> tuple[Tensor, Tensor, int, int]:
        """The rows as `varlen_attn` takes them."""
        starts = (torch.tensor([0, *accumulate(sizes)]).int() for sizes in (self.lengths, self.key_lengths))
        query_starts, key_starts = (upload(each, self.device) for each in starts)
        return query_starts, key_starts, max(self.lengths), max(self.key_lengths)

    def branches(self, dtype: torch.dtype) -> _Branches | None:
        if self._grids or all(mask is None for mask in self.masks):
            return self._grids
        ends = zip(self.masks, accumulate(self.lengths), strict=True)
        rows = [(mask, end) for mask, end in ends if mask is not None]
        counts, lengths, stops = torch.tensor([(*mask.shape, end) for mask, end in rows]).T[..., None]
        places, columns = torch.arange(int(counts.max())), torch.arange(aligned(int(lengths.max())))
        visible = torch.zeros(len(rows), 1, len(places), len(columns), dtype=torch.bool)
        visible[..., 0] = True  # A padding query that saw nothing would give NaN.
        for grid, (mask, _) in zip(visible, rows, strict=True):
            grid[0, : len(mask), : mask.shape[1]] = mask
        indices = (stops - counts + places).minimum(stops - 1), (stops - lengths + columns).minimum(stops - 1)
        cells = (places < counts).flatten().nonzero()[:, 0]
        queries, keys, visible, cells = (upload(each, self.device) for each in (*indices, visible, cells))
        self._grids = _Branches(queries, keys, torch.where(visible, 0.0, -torch.inf).to(dtype), cells)
        return self._grids


def has_varlen_kernel(value: Tensor) -> bool:
    """Whether PyTorch's FlashAttention takes such states."""
    return (
        value.is_cuda
        and value.dtype in (torch.bfloat16, torch.float16)
        and value.shape[-1] in range(8, 257, 8)
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )


@torch.compiler.disable  # One compiled layer then serves any number of rows.
def attend(
    module: Any,
    query: Tensor,  # [1, H, N, D], like key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packed_layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface. The output is [1, N, H, D]."""
    if (layout := packed_layout) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)[0], None
    layout.was_used = True
    if (window := kwargs.get("sliding_window")) and (longest := max(layout.key_lengths)) > window:
        raise InputError(f"A row of {longest} tokens exceeds the backbone's sliding window of {window}.")
    if layout.keeps_states:
        layout.states[module.layer_idx] = key, value
    if layout.past:
        parts = zip(layout.past.states[module.layer_idx], (key, value), strict=True)
        key, value = (torch.cat(both, 2).index_select(2, layout.key_order) for both in parts)
    with sdpa_kernel(SDPA_KERNELS):
        if has_varlen_kernel(value) and key.shape == value.shape and not kwargs.get("dropout"):
            return _attend_at_once(query, key, value, layout, kwargs.get("scaling"))[None], None
        return _attend_by_row(module, query, key, value, layout, kwargs), None


def _attend_by_row(
    module: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: dict[str, Any]
) -> Tensor:
    def call(*tensors: Tensor | None) -> Tensor:
        return sdpa_attention_forward(module, *tensors, **options)[0]

    outputs, states = [], (each.split(layout.key_lengths, 2) for each in (key, value))
    for q, k, v, mask in zip(query.split(layout.lengths, 2), *states, layout.row_masks, strict=True):
        if mask is None:
            outputs.append(call(q, k, v, None))
            continue
        if causal := q.shape[2] - mask.shape[2]:
            outputs.append(call(q[:, :, :causal], k[:, :, :causal], v[:, :, :causal], None))
        outputs.append(call(q[:, :, causal:], k, v, mask))
    return torch.cat(outputs, dim=1)


def _attend_at_once(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None) -> Tensor:
    """Whole rows run on the causal kernel. The few branch tokens then attend anew, under a mask."""
    group = query.shape[1] // key.shape[1]
    # Under autocast, norms return float32 queries and keys.
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))  # [N, H, D]
    key, value = (each[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for each in (key, value))
    query, key, value = (each.contiguous() for each in (query, key, value))
    # With more keys than queries, the kernel aligns their ends.
    output: Any = varlen_attn(query, key, value, *layout.spans, scale=scale, window_size=(-1, 0))
    if (branches := layout.branches(value.dtype)) is None:
        return output
    queries, keys, values = (
        states.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
        for states, index in ((query, branches.queries), (key, branches.keys), (value, branches.keys))
    )
    grid = scaled_dot_product_attention(queries, keys, values, branches.bias, scale=scale)
    own = grid.transpose(1, 2).flatten(0, 1).index_select(0, branches.cells)
    return output.index_copy(0, branches.queries.flatten()[branches.cells], own)
