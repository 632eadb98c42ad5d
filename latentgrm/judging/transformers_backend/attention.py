"""Attention over a preallocated cache with one row a prompt, which all of that prompt's rollouts share.

The model sees one flat sequence of N tokens with no padding. A pass knows each token's row and column in the
cache, and seats the queries in a grid with the cache's rows, where they meet the keys.

Shapes: R rows, C columns, S seats a row, H key heads, G query heads for each, D the head size.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass
class Cache:
    rows: int
    columns: int
    tensors: list[Tensor] = field(default_factory=list)
    """Keys and values [R, H, C, D] in turn, layer by layer."""

    def write(self, index: int, states: Tensor, row: Tensor, column: Tensor) -> None:
        if index == len(self.tensors):
            # Zeros, because a masked NaN would still spread.
            self.tensors.append(states.new_zeros(self.rows, states.shape[1], self.columns, states.shape[2]))
        self.tensors[index][row, :, column] = states

    def copy_rows(self, targets: Tensor, sources: Tensor) -> None:
        for tensor in self.tensors:
            tensor[targets] = tensor[sources]


@dataclass
class Pass:
    """One call of the model, on `rows` of the cache as far as `columns`."""

    cache: Cache
    rows: slice
    columns: int
    seats: int
    row: Tensor  # [N], counted from the first of `rows`
    column: Tensor  # [N]
    seat: Tensor  # [N]

    def __post_init__(self) -> None:
        self._cache_row = self.row + self.rows.start if self.rows.start else self.row
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.cache.write(2 * layer, key, self._cache_row, self.column)
        self.cache.write(2 * layer + 1, value, self._cache_row, self.column)

    def attend(self, layer: int, query: Tensor, scale: float | None, window: int | None) -> Tensor:
        """From queries [N, H * G, D] to outputs of that shape."""
        keys, values = (each[self.rows, :, : self.columns] for each in self.cache.tensors[2 * layer :][:2])
        query = query.unflatten(1, (keys.shape[1], -1))
        grid = query.new_zeros(*keys.shape[:2], self.seats, *query.shape[2:])  # [R, H, S, G, D]
        grid[self.row, :, self.seat] = query
        return self._attend_grid(grid, keys, values, scale, window)[self.row, :, self.seat].flatten(1, 2)

    def _attend_grid(
        self, grid: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        raise NotImplementedError


@dataclass
class PromptPass(Pass):
    """Prompts, less the tokens that an earlier row has in common with them. A token's seat is its column."""

    copies: Tensor  # [3, M]: the row and column of each token left out, and the row that has it

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        super().store(layer, key, value)
        row, column, twin_row = self.copies
        for tensor in self.cache.tensors[2 * layer :][:2]:
            tensor[row, :, column] = tensor[twin_row, :, column]

    def _attend_grid(
        self, grid: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        mask = None
        if window and window < self.columns:
            mask = grid.new_ones(self.seats, self.columns, dtype=torch.bool).tril().triu(1 - window)
        # Each key head becomes a batch entry, which every kernel takes without a copy of the keys.
        keys, values = (
            each.flatten(0, 1)[:, None].expand(-1, grid.shape[3], -1, -1) for each in (keys, values)
        )
        output = scaled_dot_product_attention(
            grid.flatten(0, 1).transpose(1, 2), keys, values, mask, is_causal=mask is None, scale=scale
        )
        return output.transpose(1, 2).unflatten(0, grid.shape[:2])


@dataclass
class ThoughtPass(Pass):
    """Rollouts. After a row's prompt, its columns go to each of `lanes` rollouts in turn."""

    lanes: int
    starts: Tensor  # [R]: the first column after the prompt

    def _attend_grid(
        self, grid: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        group = grid.shape[3]
        if (window, group) not in self._masks:
            mask = torch.where(self._visible(window), 0.0, -torch.inf).to(grid.dtype)
            self._masks[window, group] = mask[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
        # All votes and all heads of a group are queries of one head, so a key is read from memory once.
        output = scaled_dot_product_attention(
            grid.flatten(2, 3), keys, values, self._masks[window, group], scale=scale
        )
        return output.unflatten(2, grid.shape[2:4])

    def _visible(self, window: int | None) -> Tensor:
        """[R, S, C]: a query sees its prompt and its own lane so far. An empty seat sees the prompt."""
        starts = self.starts[:, None, None]
        own = self.starts.new_zeros(len(self.starts), self.seats)
        own[self.row, self.seat] = self.column - self.starts[self.row]
        own, other = own[..., None], torch.arange(self.columns, device=own.device) - starts
        visible = (other < 0) | ((other <= own) & (other % self.lanes == own % self.lanes))
        if window:
            visible &= torch.where(other < 0, other, other // self.lanes) > own // self.lanes - window
        return visible
