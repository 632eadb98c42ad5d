"""The text that a judge would read for each pair of a file."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.prompt.truncation import shorten
from latentgrm.errors import InputError, caught
from latentgrm.jobs.base import JobOptions, Result, RowJob
from latentgrm.judging.grading import rubric_parts
from latentgrm.judging.identity import short_digest
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.loading import read_settings
from latentgrm.judging.rollouts import encode_pair
from latentgrm.judging.sources.local import LocalSource
from latentgrm.judging.spec import JudgeSpec
from latentgrm.judging.voting import judged_text, shown_pairs
from latentgrm.protocol import JudgeSettings, Pair, is_url

_UNWRITTEN = "(The rubric model writes it when the pair is judged.)"


class ShowPromptsJob(RowJob[Pair]):
    """Rows are read and refused as for judging, with the judge's config and tokenizer alone."""

    done, window = "shown", 256

    def __init__(self, options: JobOptions, spec: JudgeSpec) -> None:
        if is_url(spec.model):
            raise InputError("a server does not give out its prompt: name the judge's folder or hub id")
        super().__init__(options)
        self.spec = self.judge_spec = spec

    def output_fields(self) -> tuple[str, ...]:
        return (
            *self._system(),
            "prompt",
            "truncated",
            "further_prompts" if self.spec.for_grades else "chosen_side",
        )

    def parse(self, fields: Result) -> Pair:
        pair = self.labelled_pair(fields)[0]
        return replace(pair, rubric=pair.rubric or _UNWRITTEN) if self.spec.rubric_model else pair

    @cached_property
    def settings(self) -> JudgeSettings:
        return read_settings(self.spec.model)

    def identify(self) -> dict[str, str]:
        settings = self.settings.for_grades() if self.spec.for_grades else self.settings
        shaping = [settings, self.spec.options.keep_reasoning, self.spec.options.truncate]
        return {"another prompt or other options": short_digest(shaping)}

    def load(self) -> None:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.spec.model, trust_remote_code=False)
        self.encoder = PromptEncoder(tokenizer, self.settings)
        no_backend: Any = None
        self.judge = LatentJudge(LocalSource(self.encoder, no_backend), self.spec.options)
        if self.spec.for_grades:
            self.judge, self.encoder = self.judge.grader, self.encoder.for_grades()
        self.check_rubric_is_read(self.judge)

    def check(self, task: Pair) -> InputError | None:
        return self.judge.fault_of(task)

    def answer(self, tasks: list[Pair]) -> list[Result | InputError]:
        return list(map(self._shown_parts if self.spec.for_grades else self._shown, tasks))

    def _shown(self, pair: Pair) -> Result:
        orders = shown_pairs(pair, self.settings, self.spec.options) if self.spec.options.truncate else []
        truncated = any(caught(self.encoder.check, shown) for shown in orders)
        pair = judged_text(pair, self.spec.options)
        shown = shorten(pair, self.encoder) if truncated else pair
        return self._system() | {"prompt": self.encoder.render(shown), "truncated": truncated}

    def _shown_parts(self, pair: Pair) -> Result:
        """A long rubric is graded in parts, each with a prompt."""
        parts = rubric_parts(pair, self.settings, self.spec.options)
        shown = [encode_pair(part, [False], self.encoder, self.spec.options)[0] for part in parts]
        first, *further = map(self.encoder.render, shown)
        return {"prompt": first, "truncated": shown != parts} | (
            {"further_prompts": further} if further else {}
        )

    def _system(self) -> Result:
        return {"system": self.description.system} if self.description and self.description.system else {}
