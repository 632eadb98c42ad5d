"""`Explainer`: a judge's verdicts, each with its trajectory turned back into prose."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, cast

import torch

from latentgrm.data.formats.conversation import Text
from latentgrm.data.prompt.truncation import shorten
from latentgrm.data.records import has_one_response, parse_pair
from latentgrm.data.traces.weights import weigh_rubric
from latentgrm.description import ONE_RESPONSE, JudgeDescription, labels_of
from latentgrm.errors import InputError, all_or_raise, attempt, caught, for_sound_items
from latentgrm.interpretation.explaining.explanation import (
    Explanation,
    GradeExplanation,
    joined_text,
    leaning,
)
from latentgrm.interpretation.explaining.interpreter import Interpreter, Reading, read_interpreter_entry
from latentgrm.interpretation.explaining.readout import local_source, log_odds_along
from latentgrm.judging.grading import plan_grade, rubric_parts
from latentgrm.judging.identity import difference, read_config
from latentgrm.judging.judge import Columns, LatentJudge, PairLike, Rubric
from latentgrm.judging.plan import Prompt, run_each, whole_rollout
from latentgrm.judging.rollouts import encode_pair
from latentgrm.judging.rubrics import RubricModel
from latentgrm.judging.trajectories import SavedVerdict, unpack_latents
from latentgrm.judging.voting import judged_text
from latentgrm.latent import Trajectory
from latentgrm.protocol import (
    NOT_A_GRADER,
    Grade,
    JudgeOptions,
    Pair,
    SavedRollout,
    Verdict,
    is_url,
    split_options,
)


@dataclass(frozen=True)
class ToGrade:
    """One response, as `pair.response_a`. A bare `Pair` is compared, even if its second response is empty."""

    pair: Pair


Task = Pair | ToGrade | SavedVerdict

_NOT_BEGUN = SavedRollout(False, 0.0, [], [], ended=False)
_VLLM_MEMORY = {"gpu_memory_utilization": 0.45}
"""Two engines share the GPU."""


def is_for_grading(row: Any, description: JudgeDescription | None, grades: bool) -> bool:
    """Whether a row is graded and not judged, by a judge with this description that `grades` or does not."""
    if not (isinstance(row, Mapping) and labels_of(description).is_pairwise and has_one_response(row)):
        return False
    if not grades and "response" in row:
        raise InputError(f"the row has one response, and {NOT_A_GRADER}")
    return grades


def find_models(run: str | PathLike[str], interpreter: str | PathLike[str] | None = None) -> tuple[str, str]:
    """The judge and its interpreter, checked before any weights are loaded.

    `run` is a run's folder or a judge's. With `interpreter`, either may be a hub id.
    """
    if is_url(run):
        raise InputError(
            "a server does not explain for this client. Explain the output of `latentgrm judge URL "
            "--trajectories`, or see 'Explanations' in docs/serving.md."
        )
    folder = Path(run)
    judge = folder / "judge" if (folder / "judge").is_dir() else folder
    if interpreter is None:
        if not (judge / "config.json").is_file():
            raise InputError(f"{run} is not a run's folder. For a judge elsewhere, name its interpreter too.")
        if not (interpreter := judge.resolve().parent / "interpreter").is_dir():
            raise InputError(
                f"{run} has no interpreter. Add `interpreter: {{}}` to its recipe and train again, "
                "which keeps the finished stages."
            )
    return str(judge if judge.is_dir() else run), str(interpreter)


class Explainer:
    """Gives a judge's verdicts, each with its trajectory turned back into prose.

    The verdict is the judge's alone: the interpreter reads the trajectory afterwards.

    Args:
        judge: A judge in this process.
        interpreter: The model that was trained to read this judge's trajectories.

    Example:
        >>> explainer = Explainer.from_pretrained("runs/demo")
        >>> explanation = explainer.explain("Name a colour.", "Red.", "Seven.", ["It names a colour."])
        >>> print(explanation.verdict.winner, explanation.text)
    """

    def __init__(self, judge: LatentJudge, interpreter: Interpreter) -> None:
        self.judge, self.interpreter = judge, interpreter
        self._source = local_source(judge)
        if part := difference(self._source.identity, interpreter.judge):
            raise InputError(f"{interpreter.source.name} reads the trajectories of another {part}.")

    @classmethod
    def from_pretrained(
        cls,
        run: str | PathLike[str],
        interpreter: str | PathLike[str] | None = None,
        backend: Literal["transformers", "vllm"] = "transformers",
        *,
        rubric_model: RubricModel = None,
        **kwargs: Any,
    ) -> "Explainer":
        """Open a judge and its interpreter.

        Args:
            run: A run's folder or a judge's. With `interpreter`, also a hub id.
            interpreter: Its folder or hub id. By default, the one beside the judge.
            backend, rubric_model, **kwargs: As for `LatentJudge.from_pretrained`.
        """
        judge_name, interpreter_name = find_models(run, interpreter)
        read_interpreter_entry(interpreter_name)
        kwargs = (_VLLM_MEMORY if backend == "vllm" else {}) | kwargs
        judge = LatentJudge.from_pretrained(judge_name, backend, rubric_model=rubric_model, **kwargs)
        return cls(judge, Interpreter.from_pretrained(interpreter_name, backend, **split_options(kwargs)[1]))

    def explain(
        self,
        instruction: Text,
        response_a: Text,
        response_b: Text | None = None,
        rubric: Rubric = None,
        columns: Columns = None,
        **options: Any,
    ) -> Explanation:
        """Judge and explain one pair. Takes the arguments of `LatentJudge.compare`.

        For a judge of one response, leave `response_b` out.
        """
        responses = {"response_a": response_a, "response_b": response_b}
        if not self._source.encoder.settings.labels.is_pairwise:
            if response_b is not None:
                raise InputError("this judge reads one response: leave `response_b` out, and name `rubric`")
            responses = {"response": response_a}
        row = {"instruction": instruction, "rubric": rubric, **(columns or {}), **responses}
        return self.explain_many([row], **options)[0]

    def explain_grade(
        self, instruction: Text, response: Text, rubric: Rubric = None, **options: Any
    ) -> GradeExplanation:
        """Grade and explain one response. Takes the arguments of `LatentJudge.grade`.

        Returns:
            The `grade`, the `text`, and `criteria`, each with its `p_met` and the text's `state`.
        """
        pair = parse_pair({"instruction": instruction, "rubric": rubric, "response": response}, ONE_RESPONSE)
        return cast(GradeExplanation, self.explain_many([ToGrade(pair)], **options)[0])

    def explain_many(self, records: Iterable[PairLike | Task], **options: Any) -> list[Explanation]:
        """Explain many verdicts. Every record is checked before any is judged.

        Args:
            records: Pairs, which are judged first; rows of one response, which are graded first; or verdicts
                and grades from `load_trajectories`, which stand.
            **options: Fields of `JudgeOptions`, for the pairs.

        Returns:
            An `Explanation` for each record, in input order. That of a grade is a `GradeExplanation`.
        """
        if isinstance(records, str | Mapping):
            raise InputError("expected a list of records. Read a file with `latentgrm.data.files.read_rows`")

        description, grades = self.judge.description, self._source.encoder.settings.grading is not None

        def parsed(record: PairLike | Task) -> Task:
            if isinstance(record, SavedVerdict | ToGrade):
                return record
            if is_for_grading(record, description, grades):
                return ToGrade(parse_pair(record, ONE_RESPONSE))
            return parse_pair(record, description)

        def checked(record: PairLike | Task) -> Task | InputError:
            task = attempt(parsed, record)
            return task if isinstance(task, InputError) else self.fault_of(task, **options) or task

        return all_or_raise(self.explain_each(all_or_raise(map(checked, records)), **options))

    def explain_each(self, tasks: Sequence[Task], **options: Any) -> list[Explanation | InputError]:
        """For tasks without a fault. One whose rubric cannot be written gets its error."""
        options |= {"trajectories": True}
        chosen, outcomes = replace(self.judge.options, **options), dict[int, Any](enumerate(tasks))
        to_judge = {index: task for index, task in outcomes.items() if isinstance(task, Pair)}
        to_grade = {index: task.pair for index, task in outcomes.items() if isinstance(task, ToGrade)}
        for pairs in filter(None, (to_judge, to_grade)):
            judge = self.judge.grader if pairs is to_grade else self.judge
            for index, made in zip(pairs, judge.compare_each([*pairs.values()], **vars(chosen)), strict=True):
                outcomes[index] = made
                if not isinstance(made, InputError):
                    outcomes[index] = SavedVerdict.of(self._source.identity, pairs[index], made, chosen)
        return for_sound_items(self._read, list(outcomes.values()))

    def fault_of(self, task: Task, **options: Any) -> InputError | None:
        """Why a pair is unfit, or why a saved verdict cannot be this judge's."""
        if isinstance(task, Pair):
            return self.judge.fault_of(task, **options)
        if isinstance(task, ToGrade):
            return self.judge.grader.fault_of(task.pair, **vars(self.judge.options) | options)
        return caught(self._check_saved, task)

    def _check_saved(self, task: SavedVerdict) -> None:
        task.check_judge(self._source.identity)
        settings = self._source.encoder.settings
        if isinstance(task.verdict, Grade):
            parts, numbers = len(self._grade_prompts(task)), self._numbers(task.pair)
            is_whole = [each.number for each in task.verdict.criteria] == [n for own in numbers for n in own]
            if not is_whole or len(task.verdict.thoughts or ()) not in (0, parts):
                raise InputError("the trajectories are damaged: they do not fit their rubric")
        else:
            self._source.check(task.pair, JudgeOptions(**task.options))
        for rollout in task.verdict.thoughts or ():
            steps = rollout.token_ids
            fits = all(len(ids) == settings.top_k and max(ids) < self._vocabulary_size for ids in steps)
            if not fits or len(steps) > settings.max_steps:
                raise InputError("the trajectories are damaged: they do not fit this judge")

    def _read(self, verdicts: Sequence[SavedVerdict]) -> list[Explanation]:
        encoder = self._source.encoder
        parts = list(map(self._to_read, verdicts))
        prompts = [prompt for own in parts for prompt, _ in own]
        chosen = [rollout for own in parts for _, rollout in own]
        given = [Trajectory.from_lists(t.token_ids, t.weights, encoder.settings.top_k) for t in chosen]
        # A verdict may have been given at an early exit. The interpreter reads only whole trajectories.
        unfinished = {
            index: replace(whole_rollout(prompts[index], encoder.settings), prefix=given[index])
            for index, rollout in enumerate(chosen)
            if not rollout.ended and len(given[index]) < encoder.settings.max_steps
        }
        whole = list(given)
        for index, rollout in zip(unfinished, run_each(self._source, unfinished.values()), strict=True):
            whole[index] = rollout.trajectory
        added = [len(read) - len(start) for read, start in zip(whole, given, strict=True)]
        readings = zip(self.interpreter.read(prompts, whole), whole, added, strict=True)
        return [
            self._explanation(saved, *zip(*islice(readings, len(own)), strict=True))
            for saved, own in zip(verdicts, parts, strict=True)
        ]

    def _to_read(self, saved: SavedVerdict) -> list[tuple[Prompt, SavedRollout]]:
        """One rollout of a verdict, or that of each part of a grade's rubric."""
        if isinstance(saved.verdict, Grade):
            prompts = self._grade_prompts(saved)
            return list(zip(prompts, saved.verdict.thoughts or [_NOT_BEGUN] * len(prompts), strict=True))
        prompt = self._source.encoder.encode(self._as_read(saved.pair, saved.verdict))
        return [(prompt, _rollout_to_read(saved.verdict))]

    def _explanation(
        self,
        saved: SavedVerdict,
        readings: Sequence[Reading],
        read: Sequence[Trajectory],
        added: Sequence[int],
    ) -> Explanation:
        pair, verdict = self._as_read(saved.pair, saved.verdict), replace(saved.verdict, thoughts=None)
        marks = sum(added), any(reading.cut_off for reading in readings)
        if isinstance(verdict, Verdict):
            return Explanation(pair, verdict, readings[0].text, read[0], *marks, self.judge.description)
        text = joined_text([reading.text for reading in readings], self._numbers(saved.pair))
        thought = Trajectory(torch.cat([t.token_ids for t in read]), torch.cat([t.weights for t in read]))
        parts = tuple(zip(map(len, read), added, strict=True))
        return GradeExplanation(pair, verdict, text, thought, *marks, parts=parts)

    def _grade_prompts(self, saved: SavedVerdict) -> Sequence[Prompt]:
        return plan_grade(saved.pair, self.judge.grader.source.encoder, JudgeOptions(**saved.options)).prompts

    def _numbers(self, pair: Pair) -> list[list[int]]:
        """Those of the criteria in each part of the rubric."""
        rubric = weigh_rubric(pair.rubric, len(self._source.encoder.settings.criterion_ids))
        items = iter(rubric.items)
        return [[item.number for item in islice(items, count)] for _, count in rubric.parts]

    def _as_read(self, pair: Pair, verdict: Verdict | Grade) -> Pair:
        if not verdict.truncated:
            return pair
        if isinstance(verdict, Verdict):
            return shorten(pair, self._source.encoder)
        encoder, options = self.judge.grader.source.encoder, JudgeOptions(keep_reasoning=True, truncate=True)
        parts = rubric_parts(pair, encoder.settings, options)
        shown = (encode_pair(part, [False], encoder, options)[0] for part in parts)
        return replace(
            min(shown, key=lambda each: len(each.instruction + each.response_a)), rubric=pair.rubric
        )

    def restore(self, task: Task, row: Mapping[str, Any]) -> Explanation:
        """An explanation from its `to_dict`, and the task that it was made for."""
        pair = task if isinstance(task, Pair) else task.pair
        if not isinstance(task, SavedVerdict):
            pair = judged_text(replace(pair, rubric=row.get("rubric") or pair.rubric), self.judge.options)
        read = Trajectory.from_lists(*unpack_latents(row["thought"]), self._source.encoder.settings.top_k)
        fields = row["explanation"], read, row["steps_after_verdict"], row["explanation_cut_off"]
        if parts := tuple(map(tuple, row["thought"].get("parts", ()))):
            criteria = [{"number": each["number"], "p_met": each["p_met"]} for each in row["criteria"]]
            grade = Grade.from_dict({**row, "criteria": criteria})
            return GradeExplanation(self._as_read(pair, grade), grade, *fields, parts=parts)
        verdict = Verdict.from_dict(dict(row))
        return Explanation(self._as_read(pair, verdict), verdict, *fields, self.judge.description)

    def token_text(self, token_id: int) -> str:
        return self._tokenizer.decode([token_id])

    def write_page(
        self,
        path: str | PathLike[str],
        explanations: Sequence[Explanation],
        titles: Sequence[str] | None = None,
    ) -> None:
        """Write one self-contained HTML page, with the log-odds after each latent.

        Args:
            path: A new file, or an earlier page to replace.
            explanations: What `explain_many` returned.
            titles: A heading for each explanation.
        """
        from latentgrm.interpretation.explaining.page import write_page

        as_read = LatentJudge(self._source, JudgeOptions(keep_reasoning=True))
        pairs, trajectories = [e.pair for e in explanations], [e.thought for e in explanations]
        steps = [range(len(e.thought) + 1 if e.has_sides else 0) for e in explanations]
        curves = log_odds_along(as_read, pairs, trajectories, steps)
        write_page(path, explanations, curves, self.token_text, titles)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._source.name, trust_remote_code=False)

    @cached_property
    def _vocabulary_size(self) -> int:
        return read_config(str(self._source.name)).get_text_config().vocab_size


def _rollout_to_read(verdict: Verdict) -> SavedRollout:
    """The first that saw response A first, since the text names the responses by their places.

    Among several, the first on the verdict's side. Identical responses tie without a rollout, and a sure
    judge may have read the other order alone.
    """
    in_order = [rollout for rollout in verdict.thoughts or () if not rollout.swapped]
    agreeing = [rollout for rollout in in_order if (rollout.log_odds > 0) == (leaning(verdict) > 0.5)]
    return (*agreeing, *in_order, _NOT_BEGUN)[0]
