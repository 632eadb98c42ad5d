"""Carry out plans on a Transformers model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from latentgrm.judging.plan import Plan, Rollout, RolloutRequest, T, run_in_rounds
from latentgrm.latent import Trajectory, label_log_odds, latent_step, mix, should_stop
from latentgrm.protocol import InputError, JudgeSettings


class TransformersBackend:
    def __init__(
        self, model: Any, settings: JudgeSettings, token_budget: int = 32768, **unknown: Any
    ) -> None:
        if unknown:
            raise InputError(f"the Transformers backend has no option {min(unknown)!r}")
        self.model, self.settings, self.token_budget = model, settings, token_budget

    @classmethod
    def load(
        cls, path: str, settings: JudgeSettings, dtype: Any = "auto", device: Any = None, **options: Any
    ) -> "TransformersBackend":
        model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, trust_remote_code=False)
        return cls(model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")), settings, **options)

    @torch.no_grad()
    def run(self, plans: Sequence[Plan[T]]) -> list[T]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            return run_in_rounds(plans, self._roll)
        finally:
            for module, training in modes:
                module.training = training

    def _roll(self, requests: list[RolloutRequest]) -> list[Rollout]:
        rows = max(1, self.token_budget // max(len(each.prompt) + each.max_steps for each in requests))
        batches = (requests[start : start + rows] for start in range(0, len(requests), rows))
        return [rollout for batch in batches for rollout in self._roll_batch(batch)]

    def _roll_batch(self, requests: list[RolloutRequest]) -> list[Rollout]:
        settings, embed = self.settings, self.model.get_input_embeddings()
        device = embed.weight.device
        empty = Trajectory.from_lists([], [], settings.top_k)
        prefixes = [(each.prefix or empty)[: each.max_steps] for each in requests]
        rows = [
            torch.cat(
                [
                    embed(torch.tensor(each.prompt, device=device)),
                    mix(embed, prefix.token_ids.to(device), prefix.weights.to(device)),
                ]
            )
            for each, prefix in zip(requests, prefixes, strict=True)
        ]
        inputs = pad_sequence(rows, batch_first=True, padding_side="left")
        ones = [torch.ones(len(row), dtype=torch.long, device=device) for row in rows]
        mask = pad_sequence(ones, batch_first=True, padding_side="left")
        keys, scales, least, most = (
            torch.tensor([getattr(each, name) for each in requests], device=device)
            for name in ("noise_key", "noise_scale", "min_steps", "max_steps")
        )
        steps = torch.tensor([len(prefix) for prefix in prefixes], device=device)
        closing = torch.tensor(settings.closing_ids, device=device)
        closed = torch.zeros_like(steps)
        ended = torch.zeros_like(steps, dtype=torch.bool)
        log_odds = torch.zeros(len(requests), device=device)
        cache, made = None, []
        while (closed <= len(closing)).any():
            positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
            output = self.model(
                inputs_embeds=inputs,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            logits, cache = output.logits[:, -1], output.past_key_values
            explicit = settings.reasoning == "explicit"
            step = latent_step(
                logits, keys, steps, scales, top_k=settings.top_k, end_id=settings.end_id, explicit=explicit
            )
            made.append(step)
            log_odds = torch.where(
                closed == len(closing), label_log_odds(logits, settings.label_ids), log_odds
            )
            ended = torch.where(closed == 0, step.wants_to_stop, ended)
            thinks = (closed == 0) & ~should_stop(step.wants_to_stop, steps, least, most)
            markers = embed(closing[closed.clamp(max=len(closing) - 1)])
            inputs = torch.where(thinks[:, None], mix(embed, step.token_ids, step.weights), markers)[:, None]
            steps, closed = steps + thinks, closed + ~thinks
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        token_ids = torch.stack([step.token_ids for step in made], 1).cpu()
        weights = torch.stack([step.weights for step in made], 1).cpu()
        return [
            Rollout(
                Trajectory(
                    torch.cat([prefix.token_ids, token_ids[row, : count - len(prefix)]]),
                    torch.cat([prefix.weights, weights[row, : count - len(prefix)]]),
                ),
                odds,
                wanted,
            )
            for row, (prefix, count, odds, wanted) in enumerate(
                zip(prefixes, steps.tolist(), log_odds.tolist(), ended.tolist(), strict=True)
            )
        ]
