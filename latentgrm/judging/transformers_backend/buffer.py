"""What each rollout feeds to the model, and the rule that chooses its next input."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from latentgrm.judging.plan import Rollout, RolloutRequest
from latentgrm.latent import Trajectory, label_logits, latent_step, mix, should_stop
from latentgrm.protocol import JudgeSettings


def buffer_length(max_steps: int, settings: JudgeSettings) -> int:
    return 1 + max_steps + len(settings.closing_ids)


class RolloutBuffer:
    """A rollout's inputs are its prompt's last token, its latents, then the closing tokens.

    All are mixtures of K tokens, so rollouts at any stage share a step. The state is on the model's device,
    and `advance` changes it in place without reading it, as a CUDA graph needs.
    """

    def __init__(self, slots: int, max_steps: int, settings: JudgeSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        shape = (slots, buffer_length(max_steps, settings), settings.top_k)
        self.token_ids = torch.zeros(shape, dtype=torch.long, device=device)
        self.weights = torch.zeros(shape, device=device)
        self._integers = torch.zeros(5, slots, dtype=torch.long, device=device)
        self.cursor, self.steps, self.keys, self.min_steps, self.max_steps = self._integers
        """The cursor is the index in the buffer of the input to feed next."""
        self.noise_scales, self._is_noisy = torch.zeros(slots, device=device), False
        self.labels = torch.zeros(slots, len(settings.readout_ids), device=device)
        self.ended = torch.zeros(slots, dtype=torch.bool, device=device)
        self.done = ~self.ended
        self._closing_ids = torch.tensor(settings.closing_ids, device=device)
        self._one_token = torch.eye(settings.top_k, device=device)[0]

    def load(self, slots: Tensor, requests: Sequence[RolloutRequest]) -> None:
        rows = [
            (*[each.given_steps] * 2, each.noise_key, each.min_steps, each.max_steps, each.prompt[-1])
            for each in requests
        ]
        integers, slots = torch.tensor(rows, device=self.device).T, slots.to(self.device)
        self._integers[:, slots], self.done[slots] = integers[:-1], False
        scales = [each.noise_scale for each in requests]
        self._is_noisy = self._is_noisy or any(scales)
        self.noise_scales[slots] = torch.tensor(scales, dtype=torch.float32, device=self.device)
        self.token_ids[slots, 0], self.weights[slots, 0] = integers[-1, :, None], self._one_token
        if given := [each.prefix[: each.max_steps] for each in requests if each.prefix]:
            index, step = (
                (torch.arange(self.weights.shape[1], device=self.device) < integers[0, :, None]).nonzero().T
            )
            cells = slots[index], 1 + step
            self.token_ids[cells] = torch.cat([each.token_ids for each in given]).to(self.token_ids)
            self.weights[cells] = torch.cat([each.weights for each in given]).to(self.weights)

    def inputs(self, embed: Callable[[Tensor], Tensor], rollouts: Tensor, cursors: Tensor) -> Tensor:
        return mix(embed, self.token_ids[rollouts, cursors], self.weights[rollouts, cursors])

    def advance(self, live: Tensor, logits: Tensor) -> None:
        """Write the next input of the rollouts `live`. One that is done stays as it is."""
        settings, cursor, steps = self.settings, self.cursor[live], self.steps[live]
        step = latent_step(
            logits,
            self.keys[live],
            steps,
            self.noise_scales[live] if self._is_noisy else None,
            top_k=settings.top_k,
            end_id=settings.end_id,
            explicit=settings.reasoning == "explicit",
        )
        closed = cursor - steps  # The closing tokens read so far.
        is_open, done = closed == 0, closed == len(self._closing_ids)
        thinks = is_open & ~should_stop(step.wants_to_stop, steps, self.min_steps[live], self.max_steps[live])
        cursor, steps = cursor + ~done, steps + thinks
        closing_id = self._closing_ids[cursor - steps - 1]
        self.token_ids[live, cursor] = torch.where(thinks[:, None], step.token_ids, closing_id[:, None])
        self.weights[live, cursor] = torch.where(thinks[:, None], step.weights, self._one_token)
        self.ended[live] = torch.where(is_open, step.wants_to_stop, self.ended[live])
        labels = label_logits(logits, settings.readout_ids)
        self.labels[live] = torch.where(self.done[live][:, None], self.labels[live], labels)
        self.cursor[live], self.steps[live], self.done[live] = cursor, steps, done

    def steps_left(self) -> Tensor:
        """The most calls of `advance` that each rollout may still need."""
        latents = torch.where(self.cursor == self.steps, self.max_steps, self.steps)
        return (latents + len(self._closing_ids) + 1 - self.cursor) * ~self.done

    def rollouts(self, slots: Sequence[int]) -> list[Rollout]:
        chosen = torch.tensor(slots, dtype=torch.long, device=self.device)
        steps, logits, ended = (each[chosen].tolist() for each in (self.steps, self.labels, self.ended))
        reach, first_label = 1 + max(steps, default=0), len(self.settings.criterion_ids)
        token_ids, weights = (each[chosen, 1:reach].cpu().numpy() for each in (self.token_ids, self.weights))
        rollouts = []
        for index, (count, own) in enumerate(zip(steps, map(tuple, logits), strict=True)):
            trajectory = Trajectory(
                *(torch.from_numpy(each[index, :count].copy()) for each in (token_ids, weights))
            )
            rollouts.append(Rollout(trajectory, own[first_label:], ended[index], own[:first_label]))
        return rollouts
