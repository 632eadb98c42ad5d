"""A chat model writes the rubric for an instruction."""

from collections.abc import Sequence
from typing import Any

from latentgrm.data.prompt import answer_of
from latentgrm.generation.chat import ChatModel, Sampling, open_chat_model
from latentgrm.protocol import InputError

RUBRIC_TEMPLATE = """\
Write a rubric for grading responses to the instruction below. Do not answer the instruction.

Give a numbered list of three to eight criteria, one a line, each beginning "The response". End a \
criterion with [Hard Rule] if the instruction demands it explicitly, and with [Principle] if it is a \
quality that any good response would have. Put hard rules first. Reply with the list alone.

Instruction:
{instruction}"""


class RubricWriter:
    """Best with the model that wrote the judge's training rubrics. `options` go to `open_chat_model`."""

    def __init__(
        self,
        model: str | ChatModel,
        template: str = RUBRIC_TEMPLATE,
        sampling: Sampling | None = None,
        **options: Any,
    ) -> None:
        if "{instruction}" not in template:
            raise InputError("the rubric template must hold {instruction}")
        self.chat, self.template = open_chat_model(model, **options), template
        self.sampling = sampling or Sampling(max_tokens=1024)

    def __call__(self, instruction: str) -> str:
        return self.write_many([instruction])[0]

    def write_many(self, instructions: Sequence[str]) -> list[str]:
        """A rubric that runs into `max_tokens` keeps its whole lines."""
        prompts = [self.template.replace("{instruction}", instruction) for instruction in instructions]
        rubrics = []
        for instruction, (reply, *_) in zip(
            instructions, self.chat.generate(prompts, self.sampling), strict=True
        ):
            rubric = answer_of(reply.text if reply.finished else reply.text.rpartition("\n")[0])
            if not rubric:
                raise InputError(
                    f"no rubric came within {self.sampling.max_tokens} tokens for {instruction!r:.80}"
                )
            rubrics.append(rubric)
        return rubrics
