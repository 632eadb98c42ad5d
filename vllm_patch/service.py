"""Carry out voting plans on the server's engine, for many clients at once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import cycle
from typing import Any
from uuid import uuid4

from prometheus_client import Counter
from transformers import AutoTokenizer

from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.errors import OptionsError
from latentgrm.judging.grading import plan_grade
from latentgrm.judging.identity import judge_identity
from latentgrm.judging.plan import Plan, Rollout, RolloutRequest, T
from latentgrm.judging.sources.concurrency import gather_or_cancel
from latentgrm.judging.vllm_backend.requests import (
    Capacity,
    by_prompt,
    cache_tokens,
    check_length,
    from_engine,
    to_engine,
)
from latentgrm.judging.voting import plan_verdict
from latentgrm.protocol import NOT_A_GRADER, Grade, JudgeInfo, JudgeOptions, JudgeSettings, Pair, Verdict
from vllm_patch.fair_share import FairShare

_BACKLOG = 1.5
"""Rollouts in the engine for each that it runs at once: enough to fill a gap, too few to hold others up."""

_METRICS = {
    "verdicts": "Pairs judged and responses graded.",
    "rollouts": "Rollouts behind those verdicts.",
    "latent_steps": "Latent steps in those rollouts.",
    "unfamiliar": "Pairs unlike the judge's calibration pairs, which got no early exit.",
    "cap_hits": "Rollouts that were closed at the step cap.",
}


@cache
def _counter(name: str) -> Counter:
    return Counter(f"latentgrm:{name}", _METRICS[name])


class JudgeService:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        model, parallel = engine.model_config, engine.vllm_config.parallel_config
        self._settings = JudgeSettings.from_config(model.hf_config)
        tokenizer = AutoTokenizer.from_pretrained(
            model.tokenizer, revision=model.tokenizer_revision, trust_remote_code=False
        )
        self.encoder = PromptEncoder(tokenizer, self._settings)
        self.name = model.model
        identity = judge_identity(model.model, model.revision)
        described, limit = self._settings.description, self._settings.max_prompt_tokens
        without_prompt = described and replace(described, template="", system=None)
        self.info = JudgeInfo(
            identity, self.encoder.rubric_source, limit, without_prompt, bool(self._settings.grading)
        )
        shares_out = not parallel.local_engines_only
        num_engines = parallel.data_parallel_size if shares_out else parallel.data_parallel_size_local
        capacity = Capacity.of(engine.vllm_config, max(1, num_engines))
        self._cache = FairShare(capacity.free_tokens)
        self._rollouts = FairShare(round(_BACKLOG * capacity.max_plans))
        # All rollouts of a plan go to one data-parallel engine: only that one has cached its prompts.
        self._ranks = cycle(range(num_engines) if shares_out and num_engines > 1 else [None])
        self._counters = {name: _counter(name) for name in _METRICS}

    def plan(self, pair: Pair, options: JudgeOptions) -> Plan[Verdict]:
        """This tokenises, so keep it off the event loop."""
        plan = plan_verdict(pair, self.encoder, options)
        check_length(plan, self._settings, self._engine.model_config.max_model_len)
        return plan

    def check_grades(self) -> None:
        if not self.info.grades:
            raise OptionsError(NOT_A_GRADER)

    def plan_grade(self, pair: Pair, options: JudgeOptions) -> Plan[Grade]:
        plan = plan_grade(pair, self._grade_encoder, options)
        check_length(plan, self._settings, self._engine.model_config.max_model_len)
        return plan

    @cached_property
    def _grade_encoder(self) -> PromptEncoder:
        return self.encoder.for_grades()

    async def run(self, plans: Sequence[Plan[T]]) -> list[T]:
        """Cancelling this aborts its rollouts in the engine."""
        call = object()
        return await gather_or_cancel(self._run_plan(plan, call) for plan in plans)

    async def _run_plan(self, plan: Plan[T], call: object) -> T:
        async with self._cache.hold(call, cache_tokens(plan)):
            rank = next(self._ranks)
            try:
                requests = next(plan.rounds)
                while True:
                    order = by_prompt(requests)
                    made = await gather_or_cancel(self._roll(requests[place], rank, call) for place in order)
                    by_place = dict(zip(order, made, strict=True))
                    requests = plan.rounds.send([by_place[place] for place in range(len(order))])
            except StopIteration as finished:
                if isinstance(finished.value, Verdict | Grade):
                    for name, counter in self._counters.items():
                        counter.inc(1 if name == "verdicts" else getattr(finished.value, name))
                return finished.value

    async def _roll(self, request: RolloutRequest, rank: int | None, call: object) -> Rollout:
        async with self._rollouts.hold(call, 1):
            prompt, params = to_engine(request)
            stream = self._engine.generate(prompt, params, f"rollout-{uuid4().hex}", data_parallel_rank=rank)
            outputs = [output async for output in stream]
        return from_engine(outputs[-1], self._settings)
