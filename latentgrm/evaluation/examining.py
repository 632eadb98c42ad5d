"""Put a benchmark's pairs to a judge: check them all, write missing rubrics, and only then judge."""

import heapq
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from latentgrm.evaluation.benchmarks import Case
from latentgrm.evaluation.outcomes import Cost, Outcome
from latentgrm.generation.chat_judge import ChatJudge, comparison_message
from latentgrm.generation.rubrics import RubricWriter
from latentgrm.judging.http import HttpSource
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.voting import pooled_verdict
from latentgrm.protocol import InputError, Pair, Verdict, is_url

Written = dict[tuple[str, str], str]
"""Rubrics, by their writer and their instruction."""

WINDOW = 64
"""Pairs that are judged in one call."""
_PAIRS_OF_A_PROMPT = 9
_TRIAL_PAIRS = 8
"""Only a server knows its limit, so it is tried on the longest pairs first."""
_WARM_UP = Pair("-", "1", "2", "-")


class Examinee(Protocol):
    def warm_up(self) -> None:
        """Show any fault in the options or the connection, and compile kernels before the clock runs."""

    def check(self, cases: Sequence[Case]) -> None: ...

    def rubric_source(self) -> str | None:
        """The model that writes its missing rubrics. None if it goes without."""

    def write_rubrics(self, pairs: Sequence[Pair]) -> list[str]: ...

    def examine(self, pairs: Sequence[Pair]) -> list[Outcome]: ...


def examinee(judge: LatentJudge | ChatJudge, rubric_writer: RubricWriter | None = None) -> Examinee:
    """`rubric_writer` serves a `ChatJudge`. A `LatentJudge` has its own."""
    return _Writing(judge, rubric_writer) if isinstance(judge, ChatJudge) else _Voting(judge)


def prepare(
    judge: Examinee, cases: Mapping[str, Sequence[Case]], rubrics_of: Callable[[str], Mapping[str, str]]
) -> dict[str, Sequence[Case]]:
    """Each benchmark's cases as they will be judged. `rubrics_of` gives those that a benchmark lacks."""
    judge.warm_up()
    judge.check([case for part in cases.values() for case in part])
    prepared = dict(cases)
    for name, part in cases.items():
        if without_rubric(part) and judge.rubric_source():
            rubrics = rubrics_of(name)
            prepared[name] = [
                case if case.pair.rubric else case.with_rubric(rubrics[case.pair.instruction])
                for case in part
            ]
            judge.check(prepared[name])
    return prepared


def without_rubric(cases: Sequence[Case]) -> list[Case]:
    """One for each instruction that lacks a rubric."""
    return list({case.pair.instruction: case for case in cases if not case.pair.rubric}.values())


def written_rubrics(
    judge: Examinee, cases: Sequence[Case], written: Written, window: int = WINDOW
) -> Iterator[tuple[str, str]]:
    """Each case's instruction and its rubric. What the same model wrote for another judge is reused."""
    source = str(judge.rubric_source())
    for start in range(0, len(cases), window):
        part = cases[start : start + window]
        new = [case for case in part if (source, case.pair.instruction) not in written]
        try:
            rubrics = judge.write_rubrics([case.pair for case in new])
        except InputError:
            _try_each(new, lambda pair: judge.write_rubrics([pair]))  # To name the row.
            raise
        written.update(
            ((source, case.pair.instruction), text) for case, text in zip(new, rubrics, strict=True)
        )
        yield from ((case.pair.instruction, written[source, case.pair.instruction]) for case in part)


def examine(judge: Examinee, cases: Sequence[Case], window: int = WINDOW) -> Iterator[Outcome]:
    """A window runs on to the end of its last prompt, whose pairs have much of their text in common."""
    pairs, start = [case.pair for case in cases], 0
    while start < len(pairs):
        end, latest = start + window, min(len(pairs), start + window + _PAIRS_OF_A_PROMPT)
        while end < latest and pairs[end].instruction == pairs[end - 1].instruction:
            end += 1
        try:
            yield from judge.examine(pairs[start:end])
        except InputError:
            _try_each(cases[start:end], lambda pair: judge.examine([pair]))  # To name the row.
            raise
        start = end


