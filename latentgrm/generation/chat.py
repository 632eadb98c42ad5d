"""One interface over Transformers, vLLM and OpenAI-compatible endpoints."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from latentgrm.data.conversation import Messages, Text
from latentgrm.protocol import InputError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """All that decides a sample. A local model's own defaults, such as its top-k, do not apply."""

    n: int = 1
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    max_tokens: int = 512
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.n >= 1 and self.max_tokens >= 1 and self.temperature >= 0 and 0 < self.top_p <= 1):
            raise InputError(f"need n >= 1, max_tokens >= 1, temperature >= 0 and 0 < top_p <= 1, not {self}")


@dataclass(frozen=True)
class Completion:
    text: str
    finished: bool
    """False if it was cut off at `max_tokens`."""


class ChatModel(ABC):
    """Weights and connections are opened on first use, and left out of a pickle."""

    def generate(self, prompts: Sequence[Text], sampling: Sampling | None = None) -> list[list[Completion]]:
        """`sampling.n` completions of each prompt: a user's message, or a list of messages."""
        if isinstance(prompts, str | Mapping):
            raise InputError("prompts must be a list")
        return self._generate(list(map(as_messages, prompts)), sampling or Sampling()) if prompts else []

    @abstractmethod
    def _generate(self, conversations: list[Messages], sampling: Sampling) -> list[list[Completion]]: ...

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


def as_messages(prompt: Text) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def open_chat_model(
    model: "str | ChatModel", backend: Literal["transformers", "vllm"] = "transformers", **options: Any
) -> ChatModel:
    """`model` is a folder, a hub id, or an endpoint's URL up to `/v1`. `options` go to the backend."""
    if isinstance(model, ChatModel):
        return model
    if str(model).startswith(("http://", "https://")):
        from latentgrm.generation.endpoint import EndpointChat

        return EndpointChat(model, **options)
    from latentgrm.generation.local import TransformersChat, VllmChat

    if backend not in ("transformers", "vllm"):
        raise InputError(f"backend must be 'transformers' or 'vllm', not {backend!r}")
    return (VllmChat if backend == "vllm" else TransformersChat)(str(model), **options)
