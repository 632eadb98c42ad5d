"""Targets without an encoder: a chunk's latent is a mix of its own tokens. They cannot collapse."""

from collections.abc import Sequence

import numpy as np
from datasets import Dataset

from latentgrm.protocol import JudgeSettings
from latentgrm.training.dataset.examples import Example, batches, chunk_sizes, with_steps
from latentgrm.training.dataset.lengths import Lengths
from latentgrm.training.dataset.surprise import Surprise

_BOILERPLATE = 0.1
"""What a token weighs beyond its surprise. Boilerplate still tells the judge where in the trace it is."""
_LAST_PLACE = 0.5
"""Weights fall to this share along a chunk, so that "A beats B" and "B beats A" are different latents."""
_EXAMPLES_AT_ONCE = 256


def direct_targets(dataset: Dataset, surprise: Surprise, settings: JudgeSettings) -> Dataset:
    """The dataset with the latents that Stage 2 learns. `surprise` is that of the training set."""
    counts = Lengths.of(dataset).latents.astype(int)
    token_ids, weights = (np.empty((counts.sum(), settings.top_k), kind) for kind in (np.int32, np.float32))
    start = 0
    for examples in batches(dataset, _EXAMPLES_AT_ONCE):
        steps = slice(start, start := start + sum(len(example.boundaries) for example in examples))
        token_ids[steps], weights[steps] = _latents(examples, surprise, settings)
    return with_steps(dataset, counts, token_ids, weights)


def _latents(
    examples: Sequence[Example], surprise: Surprise, settings: JudgeSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and weights, each [chunks, K]."""
    tokens = np.array([token for example in examples for token in example.trace_ids], np.int64)
    sizes = np.array(chunk_sizes(examples), np.int64)
    chunks = np.repeat(np.arange(len(sizes)), sizes)  # [tokens], like `places` and `masses`
    places = np.arange(len(tokens)) - (np.cumsum(sizes) - sizes)[chunks]
    masses = _BOILERPLATE + surprise([example.trace_ids for example in examples])
    masses = masses * _LAST_PLACE ** (places / np.maximum(sizes - 1, 1)[chunks])

    # Weightless spares fill a chunk of fewer than K tokens. The end marker among them would be a stop.
    spares = np.setdiff1d(np.arange(settings.top_k + 1), settings.end_id)[: settings.top_k]
    entries = np.append(chunks << 32 | tokens, np.arange(len(sizes))[:, None] << 32 | spares)
    distinct, owners = np.unique(entries, return_inverse=True)
    totals = np.bincount(owners[: len(masses)], masses, len(distinct))

    # A chunk of more than K tokens loses the lightest: those that its other tokens give away.
    ranked = np.lexsort((-totals, distinct >> 32))
    kept = ranked[np.searchsorted(distinct >> 32, np.arange(len(sizes)))[:, None] + np.arange(settings.top_k)]
    return distinct[kept] & 0xFFFFFFFF, totals[kept] / totals[kept].sum(1, keepdims=True)
