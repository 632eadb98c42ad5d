"""Attention over a preallocated cache with one row a prompt, which all of that prompt's rollouts share.

The model sees one flat sequence of N tokens with no padding. A pass knows each token's row and column in the
cache, and puts the queries into a grid with the cache's rows, where they meet the keys.

Shapes: R rows, C columns, S queries a row, H key heads, G query heads for each, D the head size.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_QUERY_BLOCK = 128
_FEW_QUERIES = 8
"""On a CPU, the fused kernel gains nothing for so few, in any dtype."""


def _prefers_products(grid: Tensor) -> bool:
    """On a CPU in bfloat16, two matrix products take under half the time of PyTorch's fused kernel."""
    return grid.device.type == "cpu" and grid.dtype == torch.bfloat16


def _attend_by_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """All are [batch, length, size]."""
    # oneDNN copies a strided tensor itself, and slowly once it is transposed.
    if keys.dtype != torch.float32:
        keys = keys.contiguous()
    return torch.baddbmm(mask, queries, keys.mT, alpha=scale).softmax(-1) @ values


def _in_words(tensor: Tensor) -> Tensor:
    """Indexing moves one element at a time, so wider elements move faster."""
    return tensor.view(torch.int64) if tensor.shape[-1] % 4 == 0 else tensor


def _put(grid: Tensor, row: Tensor, column: Tensor, states: Tensor) -> None:
    _in_words(grid)[row, :, column] = _in_words(states.contiguous())