class _Voting:
    def __init__(self, judge: LatentJudge) -> None:
        self.judge = judge

    def warm_up(self) -> None:
        self.judge.compare_many([_WARM_UP])

    def check(self, cases: Sequence[Case]) -> None:
        judge = self.judge
        bare = next((case for case in cases if not case.pair.rubric), None)
        if bare and isinstance(fault := judge.rubrics.open(), InputError):
            raise InputError(f"{bare.location}: {fault}. `--rubrics FILE` gives rubrics by instruction")
        _try_each(cases, partial(judge.rubrics.check, options=judge.options))
        if isinstance(judge.source, HttpSource):
            ask = partial(judge.compare_many, protocol="paper", min_steps=0, max_steps=0)
            _try_each(_longest(cases), lambda pair: ask([replace(pair, rubric=pair.rubric or "-")]))

    def rubric_source(self) -> str | None:
        writer = self.judge.rubrics.open()
        return writer.chat.source if isinstance(writer, RubricWriter) else None

    def write_rubrics(self, pairs: Sequence[Pair]) -> list[str]:
        return [pair.rubric or "" for pair in self.judge.with_rubrics(pairs)]

    def examine(self, pairs: Sequence[Pair]) -> list[Outcome]:
        alone, seconds = self._timed([shown for pair in pairs for shown in (pair, pair.swapped())], "paper")
        orders = list(zip(alone[::2], alone[1::2], strict=True))
        # Where no step was taken there was no noise either, and the default protocol would repeat the work.
        thoughtful = [
            place
            for place, (first, second) in enumerate(orders)
            if first.latent_steps + second.latent_steps and self.judge.options.protocol == "adaptive"
        ]
        verdicts, pooled_seconds = self._timed([pairs[place] for place in thoughtful], "adaptive")
        default = dict(zip(thoughtful, verdicts, strict=True))
        outcomes = []
        for place, (first, second) in enumerate(orders):
            cost = pooled_cost = Cost.of([first, second], 2 * seconds)
            pooled = pooled_verdict((_log_odds(first) - _log_odds(second)) / 2, 0, 0)
            if place in default:
                pooled, pooled_cost = default[place], Cost.of([default[place]], pooled_seconds)
            truncated = first.truncated or second.truncated
            outcomes.append(Outcome(first.p_a, 1 - second.p_a, pooled.p_a, cost, pooled_cost, truncated))
        return outcomes

    def _timed(self, pairs: Sequence[Pair], protocol: str) -> tuple[list[Verdict], float]:
        """The verdicts, and the seconds for each."""
        start = time.perf_counter()
        verdicts = self.judge.compare_many(pairs, protocol=protocol) if pairs else []
        return verdicts, (time.perf_counter() - start) / max(1, len(pairs))


class _Writing:
    def __init__(self, judge: ChatJudge, rubric_writer: RubricWriter | None) -> None:
        self.judge, self.rubric_writer = judge, rubric_writer

    def warm_up(self) -> None:
        self.judge.chat.generate(["-"], replace(self.judge.sampling, n=1, max_tokens=1))

    def check(self, cases: Sequence[Case]) -> None:
        _try_each(cases, self.judge.check)
        if is_url(self.judge.chat.source):
            _try_each(_longest(cases), lambda pair: self.judge.compare_many([pair]))

    def rubric_source(self) -> str | None:
        return self.rubric_writer.chat.source if self.rubric_writer else None

    def write_rubrics(self, pairs: Sequence[Pair]) -> list[str]:
        return (
            self.rubric_writer.write_many([pair.instruction for pair in pairs]) if self.rubric_writer else []
        )

    def examine(self, pairs: Sequence[Pair]) -> list[Outcome]:
        start = time.perf_counter()
        shares = self.judge.compare_in_each_order(pairs)
        seconds = (time.perf_counter() - start) / len(pairs)
        outcomes = []
        for first, second in shares:
            pooled = self.judge.pooled(first, second)
            cost = Cost(pooled.rollouts, None, 0, seconds)
            outcomes.append(Outcome(first, second, pooled.p_a, cost, cost))
        return outcomes


def _try_each(cases: Sequence[Case], attempt: Callable[[Pair], object]) -> None:
    faults = []
    for case in cases:
        try:
            attempt(case.pair)
        except InputError as error:
            faults.append(f"{case.location}: {error}")
    if faults:
        raise InputError(
            f"a score needs every pair, and the judge refuses {len(faults):,}. First: {faults[0]}"
        )


def _longest(cases: Sequence[Case]) -> list[Case]:
    return heapq.nlargest(
        _TRIAL_PAIRS, cases, key=lambda case: len(comparison_message(case.pair).encode(errors="replace"))
    )


def _log_odds(verdict: Verdict) -> float:
    """Finite even where `p_a` has been rounded to 0 or 1."""
    limit = math.nextafter(1, 0)
    return 2 * math.atanh(max(-limit, min(limit, 2 * verdict.p_a - 1)))
