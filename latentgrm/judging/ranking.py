"""Scores from 0 to 1 for N responses, from a judge's comparisons or from its score for each."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from latentgrm.data.formats.conversation import Text, response_text
from latentgrm.data.records import parse_pair
from latentgrm.description import RESPONSE_FIELDS, JudgeDescription, LabelSet
from latentgrm.errors import InputError
from latentgrm.judging.pairing import Match, Standing, next_matches
from latentgrm.judging.voting import judged_text
from latentgrm.protocol import JudgeOptions, Pair, Verdict, draw_key

_RIDGE = 0.01
"""Keeps the strength of a response that wins or loses every comparison finite."""
TIE_MARGIN = 0.02
"""GRPO divides by a group's spread, and so would turn the faintest preference into a full advantage."""
_ROUNDS = 4
"""Each is a serial call to the judge."""
_MOST_IN_ONE_ROUND = 5
"""Entrants whose pairs all fit into the budget. Further calls would spare them a comparison or two."""
_MOST_DENSE = 128
"""Beyond so many strengths, conjugate gradients are faster than a dense solve, which takes cubic time."""

FaultOf = Callable[[Pair], InputError | None]


class Ranking(ABC):
    """Asks for verdicts in rounds, which `play` runs, and turns them into scores."""

    pairs: list[Pair]
    """Those of all rounds so far."""

    @property
    def most_pairs(self) -> int:
        return len(self.pairs)

    def check_later_rounds(self, fault_of: FaultOf) -> None:  # noqa: B027
        """Raise if a later round could ask for an unfit pair. The first is checked as any batch is."""

    def add_round(self, verdicts: Sequence[Any], tie_margin: float) -> bool:
        """Given the verdicts on `pairs`, add to them. False once the ranking is complete."""
        return False

    @abstractmethod
    def scores(self, verdicts: Sequence[Any], tie_margin: float = TIE_MARGIN) -> list[float]:
        """One for each response, given the verdicts on `pairs`."""


def play(
    rankings: Sequence[Ranking], read: Callable[[list[Pair]], Sequence[Any]], tie_margin: float = TIE_MARGIN
) -> list[list[Any]]:
    """Each ranking's verdicts. All advance together, with one call of `read` a round."""
    judged: dict[Pair, Any] = {}
    for pairs in _rounds(rankings, judged, tie_margin):
        judged.update(zip(pairs, read(pairs), strict=True))
    return [_verdicts(ranking, judged) for ranking in rankings]


async def aplay(ranking: Ranking, read: Callable[[list[Pair]], Awaitable[Sequence[Any]]]) -> list[Any]:
    """`play` for one ranking, with the pairing kept off the event loop."""
    judged: dict[Pair, Any] = {}
    rounds = _rounds([ranking], judged, TIE_MARGIN)
    while pairs := await asyncio.to_thread(next, rounds, None):
        judged.update(zip(pairs, await read(pairs), strict=True))
    return _verdicts(ranking, judged)


def _rounds(rankings: Sequence[Ranking], judged: Mapping[Pair, Any], margin: float) -> Iterator[list[Pair]]:
    """Each round's new pairs, whose verdicts the caller adds to `judged`.

    They follow from the rankings and the verdicts alone, so processes that share those make the same calls.
    """
    while rankings:
        asked = dict.fromkeys(pair for ranking in rankings for pair in ranking.pairs)
        if new := [pair for pair in asked if pair not in judged]:
            yield new
        rankings = [ranking for ranking in rankings if ranking.add_round(_verdicts(ranking, judged), margin)]


def _verdicts(ranking: Ranking, judged: Mapping[Pair, Any]) -> list[Any]:
    return [judged[pair] for pair in ranking.pairs]


def plan_ranking(
    row: Mapping[str, Any],
    responses: Sequence[Text],
    description: JudgeDescription | None,
    options: JudgeOptions,
    all_pairs: bool = False,
) -> Ranking:
    """`row` holds what the responses share: the request, the rubric and any further columns."""
    if isinstance(responses, str | Mapping):
        raise InputError("responses must be a list of texts")
    texts = [response_text(response, f"response {index}") for index, response in enumerate(responses)]
    shared = parse_pair({**row, **dict.fromkeys(RESPONSE_FIELDS, "-")}, description)
    return ranking_of(shared, texts, description, options, all_pairs)


