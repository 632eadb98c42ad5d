"""`LatentJudge`: one interface over Transformers, vLLM and a server."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from os import PathLike
from typing import Any, Literal

from latentgrm.data.formats.conversation import Text
from latentgrm.data.formats.implicit import mark_missing_prompts
from latentgrm.data.records import parse_pair
from latentgrm.description import JudgeDescription, labels_of
from latentgrm.errors import InputError, all_or_raise, attempt, caught, for_sound_items
from latentgrm.judging.loading import open_source
from latentgrm.judging.ranking import aplay, plan_ranking, play
from latentgrm.judging.rubrics import RubricModel, RubricSupply, lacks_rubric
from latentgrm.judging.sources import VerdictSource
from latentgrm.judging.sources.local import LocalSource
from latentgrm.protocol import Grade, JudgeOptions, Pair, Verdict, split_options

PairLike = Mapping[str, Any] | Pair
Columns = Mapping[str, Any] | None
Rubric = str | Sequence[str] | None


class LatentJudge:
    """Compares and ranks responses.

    An instruction or a response is a string or a list of messages; a rubric, a string or a list of criteria.
    The `**options` of each method are fields of `JudgeOptions`, for that call.

    Example:
        >>> judge = LatentJudge.from_pretrained("runs/demo/judge")
        >>> judge.compare(instruction, response_a, response_b, rubric=rubric).winner
        'A'
    """

    def __init__(
        self,
        source: VerdictSource,
        options: JudgeOptions | None = None,
        rubric_model: RubricModel = None,
        rubric_device: str | None = None,
    ) -> None:
        self.source = source
        self.options = options or JudgeOptions()
        self.rubrics = RubricSupply(source, rubric_model, rubric_device)
        self._origin: tuple[str, Any, dict[str, Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A judge that was opened by name is pickled as that name, and opened again."""
        if self._origin is None:
            return type(self), (self.source, self.options, self.rubrics.model)
        model, backend, kwargs = self._origin
        reopen = partial(
            type(self).from_pretrained, model, backend, rubric_model=self.rubrics.model, **kwargs
        )
        return reopen, (), {"options": self.options}

    @classmethod
    def from_pretrained(
        cls,
        model: str | PathLike[str],
        backend: Literal["transformers", "vllm"] = "transformers",
        *,
        rubric_model: RubricModel = None,
        **kwargs: Any,
    ) -> "LatentJudge":
        """Open a judge.

        Args:
            model: Its folder, its hub id or a server's URL.
            backend: What runs a judge that is not served.
            rubric_model: Writes the rubric of a pair that has none.
            **kwargs: Fields of `JudgeOptions`, which become this judge's defaults, and the backend's options.
        """
        voting, kwargs = split_options(kwargs)
        options = JudgeOptions(**voting)
        judge = cls(open_source(str(model), backend, kwargs), options, rubric_model, kwargs.get("device"))
        judge._origin = str(model), backend, kwargs
        return judge

    @property
    def description(self) -> JudgeDescription | None:
        """The columns that this judge reads, and its labels. None for a judge that says A or B."""
        return self.source.description

    def compare(
        self,
        instruction: Text,
        response_a: Text,
        response_b: Text,
        rubric: Rubric = None,
        columns: Columns = None,
        **options: Any,
    ) -> Verdict:
        """The verdict on one pair. `columns` fills the template's further placeholders, by name."""
        row = _row(instruction, rubric, columns, response_a=response_a, response_b=response_b)
        return self.compare_many([row], **options)[0]

    def rate(
        self,
        instruction: Text,
        response: Text,
        rubric: Rubric = None,
        columns: Columns = None,
        **options: Any,
    ) -> Verdict:
        """The verdict of a judge of one response: its `label`, `probabilities` and expected `score`."""
        if labels_of(self.description).is_pairwise:
            raise InputError("this judge compares two responses: use `compare` or `rank`")
        return self.compare_many([_row(instruction, rubric, columns, response=response)], **options)[0]

    def compare_many(self, records: Iterable[PairLike], **options: Any) -> list[Verdict]:
        """Judge many pairs in batches.

        Args:
            records: `Pair`s, or rows in any of the formats that `latentgrm judge` reads.

        Returns:
            Verdicts in input order.

        Raises:
            InputError: If a record is unfit. All are checked before any is judged.
        """
        given = self._parse_all(records)
        pairs = self.with_rubrics(given, **options)
        return _show_rubrics(self.source.decide(pairs, replace(self.options, **options)), given, pairs)

    def compare_for_scores(self, records: Iterable[PairLike], **options: Any) -> list[Verdict]:
        """`compare_many` as rankings and rewards need it: see `JudgeOptions.for_scores`."""
        return self.compare_many(records, **vars(replace(self.options, **options).for_scores()))

    def compare_each(self, records: Iterable[PairLike], **options: Any) -> list[Verdict | InputError]:
        """Like `compare_many`, but an unfit record gets its error, and the others their verdicts."""
        decide = partial(self.source.decide_each, options=replace(self.options, **options))
        given = self._parse_each(records)
        pairs = for_sound_items(self.rubrics.fill, given)
        return _show_rubrics(for_sound_items(decide, pairs), given, pairs)

    def fault_of(self, pair: Pair, **options: Any) -> InputError | None:
        """Why the pair is unfit, if that can be told without judging it."""
        if lacks_rubric(pair):
            self.rubrics.open()  # A model that the user misnamed is the fault of no pair.
        return caught(self.rubrics.check, pair, replace(self.options, **options))

    def with_rubrics(self, records: Iterable[PairLike], **options: Any) -> list[Pair]:
        """The pairs as they will be judged: any missing rubric is written, once for each instruction."""
        pairs = self._parse_all(records)
        if not any(map(lacks_rubric, pairs)) or self.rubrics.open() is None:
            return pairs
        all_or_raise(self.fault_of(pair, **options) for pair in pairs)
        return all_or_raise(self.rubrics.fill(pairs))

    def replay_many(
        self, records: Iterable[PairLike], verdicts: Sequence[Verdict], **options: Any
    ) -> list[Verdict]:
        """The verdicts again, read from the trajectories that they were saved with. Pass the same options."""
        if not isinstance(self.source, LocalSource):
            raise InputError("a server does not replay trajectories: open the judge's folder")
        given = self._parse_all(records)
        pairs = [
            replace(pair, rubric=verdict.rubric) if lacks_rubric(pair) else pair
            for pair, verdict in zip(given, verdicts, strict=True)
        ]
        again = self.source.replay(pairs, verdicts, replace(self.options, **options))
        return [replace(new, rubric=old.rubric) for new, old in zip(again, verdicts, strict=True)]

    def rank(
        self,
        instruction: Text,
        responses: Sequence[Text],
        rubric: Rubric = None,
        all_pairs: bool = False,
        columns: Columns = None,
        **options: Any,
    ) -> list[float]:
        """Score several responses to one instruction: by Bradley-Terry, or by each one's expected score.

        Args:
            all_pairs: Compare every two responses. By default, N responses take at most 2N comparisons,
                in up to four rounds that go where the order is still in doubt.

        Returns:
            A score from 0 to 1 for each response, in input order. Higher is better.
        """
        row, chosen = _row(instruction, rubric, columns), replace(self.options, **options)
        ranking = plan_ranking(row, responses, self.description, chosen, all_pairs)
        ranking.check_later_rounds(partial(self.fault_of, **options))
        (verdicts,) = play([ranking], partial(self.compare_for_scores, **options))
        return ranking.scores(verdicts)

    @cached_property
    def grader(self) -> Any:
        """A `LatentJudge` on the same model whose `compare_each`, `fault_of` and the like deal in grades."""
        grader = LatentJudge(self.source.for_grades(), self.options)
        grader.rubrics = self.rubrics.for_source(grader.source)
        return grader

    def grade(self, instruction: Text, response: Text, rubric: Rubric = None, **options: Any) -> Grade:
        """Grade one response on its own.

        Returns:
            The chance that each criterion is met, and a `score` from 0 to 1 that honours their weights.

        Example:
            >>> judge.grade("Suggest a lamp.", "It is red.", ["It must be red.", "It must be tiny."]).score
        """
        return self.grade_many([_row(instruction, rubric, None, response=response)], **options)[0]

    def grade_many(self, records: Iterable[PairLike], **options: Any) -> list[Grade]:
        """Grades in input order, for rows with `instruction`, `rubric` and `response`."""
        return self.grader.compare_many(records, **asdict(self.options) | options)

    async def agrade_many(self, records: Iterable[PairLike], **options: Any) -> list[Grade]:
        grader = vars(self).get("grader") or await asyncio.to_thread(getattr, self, "grader")
        return await grader.acompare_many(records, **asdict(self.options) | options)

    async def acompare(
        self,
        instruction: Text,
        response_a: Text,
        response_b: Text,
        rubric: Rubric = None,
        columns: Columns = None,
        **options: Any,
    ) -> Verdict:
        row = _row(instruction, rubric, columns, response_a=response_a, response_b=response_b)
        return (await self.acompare_many([row], **options))[0]

    async def acompare_many(self, records: Iterable[PairLike], **options: Any) -> list[Verdict]:
        pairs = given = await asyncio.to_thread(self._parse_all, records)  # It may ask a server for its info.
        if any(map(lacks_rubric, given)):
            pairs = await asyncio.to_thread(self.with_rubrics, given, **options)
        return _show_rubrics(await self.source.adecide(pairs, replace(self.options, **options)), given, pairs)

    async def arank(
        self,
        instruction: Text,
        responses: Sequence[Text],
        rubric: Rubric = None,
        all_pairs: bool = False,
        columns: Columns = None,
        **options: Any,
    ) -> list[float]:
        row, chosen = _row(instruction, rubric, columns), replace(self.options, **options)
        description = await asyncio.to_thread(getattr, self, "description")
        ranking = plan_ranking(row, responses, description, chosen, all_pairs)
        await asyncio.to_thread(ranking.check_later_rounds, partial(self.fault_of, **options))
        return ranking.scores(await aplay(ranking, partial(self.acompare_many, **vars(chosen.for_scores()))))

    def _parse_each(self, records: Iterable[PairLike]) -> list[Pair | InputError]:
        if isinstance(records, str | Mapping):
            raise InputError("expected a list of records. Read a file with `latentgrm.data.files.read_rows`")
        return [attempt(parse_pair, record, self.description) for record in mark_missing_prompts(records)]

    def _parse_all(self, records: Iterable[PairLike]) -> list[Pair]:
        return all_or_raise(self._parse_each(records))


def _show_rubrics(results: list[Any], given: Sequence[Any], judged: Sequence[Any]) -> list[Any]:
    """A verdict shows the rubric that was written for its pair."""
    return [
        replace(result, rubric=pair.rubric)
        if isinstance(result, Verdict | Grade) and pair != original
        else result
        for result, original, pair in zip(results, given, judged, strict=True)
    ]


def _row(instruction: Text, rubric: Rubric, columns: Columns, **responses: Text) -> dict[str, Any]:
    return {"instruction": instruction, "rubric": rubric, **(columns or {}), **responses}
