"""`JudgeSpec`: how to open a judge, and what identifies its results, known before anything is loaded."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from latentgrm.description import ONE_RESPONSE, JudgeDescription
from latentgrm.errors import InputError, OptionsError
from latentgrm.generation.rubrics import RUBRIC_TEMPLATE, RubricWriter
from latentgrm.judging import loading
from latentgrm.judging.identity import model_folder, name_or_identity, short_digest
from latentgrm.judging.judge import LatentJudge
from latentgrm.protocol import CONFIG_KEY, NOT_A_GRADER, JudgeOptions, JudgeSettings, is_url

PAPER_WRITER = "OpenRubrics/RubricRM-8B-Rubric-v2"
PAPER_WRITER_REVISION = "e64e10cc41c0609b01e13824298985cb80c39e5a"

_AT_REVISION = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)@(?P<revision>[\w./-]+)")


@dataclass(frozen=True)
class JudgeSpec:
    """A judge by name, with its options. A resumed job compares the digests, and loads only if it must."""

    model: str
    """A folder, a hub id or a server's URL."""
    options: JudgeOptions = field(default_factory=JudgeOptions)
    backend: Literal["transformers", "vllm"] = "transformers"
    dtype: str | None = None
    device: str | None = None
    """Beside vLLM or a server, it places only the rubric model."""
    backend_options: Mapping[str, Any] = field(default_factory=dict)
    rubric_model: str | None = None
    rubric_template: str | None = None
    for_grades: bool = False
    """Whether it is opened as `LatentJudge.grader`."""

    @cached_property
    def grades(self) -> bool:
        """Whether the judge was trained to grade. No weights are loaded."""
        if is_url(self.model):
            server: Any = loading.open_source(self.model, self.backend, self.backend_keywords())
            return server.info.grades
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            return bool(json.loads(Path(self.model, "config.json").read_bytes())[CONFIG_KEY].get("grading"))
        return loading.read_settings(self.model).grading is not None

    @cached_property
    def description(self) -> JudgeDescription | None:
        """The judge's columns and labels, from its config or its server. No weights are loaded."""
        if is_url(self.model):
            return replace(self, rubric_model=None, rubric_template=None).load().description
        if self.for_grades:
            if not self.grades:
                raise OptionsError(NOT_A_GRADER)
            return ONE_RESPONSE
        with suppress(OSError, ValueError, AttributeError):  # A plain judge's folder is told without imports.
            config = json.loads(Path(self.model, "config.json").read_bytes())
            if not config.get(CONFIG_KEY, {}).get("description"):
                return None
        return JudgeSettings.from_config(loading.read_config(self.model)).description

    def load(self) -> LatentJudge:
        keywords, writer = self.backend_keywords(), self.rubric_writer()
        try:
            with redirect_stdout(sys.stderr):  # Standard output is for results, whatever a backend logs.
                source = loading.open_source(self.model, self.backend, keywords)
            judge = LatentJudge(source, self.options, writer, self.device)
            return judge.grader if self.for_grades else judge
        except TypeError as error:
            if unknown := [key for key in keywords if f"'{key}'" in str(error)]:
                raise InputError(f"this backend has no option {unknown[0]!r}") from None
            raise

    def backend_keywords(self) -> dict[str, Any]:
        """`backend_options`, with the dtype and the device where they apply."""
        in_process = self.backend == "transformers" and not is_url(self.model)
        placement = {"dtype": self.dtype, "device": self.device if in_process else None}
        return {name: value for name, value in placement.items() if value} | dict(self.backend_options)

    def rubric_writer(self) -> str | RubricWriter | None:
        """What `LatentJudge` takes as `rubric_model`. A name is opened only if a rubric is missing."""
        if not self.rubric_model:
            if self.rubric_template is not None:
                raise InputError("--rubric-template is the prompt of a --rubric-model: name that too")
            return None
        if self.rubric_template is None:
            return pinned_model(self.rubric_model)
        placement = {} if is_url(self.rubric_model) else {"device": self.device}
        return rubric_writer(self.rubric_model, self.rubric_template, **placement)

    def rubric_model_identity(self) -> object:
        name = name_or_identity(self.rubric_model)
        return name if self.rubric_template is None else [name, self.rubric_template]

    def options_digest(self) -> str:
        """Of what decides a verdict. Memory limits, devices and `truncate` may change between runs."""
        keywords = self.backend_keywords()
        numerics = [self.backend, keywords.get("dtype", "auto"), keywords.get("quantization")]
        return short_digest([replace(self.options, truncate=False).to_dict(), numerics])

    def check_truncation(self, earlier: Mapping[str, Any], place: object) -> None:
        """A run may add `truncate` to an earlier one's results, but not drop it."""
        if earlier["truncated"] and not self.options.truncate:
            raise InputError(f"{place} was made with --truncate. Give that option again")


def pinned_model(model: str) -> str:
    """The downloaded folder of `owner/name@REVISION`, or of the paper's rubric model. Any other, as it is."""
    named = f"{model}@{PAPER_WRITER_REVISION}" if model == PAPER_WRITER else model
    if (pinned := _AT_REVISION.fullmatch(named)) and not Path(model).exists():
        return str(model_folder(pinned["name"], pinned["revision"]))
    return model


def rubric_writer(model: str, template: str = RUBRIC_TEMPLATE, **options: Any) -> RubricWriter:
    """Open a `RubricWriter` whose model may be pinned to a revision.

    Args:
        model: A folder, a hub id, `owner/name@REVISION` or an endpoint's URL.
        template: The model's prompt, with `{instruction}` in it.
        **options: Passed to `RubricWriter`.

    Returns:
        The writer, to give to a judge as its `rubric_model`.

    Example:
        >>> writer = rubric_writer("Qwen/Qwen3-0.6B@main", "List criteria for: {instruction}")
    """
    if not is_url(model := pinned_model(model)):
        loading.read_config(model)  # A wrong name shows now, and not as the fault of each row.
    return RubricWriter(model, template, **options)
