"""The best of each row's candidates, by consensus or with a judge."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from latentgrm import consensus
from latentgrm.consensus import Group, Method
from latentgrm.consensus.signals import check_labels
from latentgrm.description import ONE_RESPONSE, JudgeDescription
from latentgrm.errors import InputError, all_or_raise, attempt
from latentgrm.generation import ChatJudge, SelfCertainty
from latentgrm.jobs.base import JobOptions, Result, RowJob
from latentgrm.judging.identity import name_or_identity, short_digest
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.spec import JudgeSpec
from latentgrm.protocol import Grade, Pair, Verdict, is_url
from latentgrm.rewards.judge_ranking import GradeRanking, JudgeRanking

_CANDIDATES_OF_A_ROW = 64
"""A row with more counts as several, so that a batch's memory is bounded."""
_SOUND_GROUP = Group(["1", "2"], "-", "1. Any.", [0, 0])
_METHODS: dict[str, Any] = {
    "semantic-voting": consensus.SemanticVoting,
    "rcs": consensus.RadialConsensus,
    "jc": consensus.JointConsistency,
    "judge": JudgeRanking,
    "grade": GradeRanking,
    "majority": consensus.Majority,
    "best-of-n": consensus.BestOfN,
    "knockout": consensus.Knockout,
}
_OPENED = ("encoder", "pooling", "field", "rater", "model", "chat_judge", "chat_name")
"""The options that say which models to open. All others go to the method as they are."""


class _CachingJudge:
    """Keeps each verdict, grade or fault, so that none is made again when a batch's rows are taken apart."""

    def __init__(self, judge: LatentJudge) -> None:
        judge.options = judge.options.for_scores()
        self._judge, self.options, self.description = judge, judge.options, judge.description
        self.fault_of = judge.fault_of
        self.results: dict[tuple[LatentJudge, Pair], Any] = {}

    def compare_many(self, pairs: Sequence[Pair]) -> list[Verdict]:
        return self._read(self._judge, pairs)

    def grade_many(self, pairs: Sequence[Pair]) -> list[Grade]:
        return self._read(self._judge.grader, pairs)

    def _read(self, judge: LatentJudge, pairs: Sequence[Pair]) -> list[Any]:
        if new := [pair for pair in pairs if (judge, pair) not in self.results]:
            self.results.update(zip(((judge, pair) for pair in new), judge.compare_each(new), strict=True))
        # One at a time, as a pair's place among the comparisons means nothing to the user.
        return [all_or_raise([self.results[judge, pair]])[0] for pair in pairs]


@dataclass(frozen=True)
class MethodSpec:
    """A method by name, with those of its options that were given."""

    name: str
    options: Mapping[str, Any]
    judge: JudgeSpec
    """Opened if `options` has a `model`. Its device and backend serve the other models too."""

    def digest(self) -> str:
        names = (self.options.get(name) for name in ("encoder", "model", "chat_judge", "rater"))
        models = [*map(name_or_identity, names), self.judge.rubric_model_identity()]
        judging = self.judge.options_digest(), self.judge.options.truncate
        return short_digest([self.name, self.options, models, *judging])

    def load(self) -> Method:
        given = self.options
        keywords = {name: value for name, value in given.items() if name not in _OPENED}
        if self.name in ("semantic-voting", "rcs"):
            named = {"model": given["encoder"]} if given.get("encoder") else {}
            keywords["encoder"] = consensus.Encoder(
                **named, pooling=given.get("pooling"), device=self.judge.device
            )
        if self.name in ("jc", "majority", "best-of-n"):
            keywords["field"] = self._field()
        if given.get("model"):
            keywords["judge"] = _CachingJudge(self.judge.load())
        elif chat_judge := given.get("chat_judge"):
            keywords["judge"] = ChatJudge(chat_judge, **self._chat_options(chat_judge))
        elif self.name == "grade":
            raise InputError("--method grade needs --judge")
        elif self.name in ("jc", "judge", "knockout"):
            raise InputError(f"--method {self.name} needs --judge or --chat-judge")
        return _METHODS[self.name](**keywords)

    def _field(self) -> Any:
        rater = self.options.get("rater")
        default = "rating" if rater else "logprobs" if self.name == "best-of-n" else "uniform"
        field = self.options.get("field", default)
        if field == "grade":
            if not (rater or self.options.get("model")):
                raise InputError("--field grade needs a latent judge: --rater, or with jc, --judge")
            return _CachingJudge(replace(self.judge, model=rater).load()) if rater else field
        if (field in ("rating", "self-certainty")) != bool(rater):
            raise InputError("--rater goes with --field rating or self-certainty, which need it")
        kind = ChatJudge if field == "rating" else SelfCertainty
        return kind(rater, **self._chat_options(rater)) if rater else field

    def _chat_options(self, model: str) -> dict[str, Any]:
        if is_url(model):
            return {"name": self.options.get("chat_name")}
        if "model" in self.options:  # The backend's options are the latent judge's.
            return {}
        return {"backend": self.judge.backend, **self.judge.backend_keywords()}


