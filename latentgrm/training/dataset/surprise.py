"""Which tokens of a trace depend on its pair, and which are boilerplate that the words before give away."""

from collections.abc import Sequence

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

_CONTEXT = 3
"""How many earlier tokens predict the next."""
_MOST_TOKENS = 2_000_000
"""Boilerplate recurs, so a sample of this size shows it."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Keys = NDArray[np.uint64]


class Surprise:
    """An n-gram model of the training traces. It never sees a prompt, so what it predicts judges nothing."""

    def __init__(self, dataset: Dataset) -> None:
        column = dataset.with_format("arrow")["trace_ids"]
        stride = 1 + sum(len(chunk.flatten()) for chunk in column.chunks) // _MOST_TOKENS
        traces = [column[row].as_py() for row in range(0, len(column), stride)]  # `take` copies all chunks.
        self._tables = [np.unique(keys, return_counts=True) for keys in _ngram_keys(traces)]

    def __call__(self, traces: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """One minus each token's probability [all tokens]: near 0 for boilerplate, 0.5 for a coin toss."""
        counts = []
        for keys, (known, times) in zip(_ngram_keys(traces), self._tables, strict=True):
            places = np.searchsorted(known, keys).clip(max=len(known) - 1)
            # Less one, or a phrase that occurs only here would predict itself.
            counts.append(np.where(known[places] == keys, times[places] - 1, 0))
        probability = 0.0
        for context, with_token in zip(counts[::2], counts[1::2], strict=True):
            probability = (with_token + probability) / (context + 1)  # A rare context backs off.
        return np.float32(1) - np.asarray(probability, np.float32)


def _ngram_keys(traces: Sequence[Sequence[int]]) -> list[Keys]:
    """For contexts of 0 to `_CONTEXT` tokens: a hash of each token's context, then of both. [all tokens]"""
    padded = np.array([token for trace in traces for token in (*[-1] * _CONTEXT, *trace)], np.int64)
    places, tokens = np.flatnonzero(padded >= 0), (padded + 2).astype(np.uint64)
    keys, context = [], np.zeros(len(places), np.uint64)
    for back in range(1, _CONTEXT + 2):
        keys += [context, context + tokens[places]]
        context = (context + tokens[places - back]) * _MULTIPLIER
    return keys