def ranking_of(
    shared: Pair,
    texts: Sequence[str],
    description: JudgeDescription | None,
    options: JudgeOptions,
    all_pairs: bool = False,
) -> Ranking:
    """`plan_ranking` for what is parsed already. The responses of `shared` are not read."""
    if description and not description.labels.is_pairwise:
        return Ratings(shared, texts, description.labels)
    return Tournament(shared.instruction, texts, shared.rubric, options, all_pairs, shared.columns)


class Ratings(Ranking):
    """A judge of one response reads each once. A score is the expected one, as a share of the scale."""

    def __init__(self, shared: Pair, responses: Sequence[str], labels: LabelSet) -> None:
        if not labels.scores:
            raise InputError("this judge's labels have no order, so it cannot rank. Describe their `scores`")
        self._responses, self._lowest, self._highest = responses, min(labels.scores), max(labels.scores)
        self.pairs = [replace(shared, response_a=text, response_b="") for text in dict.fromkeys(responses)]

    def scores(self, verdicts: Sequence[Verdict], tie_margin: float = TIE_MARGIN) -> list[float]:
        """Responses within `tie_margin` of each other get the same score. One without an answer scores 0."""
        judged = {
            pair.response_a: each
            for pair, each in zip(self.pairs, verdicts, strict=True)
            if not each.unanswered
        }
        expected = np.array([verdict.score for verdict in judged.values()], float)
        shares = _level((expected - self._lowest) / (self._highest - self._lowest), tie_margin)
        by_response = dict(zip(judged, shares.tolist(), strict=True))
        return [by_response.get(response, 0.0) for response in self._responses]


class Tournament(Ranking):
    """The comparisons that rank some responses, and the Bradley-Terry scores that follow from them.

    Equal answers are entered once, in the order of their text's hash, so the caller's order has no effect.
    In the first round, each meets the next in a ring. Later rounds share N more comparisons among the
    entrants whose order is in doubt, and end early if none is.
    """

    def __init__(
        self,
        instruction: str,
        responses: Sequence[str],
        rubric: str | None,
        options: JudgeOptions,
        all_pairs: bool = False,
        columns: tuple[tuple[str, str], ...] = (),
    ) -> None:
        if isinstance(responses, str) or not all(isinstance(response, str) for response in responses):
            raise InputError("responses must be a list of texts")
        self._answers = [judged_text(Pair("", response, ""), options).response_a for response in responses]
        originals = dict(zip(self._answers, responses, strict=True))
        self._entrants = sorted(filter(None, originals), key=lambda answer: (draw_key(answer), answer))
        count, self._shared = len(self._entrants), Pair(instruction, "", "", rubric, columns)
        self._rounds_left = 0 if all_pairs or count <= _MOST_IN_ONE_ROUND else _ROUNDS - 1
        self._matches = self._opening() if self._rounds_left else list(combinations(range(count), 2))
        self._most = 2 * count if self._rounds_left else len(self._matches)
        self._texts = [originals[answer] for answer in self._entrants]
        self.pairs = list(map(self._pair, self._matches))

    @property
    def most_pairs(self) -> int:
        return self._most

    def check_later_rounds(self, fault_of: FaultOf) -> None:
        """Two responses fit together if each fits with itself, so only the others are tried against all."""
        entrants = range(len(self._entrants) if self._rounds_left else 0)
        for long in (one for one in entrants if fault_of(self._pair((one, one)))):
            for other in entrants:
                if other != long and (fault := fault_of(self._pair((long, other)))):
                    first, second = sorted(self._answers.index(self._entrants[one]) for one in (long, other))
                    raise InputError(f"responses {first} and {second}: {fault}") from fault

    def add_round(self, verdicts: Sequence[Verdict], tie_margin: float) -> bool:
        if not self._rounds_left:
            return False
        # In whole percents, so that a backend's rounding seldom changes who meets.
        standing = self._standing(verdicts, tie_margin, decimals=2, tolerance=1e-2)
        matches = next_matches(standing, math.ceil((self._most - len(self.pairs)) / self._rounds_left))
        self._rounds_left -= 1
        self._matches += matches
        self.pairs += map(self._pair, matches)
        return bool(matches)

    def scores(self, verdicts: Sequence[Verdict], tie_margin: float = TIE_MARGIN) -> list[float]:
        """Each response's chance of beating an average entrant, given the verdicts on `pairs`.

        Two responses whose odds against each other are within `tie_margin` of even get the same score,
        whether they met or not. An empty or unfinished answer scores 0.
        """
        standing = self._standing(verdicts, tie_margin)
        strengths = _level(standing.strengths[standing.tiers], 2 * math.atanh(2 * tie_margin))
        by_answer = dict(zip(self._entrants, _sigmoid(strengths).tolist(), strict=True))
        return [by_answer.get(answer, 0.0) for answer in self._answers]

    def _opening(self) -> list[Match]:
        """The two longest are seated together: a server cannot be asked ahead, and so refuses them first."""
        longest, count = sorted(self._entrants, key=len)[-2:], len(self._entrants)
        self._entrants.sort(key=lambda answer: answer not in longest)
        return [(one, (one + 1) % count) for one in range(count)]

    def _pair(self, match: Match) -> Pair:
        return replace(self._shared, response_a=self._texts[match[0]], response_b=self._texts[match[1]])

    def _standing(
        self, verdicts: Sequence[Verdict], tie_margin: float, decimals: int = 15, tolerance: float = 1e-9
    ) -> Standing:
        observed = np.array([verdict.p_a for verdict in verdicts], dtype=float)
        matches = np.array(self._matches, dtype=int).reshape(-1, 2)
        ties = np.arange(len(self._entrants))
        for first, second in matches[np.abs(observed - 0.5) <= tie_margin]:
            if ties[first] != ties[second]:
                ties[ties == ties[second]] = ties[first]
        _, tiers, sizes = np.unique(ties, return_inverse=True, return_counts=True)
        played, observed, ridge = tiers[matches], observed.round(decimals), _RIDGE * sizes
        strengths = _fit(played, observed, ridge, tolerance)
        first, second = played.T
        expected = _sigmoid(strengths[first] - strengths[second])
        # The diagonal of the fit's curvature. Its whole inverse would pair no better.
        information = np.repeat(expected * (1 - expected) * (first != second), 2)
        variances = 1 / (ridge + np.bincount(played.ravel(), information, len(ridge)))
        return Standing(matches, observed, tiers, strengths, variances)


