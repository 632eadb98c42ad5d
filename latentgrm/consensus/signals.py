"""Where a method's ratings of candidates, and its comparisons between them, come from."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from latentgrm.consensus.method import Group, Spread, once_each, require
from latentgrm.data.prompt.answers import answer_of
from latentgrm.description import JudgeDescription, labels_of
from latentgrm.errors import InputError
from latentgrm.protocol import Grade, Pair, Verdict


@runtime_checkable
class PairJudge(Protocol):
    """A `LatentJudge` or a `ChatJudge`."""

    def compare_many(self, records: Sequence[Pair], /) -> Sequence[Verdict]: ...


@runtime_checkable
class Rater(Protocol):
    """A `ChatJudge` or `SelfCertainty`. An item is a prompt, a response and a rubric."""

    def rate_many(self, items: Sequence[tuple[str, str, str | None]], /) -> Sequence[float]: ...


@runtime_checkable
class Grader(Protocol):
    """A `LatentJudge` that was trained to grade."""

    def grade_many(self, records: Sequence[Pair], /) -> Sequence[Grade]: ...


Compare = PairJudge | Callable[[str, str, str], float]
"""A function takes a prompt and two responses, and returns the probability that the first is better."""

Field = Literal["uniform", "logprobs", "grade"] | Rater | Grader | Callable[[str, str], float]
"""A function takes a prompt and a response, and returns a rating of at least 0.

`"grade"` stands for the method's own judge.
"""


class Preference(NamedTuple):
    p_a: float
    unfamiliar: bool = False


def check_field(field: Any) -> None:
    is_known = field in ("uniform", "logprobs") or isinstance(field, Rater | Grader) or callable(field)
    require(is_known, "field", "'uniform', 'logprobs', a ChatJudge, a LatentJudge or a function", field)


def check_judge(judge: Any) -> None:
    require(isinstance(judge, PairJudge) or callable(judge), "judge", "an opened judge or a function", judge)


def check_labels(description: JudgeDescription | None, compares: bool) -> None:
    """A judge of one response can rank by its scores, and cannot compare."""
    if (labels := labels_of(description)).is_pairwise:
        return
    if not labels.scores:
        raise InputError("this judge's labels have no order, so it cannot rank. Describe their `scores`")
    if compares:
        raise InputError(
            "jc and knockout compare two responses, and this judge reads one. "
            "Use `--method judge`, `JudgeRanking` or `JudgeReward`"
        )


def lot(text: str) -> bytes:
    """Breaks ties by content, so that no position or spelling is favoured."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()


def ratings(
    field: Field, groups: Sequence[Group], answered: Sequence[Iterable[int]], spread: Spread
) -> list[np.ndarray]:
    """For each group, a rating of each candidate that is named in `answered`."""
    chosen = list(zip(groups, map(list, answered), strict=True))
    if isinstance(field, str):
        return [
            group.probabilities()[indices] if field == "logprobs" and indices else np.ones(len(indices))
            for group, indices in chosen
        ]

    def work(items: Sequence[tuple[str, str, str | None]]) -> list[float]:
        if isinstance(field, Grader):
            pairs = [Pair(prompt, response, "", rubric) for prompt, response, rubric in items]
            return [grade.score for grade in field.grade_many(pairs)]
        found = field.rate_many(items) if isinstance(field, Rater) else [field(*item[:2]) for item in items]
        return [_number(value, "a rating", math.inf) for value in found]

    wanted = [
        [(group.prompt, answer_of(group.candidates[index]), group.rubric) for index in indices]
        for group, indices in chosen
    ]
    rated = once_each(work, (item for items in wanted for item in items), spread)
    return [np.array([rated[item] for item in items]) for items in wanted]


def matchup(group: Group, first: int, second: int) -> Pair:
    return group.pair(answer_of(group.candidates[first]), answer_of(group.candidates[second]))


def compare_for_scores(judge: PairJudge, pairs: Sequence[Pair]) -> Sequence[Verdict]:
    return getattr(judge, "compare_for_scores", judge.compare_many)(pairs)


def preferences(judge: Compare, pairs: Iterable[Pair], spread: Spread) -> dict[Pair, Preference]:
    """The probability that A is better, for the pairs and their mirror images. Each is judged once."""
    check_labels(getattr(judge, "description", None), compares=True)

    def work(share: Sequence[Pair]) -> list[Preference]:
        if isinstance(judge, PairJudge):
            return [
                Preference(verdict.p_a, verdict.unfamiliar) for verdict in compare_for_scores(judge, share)
            ]
        return [Preference(0.5 + (ask(judge, pair) - ask(judge, pair.swapped())) / 2) for pair in share]

    def ask(function: Callable[[str, str, str], float], pair: Pair) -> float:
        return _number(function(pair.instruction, pair.response_a, pair.response_b), "a probability", 1)

    ordered = (pair if lot(pair.response_a) <= lot(pair.response_b) else pair.swapped() for pair in pairs)
    judged = once_each(work, ordered, spread)
    return {pair.swapped(): made._replace(p_a=1 - made.p_a) for pair, made in judged.items()} | judged


def _number(value: Any, name: str, most: float) -> float:
    is_sound = hasattr(value, "__float__") and math.isfinite(value) and 0 <= value <= most
    require(is_sound, name, f"a finite number from 0 to {most}", value)
    return float(value)
