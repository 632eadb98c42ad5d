"""The slow way, which is right for any causal model: a row for each rollout, on the model's own cache."""

from collections import defaultdict
from typing import Any

import torch
from transformers import Cache

from latentgrm.errors import InputError
from latentgrm.judging.plan import Rollout, RolloutRequest
from latentgrm.judging.transformers_backend.buffer import RolloutBuffer, buffer_length
from latentgrm.protocol import JudgeSettings


def roll_in_rows(
    model: Any, settings: JudgeSettings, token_budget: int, requests: list[RolloutRequest]
) -> list[Rollout]:
    """Only rollouts of equal length share a batch: padding would pass through a recurrent layer."""
    alike = defaultdict(list)
    for index, request in enumerate(requests):
        alike[len(request.prompt), len(request.prefix or ()), request.max_steps].append(index)
    rollouts: dict[int, Rollout] = {}
    for (prompt_tokens, _, max_steps), indices in alike.items():
        rows = max(1, token_budget // (prompt_tokens + buffer_length(max_steps, settings)))
        for first in range(0, len(indices), rows):
            batch = indices[first : first + rows]
            rollouts.update(
                zip(batch, _roll(model, settings, [requests[index] for index in batch]), strict=True)
            )
    return [rollouts[index] for index in range(len(requests))]


def _roll(model: Any, settings: JudgeSettings, requests: list[RolloutRequest]) -> list[Rollout]:
    embed = model.get_input_embeddings()
    device = embed.weight.device
    buffer = RolloutBuffer(len(requests), requests[0].max_steps, settings, device)
    buffer.load(live := torch.arange(len(requests), device=device), requests)
    prompts = torch.tensor([request.prompt for request in requests], device=device)
    given = buffer.inputs(embed, live[:, None], torch.arange(int(buffer.cursor[0]) + 1, device=device))
    inputs = torch.cat([embed(prompts)[:, :-1], given], 1)
    state: dict[str, Cache] = {}
    while not buffer.done.all():
        output = model(inputs_embeds=inputs, use_cache=True, logits_to_keep=1, **state)
        # The cache's name differs between models, and between versions of Transformers.
        if not (state := {name: value for name, value in output.items() if isinstance(value, Cache)}):
            raise InputError(f"{type(model).__name__} cannot be a judge: it returns no Transformers cache")
        buffer.advance(live, output.logits[:, -1])
        inputs = buffer.inputs(embed, live, buffer.cursor)[:, None]
    return buffer.rollouts(range(len(requests)))
