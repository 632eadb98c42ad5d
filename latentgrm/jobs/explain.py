"""An explanation for each pair, response, or saved verdict or grade, of a file."""

import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from latentgrm.data.output import refuse_overwrite
from latentgrm.data.records import extra_fields, has_one_response
from latentgrm.description import ONE_RESPONSE, JudgeDescription
from latentgrm.errors import InputError, attempt
from latentgrm.interpretation.explaining.explainer import (
    Explainer,
    Task,
    ToGrade,
    find_models,
    is_for_grading,
)
from latentgrm.interpretation.explaining.page import check_page_path
from latentgrm.jobs.base import JobOptions, Result, RowJob
from latentgrm.judging.identity import judge_identity, short_digest
from latentgrm.judging.spec import JudgeSpec
from latentgrm.judging.trajectories import COLUMN, SavedVerdict, is_saved_verdict
from latentgrm.protocol import Grade, Verdict

_FLAGS = {
    "steps_after_verdict": "Thought through only after the verdict",
    "contradicts_verdict": "Contradicting their verdict",
    "explanation_cut_off": "Cut off",
}
_GRADE_FLAGS = _FLAGS | {"contradicts_grade": "Contradicting their grade"}


class ExplainJob(RowJob[Task]):
    done, window = "explained", 64

    def __init__(
        self,
        options: JobOptions,
        spec: JudgeSpec,
        interpreter: str | None = None,
        page: str | None = None,
        page_rows: int = 200,
        echo: bool = False,
    ) -> None:
        """`spec.model` may be a run's folder. With `echo`, each text also goes to standard error."""
        super().__init__(options)
        if page:
            refuse_overwrite(page, [options.file, options.output])
            if Path(page).resolve() == Path(options.output or "-").resolve() or page_rows < 1:
                raise InputError("--html needs a file of its own, and --html-rows must be at least 1")
            check_page_path(page)
        self.spec, self.models = spec, find_models(spec.model, interpreter)
        self.judge_spec: JudgeSpec = replace(spec, model=self.models[0])
        self.page, self.page_rows, self.echo = page, page_rows, echo
        self.counts: Counter[str] = Counter()
        self.explainer: Any = None
        self.on_page: list[tuple[Task, Result]] = []
        self.titles: list[str] = []

    def output_fields(self) -> tuple[str, ...]:
        return (*Verdict.field_names(self.description), "explanation", "criteria", "thought", *_FLAGS)

    def parse(self, fields: Result) -> Task:
        if is_saved_verdict(fields):
            return SavedVerdict.from_row(fields)
        pair = self.labelled_pair(fields)[0]
        return ToGrade(pair) if self.description_of(fields) is ONE_RESPONSE else pair

    def description_of(self, fields: Result) -> JudgeDescription | None:
        if is_saved_verdict(fields):
            is_grade = fields[COLUMN].get("graded")
        else:
            grades = has_one_response(fields) and self.judge_spec.grades
            is_grade = is_for_grading(fields, self.description, grades)
        return ONE_RESPONSE if is_grade else self.description

    def extras(self, fields: Result) -> Result:
        if attempt(self.description_of, fields) is ONE_RESPONSE:  # `parse` reports a fault.
            saved = {*Grade.__annotations__, COLUMN, "fingerprint"} if is_saved_verdict(fields) else ()
            kept = {name: value for name, value in fields.items() if name not in saved}
            return self.renamed(extra_fields(kept, ONE_RESPONSE), *Grade.__annotations__, *_GRADE_FLAGS)
        own = (
            {*Verdict.field_names(self.description), COLUMN, "fingerprint"}
            if is_saved_verdict(fields)
            else ()
        )
        return super().extras({name: value for name, value in fields.items() if name not in own})

    def identify(self) -> dict[str, str]:
        return {
            "another judge or interpreter": short_digest(list(map(judge_identity, self.models))),
            "other options": short_digest([self.spec.options_digest(), self.spec.rubric_model_identity()]),
        }

    def load(self) -> None:
        spec = self.spec
        keywords = asdict(spec.options) | spec.backend_keywords()
        with redirect_stdout(sys.stderr):
            self.explainer = Explainer.from_pretrained(
                *self.models, spec.backend, rubric_model=spec.rubric_writer(), **keywords
            )
        self.check_rubric_is_read(self.explainer.judge)

    def remember(self, task: Task, result: Result) -> None:
        if not isinstance(task, SavedVerdict) and "rubric" in result:
            pair = task.pair if isinstance(task, ToGrade) else task
            self.explainer.judge.rubrics.remember(pair.instruction, result["rubric"])

    def check(self, task: Task) -> InputError | None:
        return self.explainer.fault_of(task)

    def answer(self, tasks: list[Task]) -> Iterable[Result | InputError]:
        outcomes = self.explainer.explain_each(tasks)
        return [outcome if isinstance(outcome, InputError) else outcome.to_dict() for outcome in outcomes]

    def count(self, task: Task, result: Result, location: str) -> None:
        if not isinstance(task, SavedVerdict):
            self.spec.check_truncation(result, self.options.output)
        unit, flags = ("Grades", _GRADE_FLAGS) if "parts" in result["thought"] else ("Pairs", _FLAGS)
        self.counts.update(
            [f"{unit} explained", *(words for flag, words in flags.items() if result.get(flag))]
        )
        if self.page and len(self.on_page) < self.page_rows:
            self.on_page.append((task, result))
            self.titles.append(location.removeprefix(f"{self.options.file}, ").capitalize())
        if self.echo:
            print(f"\n{self._headline(result)}.\n\n{result['explanation']}\n", file=sys.stderr)

    def _headline(self, result: Result) -> str:
        if "parts" in result["thought"]:
            return f"Score {result['score']:.3f}"
        if self.description and (label := result["label"]):
            return f"Label {label} (probability {result['probabilities'][label]:.3f})"
        verdict = f"Response {result['winner']} wins" if result["winner"] else "A tie"
        return f"{verdict} (p_a {result['p_a']:.3f})"

    def finish(self) -> None:
        print(*(f"{words}: {count:,}." for words, count in self.counts.items()), file=sys.stderr)
        if not self.on_page:
            return
        if self.explainer is None:
            self.load()
        shown = [self.explainer.restore(*saved) for saved in self.on_page]
        self.explainer.write_page(self.page, shown, self.titles)
        total = self.counts["Pairs explained"] + self.counts["Grades explained"]
        part = "" if len(shown) == total else f", with {len(shown):,} of them"
        print(f"The page{part}: {self.page}", file=sys.stderr)
