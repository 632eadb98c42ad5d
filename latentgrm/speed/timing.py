"""Time methods in turns on the same cases, so that a machine's moods fall on all alike."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from tqdm import tqdm

from latentgrm.speed.methods import ONE_READ, TITLES, Case, Method, Outcome

_PATIENCE = 30
"""Seconds after which a method is not repeated."""
_WARM_UP_CASES, _WARM_UP_TOKENS = 8, 8


@dataclass(frozen=True)
class Speed:
    method: str
    pairs: int
    runs: int
    pairs_per_second: float
    """The median of the runs."""
    steps_per_pair: float
    """Latents or written tokens, of all orders and votes."""
    accuracy: float | None = None
    """On the labelled pairs, for the methods that give verdicts."""
    unfamiliar: float | None = None
    reads: float | None = None
    """Its time over that of the faster way to read each prompt once."""


def time_in_turns(
    methods: Mapping[str, Method],
    cases: Sequence[Case],
    repeats: int,
    reset: Callable[[], object] = tuple,
    warm_up: bool = True,
) -> list[Speed]:
    """`reset` empties any cache of prompts, which would serve one run from the one before."""
    few = [replace(case, explicit_tokens=_WARM_UP_TOKENS) for case in cases[:_WARM_UP_CASES]]
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    outcomes = {name: method(few) for name, method in methods.items() if warm_up}
    for name in (progress := tqdm([*methods] * repeats, leave=False, delay=2)):
        if sum(seconds[name]) < _PATIENCE:
            progress.set_description(TITLES[name], refresh=False)
            reset()
            outcomes[name], taken = timed(methods[name], cases)
            seconds[name].append(taken)
    return [_speed(name, cases, outcomes[name], seconds[name]) for name in methods]


def timed(method: Method, cases: Sequence[Case]) -> tuple[Outcome, float]:
    start = perf_counter()
    return method(cases), perf_counter() - start


def _speed(name: str, cases: Sequence[Case], outcome: Outcome, seconds: list[float]) -> Speed:
    judged = list(zip(cases, outcome.verdicts, strict=False))
    right = [
        (verdict.label or verdict.winner or "tie") == case.label for case, verdict in judged if case.label
    ]
    return Speed(
        name,
        len(cases),
        len(seconds),
        len(cases) / statistics.median(seconds),
        outcome.steps / len(cases),
        statistics.fmean(right) if right else None,
        statistics.fmean(verdict.unfamiliar for _, verdict in judged) if judged else None,
    )


def with_reads(speeds: Sequence[Speed]) -> list[Speed]:
    """In the order of `TITLES`."""
    fastest = max((each.pairs_per_second for each in speeds if each.method in ONE_READ), default=None)
    ordered = sorted(speeds, key=lambda each: list(TITLES).index(each.method))
    return [replace(each, reads=fastest and fastest / each.pairs_per_second) for each in ordered]
