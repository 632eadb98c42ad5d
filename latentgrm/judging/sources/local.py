"""Verdicts from a model in this process."""

import asyncio
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.errors import InputError, all_or_raise, attempt, for_sound_items
from latentgrm.judging.grading import plan_grade, rubric_parts
from latentgrm.judging.identity import judge_identity
from latentgrm.judging.plan import ENGINE_WINDOW, Backend, Plan, T
from latentgrm.judging.voting import check_pair, likely_pairs, plan_replay, plan_verdict
from latentgrm.protocol import JudgeOptions, Pair, Verdict


class LocalSource:
    _shown: Any = staticmethod(likely_pairs)
    _plan: Any = staticmethod(plan_verdict)

    def __init__(self, encoder: PromptEncoder, backend: Backend, name: str | None = None) -> None:
        self.encoder, self.backend, self.name = encoder, backend, name
        self.rubric_source, self.description = encoder.rubric_source, encoder.settings.description
        self._busy = threading.Lock()

    @cached_property
    def identity(self) -> str:
        if self.name is None:
            raise InputError("this judge was not opened from a folder or a hub id, so nothing identifies it")
        return judge_identity(self.name)

    @property
    def window(self) -> int:
        """How many pairs a caller with a long file should send at a time."""
        return getattr(self.backend, "window", ENGINE_WINDOW)

    def for_grades(self) -> "LocalSource":
        return _LocalGrader(self)

    def run(self, plans: Sequence[Plan[T]]) -> list[T]:
        with self._busy:
            return self.backend.run(plans)

    def check(self, pair: Pair, options: JudgeOptions) -> None:
        check_pair(pair, self.encoder, options)

    def decide(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        return self.run(all_or_raise(self.plan_each(pairs, options)))

    def decide_each(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict | InputError]:
        return for_sound_items(self.run, self.plan_each(pairs, options))

    def plan_each(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Plan[Verdict] | InputError]:
        shown = (attempt(self._shown, pair, self.encoder.settings, options) for pair in pairs)
        encoder = self.encoder.ready_for(each for part in shown if isinstance(part, list) for each in part)

        def plan(pair: Pair) -> Plan[Verdict]:
            self.backend.check(made := self._plan(pair, encoder, options))
            return made

        return [attempt(plan, pair) for pair in pairs]

    def replay(
        self, pairs: Sequence[Pair], verdicts: Sequence[Verdict], options: JudgeOptions
    ) -> list[Verdict]:
        plans = [plan_replay(*saved, self.encoder, options) for saved in zip(pairs, verdicts, strict=True)]
        return self.run(plans)

    async def adecide(self, pairs: Sequence[Pair], options: JudgeOptions) -> list[Verdict]:
        return await asyncio.to_thread(self.decide, pairs, options)


class _LocalGrader(LocalSource):
    """Gives grades where a `LocalSource` gives verdicts, on the same model."""

    _shown, _plan = staticmethod(rubric_parts), staticmethod(plan_grade)

    def __init__(self, source: LocalSource) -> None:
        super().__init__(source.encoder.for_grades(), source.backend, source.name)
        self._busy = source._busy

    def check(self, pair: Pair, options: JudgeOptions) -> None:
        plan_grade(pair, self.encoder, options)