def _fit(matches: np.ndarray, observed: np.ndarray, ridge: np.ndarray, tolerance: float = 1e-9) -> np.ndarray:
    """Bradley-Terry strengths by Newton's method, in steps short enough not to overshoot."""
    (first, second), count = matches.T, len(ridge)

    def net(values: np.ndarray) -> np.ndarray:
        return np.bincount(first, values, count) - np.bincount(second, values, count)

    def solve(variances: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        if count <= _MOST_DENSE:
            links = np.bincount(first * count + second, variances, count**2).reshape(count, count)
            links = links + links.T
            return np.linalg.solve(np.diag(links.sum(axis=0) + ridge) - links, gradient)
        from scipy.sparse.linalg import LinearOperator, cg  # Judging pairs needs no SciPy.

        def curvature(direction: np.ndarray) -> np.ndarray:
            return net(variances * (direction[first] - direction[second])) + ridge * direction

        # The next Newton step mends the rest.
        return cg(LinearOperator((count, count), curvature, dtype=float), gradient, rtol=1e-4)[0]

    strengths = np.zeros(count)
    for _ in range(100):
        expected = _sigmoid(strengths[first] - strengths[second])
        step = solve(expected * (1 - expected), net(observed - expected) - ridge * strengths)
        size = np.abs(step).max(initial=0)
        strengths += step / max(1, size)
        if size < tolerance:
            break
    return strengths


def _level(strengths: np.ndarray, width: float) -> np.ndarray:
    """Split the strengths at their widest gaps until each run fits into `width`, and average each run."""
    levelled = strengths.copy()
    runs = [np.argsort(strengths)] if len(strengths) else []
    while runs:
        run = runs.pop()
        if np.ptp(strengths[run]) <= width:
            levelled[run] = strengths[run].mean()
        else:
            runs += np.split(run, [np.diff(strengths[run]).argmax() + 1])
    return levelled


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(values / 2)
