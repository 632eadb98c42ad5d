"""Judge many pairs so that an unfit one gets its error, and the rest their verdicts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.rubrics import lacks_rubric
from latentgrm.protocol import InputError, Pair, Verdict

_SOUND_PAIR = Pair("-", "-", "-", "-")
"""If a judge refuses this, the fault lies in the options or the connection, and in no pair."""


def served_identity(judge: Any) -> str:
    """That of the judge behind a server, which it gives with each answer."""
    judge.compare_many([_SOUND_PAIR])
    return judge.source.identity


def fault_of(judge: LatentJudge, pair: Pair, **options: Any) -> InputError | None:
    """Why the pair is unfit, if the judge can tell without judging it. A fault of all pairs is raised."""
    chosen = replace(judge.options, **options)
    if lacks_rubric(pair):
        judge.rubrics.open()  # A model that the user misnamed is the fault of no pair.
    try:
        judge.rubrics.check(pair, chosen)
    except InputError as error:
        judge.source.check(_SOUND_PAIR, chosen)
        return error
    return None


def decide_each(judge: LatentJudge, pairs: Sequence[Pair], **options: Any) -> list[Verdict | InputError]:
    filled = judge.rubrics.fill(pairs)  # The judge keeps them, so none is written twice.
    sound = [pair for pair, outcome in zip(pairs, filled, strict=True) if isinstance(outcome, Pair)]
    verdicts = iter(_by_halves(judge, sound, options))
    return [outcome if isinstance(outcome, InputError) else next(verdicts) for outcome in filled]


def _by_halves(judge: LatentJudge, pairs: list[Pair], options: dict[str, Any]) -> list[Verdict | InputError]:
    """A pair may turn out too long for a server, or with its new rubric."""
    try:
        return [*judge.compare_many(pairs, **options)] if pairs else []
    except InputError as error:
        if half := len(pairs) // 2:
            return _by_halves(judge, pairs[:half], options) + _by_halves(judge, pairs[half:], options)
        judge.compare_many([_SOUND_PAIR], **options)
        return [error]
