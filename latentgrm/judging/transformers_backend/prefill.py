"""Read prompts into the cache. A token is computed once for all prompts that are the same as far as it."""

from bisect import bisect

import numpy as np
import torch

from latentgrm.judging.plan import Prompt, shared_tokens
from latentgrm.judging.transformers_backend.attention import KVCache, PrefillPass
from latentgrm.judging.transformers_backend.decoder import Decoder
from latentgrm.latent import upload

Placed = tuple[Prompt, int]
"""A prompt and its row."""


def prefill(decoder: Decoder, cache: KVCache, new: list[Placed], held: list[Placed], max_tokens: int) -> None:
    """All but each prompt's last token, which its rollouts read. `held` are in the cache already."""
    known = sorted(held)
    new = sorted((each for each in new if len(each[0]) > 1), key=lambda each: -len(each[0]))
    while new:
        count = max(1, max_tokens // len(new[0][0]))
        _read(decoder, cache, new[:count], known)
        del new[:count]


def _read(decoder: Decoder, cache: KVCache, chunk: list[Placed], known: list[Placed]) -> None:
    """One call of the model. `known` is sorted, and gains the chunk's prompts."""
    lengths = np.array([len(prompt) - 1 for prompt, _ in chunk])
    rows, longest = np.array([row for _, row in chunk]), int(lengths.max())
    token_ids = np.zeros((len(chunk), longest), np.int64)
    sources = np.repeat(rows[:, None], longest, 1)  # The row in which each token is computed.
    in_chunk: dict[int, int] = {}
    for index, (prompt, row) in enumerate(chunk):
        place = bisect(known, (prompt, row))
        # No prompt shares more with this one than a neighbour in that order.
        neighbours = known[max(place - 1, 0) : place + 1]
        # One token is always left to compute, as the copies are made within a call of the model.
        options = ((shared_tokens(prompt[:-2], other[:-1]), at) for other, at in neighbours)
        shared, source = max(options, default=(0, row))
        sources[index, :shared] = sources[in_chunk[source], :shared] if source in in_chunk else source
        token_ids[index, : lengths[index]], in_chunk[row] = prompt[:-1], index
        known.insert(place, (prompt, row))
    is_token, is_own = np.arange(longest) < lengths[:, None], sources == rows[:, None]
    (fresh, columns), (copied, copied_columns) = (is_token & is_own).nonzero(), (~is_own).nonzero()
    copies = np.stack([rows[copied], copied_columns, sources[copied, copied_columns]])
    ids, row_ids, index_in_chunk, column, copy_cells = (
        upload(torch.from_numpy(np.ascontiguousarray(each)), decoder.device)
        for each in (token_ids[fresh, columns], rows, fresh, columns, copies)
    )
    forward_pass = PrefillPass(cache, row_ids, longest, longest, index_in_chunk, column, column, copy_cells)
    decoder.prefill(decoder.embed(ids), column, forward_pass)
