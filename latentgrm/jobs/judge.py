"""A verdict for each pair of a file, or a grade for each response."""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from latentgrm.data.graded import listed_states
from latentgrm.data.traces.rubric import split_rubric
from latentgrm.description import labels_of
from latentgrm.errors import InputError
from latentgrm.jobs.base import JobOptions, Result, RowJob
from latentgrm.judging.identity import judge_identity, short_digest
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.sources.local import LocalSource
from latentgrm.judging.spec import JudgeSpec
from latentgrm.judging.trajectories import SavedVerdict, as_result
from latentgrm.protocol import Grade, Pair, Verdict, is_url

_SERVER_BATCHING = 4, 32
"""Pairs in a request, and requests under way. A server merges them, and each is saved as it ends."""


@dataclass(frozen=True)
class _Task:
    pair: Pair
    label: Any
    """The expected label or, for a grade, the state of each criterion."""


class JudgeJob(RowJob[_Task]):
    done, accuracy = "judged", "Accuracy"

    def __init__(self, options: JobOptions, spec: JudgeSpec) -> None:
        super().__init__(options)
        self.spec = self.judge_spec = spec
        self.is_remote = is_url(spec.model)
        self.window, self.workers = _SERVER_BATCHING if self.is_remote else (1, 1)
        self.counts: Counter[str] = Counter()
        self.given_labels: Counter[str | None] = Counter()

    def output_fields(self) -> tuple[str, ...]:
        return (*Verdict.field_names(self.description), "trajectories", "expected", "correct", "chosen_side")

    def parse(self, fields: Result) -> _Task:
        return _Task(*self.labelled_pair(fields))

    @cached_property
    def judge(self) -> LatentJudge:
        return self.spec.load()

    @cached_property
    def identity(self) -> str:
        """Only a server can tell which judge it runs."""
        return self.judge.source.identity if self.is_remote else judge_identity(self.spec.model)

    @cached_property
    def rubric_model(self) -> object:
        return self.spec.rubric_model_identity()

    def identify(self) -> dict[str, str]:
        return {"another judge": short_digest(self.identity), "other options": self.spec.options_digest()}

    def identify_row(self, task: _Task | None) -> dict[str, str]:
        writer = self.rubric_model if task and not task.pair.rubric else None
        return {"another --rubric-model": short_digest(writer)}

    def load(self) -> None:
        self.check_rubric_is_read(self.judge)
        if isinstance(source := self.judge.source, LocalSource):
            self.window = source.window
        else:
            self.identity  # noqa: B018  The judge that the run begins with.

    def remember(self, task: _Task, result: Result) -> None:
        if "rubric" in result:
            self.judge.rubrics.remember(task.pair.instruction, result["rubric"])

    def check(self, task: _Task) -> InputError | None:
        return self.judge.fault_of(task.pair)

    def answer(self, tasks: list[_Task]) -> list[Result | InputError]:
        verdicts = self.judge.compare_each([task.pair for task in tasks])
        if self.is_remote and self.judge.source.identity != self.identity:
            raise ConnectionError(f"{self.spec.model} came back with another judge")
        return [
            verdict if isinstance(verdict, InputError) else self._result(task, verdict)
            for task, verdict in zip(tasks, verdicts, strict=True)
        ]

    def _fields(self, task: _Task, verdict: Verdict | Grade) -> Result:
        if self.spec.options.trajectories:
            return SavedVerdict.of(self.identity, task.pair, verdict, self.spec.options).to_row()
        return verdict.to_dict()

    def _result(self, task: _Task, verdict: Verdict) -> Result:
        result = self._fields(task, verdict)
        if task.label:
            result["expected"] = task.label
            result["correct"] = self._is_correct(verdict, task.label)
        return as_result(result, self.description)

    def _is_correct(self, verdict: Verdict, expected: str) -> bool | None:
        """None for a tie, if this judge has no label for one."""
        labels, given = labels_of(self.description), verdict.label or verdict.winner
        if expected == "tie" and labels.is_pairwise and len(labels.names) % 2 == 0:
            return None
        return given is not None and labels.agree(given, expected)

    def count(self, task: _Task, result: Result, location: str) -> None:
        self.spec.check_truncation(result, self.options.output)
        self.counts["judged"] += 1
        self._count_outcome(task, result)
        self.counts["Given a written rubric"] += "rubric" in result
        self.counts["Shortened to fit"] += result["truncated"]
        self.counts["Closed at the step cap"] += result["cap_hits"] > 0
        self.counts["With an empty or unfinished answer"] += bool(result.get("unanswered"))
        self.counts["unfamiliar"] += result.get("unfamiliar", False)

    def _count_outcome(self, task: _Task, result: Result) -> None:
        self.counts["labelled"] += result.get("correct") is not None
        self.counts["correct"] += bool(result.get("correct"))
        self.counts["Labelled as ties, and not scored"] += result.get("correct", False) is None
        if self.description:
            self.given_labels[result["label"]] += 1

    def finish(self) -> None:
        judged, labelled, correct = (self.counts.pop(name, 0) for name in ("judged", "labelled", "correct"))
        unit = "pairs" if labels_of(self.description).is_pairwise else "responses"
        sentences = [f"{unit.title()} {self.done}: {judged:,}.", *self._outcomes(judged)]
        if labelled:
            sentences.append(f"{self.accuracy}: {correct / labelled:.1%} ({correct:,} of {labelled:,}).")
        if unfamiliar := self.counts.pop("unfamiliar", 0):
            sentences.append(f"Unfamiliar {unit}: {unfamiliar / judged:.1%} ({unfamiliar:,} of {judged:,}).")
        sentences += [f"{name}: {count:,}." for name, count in self.counts.items() if count]
        print(*sentences, file=sys.stderr)

    def _outcomes(self, judged: int) -> list[str]:
        if not (given := self.given_labels):
            return []
        each = [f"{name} ({given[name]:,})" for name in labels_of(self.description).names]
        each += [f"undecided ({given[None]:,})"] if given[None] else []
        return [f"Labels: {', '.join(each)}."]


class GradeJob(JudgeJob):
    """Its spec is `for_grades`."""

    done, accuracy = "graded", "Criteria right"
    total_score = 0.0

    def output_fields(self) -> tuple[str, ...]:
        return (*Grade.__annotations__, "trajectories")

    def parse(self, fields: Result) -> _Task:
        pair = self.labelled_pair(fields)[0]
        return _Task(pair, listed_states(fields.get("met"), len(split_rubric(pair.rubric or ""))))

    def _result(self, task: _Task, verdict: Any) -> Result:
        return self._fields(task, verdict)

    def _count_outcome(self, task: _Task, result: Result) -> None:
        self.total_score += result["score"]
        for met, criterion in zip(task.label, result["criteria"], strict=False):
            if met in (0, 1):  # One that is partly met has no right side.
                self.counts["labelled"] += 1
                self.counts["correct"] += (criterion["p_met"] > 0.5) == met

    def _outcomes(self, judged: int) -> list[str]:
        return [f"Mean score: {self.total_score / judged:.3f}."] if judged else []
