"""A judge as a selection method: by a tournament, by grades, or against a reference answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from latentgrm.consensus.method import Group, Method, Selection, Spread, here, require
from latentgrm.consensus.signals import Grader, PairJudge, compare_for_scores
from latentgrm.data.prompt.answers import answer_of
from latentgrm.data.traces.weights import weigh_rubric
from latentgrm.description import ONE_RESPONSE, JudgeDescription
from latentgrm.judging.ranking import TIE_MARGIN, Ranking, Tournament, play, ranking_of
from latentgrm.protocol import Grade, JudgeOptions, Pair, Verdict


class JudgeRanking(Method):
    """The scores of `LatentJudge.rank`, with each round's comparisons of all groups in one batch."""

    def __init__(self, judge: PairJudge, *, all_pairs: bool = False, tie_margin: float = TIE_MARGIN) -> None:
        require(isinstance(judge, PairJudge), "judge", "a LatentJudge or a ChatJudge", judge)
        require(0 <= tie_margin < 0.5, "tie_margin", "at least 0 and below 0.5", tie_margin)
        self.judge: Any = judge
        self.all_pairs, self.tie_margin = all_pairs, tie_margin

    def select_many(self, groups: Sequence[Group], spread: Spread = here) -> list[Selection]:
        return [selection for selection, _ in self.rank_many(groups, spread)]

    def rank_many(
        self, groups: Sequence[Group], spread: Spread = here
    ) -> list[tuple[Selection, dict[Pair, Verdict]]]:
        """Each group's selection, and the comparisons that it comes from."""
        rankings = list(map(self._ranking, groups))
        if fault_of := getattr(self.judge, "fault_of", None):  # A reward's judge shortens what overflows.
            for ranking in rankings:
                ranking.check_later_rounds(fault_of)
        played = play(rankings, partial(spread, self._read), self.tie_margin)
        ranked = []
        for group, ranking, verdicts in zip(groups, rankings, played, strict=True):
            scores = ranking.scores(verdicts, self.tie_margin)
            answered = [index for index, text in enumerate(group.candidates) if answer_of(text)]
            details = self._details(ranking, verdicts, scores)
            selection = Selection.among(len(scores), answered, [scores[i] for i in answered], **details)
            ranked.append((selection, dict(zip(ranking.pairs, verdicts, strict=True))))
        return ranked

    def _ranking(self, group: Group) -> Ranking:
        options = getattr(self.judge, "options", JudgeOptions())
        return ranking_of(group.pair("", ""), group.candidates, self.description, options, self.all_pairs)

    def _read(self, pairs: Sequence[Pair]) -> Sequence[Any]:
        return compare_for_scores(self.judge, pairs)

    def _details(self, ranking: Any, verdicts: Sequence[Any], scores: list[float]) -> dict[str, float]:
        details: dict[str, float] = {"comparisons": len(verdicts)}
        if verdicts:
            details["latent_steps"] = fmean(verdict.latent_steps for verdict in verdicts)
            if isinstance(ranking, Tournament):
                details["ties"] = fmean(abs(verdict.p_a - 0.5) <= self.tie_margin for verdict in verdicts)
            details["unfamiliar"] = fmean(verdict.unfamiliar for verdict in verdicts)
        return details


class GradeRanking(JudgeRanking):
    """A candidate scores its grade. A chance within `tie_margin` of 0 or 1 counts as certain."""

    def __init__(self, judge: Any, *, tie_margin: float = 0.0) -> None:
        require(isinstance(judge, Grader), "judge", "a latent judge that grades", judge)
        super().__init__(judge, tie_margin=tie_margin)

    @property
    def description(self) -> JudgeDescription:
        return ONE_RESPONSE

    def _ranking(self, group: Group) -> "_Grades":
        return _Grades(group)

    def _read(self, pairs: Sequence[Pair]) -> Sequence[Grade]:
        return self.judge.grade_many(pairs)

    def _details(self, ranking: Any, verdicts: Sequence[Any], scores: list[float]) -> dict[str, float]:
        details = super()._details(ranking, verdicts, scores)
        del details["comparisons"]
        return details | ranking.shares_met(verdicts, self.tie_margin)


@dataclass(frozen=True)
class ReferencedGroup(Group):
    reference: str = ""


class ReferenceRanking(JudgeRanking):
    """A candidate of a `ReferencedGroup` scores its chance of beating the reference."""

    def _ranking(self, group: Any) -> "_Challenges":
        return _Challenges(group)

    def _details(self, ranking: Any, verdicts: Sequence[Any], scores: list[float]) -> dict[str, float]:
        return super()._details(ranking, verdicts, scores) | {"win_rate": fmean(scores)}


class _Grades(Ranking):
    def __init__(self, group: Group) -> None:
        self._group = group
        self.pairs = [group.pair(text, "") for text in dict.fromkeys(group.candidates)]

    def scores(self, grades: Sequence[Grade], tie_margin: float = TIE_MARGIN) -> list[float]:
        return [
            0.0
            if grade.unanswered or not grade.criteria
            else self._rubric(grade).score(_met(grade, tie_margin))
            for grade in self._by_candidate(grades)
        ]

    def shares_met(self, grades: Sequence[Grade], margin: float) -> dict[str, float]:
        """For the kinds that the rubric has. A criterion without a tag is a principle."""
        chances: dict[str, list[float]] = {}
        for grade in self._by_candidate(grades):
            rubric = self._rubric(grade)
            met = _met(grade, margin) or [0.0] * len(rubric.items)
            for item, weight, chance in zip(rubric.items, rubric.weights, met, strict=True):
                kind = (
                    "penalties" if weight < 0 else "hard_rules" if item.tag == "Hard Rule" else "principles"
                )
                if weight:
                    chances.setdefault(f"{kind}_met", []).append(chance)
        return {name: fmean(values) for name, values in chances.items()}

    def _by_candidate(self, grades: Sequence[Grade]) -> list[Grade]:
        graded = {pair.response_a: grade for pair, grade in zip(self.pairs, grades, strict=True)}
        return [graded[text] for text in self._group.candidates]

    def _rubric(self, grade: Grade) -> Any:
        return weigh_rubric(grade.rubric or self._group.rubric)


class _Challenges(Ranking):
    def __init__(self, group: ReferencedGroup) -> None:
        self._texts = group.candidates
        self.pairs = [
            group.pair(text, group.reference) for text in dict.fromkeys(self._texts) if answer_of(text)
        ]

    def scores(self, verdicts: Sequence[Verdict], tie_margin: float = TIE_MARGIN) -> list[float]:
        chances = {pair.response_a: each.p_a for pair, each in zip(self.pairs, verdicts, strict=True)}
        return [_settled(chances.get(text, 0.0), tie_margin, (0.5, 0.0, 1.0)) for text in self._texts]


def _met(grade: Grade, margin: float) -> list[float]:
    return [_settled(criterion.p_met, margin, (0.0, 1.0)) for criterion in grade.criteria]


def _settled(chance: float, margin: float, outcomes: Sequence[float]) -> float:
    """GRPO would scale the judge's last doubts up to a full advantage. This ties them without a group."""
    return next((outcome for outcome in outcomes if abs(chance - outcome) <= margin), chance)
