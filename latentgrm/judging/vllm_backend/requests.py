"""What the vLLM backend and the server share: rollouts as requests and back, and the room in an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentgrm.data.prompt.encoder import OverlongError
from latentgrm.judging.plan import Plan, Rollout, RolloutRequest
from latentgrm.latent import latents_from_bytes
from latentgrm.protocol import JudgeSettings


class QuietOutput(NamedTuple):
    """A rollout in a request's only output. It rides in `kv_transfer_params`, which vLLM passes on unread."""

    latents: bytes
    ended: bool
    readout: list[float]
    """The log-probabilities of the labels, and then of each criterion being met."""


def to_engine(request: RolloutRequest) -> tuple[Any, Any]:
    """The prompt and the parameters for an engine's `add_request` or `generate`."""
    # Not at the top: vLLM reads its logging settings at import, and the backend sets those first.
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    arguments: dict[str, Any] = {
        "latent": 1,
        "latent_add_marker": 0,
        "latent_min_steps": request.min_steps,
        "latent_max_steps": request.max_steps,
        "latent_noise_scale": request.noise_scale,
        "latent_noise_key": request.noise_key,
        "latent_quiet": 1,
    }
    if request.prefix:
        given = request.prefix[: request.max_steps]
        arguments["latent_prefix_ids"] = given.token_ids.flatten().tolist()
        arguments["latent_prefix_weights"] = given.weights.flatten().tolist()
    params = SamplingParams(
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        extra_args=arguments,
        skip_clone=True,
    )
    return tokens_input(list(request.prompt)), params


def by_prompt(requests: Sequence[RolloutRequest]) -> list[int]:
    """The order in which to submit a round: votes share their prompt's reading only with their neighbours."""
    return sorted(range(len(requests)), key=lambda place: requests[place].prompt)


def from_engine(output: Any, settings: JudgeSettings) -> Rollout:
    if (reason := output.outputs[0].finish_reason) != "stop":
        raise RuntimeError(f"vLLM ended a rollout before its verdict, with reason {reason!r}")
    latents, ended, readout = QuietOutput(**output.kv_transfer_params)
    trajectory, logprobs = (
        latents_from_bytes(latents, settings.top_k),
        np.array(readout[: len(settings.readout_ids)]),
    )
    if np.isnan(logprobs).any() or np.isnan(trajectory.weights.numpy()).any():
        raise FloatingPointError(
            "The judge's logits are NaN: its weights are damaged, or overflow this dtype."
        )
    labels, log_p_met = logprobs[: len(settings.label_ids)], logprobs[len(settings.label_ids) :]
    logits, criteria = (
        tuple(each.astype(np.float32).tolist())
        for each in (labels - labels[-1], log_p_met - np.log(-np.expm1(log_p_met)))
    )
    return Rollout(trajectory, logits, ended, criteria)


def tokens_after_prompt(max_steps: int, settings: JudgeSettings) -> int:
    return max_steps + len(settings.closing_ids) + 1


def default_model_len(config: Any, settings: JudgeSettings) -> int:
    """What the judge can use. vLLM's default, the backbone's whole context, may not fit into the cache."""
    longest = settings.max_prompt_tokens + tokens_after_prompt(settings.max_steps, settings)
    return min(longest, getattr(config, "max_position_embeddings", longest))


def check_length(plan: Plan[Any], settings: JudgeSettings, max_model_len: int) -> None:
    needed = plan.prompt_tokens + tokens_after_prompt(plan.max_steps, settings)
    if needed > max_model_len:
        raise OverlongError(
            f"prompt and steps take up to {needed:,} tokens; vLLM's max_model_len is {max_model_len:,}"
        )


@dataclass
class Capacity:
    """Room for plans. More would only queue, and push earlier prompts out of the prefix cache."""

    free_tokens: int
    max_plans: int
    in_use: int = 0

    @classmethod
    def of(cls, vllm_config: Any, num_engines: int = 1) -> "Capacity":
        cache = vllm_config.cache_config  # Its blocks are already summed over data-parallel engines.
        return cls(
            cache.num_gpu_blocks * cache.block_size, vllm_config.scheduler_config.max_num_seqs * num_engines
        )

    def take(self, plan: Plan[Any]) -> bool:
        """Reserve room if there is any. An idle engine takes a plan of any size."""
        if self.in_use and (self.in_use >= self.max_plans or cache_tokens(plan) > self.free_tokens):
            return False
        self.in_use += 1
        self.free_tokens -= cache_tokens(plan)
        return True

    def release(self, plan: Plan[Any]) -> None:
        self.in_use -= 1
        self.free_tokens += cache_tokens(plan)


def cache_tokens(plan: Plan[Any]) -> int:
    return sum(len(prompt) + plan.max_steps for prompt in plan.prompts)
