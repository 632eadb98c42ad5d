"""The ways to judge some pairs. Each starts from their text, so each pays for its own tokenising.

The baselines run the judge's own weights at given lengths. That gives their speed, and no verdict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.evaluation.controls import NOISE_FREE
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.plan import Prompt, RolloutRequest, single_round
from latentgrm.judging.rollouts import in_orders
from latentgrm.judging.transformers_backend import TransformersBackend
from latentgrm.judging.transformers_backend.decoder import SDPA_KERNELS
from latentgrm.judging.voting import judged_text
from latentgrm.protocol import JudgeOptions, Pair, Verdict

VOTES = 5
LATENT: dict[str, dict[str, Any]] = {
    "default": {},
    "in_full": NOISE_FREE,
    "paper": {"protocol": "paper", "votes": VOTES, "early_stop": False},
    "one_token": {"protocol": "paper", "min_steps": 0, "max_steps": 0},
}
"""Options of the judge itself."""
EXPLICIT = {"explicit": (1, 1), "explicit_both_orders": (2, 1), "explicit_votes": (1, VOTES)}
"""Orders, and votes in each."""
SCALAR = "scalar"
TITLES = {
    "default": "Latent, default",
    "in_full": "Latent, in full",
    "paper": f"Latent, {VOTES} votes",
    "one_token": "One-token judge",
    SCALAR: "Scalar reward model",
    "explicit": "Explicit, 1 vote",
    "explicit_both_orders": "Explicit, 1 vote in each order",
    "explicit_votes": f"Explicit, {VOTES} votes",
}
ONE_READ = ("one_token", SCALAR)


@dataclass(frozen=True)
class Case:
    pair: Pair
    label: str | None = None
    explicit_tokens: int | None = None
    """What an explicit judge writes for it."""


@dataclass(frozen=True)
class Outcome:
    steps: int
    """Latents or written tokens, of all cases together."""
    verdicts: Sequence[Verdict] = ()


Method = Callable[[Sequence[Case]], Outcome]


def latent_methods(judge: LatentJudge) -> dict[str, Method]:
    def run(options: dict[str, Any], cases: Sequence[Case]) -> Outcome:
        verdicts = judge.compare_many([case.pair for case in cases], **options)
        return Outcome(sum(verdict.latent_steps for verdict in verdicts), verdicts)

    return {name: partial(run, options) for name, options in LATENT.items()}


def transformers_baselines(encoder: PromptEncoder, backend: TransformersBackend) -> dict[str, Method]:
    """The explicit judge gets our engine, which is several times faster than `generate`."""
    explicit = backend.with_settings(replace(backend.settings, reasoning="explicit"))

    def write(orders: int, votes: int, cases: Sequence[Case]) -> Outcome:
        prompts, plans = iter(_prompts(encoder, cases, orders)), []
        for case in cases:
            steps, own = case.explicit_tokens or 0, [next(prompts) for _ in range(orders)]
            request = partial(RolloutRequest, min_steps=steps, max_steps=steps, noise_scale=1.0)
            plans.append(
                single_round([request(prompt=each, noise_key=n) for each in own for n in range(votes)])
            )
        return Outcome(sum(len(each.trajectory) for made in explicit.run(plans) for each in made))

    @torch.no_grad()
    def score(cases: Sequence[Case]) -> Outcome:
        """Prompts of like length, padded on the right, where a causal model needs no mask."""
        prompts, model = sorted(_prompts(encoder, cases), key=len), backend.model
        head, scores = model.get_output_embeddings().weight[0], []
        with sdpa_kernel(SDPA_KERNELS):
            while prompts:
                count = max(1, backend.scheduler.max_num_batched_tokens // len(prompts[-1]))
                prompts, batch = prompts[:-count], prompts[-count:]
                token_ids = pad_sequence(list(map(torch.tensor, batch)), batch_first=True).to(model.device)
                hidden = model.get_decoder()(token_ids, use_cache=False).last_hidden_state
                scores.append(hidden[range(len(batch)), [len(prompt) - 1 for prompt in batch]] @ head)
        torch.cat(scores).tolist()
        return Outcome(0)

    return {SCALAR: score} | {name: partial(write, *shape) for name, shape in EXPLICIT.items()}


def vllm_explicit(encoder: PromptEncoder, llm: Any) -> dict[str, Method]:
    from vllm import SamplingParams

    def write(orders: int, votes: int, cases: Sequence[Case]) -> Outcome:
        sampling = partial(
            SamplingParams, votes, top_k=encoder.settings.top_k, ignore_eos=True, detokenize=False
        )
        params = [sampling(max_tokens=case.explicit_tokens or 1) for case in cases for _ in range(orders)]
        outputs = llm.generate(_token_prompts(encoder, cases, orders), params, use_tqdm=False)
        return Outcome(sum(len(each.token_ids) for output in outputs for each in output.outputs))

    return {name: partial(write, *shape) for name, shape in EXPLICIT.items()}


def vllm_scalar(encoder: PromptEncoder, llm: Any) -> dict[str, Method]:
    """The last token's hidden state, which is a reward model's work less one dot product."""

    def score(cases: Sequence[Case]) -> Outcome:
        llm.embed(_token_prompts(encoder, cases, 1), use_tqdm=False)
        return Outcome(0)

    return {SCALAR: score}


def _prompts(encoder: PromptEncoder, cases: Sequence[Case], orders: int = 1) -> list[Prompt]:
    pairs = (judged_text(case.pair, JudgeOptions()) for case in cases)
    shown = [each for pair in pairs for each in in_orders(pair, [False, True][:orders])]
    return list(map(encoder.ready_for(shown).encode, shown))


def _token_prompts(encoder: PromptEncoder, cases: Sequence[Case], orders: int) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": list(prompt)} for prompt in _prompts(encoder, cases, orders)]
