"""The rollouts in flight on one device, and the tensor step that advances them. It imports no vLLM.

Shapes: R is the request slots, B the requests in a batch, S the step cap, K the tokens kept per step.
`advance` and `feed` read no value on the host and branch on none, so a CUDA graph can capture them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from latentgrm.latent import (
    label_logits,
    latent_step,
    latents_from_bytes,
    mix,
    packed_step_bytes,
    should_stop,
    upload,
)
from latentgrm.protocol import JudgeSettings
from vllm_patch.state import RolloutState, filler_id

NEVER = 2**40
"""The start of an ordinary request's latents, and the length of a trajectory that is still open."""


class LogprobRows(NamedTuple):
    """One output position for each request, laid out as vLLM's logprobs: the emitted token comes first.

    At a latent step, the K tokens and their log-weights follow. At a closing token the value is 0, except
    at an end marker that the step cap imposed, where it is minus infinity. At the label, all labels
    follow with their log-probabilities against each other, and then, for a judge that grades, each
    criterion's token with the log of its chance to be met. Spare columns repeat the first.
    """

    is_latent: Tensor  # [B]
    token_ids: Tensor  # [B, 1 + max(K, labels + criteria)]
    logprobs: Tensor  # The same, in float64, from which `exp` gives back every float32 weight exactly.


class RolloutTable:
    def __init__(self, settings: JudgeSettings, num_slots: int, device: torch.device) -> None:
        self.settings, self.device = settings, device
        # [R, 5]: start, length, min_steps, max_steps, noise key.
        self._integers = torch.full((num_slots, 5), NEVER, device=device)
        self._readout_ids = torch.tensor([*settings.label_ids, *settings.criterion_ids], device=device)
        self._noise_scales = torch.zeros(num_slots, device=device)
        # [R, S + 1, K]. LogprobRows that take no step write to the last column, which is never fed.
        shape = (num_slots, settings.max_steps + 1, settings.top_k)
        self._token_ids = torch.zeros(shape, dtype=torch.int32, device=device)
        self._weights = torch.zeros(shape, device=device)

    def load(self, arrivals: dict[int, tuple[RolloutState, int] | None]) -> None:
        """Give slots to new requests: a rollout with its noise key, or None for an ordinary request."""
        integers, noise_scales, places, packed = [], [], [], bytearray()
        for slot, arrival in arrivals.items():
            state, key = arrival or (RolloutState(NEVER, 0, 0, 0.0, bytearray()), 0)
            given = len(state.latents) // packed_step_bytes(self.settings.top_k)
            length = NEVER if state.ended is None else given
            integers.append([slot, state.start, length, state.min_steps, state.max_steps, key])
            noise_scales.append(state.noise_scale)
            places += [(slot, step) for step in range(given)]
            packed += state.latents
        rows = upload(torch.tensor(integers), self.device)
        self._integers[rows[:, 0]] = rows[:, 1:]
        self._noise_scales[rows[:, 0]] = upload(torch.tensor(noise_scales, dtype=torch.float32), self.device)
        if places:
            slots, steps = upload(torch.tensor(places), self.device).unbind(1)
            latents = latents_from_bytes(packed, self.settings.top_k)
            self._token_ids[slots, steps] = upload(latents.token_ids.int(), self.device)
            self._weights[slots, steps] = upload(latents.weights, self.device)

    def feed(
        self, embed: Callable[[Tensor], Tensor], slots: Tensor, positions: Tensor, tokens: Tensor
    ) -> Tensor:
        """Inputs [N, H] at positions past their prompts: the latent, or else the row of `tokens` [N, H]."""
        starts, lengths = self._integers[slots, :2].unbind(1)
        steps = positions - starts
        columns = steps.clamp(0, self.settings.max_steps)
        latents = mix(embed, self._token_ids[slots, columns], self._weights[slots, columns])
        return torch.where((steps < lengths)[:, None], latents, tokens)

    def advance(
        self, logits: Tensor, slots: Tensor, positions: Tensor, sampling: Tensor, is_noisy: bool = True
    ) -> LogprobRows:
        """Decide what stands at `positions` [B], from the logits [B, V] of the positions before.

        `sampling` [B] is false for an unfinished prefill chunk, whose logits must leave no trace.
        """
        settings = self.settings
        starts, lengths, min_steps, max_steps, keys = self._integers[slots].unbind(1)
        is_latent = starts != NEVER
        steps = (positions - starts).clamp(min=0)
        step = latent_step(
            logits,
            keys,
            steps,
            self._noise_scales[slots] if is_noisy else None,
            top_k=settings.top_k,
            end_id=settings.end_id,
            explicit=settings.reasoning == "explicit",
        )
        is_open = is_latent & sampling & (lengths == NEVER)
        stops = should_stop(step.wants_to_stop, steps, min_steps, max_steps)
        thinks = is_open & ~stops
        lengths = torch.where(is_open & stops, steps, lengths)
        self._integers[slots, 1] = lengths
        columns = torch.where(thinks, steps, settings.max_steps)
        self._token_ids[slots, columns] = step.token_ids.int()
        self._weights[slots, columns] = step.weights

        past_latents = steps - lengths
        closing = torch.full_like(steps, settings.end_id)
        for offset, token_id in enumerate(settings.closing_ids[1:], 1):
            closing = closing.masked_fill(past_latents == offset, token_id)
        imposed = (past_latents == 0) & ~step.wants_to_stop
        closing_logprobs = torch.zeros_like(steps, dtype=torch.float64).masked_fill(imposed, -torch.inf)

        latent, label = self._latent_row(step.token_ids, step.weights), self._label_row(logits)
        at_label = past_latents >= len(settings.closing_ids)
        width = 1 + max(settings.top_k, len(settings.readout_ids))
        token_ids, logprobs = (
            torch.where(
                thinks[:, None],
                widen(latent[part], width),
                torch.where(at_label[:, None], widen(label[part], width), closing_part[:, None]),
            )
            for part, closing_part in enumerate((closing, closing_logprobs))
        )
        return LogprobRows(is_latent, token_ids, logprobs)

    def _latent_row(self, token_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        heaviest, logprobs = weights.argmax(-1, keepdim=True), weights.double().log()
        placeholder = token_ids.gather(-1, heaviest)
        placeholder = placeholder.masked_fill(placeholder == self.settings.end_id, filler_id(self.settings))
        return torch.cat([placeholder, token_ids], 1), torch.cat([logprobs.gather(-1, heaviest), logprobs], 1)

    def _label_row(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        sizes = [len(self.settings.criterion_ids), len(self.settings.label_ids)]
        criteria, labels = label_logits(logits, self.settings.readout_ids).double().split(sizes, -1)
        logprobs = torch.cat([labels.log_softmax(-1), logsigmoid(criteria)], 1)
        token_ids, best = self._readout_ids.expand(len(logprobs), -1), labels.argmax(-1, keepdim=True)
        return (
            torch.cat([token_ids.gather(-1, best), token_ids], 1),
            torch.cat([logprobs.gather(-1, best), logprobs], 1),
        )


def widen(rows: Tensor, width: int) -> Tensor:
    """Pad rows [B, W] with their first column. vLLM reads a row as a dictionary, so a repeat adds nothing."""
    spare = width - rows.shape[1]
    return torch.cat([rows, rows[:, :1].expand(-1, spare)], 1) if spare else rows
