"""Verdicts from a model in this process."""

import asyncio
import threading
from collections.abc import Sequence

from latentgrm.data.prompt import PromptEncoder
from latentgrm.judging.plan import Backend, Plan
from latentgrm.judging.voting import plan_replay, plan_verdict
from latentgrm.protocol import InputError, JudgeOptions, Pair, Verdict


def plan_verdicts(
    pairs: Sequence[Pair], encoder: PromptEncoder, options: JudgeOptions
) -> list[Plan[Verdict]]:
    """Plan every pair, or raise for the first that is unfit, by its index."""
    plans = []
    for index, pair in enumerate(pairs):
        try:
            plans.append(plan_verdict(pair, encoder, options))
        except InputError as error:
            raise InputError(f"pair {index}: {error}" if len(pairs) > 1 else str(error)) from None
    return plans


class LocalSource:
    def __init__(self, encoder: PromptEncoder, backend: Backend) -> None:
        self.encoder, self.backend = encoder, backend
        self._busy = threading.Lock()

    def check(self, pair: Pair, options: JudgeOptions) -> None:
        plan_verdict(pair, self.encoder, options)

    def decide(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        plans = plan_verdicts(pairs, self.encoder, options)
        with self._busy:
            return self.backend.run(plans)

    def replay(
        self, pairs: Sequence[Pair], verdicts: Sequence[Verdict], options: JudgeOptions
    ) -> list[Verdict]:
        plans = [plan_replay(*saved, self.encoder, options) for saved in zip(pairs, verdicts, strict=True)]
        with self._busy:
            return self.backend.run(plans)

    async def adecide(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        return await asyncio.to_thread(self.decide, pairs, options)
