"""Log-probabilities from hidden states, without the [tokens, vocabulary] logits."""

from collections.abc import Sequence
from inspect import signature
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction

from latentgrm.latent import upload

_VOCABULARY_TILE = 8192
_KERNEL = signature(ChunkedLogProbFunction.forward)


def log_probs(model: Any, hidden: Tensor, token_ids: Tensor) -> Tensor:
    """Full-vocabulary log-probabilities of ids [n] or [n, K], from hidden states [n, H]."""
    head = model.get_output_embeddings()
    several = token_ids.dim() == 2
    if len(head.weight) <= _VOCABULARY_TILE:  # One tile saves no memory, and on a CPU takes twice the time.
        every = torch.nn.functional.linear(hidden, head.weight, head.bias).float().log_softmax(-1)
        return every.gather(1, token_ids) if several else every.gather(1, token_ids[:, None])[:, 0]
    targets, score_ids = (token_ids[:, 0].contiguous(), token_ids) if several else (token_ids, None)
    # `apply` needs every argument, in order. `forward`'s signature fills them in, after its context.
    options = {"temperature": 1.0, "chunk_size": _VOCABULARY_TILE, "outputs": (), "score_ids": score_ids}
    call = _KERNEL.bind(None, hidden=hidden, weight=head.weight, bias=head.bias, targets=targets, **options)
    call.apply_defaults()
    outputs = ChunkedLogProbFunction.apply(*call.args[1:])
    return outputs[-1] if several else outputs[0]


def row_means(values: Tensor, counts: Sequence[int], weights: Tensor | None = None) -> Tensor:
    """The mean [rows] of each row's share of `values` [sum of counts], under `weights` of the same shape."""
    if weights is not None:
        weights = upload(weights, values.device)
        return row_means(values * weights, counts) / row_means(weights, counts)
    sizes = upload(torch.tensor(counts), values.device)
    owners = torch.repeat_interleave(sizes, output_size=len(values))
    return values.new_zeros(len(counts)).index_add(0, owners, values) / sizes


def cross_entropy(
    model: Any, hidden: Sequence[Tensor], targets: Sequence[Sequence[int]], weights: Tensor | None = None
) -> Tensor:
    """Each row's mean cross-entropy [rows], where the last of `hidden[row]` predict `targets[row]`."""
    flat_targets = upload(torch.tensor(list(chain.from_iterable(targets))), hidden[0].device)
    predictors = torch.cat([states[-len(target) :] for states, target in zip(hidden, targets, strict=True)])
    return row_means(-log_probs(model, predictors, flat_targets), list(map(len, targets)), weights)