def _take(grid: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return _in_words(grid)[row, :, column].view(grid.dtype)


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(like.dtype)


@dataclass
class KVCache:
    rows: int
    columns: int
    tensors: list[Tensor] = field(default_factory=list)
    """Keys and values [R, H, C, D] in turn, layer by layer."""
    _offsets: dict[int, Tensor] = field(default_factory=dict)

    def write(self, index: int, states: Tensor, row: Tensor, column: Tensor) -> None:
        if index % 2 == 0 and _prefers_products(states):
            # There, scores are rounded to bfloat16. Taking one key from all removes their common offset.
            states = states - self._offsets.setdefault(index, states[:1].clone())
        if index == len(self.tensors):
            # Zeros, because a masked NaN would still spread.
            self.tensors.append(states.new_zeros(self.rows, states.shape[1], self.columns, states.shape[2]))
        _put(self.tensors[index], row, column, states)

    def columns_to_read(self, needed: int) -> int:
        """Where a part of each row would be copied first, it is faster to read most of them whole."""
        is_copied = bool(self.tensors) and _prefers_products(self.tensors[0])
        return self.columns if is_copied and 3 * needed > 2 * self.columns else needed

    def copy_rows(self, targets: Tensor, sources: Tensor) -> None:
        for tensor in map(_in_words, self.tensors):
            tensor[targets] = tensor[sources]


@dataclass
class ForwardPass:
    """One call of the model, on `rows` of the cache (the first ones, or any) as far as `columns`."""

    cache: KVCache
    rows: slice | Tensor
    columns: int
    num_queries: int
    row: Tensor  # [N], an index into `rows`
    column: Tensor  # [N]
    query_index: Tensor  # [N]

    def __post_init__(self) -> None:
        self._cache_row = self.row if isinstance(self.rows, slice) else self.rows[self.row]
        self._masks: dict[tuple[int | None, ...], Tensor] = {}

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.cache.write(2 * layer, key, self._cache_row, self.column)
        self.cache.write(2 * layer + 1, value, self._cache_row, self.column)

    def attend(self, layer: int, query: Tensor, scale: float, window: int | None) -> Tensor:
        """From queries [N, H * G, D] to outputs of that shape."""
        held = (each[:, :, : self.columns] for each in self.cache.tensors[2 * layer :][:2])
        rows = self.rows
        keys, values = (
            each[rows] if isinstance(rows, slice) else each.index_select(0, rows) for each in held
        )
        query = query.unflatten(1, (keys.shape[1], -1))
        grid = query.new_zeros(*keys.shape[:2], self.num_queries, *query.shape[2:])  # [R, H, S, G, D]
        _put(grid, self.row, self.query_index, query)
        return _take(
            self._attend_grid(grid, keys, values, scale, window), self.row, self.query_index
        ).flatten(1, 2)

    def _attend_grid(
        self, grid: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        raise NotImplementedError


@dataclass
class PrefillPass(ForwardPass):
    """Prompts, less the tokens that an earlier row shares with them. A query's index is its column."""

    copies: Tensor  # [3, M]: the row and column of each token left out, and the row that has it

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        super().store(layer, key, value)
        row, column, source_row = self.copies
        for tensor in self.cache.tensors[2 * layer :][:2]:
            _put(tensor, row, column, _take(tensor, source_row, column))

    def _attend_grid(
        self, grid: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        # Each key head becomes a batch entry, which every kernel takes without a copy of the keys.
        queries, keys, values = (each.flatten(0, 1) for each in (grid, keys, values))
        group, window = grid.shape[3], min(window or self.columns, self.columns)
        if _prefers_products(grid):
            output = grid.new_empty(*queries.shape[:3], values.shape[2])
            for start in range(int(self.column.min()), self.columns, _QUERY_BLOCK):
                end = min(start + _QUERY_BLOCK, self.columns)
                mask = self._causal_mask(start, end, window, group, grid)
                block = queries[:, start:end].flatten(1, 2)
                block = _attend_by_products(block, keys[:, :end], values[:, :end], mask, scale)
                output[:, start:end] = block.unflatten(1, (-1, group))
            return output.unflatten(0, grid.shape[:2])
        keys, values = (each[:, None].expand(-1, group, -1, -1) for each in (keys, values))
        output = scaled_dot_product_attention(
            queries.transpose(1, 2),
            keys,
            values,
            self._causal_mask(0, self.columns, window, 1, grid) if window < self.columns else None,
            is_causal=window == self.columns,
            scale=scale,
        )
        return output.transpose(1, 2).unflatten(0, grid.shape[:2])

    def _causal_mask(self, start: int, end: int, window: int, group: int, like: Tensor) -> Tensor:
        """[(end - start) * group, end]"""
        if (key := (start, window, group)) not in self._masks:
            visible = like.new_ones(end - start, end, dtype=torch.bool).tril(start).triu(start + 1 - window)
            self._masks[key] = _additive(visible, like).repeat_interleave(group, 0)
        return self._masks[key]


@dataclass
class DecodePass(ForwardPass):
    """Rollouts. After a row's prompt, its columns go to each of its rollouts in turn."""

    starts: Tensor  # [R]: the first column after the prompt
    strides: Tensor  # [R]: the number of rollouts
    has_votes: bool
    """Whether any row has several."""

    def _attend_grid(
        self, grid: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        # All votes and all heads of a group are queries of one head, so a key is read from memory once.
        queries, (_, heads, _, group, _) = grid.flatten(2, 3), grid.shape
        products = _prefers_products(grid) or (grid.device.type == "cpu" and queries.shape[2] <= _FEW_QUERIES)
        if (key := (window, heads, group)) not in self._masks:
            mask = _additive(self._visible(window), grid)[:, None, :, None]
            self._masks[key] = (
                mask.expand(-1, heads if products else 1, -1, group, -1).flatten(2, 3).contiguous()
            )
        if products:
            queries, keys, values, mask = (
                each.flatten(0, 1) for each in (queries, keys, values, self._masks[key])
            )
            return _attend_by_products(queries, keys, values, mask, scale).view(*grid.shape[:4], -1)
        output = scaled_dot_product_attention(queries, keys, values, self._masks[key], scale=scale)
        return output.unflatten(2, grid.shape[2:4])

    def _visible(self, window: int | None) -> Tensor:
        """[R, S, C]: a query sees its prompt and its own rollout so far. Padding sees the prompt."""
        starts, strides = self.starts[:, None, None], self.strides[:, None, None]
        own = self.starts.new_zeros(len(self.starts), self.num_queries)
        own[self.row, self.query_index] = self.column - self.starts[self.row]
        own, other = own[..., None], torch.arange(self.columns, device=own.device) - starts
        visible = other <= own
        if self.has_votes:
            visible &= (other < 0) | (other % strides == own % strides)
        if window:
            visible &= torch.where(other < 0, other, other // strides) > own // strides - window
        return visible