class SelectJob(RowJob[Group]):
    done, window = "scored", 256

    def __init__(self, options: JobOptions, spec: MethodSpec) -> None:
        super().__init__(options)
        self.spec, self.judge_spec = spec, spec.judge if spec.options.get("model") else None
        self.scored = self.unchosen = 0

    @property
    def description(self) -> JudgeDescription | None:
        if self.spec.name == "grade":
            return ONE_RESPONSE
        check_labels(description := super().description, compares=self.spec.name != "judge")
        return description

    def output_fields(self) -> tuple[str, ...]:
        return ("index", "scores", "selected", "details")

    def parse(self, fields: Result) -> Group:
        group = Group.from_row(fields, self.options.rubric, self.description)
        if self.spec.options.keys() & {"model", "chat_judge", "rater"} and not group.prompt.strip():
            raise InputError(
                "missing prompt, which a judge needs. Name your column with `--columns prompt=NAME`"
            )
        return group

    def extras(self, fields: Result) -> Result:
        return self.renamed(
            {name: value for name, value in fields.items() if name not in ("candidates", "logprobs")}
        )

    def identify(self) -> dict[str, str]:
        return {"another method or other options": self.spec.digest()}

    def load(self) -> None:
        self.method = self.spec.load()

    def size(self, task: Group) -> int:
        return max(1, len(task.candidates) // _CANDIDATES_OF_A_ROW)

    def answer(self, tasks: list[Group]) -> Iterable[Result | InputError]:
        for part in ("judge", "field"):
            if isinstance(judge := getattr(self.method, part, None), _CachingJudge):
                judge.results.clear()
        if isinstance(results := attempt(self._select, tasks), InputError):
            columns = tuple((name, "-") for name, _ in tasks[0].columns)
            self._select([replace(_SOUND_GROUP, columns=columns)])  # If this fails too, no row is at fault.
            return self._select_apart(tasks)
        return results

    def _select_apart(self, groups: list[Group]) -> list[Result | InputError]:
        """Where verdicts are kept, a retry is free, and halves keep the batches of later rounds large."""
        is_kept = isinstance(getattr(self.method, "judge", None), _CachingJudge)
        size = (len(groups) + 1) // 2 if is_kept else 1
        results: list[Result | InputError] = []
        for part in (groups[start : start + size] for start in range(0, len(groups), size)):
            if isinstance(made := attempt(self._select, part), InputError):
                results += self._select_apart(part) if len(part) > 1 else [made]
            else:
                results += made
        return results

    def _select(self, groups: list[Group]) -> list[Result]:
        return [
            {
                "index": made.index,
                "scores": made.scores,
                "selected": None if made.index is None else group.candidates[made.index],
                "details": made.details,
            }
            for group, made in zip(groups, self.method.select_many(groups), strict=True)
        ]

    def count(self, task: Group, result: Result, location: str) -> None:
        self.scored += 1
        self.unchosen += result["index"] is None

    def finish(self) -> None:
        if self.unchosen:
            rows = f"{self.unchosen:,} of {self.scored:,} rows"
            print(f"No choice in {rows}: no answer was found, or rcs abstained.", file=sys.stderr)
