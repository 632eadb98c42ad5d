"""A latent judge as a reward uses it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import Any

from latentgrm.consensus.method import here, once_each
from latentgrm.data.prompt.encoder import OverlongError
from latentgrm.data.prompt.template import MissingRubricError
from latentgrm.description import JudgeDescription, labels_of
from latentgrm.errors import InputError, all_or_raise
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.sources import VerdictSource
from latentgrm.judging.sources.local import LocalSource
from latentgrm.judging.voting import judged_text
from latentgrm.protocol import Grade, JudgeOptions, Pair, Verdict, split_options
from latentgrm.rewards.ranks import rank_and_count

JudgeName = str | PathLike[str]


class TrainingJudge:
    """A judge given by name is opened on first use, when the trainer has chosen this rank's device.

    `options` are keywords of `LatentJudge.from_pretrained`.
    """

    def __init__(self, judge: JudgeName | LatentJudge, options: Mapping[str, Any] | None = None) -> None:
        self._given, self._opened = judge, judge if isinstance(judge, LatentJudge) else None
        voting, self._backend_options = split_options(options or {})
        if self._opened and self._backend_options:
            raise InputError(f"the judge is open already, so {min(self._backend_options)!r} cannot apply")
        # Responses that overflow are found beforehand. This spares the run a pair that is one token over.
        voting["truncate"] = True
        self.options = replace(
            self._opened.options if self._opened else JudgeOptions(), **voting
        ).for_scores()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": self._given if isinstance(self._given, LatentJudge) else None}

    @cached_property
    def description(self) -> JudgeDescription | None:
        return self._open().description

    def compare_many(self, pairs: Sequence[Pair]) -> list[Verdict]:
        return self._source().decide(pairs, self.options)

    def grade_many(self, pairs: Sequence[Pair]) -> list[Grade]:
        """Equal answers are read once. One that does not fit is not read: it is `truncated`, and scores 0."""
        source, options = self._load().grader.source, replace(self.options, truncate=False)
        shown = [judged_text(pair, options) for pair in pairs]
        graded = once_each(partial(source.decide_each, options=options), shown, here)
        unread = Grade(0.0, (), truncated=True)
        return all_or_raise(
            unread if isinstance(graded[pair], OverlongError) else graded[pair] for pair in shown
        )

    def overflows(self, pairs: Sequence[Pair]) -> list[bool]:
        """Of responses paired with themselves: whether each takes more than half of the room that is left."""
        if isinstance(source := self._source(), LocalSource):
            return [not self._fits(pair) for pair in pairs]
        # Only a server knows its limit. A response ties with itself at once, so asking costs no rollout.
        return [
            verdict.truncated for verdict in source.decide(pairs, replace(self.options, protocol="adaptive"))
        ]

    def _fits(self, pair: Pair) -> bool:
        try:
            self._source().check(pair, replace(self.options, truncate=False))
        except OverlongError:
            return False
        return True

    def must_be_given_rubrics(self) -> bool:
        """Whether it reads a rubric, and no model is set to write one."""
        return isinstance(self._open().rubrics.open(), MissingRubricError)

    def write_rubrics(self, prompts: Sequence[str]) -> list[str | None]:
        """As `compare` would get them. None for a judge that reads none."""
        columns = tuple((name, "-") for name in self.description.columns) if self.description else ()
        second = "-" if labels_of(self.description).is_pairwise else ""
        bare = [Pair(prompt, "-", second, columns=columns) for prompt in prompts]
        return [pair.rubric for pair in self._open().with_rubrics(bare, truncate=True)]

    def _source(self) -> VerdictSource:
        return self._open().source

    def _open(self) -> LatentJudge:
        return self._load()

    def _load(self) -> LatentJudge:
        if self._backend_options.get("backend") == "vllm" and rank_and_count()[1] > 1:
            raise InputError(
                "every rank would start a vLLM engine on the first GPU. "
                "Run `latentgrm serve` on a GPU of its own, and give the reward its URL"
            )
        self._opened = self._opened or LatentJudge.from_pretrained(str(self._given), **self._backend_options)
        return self._opened


class TrainingGrader(TrainingJudge):
    """Its description and its rubrics are those of grades."""

    def _open(self) -> LatentJudge:
        return self._load().grader
